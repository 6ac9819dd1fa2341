"""Keeps a POSIX timer on the CPU clock of the thread that created it.

The kernel shows such a timer only as being on "the calling thread's clock", and CRIU creates every timer in the first
thread.
"""

import re
import struct

from sojourn.system.procfs import read
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_ON_OWN_CLOCK = re.compile(r"^ID: (\d+)\n.*\nnotify: \w+/\w+\.(\d+)\nClockID: -2$", re.MULTILINE)
_SETTING = struct.Struct("4q")
_SCHEDULED_TIME_OF_THREAD = 6
_FAR_SECONDS = 1 << 30


class CpuTimers(Supplement[dict[int, dict[int, int]]]):
    """Saves the thread that owns each such timer, by PID and timer id, and writes its clock into CRIU's image."""

    name = "cpu-timers"

    async def save(self, task: StoppedTask) -> dict[int, dict[int, int]] | None:
        saved: dict[int, dict[int, int]] = {}
        for pid in {pid for thread, pid in task.threads.items() if thread != pid}:
            for timer, notified in _ON_OWN_CLOCK.findall(read(f"/proc/{pid}/timers")):
                threads = [thread for thread, process in task.injectable_threads.items() if process == pid]
                # The signalled thread is tried first, because a profiler makes each thread signal itself.
                threads.sort(key=lambda thread: thread != int(notified))
                if owner := await _owner(task, threads, int(timer)):
                    saved.setdefault(pid, {})[int(timer)] = owner
        return saved or None

    def patch(self, task: StoppedTask, saved: dict[int, dict[int, int]]) -> None:
        core_entry = task.criu.module("images.core_pb2").core_entry
        for pid, owners in saved.items():
            with criu_images.edited_entries(task, f"core-{pid}.img", core_entry) as (core,):
                for timer in core.tc.timers.posix:
                    if timer.it_id in owners:
                        timer.clock_id = (~owners[timer.it_id] << 3 | _SCHEDULED_TIME_OF_THREAD) & 0xFFFFFFFF

    def is_needed(self, saved: dict[int, dict[int, int]]) -> bool:
        return False  # After `patch`, CRIU's own images have all of this state.


async def _owner(task: StoppedTask, threads: list[int], timer: int) -> int | None:
    """Return the thread on whose clock a timer runs, or None if it is none of `threads`.

    A stopped thread uses CPU time only to make calls, so the timer runs down only between two calls of its owner. A
    timer that is not armed is armed for the test.
    """
    if not threads:
        return None
    setting = bytearray(_SETTING.size)
    await task.tracer.calls([task.syscall(threads[0], "timer_gettime", timer, setting)])
    if is_idle := not any(_SETTING.unpack(setting)[2:]):
        far_future = _SETTING.pack(0, 0, _FAR_SECONDS, 0)
        await task.tracer.calls([task.syscall(threads[0], "timer_settime", timer, 0, far_future, 0)])
    try:
        for thread in threads:
            before, after = bytearray(_SETTING.size), bytearray(_SETTING.size)
            await task.tracer.calls(task.syscall(thread, "timer_gettime", timer, data) for data in (before, after))
            if before != after:
                return thread
        return None
    finally:
        if is_idle:
            await task.tracer.calls([task.syscall(threads[0], "timer_settime", timer, 0, bytes(setting), 0)])
