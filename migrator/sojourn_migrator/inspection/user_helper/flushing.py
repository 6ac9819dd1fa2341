"""Flushes the files that a task writes, so that other clients of a shared file system see all their data.

Even for a clean file, `fdatasync` can wait for a disk or a server. The files are therefore flushed before the freeze,
several at a time, and the freeze skips those that are known not to have been written since.
"""

import ctypes
import os
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from sojourn.system.libc import syscall
from sojourn_migrator.linux import syscalls

_THREADS = 16
_TICK_SECONDS = 0.02  # A file system that records fractions of a second has a new time after this long.


class _Stamp(NamedTuple):
    """What tells one state of a file from the next."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class _NotRegularError(OSError):
    """The file has no data to flush."""


class Flusher:
    """Remembers, for one move, in which state each file was flushed."""

    def __init__(self) -> None:
        self._first_seen: dict[_Stamp, float] = {}
        self._flushed: set[_Stamp] = set()
        self._unopened: dict[bytes, OSError] = {}  # as of each file's latest flush
        self._failed: dict[bytes, OSError] = {}  # These are kept, because the kernel reports a failed write only once.

    def check(self, path: bytes) -> None:
        """Raise the error that has kept a file from being flushed, if there is one."""
        if error := self._failed.get(path) or self._unopened.get(path):
            raise error

    def observe(self, status: os.stat_result) -> None:
        """Note that a file has this status now."""
        self._first_seen.setdefault(_Stamp.of(status), time.monotonic())

    def flush(self, paths: Iterable[bytes]) -> dict[bytes, os.stat_result]:
        """Flush these files, and return the present status of those that needed no flush."""
        skipped, due = {}, []
        for path in paths:
            if self._flushed and (status := self._status_if_flushed(path)):
                skipped[path] = status
                self._unopened.pop(path, None)
            else:
                due.append(path)
        if len(due) == 1:
            self._flush(due[0])
        elif due:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self._flush, due))
        return skipped

    def _status_if_flushed(self, path: bytes) -> os.stat_result | None:
        with suppress(OSError):
            fd = _open(path)
            try:
                # The status comes second, because a write changes it before it makes a page dirty.
                if _is_clean(fd) and _Stamp.of(status := syscalls.fresh_status(fd)) in self._flushed:
                    return status
            finally:
                os.close(fd)
        return None

    def _flush(self, path: bytes) -> None:
        self._unopened.pop(path, None)
        try:
            fd = _open(path)
        except _NotRegularError:
            return
        except OSError as error:
            self._unopened[path] = error
            return
        try:
            self.observe(status := syscalls.fresh_status(fd))
            stamp = _Stamp.of(status)
            # Only once the file system's clock has moved on does every further write change the stamp.
            is_final = stamp.changed_ns % 10**9 != 0 and time.monotonic() - self._first_seen[stamp] > _TICK_SECONDS
            os.fdatasync(fd)
            if is_final:
                self._flushed.add(stamp)
        except OSError as error:
            self._failed[path] = error
        finally:
            os.close(fd)


def _open(path: bytes) -> int:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a device or a FIFO has effects.
        raise _NotRegularError
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return os.open(path, os.O_WRONLY | os.O_NONBLOCK)


def _is_clean(fd: int) -> bool:
    """Return whether no page of a file is dirty or being written. This raises OSError before Linux 6.5."""
    whole_file, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    syscall("cachestat", fd, ctypes.addressof(whole_file), ctypes.addressof(counts), 0)
    return not any(counts[1:3])
