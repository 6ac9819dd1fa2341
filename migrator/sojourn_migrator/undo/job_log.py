"""Finds or creates the job's undo log on each file system that one server changes."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import TypeVar

from sojourn.errors import explain
from sojourn.model.tasks import within
from sojourn.model.undo import UndoFolder, UndoSpec
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import path_of
from sojourn_migrator.undo import log_folder
from sojourn_migrator.undo.entries import DamagedLog
from sojourn_migrator.undo.interval_log import Incomplete, IntervalLog, Superseded
from sojourn_migrator.undo.log_folder import INCOMPLETE, LogFolder

T = TypeVar("T")
_TRIES = 8
_IDLE_SECONDS = 0.01
_TRIMMED = "It reaches back only to the job's earliest checkpoint."
# Has the balancer store a folder, or else why some changes are not logged. It returns the job's folder on that file
# system, which another writer may have chosen.
Register = Callable[[UndoFolder | None, str | None], UndoFolder | None]


class VolumeLog:
    """The log on one file system. Without a folder, nothing is logged, and the balancer knows that."""

    def __init__(self, folder: LogFolder | None, limit_bytes: int, register: Register) -> None:
        self._folder, self._limit_bytes, self._register = folder, limit_bytes, register
        self.links: Counter[int] = folder.kept_links() if folder else Counter()
        self._interval: IntervalLog | None = None
        self._mark = self._oldest_mark = 0
        self._given_up = -1  # the latest mark whose interval is incomplete

    @property
    def closes_at(self) -> float | None:
        return self._interval.writer.closes_at if self._interval else None

    def use_marks(self, mark: int, oldest_mark: int) -> None:
        self._mark, self._oldest_mark = mark, oldest_mark
        if self._interval and self._interval.mark < mark:
            self.close_interval()

    def prepare(self, work: Callable[[IntervalLog], T]) -> T | None:
        """Log a change that is about to be made. Return None if the interval has been given up, and so needs no log."""
        for tries_left in reversed(range(_TRIES)):
            try:
                if (interval := self._interval or self._open_interval()) is None:
                    break
                result = work(interval)
                interval.writer.prepare_change()
                return result
            except (Superseded, FileNotFoundError):  # Another of the job's tasks has come first.
                self.close_interval() if tries_left else self.give_up("Its folder was deleted while the job ran.")
            except (Incomplete, DamagedLog, OSError) as error:
                self.give_up(_cause(error))
        return None

    def finish(self, work: Callable[[IntervalLog], None]) -> None:
        """Note how a change has left the files."""
        if interval := self._interval:
            try:
                work(interval)
                if interval.writer.is_overdue:  # The change may have a time that the window does not cover.
                    interval.writer.prepare_change()
            except OSError as error:
                self.give_up(_cause(error))

    def settle(self) -> None:
        self.finish(lambda interval: interval.writer.settle())

    def close_interval(self) -> None:
        self.settle()
        if self._interval:
            self._interval.writer.close()
            self._interval = None

    def close(self) -> None:
        self.close_interval()
        if self._folder:
            self._folder.close()

    def give_up(self, cause: str) -> bool:
        """Stop logging until the next mark, and free the log's space. Return False if that had been done before."""
        if self._folder is None or self._given_up >= self._mark:
            return False
        if self._interval:
            self._mark = self._interval.mark
            self._interval.writer.close()
        self._interval, self._given_up = None, self._mark
        try:
            self._folder.give_up(self._mark, cause)
            self.links = self._folder.kept_links()
        except OSError:
            self._register(None, cause)
        return True

    def _open_interval(self) -> IntervalLog | None:
        """Open the newest interval. That is not this writer's own if a checkpoint failed halfway through the job."""
        if (folder := self._folder) is None or self._given_up >= self._mark:
            return None
        marks, incomplete = folder.marks(), folder.marks(INCOMPLETE)
        self._mark = max(self._mark, *marks, *incomplete, 0)
        if self._mark in incomplete:
            self._given_up, self.links = self._mark, folder.kept_links()
            return None
        if old := [mark for mark in marks if mark < self._oldest_mark]:
            with suppress(FileNotFoundError):  # Another writer is doing the same.
                folder.give_up(old[-1], _TRIMMED)
        self.links = folder.kept_links()
        self._interval = IntervalLog(folder, self._mark, self._limit_bytes, self.links)
        return self._interval


def _cause(error: Exception) -> str:
    if isinstance(error, DamagedLog):
        return f"It {error}."
    return f"It could not be written: {error.strerror}." if isinstance(error, OSError) else str(error)


