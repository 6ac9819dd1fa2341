"""Carries the deadlines of timers that send signals: POSIX timers, and the timer of `alarm` and `setitimer`.

CRIU saves the time that is left, so a deadline would slip by the length of the freeze. CRIU also reads a process's
pending signals well before its timers, and loses a timer that expires in between. Timers on CPU time have neither
problem, and are left to CRIU.
"""

import re
import signal
import struct
from collections.abc import Iterator
from time import CLOCK_MONOTONIC, CLOCK_REALTIME

from msgspec import Struct

from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.process import clocks, timer_list
from sojourn_migrator.supplements.process.clocks import TaskClocks

_SI_KERNEL, _SI_TIMER = 0x80, -2
_TIMER = re.compile(r"ID: (\d+)\nsignal: (\d+)/.*\nnotify: \w+/\w+\.(\d+)\nClockID: (-?\d+)")
_MAX_TRIES, _PRECISION_NS = 5, 2_000_000


class SignalTimer(Struct):
    """Records the deadline, interval and signal of one timer."""

    pid: int
    id: int | None  # None for the timer of `alarm` and `setitimer`
    signal: int
    receiver: int  # the process or the thread that gets the signal
    clock: int  # the clock that `deadline_ns` refers to
    absolute: bool = False
    deadline_ns: int | None = None
    interval_ns: int = 0
    was_pending: bool = False  # whether its signal was pending when the timer was read

    @property
    def unit_ns(self) -> int:
        return 1000 if self.id is None else 1


class SignalTimers(Supplement[list[SignalTimer]]):
    """Saves the deadline of each armed timer, and arms the timer for the same deadline in the copy."""

    name = "timers"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a POSIX timer" if any(timer.id is not None for timer in _timers(task)) else None

    async def save(self, task: StoppedTask) -> list[SignalTimer] | None:
        timers = list(_timers(task))
        settings = await _settings(task, timers)
        if not (armed := [timer for timer, (_, left_ns) in zip(timers, settings, strict=True) if left_ns]):
            return None
        task_clocks = TaskClocks(armed[0].pid)
        for timer in armed:
            await _measure(task, timer, task_clocks)
        _find_relative(armed, task_clocks)
        return armed

    def patch(self, task: StoppedTask, saved: list[SignalTimer]) -> None:
        """Advance each timer whose signal CRIU has saved meanwhile, so that the copy does not get the signal twice."""
        for timer in saved:
            if timer.deadline_ns is None or timer.was_pending:
                continue
            sender = (_SI_KERNEL, 0, 0) if timer.id is None else (_SI_TIMER, 0, timer.id)
            start_of_siginfo = struct.pack("5i", timer.signal, 0, *sender)
            if start_of_siginfo in (task.images / f"core-{timer.receiver}.img").read_bytes():
                timer.deadline_ns = timer.deadline_ns + timer.interval_ns if timer.interval_ns else None

    async def restore(self, task: StoppedTask, saved: list[SignalTimer]) -> None:
        task_clocks = TaskClocks(saved[0].pid)
        for timer in saved:
            # A relative timer is late by the time that the call took, so a slow call is repeated.
            for _ in range(_MAX_TRIES if timer.deadline_ns else 0):
                began_ns = task_clocks.now_ns()
                await task.tracer.calls([_arm_call(timer, timer.deadline_ns or 0, task_clocks)])
                if timer.absolute or task_clocks.now_ns() - began_ns < _PRECISION_NS:
                    break


def _timers(task: TaskProcesses) -> Iterator[SignalTimer]:
    for pid in set(task.injectable_threads.values()):
        yield SignalTimer(pid, None, signal.SIGALRM, pid, CLOCK_MONOTONIC)
        for number, signal_number, receiver, clock in _TIMER.findall(read(f"/proc/{pid}/timers")):
            if not clocks.counts_cpu_time(int(clock)):
                yield SignalTimer(pid, int(number), int(signal_number), int(receiver), int(clock), absolute=True)


async def _settings(task: StoppedTask, timers: list[SignalTimer]) -> list[tuple[int, int]]:
    buffers = [bytearray(clocks.SETTING_BYTES) for _ in timers]
    await task.tracer.calls(
        Syscall(timer.pid, timer.pid, "getitimer" if timer.id is None else "timer_gettime", (timer.id or 0, buffer))
        for timer, buffer in zip(timers, buffers, strict=True)
    )
    return [clocks.unpack_setting(buffer, timer.unit_ns) for timer, buffer in zip(timers, buffers, strict=True)]


def _is_pending(timer: SignalTimer) -> bool:
    status = process_info.status_fields(timer.receiver)
    return 0 < timer.signal <= signal.SIGRTMAX and process_info.has_signal(status, timer.signal, "SigPnd", "ShdPnd")


async def _measure(task: StoppedTask, timer: SignalTimer, task_clocks: TaskClocks) -> None:
    """Set a timer's deadline. A reading is never early, but is late by the time it took, so a slow one is repeated."""
    for _ in range(_MAX_TRIES):
        timer.was_pending, before_ns = _is_pending(timer), task_clocks.now_ns(timer.clock)
        ((timer.interval_ns, left_ns),) = await _settings(task, [timer])
        after_ns = task_clocks.now_ns(timer.clock)
        timer.deadline_ns = after_ns + left_ns + timer.unit_ns if left_ns else None
        if after_ns - before_ns < _PRECISION_NS and _is_pending(timer) == timer.was_pending:
            return


def _find_relative(timers: list[SignalTimer], task_clocks: TaskClocks) -> None:
    """Move the relative timers on the wall clock, such as that of `timeout`, to the monotonic clock.

    The kernel counts such a timer in monotonic time, and only /proc/timer_list shows which timers those are.
    """
    unknown = [timer for timer in timers if timer.clock == CLOCK_REALTIME]
    for _ in range(_MAX_TRIES):
        if not unknown:
            return
        listed = timer_list.armed_timers(b"posix_timer_fn")
        wall_ns, monotonic_ns = task_clocks.now_ns(CLOCK_REALTIME), task_clocks.now_ns()
        for timer in list(unknown):
            left_ns = (timer.deadline_ns or 0) - wall_ns
            errors = sorted((abs(ns - left_ns), entry.base) for entry, ns in listed.items())
            if errors and errors[0][0] < 10 * _PRECISION_NS:
                unknown.remove(timer)
                if errors[0][1] == timer_list.MONOTONIC_BASE:
                    timer.clock, timer.absolute, timer.deadline_ns = CLOCK_MONOTONIC, False, monotonic_ns + left_ns


def _arm_call(timer: SignalTimer, deadline_ns: int, task_clocks: TaskClocks) -> Syscall:
    value_ns = deadline_ns if timer.absolute else max(deadline_ns - task_clocks.now_ns(), 1)
    setting = clocks.pack_setting(timer.interval_ns, value_ns, timer.unit_ns)
    if timer.id is None:
        return Syscall(timer.pid, timer.pid, "setitimer", (0, setting, 0))
    return Syscall(timer.pid, timer.pid, "timer_settime", (timer.id, timer.absolute, setting, 0))
