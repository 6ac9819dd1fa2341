"""Reads a task's clocks, and packs and unpacks the kernel's structures for times and timers."""

import struct
import time

from sojourn.system.procfs import read

NS = 10**9
_REALTIME_ALARM, _BOOTTIME_ALARM = 8, 9
_OFFSET_NAMES = {time.CLOCK_MONOTONIC: "monotonic", time.CLOCK_BOOTTIME: "boottime", _BOOTTIME_ALARM: "boottime"}
# An alarm clock can be read only on a host with a real-time clock, so its ordinary twin is read instead.
_PLAIN_CLOCKS = {_REALTIME_ALARM: time.CLOCK_REALTIME, _BOOTTIME_ALARM: time.CLOCK_BOOTTIME}
_TIME = struct.Struct("2q")
SETTING_BYTES = 2 * _TIME.size


def counts_cpu_time(clock: int) -> bool:
    return clock < 0 or clock in (time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID)


def _offsets_ns(pid: int | str) -> dict[str, int]:
    lines = map(str.split, read(f"/proc/{pid}/timens_offsets").splitlines())
    return {name: int(seconds) * NS + int(nanoseconds) for name, seconds, nanoseconds in lines}


class TaskClocks:
    """Reads the clocks as a process sees them. Its time namespace adds offsets to the monotonic and boot clocks."""

    def __init__(self, pid: int) -> None:
        self._task_offsets, self._own_offsets = _offsets_ns(pid), _offsets_ns("self")

    def offset_ns(self, clock: int) -> int:
        """Return how far the task's clock is ahead of the caller's."""
        name = _OFFSET_NAMES.get(clock, "")
        return self._task_offsets.get(name, 0) - self._own_offsets.get(name, 0)

    def now_ns(self, clock: int = time.CLOCK_MONOTONIC) -> int:
        return time.clock_gettime_ns(_PLAIN_CLOCKS.get(clock, clock)) + self.offset_ns(clock)


def timespec(time_ns: int) -> bytes:
    return _TIME.pack(*divmod(time_ns, NS))


def pack_setting(interval_ns: int, value_ns: int, unit_ns: int = 1) -> bytes:
    """Return an `itimerspec`, or with a unit of 1000 an `itimerval`. Times are rounded up."""
    return b"".join(_TIME.pack(*divmod(-(-part // unit_ns), NS // unit_ns)) for part in (interval_ns, value_ns))


def unpack_setting(data: bytes | bytearray, unit_ns: int = 1) -> tuple[int, int]:
    """Return a timer's interval and the time that it has left, in nanoseconds."""
    interval_ns, left_ns = (seconds * NS + fraction * unit_ns for seconds, fraction in _TIME.iter_unpack(data))
    return interval_ns, left_ns