class JobLog:
    """One server's logs on all file systems."""

    def __init__(self, spec: UndoSpec, user_folder: bytes, register: Register) -> None:
        self._spec, self._user_folder, self._register = spec, user_folder, register
        self._by_top: dict[bytes, VolumeLog] = {}
        self._by_mount: dict[tuple[int, int], VolumeLog] = {}
        self._by_device: dict[int, VolumeLog] = {}
        self._marks = 0, 0

    def settle(self) -> None:
        for volume in self._by_top.values():
            volume.settle()

    def close(self) -> None:
        for volume in self._by_top.values():
            volume.close()

    def settle_due(self) -> float:
        """Close the windows in which nothing has changed for a while, and return the seconds until the next is due.

        A window that has only just ended stays open, since a busy job's next change replaces it with a single sync.
        """
        seconds, now = inf, time.monotonic()
        for volume in self._by_top.values():
            if volume.closes_at and volume.closes_at + _IDLE_SECONDS <= now:
                volume.settle()
            elif volume.closes_at:
                seconds = min(seconds, volume.closes_at + _IDLE_SECONDS - now)
        return seconds

    def open_early(self, folder: bytes) -> None:
        """Open the log of a folder before its first change, which then does not have to wait for the balancer."""
        with suppress(OSError), syscalls.closing_fd(os.open(folder, os.O_PATH | os.O_DIRECTORY)) as fd:
            if os.access(folder, os.W_OK):
                self.volume(fd)

    def use_marks(self, mark: int, oldest_mark: int) -> None:
        if (mark, oldest_mark) != self._marks:
            self._marks = mark, oldest_mark
            for volume in self._by_top.values():
                volume.use_marks(mark, oldest_mark)

    def extra_links(self, device: int, inode: int) -> int:
        """Return how many of a file's links are the log's, and so must be hidden from the job."""
        return volume.links.get(inode, 0) if (volume := self._by_device.get(device)) else 0

    def volume(self, fd: int) -> VolumeLog:
        """Return the log for a file or folder. The first call for a file system may wait for the balancer."""
        if (volume := self._by_mount.get(key := syscalls.mount_and_device(fd))) is None:
            folders = list(_folders_above(fd))
            top = folders[-1] if folders else b""
            volume = self._by_top.get(top) or VolumeLog(self._open(folders), self._spec.limit_bytes, self._register)
            volume.use_marks(*self._marks)
            self._by_mount[key] = self._by_device[key[1]] = self._by_top[top] = volume
        return volume

    def _open(self, folders: list[bytes]) -> LogFolder | None:
        """Put the log in the user's home folder, or else as far up as the user can write."""
        home = [self._user_folder] if folders and within(self._user_folder, (folders[-1].rstrip(b"/"),)) else []
        home = [one for one in home if _mount_of(one) == _mount_of(folders[-1])]
        cause = "the user can write to no folder there"
        for place in (one for one in (*home, *reversed(folders)) if os.access(one, os.W_OK | os.X_OK)):
            try:
                return self._open_in(folders[-1], place)
            except OSError as error:
                cause = explain(error)
        where = folders[0].decode(errors="replace") if folders else "a file whose path is unknown"
        self._register(None, f"No log could be kept for {where}: {cause}.")
        return None

    def _open_in(self, top: bytes, place: bytes) -> LogFolder:
        folder = LogFolder(log_folder.path_in(place, self._spec.name), create=True)
        if folder.is_registered:
            return folder
        chosen = self._register(ours := UndoFolder(top, folder.path, folder.id), None)
        if chosen == ours:
            folder.mark_registered()
        elif chosen and chosen.path != folder.path:
            folder.remove(but_taken=True)
            folder.close()
            return LogFolder(chosen.path)
        return folder


def _mount_of(path: bytes) -> tuple[int, int] | None:
    with suppress(OSError), syscalls.closing_fd(os.open(path, os.O_PATH)) as fd:
        return syscalls.mount_and_device(fd)
    return None


def _folders_above(fd: int) -> Iterator[bytes]:
    """Yield a file's folder, or a folder itself, and then those above it as far as they are on its file system."""
    path, mount = Path(os.fsdecode(path_of(fd))), None
    for folder in map(bytes, (path, *path.parents)) if path.is_absolute() else ():
        if os.path.isdir(folder) and not os.path.islink(folder):
            if _mount_of(folder) != (mount := mount or _mount_of(folder)):
                return
            yield folder
