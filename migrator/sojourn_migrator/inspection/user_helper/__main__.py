"""The fork server, and the user helpers that it forks. Each reads requests from its standard input, a socket."""

import asyncio
import fcntl
import os
import signal
import socket
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import islice
from math import inf

import xxhash
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.undo import UndoReport
from sojourn.rpc import envelope, unix
from sojourn.system.libc import checked, libc
from sojourn.text import MIB
from sojourn_migrator.inspection.user_helper import MAX_COMPARED_BYTES
from sojourn_migrator.inspection.user_helper.flushing import Flusher
from sojourn_migrator.linux import account_check, fork_server, syscalls
from sojourn_migrator.linux.folder_positions import read_entries
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import SAMPLE_BYTES, Access, FileInfo, OpenFile, SharingProbe
from sojourn_migrator.undo import put_back

_MAX_ENTRIES = 10_000


def _stat_files(request: user_helper.StatFiles, flusher: Flusher) -> list[FileInfo]:
    written = {file.path for file in request.files if file.access is Access.WRITE} - request.unbuffered_paths
    fresh = flusher.flush(written) if request.flush else {}
    return [_stat_file(file, request, flusher, fresh.get(file.path)) for file in request.files]


def _stat_file(
    file: OpenFile, request: user_helper.StatFiles, flusher: Flusher, fresh: os.stat_result | None
) -> FileInfo:
    """Describe one file. `fresh` is its status, if that has just come from its server."""
    try:
        status = fresh or os.stat(file.path)
        digest = None
        if file.access is Access.CWD:
            os.stat(file.path + b"/.")
            return replace(_file_info(status), writable=os.access(file.path, os.W_OK))
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            # Avoid really opening the file: that would break a lease on it, and an inotify watch would report it.
            writes = file.access is Access.WRITE
            rights = os.W_OK * writes | os.R_OK * (file.also_reads or not writes)
            if file.path in request.home_paths and status.st_uid == os.getuid() and not status.st_mode & stat.S_IWUSR:
                rights = os.R_OK
            checked(libc.access(file.path, rights), file.path)
            if file.path in request.unbuffered_paths:
                return _file_info(status)
            if request.flush and writes:
                flusher.check(file.path)
            if not fresh:
                with syscalls.closing_fd(os.open(file.path, os.O_PATH)) as fd:
                    status = syscalls.fresh_status(fd)
            if writes:
                flusher.observe(status)
            can_compare = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_COMPARED_BYTES
            if can_compare and file.path in request.digest_paths:
                digest = _digest(file.path, status.st_size, status.st_ino, status.st_ctime_ns)
            if stat.S_ISREG(status.st_mode) and file.path in request.sampled_sizes:
                size = request.sampled_sizes[file.path]
                return replace(_file_info(status), sample=_sample(file.path, status.st_size if size is None else size))
    except OSError as error:
        return FileInfo(error.strerror, errno=error.errno or 0)
    return _file_info(status, digest)


def _file_info(status: os.stat_result, digest: bytes | None = None) -> FileInfo:
    identity = status.st_dev, status.st_ino
    return FileInfo(None, status.st_mode, *identity, status.st_size, status.st_ctime_ns, digest, status.st_mtime_ns)


@lru_cache(maxsize=4096)
def _digest(path: bytes, size: int, _inode: int, _changed_ns: int) -> bytes:
    """Return the hash of a file's first `size` bytes. The other arguments serve only as the cache's key."""
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0, opener=syscalls.open_noatime) as file:
        while block := file.read(min(MIB, size)):
            digest.update(block)
            size -= len(block)
    return digest.digest()


def _sample(path: bytes, size: int) -> bytes | None:
    length = min(size, SAMPLE_BYTES)
    with suppress(PermissionError), syscalls.closing_fd(syscalls.open_noatime(path, os.O_RDONLY)) as fd:
        return xxhash.xxh3_128_digest(os.pread(fd, length, 0) + os.pread(fd, length, size - length))
    return None


def _hash_listing(path: bytes, position: int) -> bytes:
    with suppress(OSError), syscalls.closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        names = (name for name, *_ in read_entries(fd, position, inf) if not name.startswith(b".sojourn-"))
        return xxhash.xxh3_128_digest(b"/".join(sorted(names)))
    return b""


def _has_prefix(request: user_helper.CheckPrefix) -> bool:
    with suppress(OSError):
        path, size, status = request.path, request.info.size, os.stat(request.path)
        if status.st_size >= size and _digest(path, size, status.st_ino, status.st_ctime_ns) == request.info.digest:
            if request.truncate:
                os.truncate(path, size)
            return True
    return False


def _newer_files(request: user_helper.FindNewerFiles) -> Iterator[bytes]:
    """Yield the folders and the user's files that have changed since the request's time, breadth first."""

    def is_newer(status: os.stat_result) -> bool:
        return request.since < status.st_mtime <= (request.until or inf)

    folders, seen = deque(request.folders), 0
    while folders and seen < _MAX_ENTRIES:
        with suppress(OSError), os.scandir(folder := folders.popleft()) as entries:
            # An entry of the folder may have been removed.
            if is_newer(status := os.stat(folder)) and (request.until is None or status.st_uid == os.getuid()):
                yield folder + b"/"
            for entry in islice(entries, _MAX_ENTRIES - seen):
                seen, status = seen + 1, entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
                elif status.st_uid == os.getuid() and is_newer(status):
                    yield entry.path


