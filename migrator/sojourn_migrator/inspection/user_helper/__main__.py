"""The nursery, and the deputies that it forks. Each answers on its standard input, a socket."""

import asyncio
import fcntl
import gc
import os
import signal
import socket
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import islice

import xxhash
from msgspec.structs import replace

from sojourn.client import workdir
from sojourn.rpc import envelope, unix
from sojourn.system.libc import checked, libc
from sojourn.text import MIB
from sojourn_migrator.inspection.user_helper import MAX_COMPARED_BYTES
from sojourn_migrator.linux import pam, syscalls
from sojourn_migrator.messages.files import Access, FileInfo, OpenFile, SharingProbe
from sojourn_migrator.messages.user_helper import (
    AccessDenial,
    BecomeUser,
    CheckAccess,
    CheckPrefix,
    CreateProbes,
    FindNewerFiles,
    LookForProbes,
    OpenForReading,
    RemoveProbes,
    StatFiles,
)

_MOST_ENTRIES = 10_000


def _look(use: OpenFile, ask: StatFiles) -> FileInfo:
    try:
        status = os.stat(use.path)
        digest = None
        if use.access is Access.WORK:
            os.stat(use.path + b"/.")
            return replace(_look_of(status), writable=os.access(use.path, os.W_OK))
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            # Opening the file would break a lease on it, and an inotify watch would report that.
            writes = use.access is Access.WRITE
            checked(libc.access(use.path, os.W_OK * writes | os.R_OK * (use.also_reads or not writes)), use.path)
            flushes = ask.flush and writes
            mode = os.O_PATH if not flushes else os.O_RDONLY if os.access(use.path, os.R_OK) else os.O_WRONLY
            fd = os.open(use.path, mode | os.O_NONBLOCK)
            try:
                if flushes:
                    os.fdatasync(fd)
                status = syscalls.fresh_status(fd)
            finally:
                os.close(fd)
            if use.path in ask.digests and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_COMPARED_BYTES:
                digest = _digest(use.path, status.st_size, status.st_ino, status.st_ctime_ns)
    except OSError as error:
        return FileInfo(error.strerror)
    return _look_of(status, digest)


def _look_of(status: os.stat_result, digest: bytes | None = None) -> FileInfo:
    identity = status.st_dev, status.st_ino
    return FileInfo(None, status.st_mode, *identity, status.st_size, status.st_ctime_ns, digest, status.st_mtime_ns)


@lru_cache(maxsize=4096)
def _digest(path: bytes, size: int, _inode: int, _changed_ns: int) -> bytes:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0, opener=syscalls.open_unseen) as file:
        while block := file.read(min(MIB, size)):
            digest.update(block)
            size -= len(block)
    return digest.digest()


def _begins(ask: CheckPrefix) -> bool:
    with suppress(OSError):
        status, size = os.stat(ask.path), ask.look.size
        if status.st_size >= size and _digest(ask.path, size, status.st_ino, status.st_ctime_ns) == ask.look.digest:
            if ask.cut:
                os.truncate(ask.path, size)
            return True
    return False


def _newer(ask: FindNewerFiles) -> Iterator[bytes]:
    folders, seen = deque(ask.folders), 0
    while folders and seen < _MOST_ENTRIES:
        with suppress(OSError), os.scandir(folder := folders.popleft()) as entries:
            if os.stat(folder).st_mtime > ask.since:  # something in it may have gone
                yield folder + b"/"
            for entry in islice(entries, _MOST_ENTRIES - seen):
                seen, status = seen + 1, entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
                elif status.st_uid == os.getuid() and status.st_mtime > ask.since:
                    yield entry.path


def _plant(sign: SharingProbe, planted: ExitStack) -> int | None:
    try:
        if sign.lock is None:
            workdir.create_probe(sign.path)
            planted.callback(os.unlink, sign.path)
        else:
            fd = os.open(sign.path, os.O_RDONLY | os.O_DIRECTORY)
            planted.callback(os.close, fd)
            with suppress(OSError):  # it will not be seen, and a file is tried next
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, syscalls.FLOCK.pack(fcntl.F_RDLCK, 0, sign.lock, 1, 0))
        return os.stat(sign.path).st_dev
    except OSError:
        return None


def _seen(sign: SharingProbe) -> bool:
    if sign.lock is None:
        return os.path.lexists(sign.path)
    with suppress(OSError), ExitStack() as stack:
        fd = os.open(sign.path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, fd)
        found = syscalls.FLOCK.unpack(
            fcntl.fcntl(fd, fcntl.F_OFD_GETLK, syscalls.FLOCK.pack(fcntl.F_WRLCK, 0, sign.lock, 1, 0))
        )
        return found[:4] == (fcntl.F_RDLCK, 0, sign.lock, 1)
    return False


async def _vet(_: None, ask: CheckAccess) -> AccessDenial | None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PAM's modules wait for helpers of their own
    signal.setitimer(signal.ITIMER_REAL, ask.seconds + 1)
    try:
        cause = pam.objection(ask.user, ask.allowed_groups)
    except pam.Undecided as failure:
        return AccessDenial(str(failure), certain=False)
    return AccessDenial(cause) if cause else None


async def _serve() -> None:
    planted, lent = ExitStack(), ExitStack()

    async def become(_: None, ask: BecomeUser) -> int:
        syscalls.become(ask.user)
        return os.getpid()

    async def describe(_: None, ask: StatFiles) -> list[FileInfo]:
        return [_look(use, ask) for use in ask.uses]

    async def lend(_: None, ask: OpenForReading) -> int | None:
        lent.close()
        with suppress(OSError):
            lent.callback(os.close, fd := syscalls.open_unseen(ask.path, os.O_RDONLY | os.O_NONBLOCK))
            return fd if _look_of(os.fstat(fd)).is_unchanged_since(ask.look) else None
        return None

    async def begins(_: None, ask: CheckPrefix) -> bool:
        return _begins(ask)

    async def newer(_: None, ask: FindNewerFiles) -> list[bytes]:
        return list(islice(_newer(ask), 100))

    async def plant(_: None, ask: CreateProbes) -> list[int | None]:
        return [_plant(sign, planted) for sign in ask.signs]

    async def uproot(_: None, __: RemoveProbes) -> None:
        with suppress(OSError):
            planted.close()

    async def seek(_: None, ask: LookForProbes) -> list[bool]:
        return [_seen(sign) for sign in ask.signs]

    router = envelope.Router[None]()
    router.add(BecomeUser, become)
    router.add(CheckAccess, _vet)
    router.add(StatFiles, describe)
    router.add(OpenForReading, lend)
    router.add(CheckPrefix, begins)
    router.add(FindNewerFiles, newer)
    router.add(CreateProbes, plant)
    router.add(RemoveProbes, uproot)
    router.add(LookForProbes, seek)
    await unix.serve(router, None, *await asyncio.open_unix_connection(sock=socket.socket(fileno=0)))
    await uproot(None, RemoveProbes())


def _fork_for_each_order() -> bool:
    """True in a new deputy, and false in the nursery once the migrator has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # has the kernel reap them
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as orders:
        while fds := socket.recv_fds(orders, 1, 1)[1]:
            try:
                if os.fork() == 0:
                    os.dup2(fds[0], 0)
                    return True
            except OSError:
                pass  # the migrator sees the connection close
            finally:
                os.close(fds[0])
    return False


if __name__ == "__main__" and _fork_for_each_order():
    asyncio.run(_serve())
