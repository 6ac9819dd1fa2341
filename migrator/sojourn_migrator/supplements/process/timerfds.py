"""Carries the deadlines of timerfds.

CRIU saves only the time that is left. It restores an absolute timer up to a second off, and arms a timer that was not
armed.
"""

import ctypes
import fcntl
import re
import struct
import time
from collections.abc import Iterator

from msgspec import Struct

from sojourn.system.libc import checked, libc
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.process.clocks import SETTING_BYTES, TaskClocks, pack_setting, unpack_setting

_ABSOLUTE, _SET_TICKS = 1, 0x40085400
_FIELD = re.compile(r"^(clockid|ticks|settime flags): (\d+)", re.MULTILINE)
_MAX_READINGS, _PRECISION_NS = 5, 1_000_000


class Timerfd(Struct, frozen=True):
    """Records the setting and the unread ticks of one timerfd."""

    pid: int
    fd: int
    flags: int
    clock: int  # the clock that `deadline_ns` refers to
    deadline_ns: int | None
    interval_ns: int
    ticks: int  # the expirations that the task has not read


class Timerfds(Supplement[list[Timerfd]]):
    """Saves each timerfd's deadline, and counts the ticks that were missed during the freeze."""

    name = "timerfds"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a timerfd" if any(_timerfds(task)) else None

    async def save(self, task: StoppedTask) -> list[Timerfd] | None:
        return [_read(descriptor) for descriptor in _timerfds(task)] or None

    async def restore(self, task: StoppedTask, saved: list[Timerfd]) -> None:
        clocks = TaskClocks(saved[0].pid)
        for timer in saved:
            deadline_ns, ticks, now_ns = timer.deadline_ns, timer.ticks, clocks.now_ns(timer.clock)
            if deadline_ns is not None and deadline_ns <= now_ns:
                missed = 1 + (now_ns - deadline_ns) // timer.interval_ns if timer.interval_ns else 1
                ticks += missed
                deadline_ns = deadline_ns + missed * timer.interval_ns if timer.interval_ns else None
            # The kernel interprets an absolute time on the keeper's clock, not on the task's.
            zero_ns = clocks.offset_ns(timer.clock) if timer.flags & _ABSOLUTE else now_ns
            setting = pack_setting(timer.interval_ns, 0 if deadline_ns is None else deadline_ns - zero_ns)
            with syscalls.borrowed_fd(timer.pid, timer.fd) as fd:
                checked(libc.timerfd_settime(fd, timer.flags, setting, None), "timerfd")
                if ticks:
                    fcntl.ioctl(fd, _SET_TICKS, struct.pack("Q", ticks))


def _timerfds(task: TaskProcesses) -> Iterator[Descriptor]:
    return (descriptor for descriptor in task.descriptors if descriptor.target == b"anon_inode:[timerfd]")


def _fields(descriptor: Descriptor) -> tuple[int, int, int]:
    clock, ticks, flags = (value for _, value in _FIELD.findall(descriptor.fdinfo()))
    return int(clock), int(ticks), int(flags, 8)


def _read(descriptor: Descriptor) -> Timerfd:
    """Read a timerfd. The timer keeps running, so the read is repeated until its ticks and deadline are consistent."""
    clocks, setting = TaskClocks(descriptor.pid), ctypes.create_string_buffer(SETTING_BYTES)
    with syscalls.borrowed_fd(descriptor.pid, descriptor.fd) as fd:
        for _ in range(_MAX_READINGS):
            clock, earlier_ticks, flags = _fields(descriptor)
            # As in the kernel, a relative timer does not follow the wall clock.
            clock = time.CLOCK_MONOTONIC if clock == time.CLOCK_REALTIME and not flags & _ABSOLUTE else clock
            before_ns = clocks.now_ns(clock)
            # This call also brings the ticks of an unread periodic timer up to date.
            checked(libc.timerfd_gettime(fd, setting), "timerfd")
            after_ns, (interval_ns, left_ns) = clocks.now_ns(clock), unpack_setting(setting.raw)
            if (ticks := _fields(descriptor)[1]) == earlier_ticks and after_ns - before_ns < _PRECISION_NS:
                break
    return Timerfd(*descriptor[:2], flags, clock, after_ns + left_ns if left_ns else None, interval_ns, ticks)
