"""Describes this host as the home of a new job. Mount points are described without asking their servers."""

import ctypes
import os
import pwd
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from sojourn.config.paths import STATE_FOLDER
from sojourn.config.schema import FilesSection
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.homes import MAX_HOME_PATHS, FileStatus, Home, HomePath
from sojourn.model.record import User
from sojourn.model.tasks import PRIVATE_FOLDERS, within
from sojourn.system.libc import libc
from sojourn_migrator.linux import detached_mounts, mount_table, syscalls
from sojourn_migrator.messages.file_view import SITE_FOLDERS, SYSTEM_FOLDERS

# Each folder in / and each of these mounts is a FUSE mount in a pod elsewhere. Further mounts are reached through them.
MAX_TOP_ENTRIES, MAX_MOUNTS = 128, 32
_NEVER_SHARED = (b"/dev", b"/proc", b"/run", b"/snap", b"/sys", *PRIVATE_FOLDERS)
_CACHED_WITHOUT_FOLLOWING, _BASIC_FIELDS = 0x4000 | 0x800 | 0x100, 0x7FF
_STATX = struct.Struct("4xI8xIIIH2xQQQ8xqI4x16xqI4xqI4x8xII112x")


@cache
def kernel_id() -> str:
    """Return the kernel's boot id, from a new /proc: a container's own /proc shows an id that was made up for it."""
    with syscalls.closing_fd(detached_mounts.create("proc")) as proc:
        return Path(f"/proc/self/fd/{proc}/sys/kernel/random/boot_id").read_text().strip()


def describe(host: str, files: FilesSection, user: User, work_folder: bytes) -> Home:
    """Return this host's `Home` for a job of the user's. This can block on the user's account or folder."""
    scratch, local = (
        tuple(os.fsencode(os.path.realpath(path)) for path in one) for one in (files.scratch, files.local)
    )
    user_folder = b""
    with suppress(KeyError):
        user_folder = os.fsencode(os.path.realpath(pwd.getpwuid(user.uid).pw_dir))
    # What a user can write must not become a visited host's, even if it is in a system folder.
    folders = [user_folder] if _status(user_folder).uid == user.uid else []
    if user.uid and not within(work_folder, (*folders, *local)) and _is_writable(_status(work_folder), user):
        folders.append(work_folder)
    unfit = (b"/dev", b"/proc", b"/sys", *PRIVATE_FOLDERS, *scratch)
    folders = [one for one in folders if within(os.path.dirname(one), (*SYSTEM_FOLDERS, *local))]
    folders = [one for one in folders if not within(one, unfit) and _is_plain_folder(one)]

    if len(top := [b"/" + name for name in os.listdir(b"/")]) > MAX_TOP_ENTRIES:
        problem = f"The folder / of {host} has more than {MAX_TOP_ENTRIES} entries, so {host} cannot be a job's home."
        raise SojournError(f"{problem} Remove some, or name another host with --home.", ErrorKind.REFUSED)
    mounts = {mount.path: mount for mount in _nearest_mounts((work_folder, user_folder))}
    folders += (path for path in _site_shares(mounts.values()) if not within(path, unfit + local))
    ancestors = [bytes(up) for one in (*mounts, *scratch, *local) for up in Path(os.fsdecode(one)).parents[:-1]]
    described = map(_describe_path, dict.fromkeys((*top, *mounts, *ancestors)))
    paths = [_with_mount(entry, mounts.get(entry.path)) for entry in described]
    paths = [entry for entry in paths if entry.target or stat.S_ISDIR(entry.status.mode)][:MAX_HOME_PATHS]
    paths.sort(key=lambda entry: entry.path)
    return Home(host, kernel_id(), tuple(paths), scratch, local, tuple(folders), (work_folder, user_folder))


def _nearest_mounts(in_use: tuple[bytes, ...]) -> list[mount_table.Mount]:
    """Return the mounts that hold data, up to the limit. Those that hold a folder in use come first."""
    mounts = [one for one in mount_table.read().values() if one.holds_data and not within(one.path, _NEVER_SHARED)]
    mounts.sort(key=lambda one: (not any(within(path, (one.path,)) for path in in_use), one.path.count(b"/")))
    return [mount for mount in mounts if mount.path != b"/"][:MAX_MOUNTS]


def _site_shares(mounts: Iterable[mount_table.Mount]) -> Iterator[bytes]:
    """Yield the writable shares in system folders, since changes to them cannot be watched.

    A share below an automounter's folder is left out: other hosts have the same map, and allow no mount point there.
    The share that holds Sojourn's state is left out too, and so is a user's own FUSE mount, which denies root.
    """
    automounters = tuple(path for path, mount in mount_table.read().items() if mount.file_system == "autofs")
    for mount in mounts:
        is_writable_share = not (mount_table.is_local(mount.file_system) or mount.is_read_only)
        is_left_out = within(mount.path, automounters) or within(bytes(STATE_FOLDER), (mount.path,))
        if is_writable_share and within(mount.path, SITE_FOLDERS) and not is_left_out and _status(mount.path).mode:
            yield mount.path


def _describe_path(path: bytes) -> HomePath:
    status = _status(path)
    return HomePath(path, status, os.readlink(path) if stat.S_ISLNK(status.mode) else b"")


def _with_mount(entry: HomePath, mount: mount_table.Mount | None) -> HomePath:
    if mount is None:
        return entry
    # A user's FUSE mount denies root, and so has no status.
    status = replace(entry.status, device=mount.device, mode=entry.status.mode or stat.S_IFDIR | 0o755)
    return HomePath(entry.path, status, b"", mount.file_system, mount.source, mount.is_read_only, mount.may_be_stale)


def _is_plain_folder(path: bytes) -> bool:
    """Return whether a path leads to a folder without a symbolic link or `..` on the way."""
    parts = Path(os.fsdecode(path))
    return os.path.normpath(path) == path and all(
        stat.S_ISDIR(_status(bytes(one)).mode) for one in (parts, *parts.parents)
    )


def _is_writable(status: FileStatus, user: User) -> bool:
    shift = 6 if status.uid == user.uid else 3 if status.gid in (user.gid, *user.groups) else 0
    return stat.S_ISDIR(status.mode) and bool(status.mode >> shift & 2)


def _status(path: bytes) -> FileStatus:
    """Return what the kernel has cached about a path, or a status with the mode 0 if there is no such file."""
    buffer = ctypes.create_string_buffer(_STATX.size)
    if libc.statx(syscalls.AT_FDCWD, path, _CACHED_WITHOUT_FOLLOWING, _BASIC_FIELDS, buffer):
        return FileStatus(0, 0, 0)
    block_size, links, uid, gid, mode, inode, size, blocks, *times, major, minor = _STATX.unpack(buffer.raw)
    accessed, changed, modified = (times[index] * 10**9 + times[index + 1] for index in (0, 2, 4))
    device = os.makedev(major, minor)
    return FileStatus(device, inode, mode, links, uid, gid, 0, size, block_size, blocks, accessed, modified, changed)
