"""Finds out which wait a stopped thread will continue through `restart_syscall`, and when that wait ends.

The kernel keeps both facts where no tracer can read them. The threads are therefore let back into their waits in
several rounds, each with a different subset of the threads. A thread's timer is the one that /proc/timer_list shows in
exactly those rounds in which the thread is waiting.
"""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sojourn.system.libc import X86_64
from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.process.clocks import TaskClocks
from sojourn_migrator.supplements.process.timer_list import KernelTimer, armed_timers

RESTART_SYSCALL, ERESTART_RESTARTBLOCK = X86_64["restart_syscall"], -516
_ASLEEP_WITHIN_SECONDS = 5.0
_Observation = tuple[dict[int, str], dict[KernelTimer, int]]


@dataclass
class WaitProbe:
    """Lets stopped threads re-enter their waits for a moment, in order to observe them there."""

    task: StoppedTask
    # The threads whose waits have ended during a round. Their registers hold the results.
    ended: set[int] = field(default_factory=set)

    async def kernel_functions(self, threads: list[int]) -> dict[int, str]:
        """Return the name of the kernel function in which each thread sleeps."""
        return (await self._round(threads, list_timers=False))[0]

    async def deadlines(self, threads: list[int]) -> dict[int, int]:
        """Return each thread's deadline on the task's monotonic clock, unless its timer could not be identified."""
        asleep, first = await self._round(threads)
        if not (threads := list(asleep)):
            return {}
        now_ns = TaskClocks(threads[0]).now_ns()
        # The threads are numbered from 1, and a thread waits in round N if bit N of its number is set. The rounds in
        # which a timer is listed thus spell the number of its thread.
        numbers = dict.fromkeys(first.keys() - armed_timers(b"hrtimer_wakeup").keys(), 0)
        for bit in range(len(threads).bit_length()):
            _, listed = await self._round([thread for number, thread in enumerate(threads, 1) if number >> bit & 1])
            for timer in numbers.keys() & listed.keys():
                numbers[timer] |= 1 << bit
            # A timer that is missing from one list must not pass for another thread's, so the other threads get a round
            # too.
            if len(threads) > 1:
                _, rest = await self._round([thread for number, thread in enumerate(threads, 1) if ~number >> bit & 1])
                numbers = {timer: number for timer, number in numbers.items() if (timer in listed) != (timer in rest)}
        candidates = defaultdict(list)
        for timer, number in numbers.items():
            candidates[number].append(now_ns + first[timer])
        found = ((thread, candidates[number]) for number, thread in enumerate(threads, 1) if thread not in self.ended)
        return {thread: deadlines[0] for thread, deadlines in found if len(deadlines) == 1}

    async def _round(self, threads: list[int], *, list_timers: bool = True) -> _Observation:
        """Let the threads wait once. Return the kernel function of each that still waits, and the armed timers."""
        calls = [self.task.syscall(thread, RESTART_SYSCALL) for thread in threads if thread not in self.ended]
        results: dict[int, int] = {}
        async with self.task.tracer.inside_calls(calls, results):
            functions = {call.thread: await _function_of(call.thread) for call in calls}
            waiting = any(function is not None for function in functions.values())
            timers = armed_timers(b"hrtimer_wakeup") if list_timers and waiting else {}
        self.ended |= {thread for thread, result in results.items() if result != ERESTART_RESTARTBLOCK}
        return {thread: function or "" for thread, function in functions.items() if thread not in self.ended}, timers


async def _function_of(thread: int) -> str | None:
    """Return the kernel function in which a thread comes to sleep, None if its call ends, or "" on a timeout."""
    limit = time.monotonic() + _ASLEEP_WITHIN_SECONDS
    while time.monotonic() < limit:
        # This file is read first, because the read waits until the scheduler has taken a sleeping thread off its CPU.
        if not read(f"/proc/{thread}/syscall").startswith("running"):
            function, state = read(f"/proc/{thread}/wchan"), process_info.stat_fields(thread)[:1]
            if state == ["t"]:
                return None
            if state == ["S"] and function != "0":
                return function
        time.sleep(0.00005)  # The event loop's shortest sleep is twenty times as long.
        await asyncio.sleep(0)
    return ""