def _create_probe(probe: SharingProbe, probes: ExitStack) -> int | None:
    """Create a probe file, or lock a byte of a folder. Return the probe's device, or None on failure."""
    try:
        if probe.lock_offset is None:
            os.close(os.open(probe.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            probes.callback(os.unlink, probe.path)
        else:
            fd = os.open(probe.path, os.O_RDONLY | os.O_DIRECTORY)
            probes.callback(os.close, fd)
            with suppress(OSError):  # If locking fails, the other host sees no probe, and a probe file is tried next.
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, syscalls.FLOCK.pack(fcntl.F_RDLCK, 0, probe.lock_offset, 1, 0))
        return os.stat(probe.path).st_dev
    except OSError:
        return None


def _sees_probe(probe: SharingProbe) -> bool:
    if probe.lock_offset is None:
        return os.path.lexists(probe.path)
    with suppress(OSError), syscalls.closing_fd(os.open(probe.path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        conflict = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, syscalls.FLOCK.pack(fcntl.F_WRLCK, 0, probe.lock_offset, 1, 0))
        return syscalls.FLOCK.unpack(conflict)[:4] == (fcntl.F_RDLCK, 0, probe.lock_offset, 1)
    return False


async def _check_access(_: None, request: user_helper.CheckAccess) -> user_helper.AccessDenial | None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PAM modules wait for children of their own.
    signal.setitimer(signal.ITIMER_REAL, request.timeout_seconds + 1)
    try:
        cause = account_check.denial_reason(request.user, request.allowed_groups, request.client)
    except SojournError as failure:
        return user_helper.AccessDenial(str(failure), certain=False)
    return user_helper.AccessDenial(cause) if cause else None


async def _serve() -> None:
    probes, opened, flusher = ExitStack(), ExitStack(), Flusher()

    async def become_user(_: None, request: user_helper.BecomeUser) -> int:
        if request.keeper_pid:
            with syscalls.closing_fd(os.pidfd_open(request.keeper_pid)) as keeper:
                syscalls.setns(keeper, syscalls.CLONE_NEWNS)
        syscalls.become_user(request.user)
        return os.getpid()

    async def stat_files(_: None, request: user_helper.StatFiles) -> list[FileInfo]:
        return _stat_files(request, flusher)

    async def flush_files(_: None, request: user_helper.FlushFiles) -> None:
        flusher.flush(request.paths)

    async def open_for_reading(_: None, request: user_helper.OpenForReading) -> int | None:
        opened.close()
        with suppress(OSError):
            opened.callback(os.close, fd := syscalls.open_noatime(request.path, os.O_RDONLY | os.O_NONBLOCK))
            return fd if _file_info(os.fstat(fd)).is_unchanged_since(request.info) else None
        return None

    async def check_prefix(_: None, request: user_helper.CheckPrefix) -> bool:
        return _has_prefix(request)

    async def find_newer_files(_: None, request: user_helper.FindNewerFiles) -> list[bytes]:
        return list(islice(_newer_files(request), 100))

    async def create_probes(_: None, request: user_helper.CreateProbes) -> list[int | None]:
        return [_create_probe(probe, probes) for probe in request.probes]

    async def remove_probes(_: None, __: user_helper.RemoveProbes) -> None:
        with suppress(OSError):
            probes.close()

    async def look_for_probes(_: None, request: user_helper.LookForProbes) -> list[bool]:
        return [_sees_probe(probe) for probe in request.probes]

    async def hash_listings(_: None, request: user_helper.HashListings) -> list[bytes]:
        return [_hash_listing(*place) for place in request.places]

    async def put_files_back(_: None, request: user_helper.PutFilesBack) -> UndoReport:
        return put_back.put_back(request.folder, request.mark, request.choice, check_only=request.check_only)

    async def tidy(_: None, request: user_helper.TidyUndoFolder) -> None:
        put_back.tidy(request.folder, has_checkpoints=request.has_checkpoints, has_expired=request.has_expired)

    router = envelope.Router[None]()
    router.add(user_helper.BecomeUser, become_user)
    router.add(user_helper.CheckAccess, _check_access)
    router.add(user_helper.StatFiles, stat_files)
    router.add(user_helper.FlushFiles, flush_files)
    router.add(user_helper.OpenForReading, open_for_reading)
    router.add(user_helper.CheckPrefix, check_prefix)
    router.add(user_helper.FindNewerFiles, find_newer_files)
    router.add(user_helper.CreateProbes, create_probes)
    router.add(user_helper.RemoveProbes, remove_probes)
    router.add(user_helper.LookForProbes, look_for_probes)
    router.add(user_helper.HashListings, hash_listings)
    router.add(user_helper.PutFilesBack, put_files_back)
    router.add(user_helper.TidyUndoFolder, tidy)
    await unix.serve(router, None, *await asyncio.open_unix_connection(sock=socket.socket(fileno=0)))
    await remove_probes(None, user_helper.RemoveProbes())
    os._exit(0)  # Python's own exit would write to, and so copy, most of the pages that the fork server shares.


if __name__ == "__main__" and fork_server.fork_for_each_request():
    asyncio.run(_serve())
