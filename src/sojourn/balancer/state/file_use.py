"""Finds out whether a task mostly does I/O on its home's files, and remembers that while the task is at home."""

from collections import deque
from statistics import median_low
from typing import NamedTuple

from msgspec.structs import replace

from sojourn.model.homes import HomeTraffic
from sojourn.model.hosts import TaskSample
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.policy import FileUse

INTERVAL_SECONDS = 2.0  # the shortest time over which the traffic is measured
# The least share of its time that a task must wait for files. Only the wait for the home is measured, and the work of
# FUSE on the task's own host can take as long again.
MIN_WAITING = 0.25
# At home the I/O is direct, and shows only as CPU time in the kernel. Below this share, the task is computing.
KERNEL_SHARE = 0.05
FIRST_PATIENCE_SECONDS = 60.0
_WINDOW = 3  # the number of measurements whose median is used, so that one burst is ignored


class _Reading(NamedTuple):
    at: float
    task: TaskInfo


class FileUseTracker:
    """Turns a task's reports into the `FileUse` that the policy sees.

    A task that has come home keeps the figures that it had elsewhere, until it has only computed for some time. Its
    kernel time can understate what it would wait elsewhere, so that time doubles whenever the task comes home again.
    """

    def __init__(self) -> None:
        self.current: FileUse | None = None
        self._last: _Reading | None = None
        self._measured: deque[FileUse] = deque(maxlen=_WINDOW)
        self._kernel_shares: deque[float] = deque(maxlen=_WINDOW)
        self._did_io_at: float | None = None  # This is None while the task is away from its home.
        self._homecomings = 0

    def record_report(self, task: TaskInfo, now: float) -> None:
        """Measure the traffic since an earlier report of a task that is away from its home."""
        self._did_io_at, last, traffic = None, self._last, task.home_traffic
        # Time in which the task is frozen, or its home is silent, says nothing about what the task does.
        if task.state is not TaskState.RUNNING or task.holds or (traffic and traffic.silent_seconds is not None):
            self._last = None
            return
        if last and last.task.epoch == task.epoch and now - last.at < INTERVAL_SECONDS:
            return
        self._last = _Reading(now, task)
        if last is None or last.task.epoch != task.epoch:
            self._measured.clear()
            return
        self._measured.append(_between(last.task, task, now - last.at))
        if len(self._measured) == _WINDOW:
            median = sorted(self._measured, key=lambda use: use.waiting)[_WINDOW // 2]
            mostly_waits = median.waiting >= max(MIN_WAITING, median.cpu)
            self.current = replace(median, waited_seconds=self._measured[-1].waited_seconds) if mostly_waits else None

    def record_sample_at_home(self, sample: TaskSample, now: float) -> None:
        if self.current is None:
            return
        if self._did_io_at is None:
            self._did_io_at, self._homecomings = now, self._homecomings + 1
            self._kernel_shares.clear()
        # A task that sleeps has not shown that its work has changed.
        self._kernel_shares.append(sample.kernel_cpu / sample.cpu if sample.cpu else 1.0)
        if median_low(self._kernel_shares) >= KERNEL_SHARE:
            self._did_io_at = now
        elif now - self._did_io_at > FIRST_PATIENCE_SECONDS * 2 ** (self._homecomings - 1):
            self.current = None


def _between(earlier: TaskInfo, later: TaskInfo, seconds: float) -> FileUse:
    before, after = earlier.home_traffic or HomeTraffic(), later.home_traffic or HomeTraffic()

    def rate(first: float, second: float) -> float:
        return max(0.0, second - first) / seconds

    return FileUse(
        waiting=min(1.0, rate(before.busy_seconds, after.busy_seconds)),
        cpu=rate(earlier.cpu_seconds, later.cpu_seconds),
        requests_per_second=rate(before.requests, after.requests),
        bytes_per_second=rate(before.transferred_bytes, after.transferred_bytes),
        waited_seconds=after.busy_seconds,
    )
