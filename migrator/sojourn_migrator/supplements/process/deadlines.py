"""Finds out which wait a stopped thread will go on with through `restart_syscall`, and when that wait ends.

The kernel keeps both where no tracer can read them. So the threads are let into their waits again, some at a time. A
thread's timer is the one that the kernel lists exactly in those rounds in which the thread is waiting.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sojourn.system.libc import X86_64
from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info
from sojourn_migrator.supplements.base import Stopped
from sojourn_migrator.supplements.process.clocks import Clocks
from sojourn_migrator.supplements.process.timer_list import Timer, armed

RESTART_SYSCALL, ERESTART_RESTARTBLOCK = X86_64["restart_syscall"], -516
_ASLEEP_WITHIN_SECONDS = 5.0


@dataclass
class Probe:
    task: Stopped
    ended: set[int] = field(default_factory=set)  # these threads' waits are over, and their registers have the results

    async def functions(self, threads: list[int]) -> dict[int, str]:
        """Return the function of the kernel in which each thread sleeps."""
        return (await self._round(threads, list_timers=False))[0]

    async def deadlines(self, threads: list[int]) -> dict[int, int]:
        """Return deadlines on the task's monotonic clock. A thread whose timer is in doubt is left out."""
        asleep, first = await self._round(threads)
        if not (threads := list(asleep)):
            return {}
        now_ns = Clocks(threads[0]).now_ns()
        numbers = dict.fromkeys(first.keys() - armed(b"hrtimer_wakeup").keys(), 0)
        for bit in range(len(threads).bit_length()):
            _, listed = await self._round([thread for number, thread in enumerate(threads, 1) if number >> bit & 1])
            for timer in numbers.keys() & listed.keys():
                numbers[timer] |= 1 << bit
            # A timer that is left out of one list must not pass for another thread's, so the rest get a round too.
            if len(threads) > 1:
                _, rest = await self._round([thread for number, thread in enumerate(threads, 1) if ~number >> bit & 1])
                numbers = {timer: number for timer, number in numbers.items() if (timer in listed) != (timer in rest)}
        candidates = defaultdict(list)
        for timer, number in numbers.items():
            candidates[number].append(now_ns + first[timer])
        found = ((thread, candidates[number]) for number, thread in enumerate(threads, 1) if thread not in self.ended)
        return {thread: deadlines[0] for thread, deadlines in found if len(deadlines) == 1}

    async def _round(self, threads: list[int], *, list_timers: bool = True) -> tuple[dict[int, str], dict[Timer, int]]:
        calls = [self.task.syscall(thread, RESTART_SYSCALL) for thread in threads if thread not in self.ended]
        results: dict[int, int] = {}
        async with self.task.tracer.inside_calls(calls, results):
            functions = {call.thread: await _function_of(call.thread) for call in calls}
            waiting = any(function is not None for function in functions.values())
            timers = armed(b"hrtimer_wakeup") if list_timers and waiting else {}
        self.ended |= {thread for thread, result in results.items() if result != ERESTART_RESTARTBLOCK}
        return {thread: function or "" for thread, function in functions.items() if thread not in self.ended}, timers


async def _function_of(thread: int) -> str | None:
    """Wait until the thread sleeps in its call. Return None if it has come to the end of the call instead."""
    limit = time.monotonic() + _ASLEEP_WITHIN_SECONDS
    while time.monotonic() < limit:
        # This file is read first, since that waits until the scheduler has really put a sleeping thread aside.
        if not read(f"/proc/{thread}/syscall").startswith("running"):
            function, state = read(f"/proc/{thread}/wchan"), process_info.stat_fields(thread)[:1]
            if state == ["t"]:
                return None
            if state == ["S"] and function != "0":
                return function
        time.sleep(0.00005)  # the event loop's shortest sleep is twenty times as long
        await asyncio.sleep(0)
    return ""
