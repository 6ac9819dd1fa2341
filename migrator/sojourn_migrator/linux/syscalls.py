"""Wraps the system calls that Python 3.11 lacks, and those that prepare a process to run as a user."""

import ctypes
import errno
import fcntl
import os
import select
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from sojourn.model.record import User
from sojourn.system.libc import checked, libc, syscall

CLONE_NEWTIME, CLONE_FS, CLONE_NEWNS, CLONE_SYSVSEM = 0x80, 0x200, 0x20000, 0x40000
CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWPID, CLONE_NEWNET = 0x4000000, 0x8000000, 0x20000000, 0x40000000
MS_NOSUID, MS_NODEV, MS_NOEXEC = 0x2, 0x4, 0x8
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
PR_SET_SECUREBITS, PR_SET_THP_DISABLE = 28, 41
AT_FDCWD, TIMER_ABSTIME, TIOCSPTLCK = -100, 1, 0x40045431
SO_ATTACH_FILTER, TCP_REPAIR = 26, 19
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, UDIAG_SHOW_PEER, UNIX_DIAG_PEER = 4, 20, 0x4, 2
DELETED = b" (deleted)"  # /proc appends this to the path of an unlinked file.
INOTIFY_EVENT = struct.Struct("iIII")  # wd, mask, cookie, and the length of the name
FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, PID
UCRED = struct.Struct("iII")

_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP, _IFF_RUNNING = 0x8913, 0x8914, 0x1, 0x40
_IFREQ = struct.Struct("16sH22x")

_PUNCH_HOLE = 3
KCMP_VM, KCMP_FILES, KCMP_FS, KCMP_SYSVSEM = 1, 2, 3, 6
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = 0x1000, 0x2000, 0x7FF
_AT_STATX_DONT_SYNC, _STATX_TYPE, _STATX_BTIME = 0x4000, 0x1, 0x800
_STATX_DEVICE, _STATX_MODE, _STATX_BIRTH = map(struct.Struct, ("136xII112x", "28xH", "80xqI"))
_STATX_MNT_ID, _STATX_MOUNT = 0x1000, struct.Struct("136xIIQ")
_Statx = ctypes.c_char * _STATX_DEVICE.size
_CAPABILITY_VERSION = 0x20080522


def kcmp(one: int, other: int, kind: int) -> int:
    """Order two threads by a kernel object with kcmp. Return 0 only if both exist and share the object."""
    try:
        return (0, -1, 1)[syscall("kcmp", one, other, kind, 0, 0)]
    except ProcessLookupError:
        return one - other


def unshare(flags: int) -> None:
    checked(libc.unshare(flags), "unshare")


def setns(fd: int, flags: int) -> None:
    checked(libc.setns(fd, flags), "setns")


def mount(source: str | bytes, target: str | bytes, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    checked(libc.mount(*arguments), target)


def set_link(name: str, *, up: bool) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        flags = _IFREQ.unpack(fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0)))[1]
        fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(name.encode(), flags | _IFF_UP if up else flags & ~_IFF_UP))


def is_link_running(link: str) -> bool:
    """Return whether a network interface is up and has a carrier."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return bool(_IFREQ.unpack(fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(link.encode(), 0)))[1] & _IFF_RUNNING)


def punch_hole(fd: int, offset: int, length: int) -> None:
    checked(libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length)), "fallocate")


def allocate(fd: int, offset: int, length: int) -> None:
    checked(libc.fallocate(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(length)), "fallocate")


def sync_file_system(fd: int) -> None:
    checked(libc.syncfs(fd))


def sync_file_system_of(folder: bytes | os.PathLike[str]) -> None:
    with closing_fd(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        sync_file_system(fd)


def extents(fd: int, size: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of a file that is not a hole, from an offset on."""
    end = offset
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest of the file is a hole.
                return
            raise
        yield start, end


def inotify_init() -> int:
    return checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify")


def inotify_add_watch(fd: int, path: str | bytes, mask: int) -> int:
    return checked(libc.inotify_add_watch(fd, os.fsencode(path), ctypes.c_uint32(mask)), path)


def read_inotify_events(fd: int) -> set[tuple[int, int]]:
    """Read a batch of pending inotify events, and return the watch descriptor and mask of each.

    This works only for watches on files, because the events of a folder also carry names.
    """
    try:
        return {event[:2] for event in INOTIFY_EVENT.iter_unpack(os.read(fd, 256 * INOTIFY_EVENT.size))}
    except BlockingIOError:
        return set()


def poll(fd: int, wanted: int, seconds: float = 0) -> int:
    """Return the events of one descriptor. An error or a hang-up is reported even if it is not in `wanted`."""
    poller = select.poll()
    poller.register(fd, wanted)
    return sum(mask for _, mask in poller.poll(1000 * seconds))


def prctl(option: int, *arguments: int) -> int:
    return checked(libc.prctl(option, *(*arguments, 0, 0, 0, 0)[:4]), "prctl")


def tgkill(pid: int, thread: int, number: int) -> None:
    checked(libc.tgkill(pid, thread, number), "tgkill")


def disable_huge_pages() -> None:
    prctl(PR_SET_THP_DISABLE, 1)


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    """Yield a descriptor, and close it at the end of the block."""
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def borrowed_fd(pid: int, fd: int) -> Iterator[int]:
    """Yield a duplicate of another process's descriptor. It shares the open file's offset, flags and locks."""
    ours = _duplicate(pid, fd)
    try:
        yield ours
    finally:
        os.close(ours)


