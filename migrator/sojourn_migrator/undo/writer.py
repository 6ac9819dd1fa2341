"""Appends one process's entries to an interval, and keeps its changes to files within a window."""

import os
import time
from contextlib import suppress

from xxhash import xxh3_64_intdigest

from sojourn.system.descriptors import write
from sojourn_migrator.undo import entries
from sojourn_migrator.undo.entries import Stamp
from sojourn_migrator.undo.log_folder import DATA_SUFFIX, LOG_SUFFIX, LogFolder, sync_folder

# Opening a window costs a sync. A window is so long that those take about this share of the time.
_SYNC_SHARE = 0.04
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0
# The windows also grow with the log, or a job that writes for a week without a checkpoint would fill it with them.
_SECONDS_PER_WINDOW = 2e-6
_LATE_NS = 100_000_000  # A change that begins within a window may get its time this much after the window.
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND


class LogWriter:
    """Owns one writer's files in one interval."""

    def __init__(self, folder: LogFolder, mark: int) -> None:
        self.name = b"%d/%s" % (mark, os.urandom(6).hex().encode())
        self._folder, self._interval = folder, b"%d" % mark
        folder.skip(self.name)
        self._fd, self._data_fd = os.open(folder.at(self.name + LOG_SUFFIX), _NEW_FILE, 0o600), -1
        sync_folder(folder.at(self._interval))
        self.serial = self.log_bytes = self.data_bytes = self._synced_bytes = self._windows = 0
        self._frames: list[bytes] = []
        self._has_unsynced_data = False
        self._sync_seconds = 0.0
        self.closes_at: float | None = None  # when the open window ends, by the monotonic clock
        self.written: dict[int, entries.Written] = {}  # the files that have changed in that window
        self.retained_bytes = 0

    def close(self) -> None:
        for fd in filter(lambda fd: fd >= 0, (self._fd, self._data_fd)):
            with suppress(OSError):  # NFS reports failed writes here, but nothing relies on one that was not synced.
                os.close(fd)

    def add(self, entry: entries.Entry) -> None:
        """Add an entry, which `sync` then writes."""
        self.serial += 1
        self._frames.append(frame := entries.frame(self.serial, entry, self._synced_bytes))
        self.log_bytes += len(frame)

    def store(self, data: bytes) -> tuple[int, int]:
        """Write bytes to the data file, and return their offset there and their digest."""
        if self._data_fd < 0:
            self._data_fd = os.open(self._folder.at(self.name + DATA_SUFFIX), _NEW_FILE, 0o600)
            sync_folder(self._folder.at(self._interval))
        write(self._data_fd, data)
        self.data_bytes, self._has_unsynced_data = self.data_bytes + len(data), True
        return self.data_bytes - len(data), xxh3_64_intdigest(data)

    def sync(self) -> None:
        """Write the new entries to disk. The bytes that they refer to go first, so no crash can tear those."""
        if self._has_unsynced_data:
            os.fdatasync(self._data_fd)
            self._has_unsynced_data = False
        if self._frames:
            began = time.monotonic()
            write(self._fd, b"".join(self._frames))
            os.fdatasync(self._fd)
            self._frames, self._synced_bytes = [], self.log_bytes
            self._sync_seconds += (time.monotonic() - began - self._sync_seconds) / 4

    @property
    def is_overdue(self) -> bool:
        return self.closes_at is not None and time.monotonic() > self.closes_at

    def prepare_change(self) -> None:
        """Have all entries on disk and a window open, so that a file may change now."""
        least_seconds = 0.0
        if self._frames and self.closes_at and not self.is_overdue:
            self.sync()
        while self.closes_at is None or self.is_overdue:
            self._windows += 1
            seconds = max(self._sync_seconds / _SYNC_SHARE, self._windows * _SECONDS_PER_WINDOW, _SHORTEST_SECONDS)
            seconds, began = max(min(seconds, _LONGEST_SECONDS), least_seconds), time.monotonic()
            os.utime(self._fd)  # On a share, this is the only way to read the server's clock.
            now_ns = os.fstat(self._fd).st_mtime_ns
            self._end_window((now_ns, now_ns + int(seconds * 1e9) + _LATE_NS))
            self.closes_at, least_seconds = began + seconds, 2 * (time.monotonic() - began)

    def note(self, status: os.stat_result, appended: tuple[int, int] | None = None, *, resized: bool = False) -> None:
        """Note how a change has left a file."""
        earlier = self.written.get(status.st_ino)
        # The inode number may be that of a file which was removed in this window, and whose appends were logged.
        resized = resized or bool(earlier and earlier.is_gone)
        ranges = None if resized else earlier.appended if earlier else []
        if ranges and appended and ranges[-1][1] == appended[0]:
            ranges[-1] = ranges[-1][0], appended[1]
        elif ranges is not None and appended:
            ranges.append(appended)
        self.written[status.st_ino] = entries.Written(Stamp.of(status), ranges)

    def note_gone(self, before: os.stat_result) -> None:
        self.written[before.st_ino] = entries.Written(Stamp.of(before), None, is_gone=True)

    def settle(self) -> None:
        """Close the open window. Whatever changes a file from then on is known to be somebody else."""
        if self.closes_at is not None:
            self._end_window(None)
            self.closes_at = None

    def _end_window(self, following_ns: tuple[int, int] | None) -> None:
        self.add(entries.Activity(self.written, following_ns, self.retained_bytes))
        self.written, self.retained_bytes = {}, 0
        self.sync()