class FastSocket(socket.socket):
    """Keeps a socket's family and type as numbers. Converting them to enums would be a fifth of the time per socket."""

    family, type = socket.SocketType.family, socket.SocketType.type  # type: ignore[assignment]


@contextmanager
def borrowed_socket(pid: int, fd: int, kind: type[socket.socket] = socket.socket) -> Iterator[socket.socket]:
    """Yield a duplicate of another process's socket, as an object of the class `kind`."""
    ours, handle = _duplicate(pid, fd), None
    try:
        yield (handle := kind(fileno=ours))
    finally:
        if handle:
            handle.detach()
        os.close(ours)


def _duplicate(pid: int, fd: int) -> int:
    process = os.pidfd_open(pid)
    try:
        return syscall("pidfd_getfd", process, fd, 0)
    finally:
        os.close(process)


def _statx(fd: int, flags: int, mask: int) -> bytes:
    buffer = _Statx()
    checked(libc.statx(fd, b"", _AT_EMPTY_PATH | flags, mask, buffer), "statx")
    return buffer.raw


def fresh_status(fd: int) -> os.stat_result:
    """Return a file's status from the server of its shared file system, and not from this host's cache."""
    _statx(fd, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS)
    return os.fstat(fd)


def mount_and_device(fd: int) -> tuple[int, int]:
    """Return the id of an open file's mount, and its device number. A share's server is not asked."""
    major, minor, mount = _STATX_MOUNT.unpack_from(_statx(fd, _AT_STATX_DONT_SYNC, _STATX_MNT_ID))
    return mount, os.makedev(major, minor)


def device_and_inode(link: str) -> tuple[int, int]:
    """Return the device and inode that a link in /proc leads to, even on a user's FUSE mount, which denies root."""
    try:
        status = os.stat(link)
    except PermissionError:
        with closing_fd(os.open(link, os.O_PATH)) as fd:
            with open(f"/proc/self/fdinfo/{fd}") as info:
                inode = next(int(line[4:]) for line in info if line.startswith("ino:"))
            # statx reports the device even when no field is requested.
            return os.makedev(*_STATX_DEVICE.unpack(_statx(fd, 0, 0))), inode
    return status.st_dev, status.st_ino


def cached_inode(link: str) -> int:
    """Return the inode number of the file that a link in /proc leads to, without asking its server."""
    buffer = _Statx()
    checked(libc.statx(AT_FDCWD, os.fsencode(link), _AT_STATX_DONT_SYNC, _STATX_BASIC_STATS, buffer), link)
    return int(struct.unpack_from("32xQ", buffer)[0])


def file_type(link: str | bytes, if_denied: int = stat.S_IFREG) -> int:
    """Return the type of the file that a link in /proc leads to, as `stat.S_IFMT` gives it.

    The server of a shared file system is not asked, so it cannot hang the call or deny access.
    """
    buffer = _Statx()
    if (result := libc.statx(AT_FDCWD, os.fsencode(link), _AT_STATX_DONT_SYNC, _STATX_TYPE, buffer)) < 0:
        # A user's FUSE mount denies root.
        return if_denied if ctypes.get_errno() != errno.ENOENT else checked(result, link)
    return stat.S_IFMT(_STATX_MODE.unpack_from(buffer)[0])


def file_system(link: str) -> int:
    """Return the magic number of the file system that a file is on, or 0 if statfs fails."""
    buffer = (ctypes.c_long * 32)()
    return 0 if libc.statfs(os.fsencode(link), buffer) else int(buffer[0])


def birth_ns(link: bytes) -> int:
    """Return a file's creation time, or 0 if its file system does not record that."""
    buffer = _Statx()
    checked(libc.statx(AT_FDCWD, link, 0, _STATX_BTIME, buffer), link)
    seconds, nanoseconds = _STATX_BIRTH.unpack_from(buffer)
    return int(seconds * 10**9 + nanoseconds)


def open_noatime(path: str | bytes | Path, flags: int, folder: int | None = None) -> int:
    """Open a file so that reading leaves its access time unchanged, if the caller owns the file or is root."""
    try:
        return os.open(path, flags | os.O_NOATIME, dir_fd=folder)
    except PermissionError:
        return os.open(path, flags, dir_fd=folder)


@contextmanager
def scan_folder(
    path: str | bytes | Path, folder: int | None = None
) -> Iterator[tuple[int, Iterator[os.DirEntry[str]]]]:
    """Yield a folder's descriptor and its entries, without following a link or changing the access time."""
    fd = open_noatime(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, folder)
    with closing_fd(fd), os.scandir(fd) as entries:
        yield fd, entries


@contextmanager
def without_capabilities() -> Iterator[None]:
    """Run the block with no effective capabilities, in a thread that has a user's ids and root's capabilities."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    checked(libc.capget(header, sets), "capget")
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(0, *sets[1:3], 0, *sets[4:])), "capset")
    try:
        yield
    finally:
        checked(libc.capset(header, sets), "capset")


def close_all_but(keep: set[int]) -> None:
    edges = [-1, *sorted(keep), 2**31 - 1]
    for low, high in pairwise(edges):
        if low + 1 < high:
            os.closerange(low + 1, high)


def become_user(user: User) -> None:
    os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)


@contextmanager
def with_fsuid(uid: int) -> Iterator[None]:
    """Run the block with this file system uid, which affects only the calling thread."""
    former = libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(former)


@contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Run the block with a user's effective ids and groups. The process must have only one thread.

    The saved ids stay root's, so a user's FUSE mount still denies access.
    """
    groups = os.getgroups()
    os.setgroups(user.groups)
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)
