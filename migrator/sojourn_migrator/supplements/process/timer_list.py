"""Reads /proc/timer_list, the only place that shows when a thread's wait will end.

The list does not say which thread a timer belongs to. It is not a snapshot either: a timer may be left out while others
expire.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(rb" clock (\d+):\n|>, (\w+)[^\n]*\n # expires at (\d+)-\d+ nsecs \[in (-?\d+) ")
# The bases are monotonic time, the wall clock, boot time and TAI. They repeat for timers that run in a soft interrupt.
_BASES = 4
MONOTONIC_BASE = 0


class KernelTimer(NamedTuple):
    """Identifies a timer in the list by its expiry.

    The address would not do, because a wait's timer lies on the kernel's stack, at a random place each time.
    """

    base: int
    expiry_ns: int  # on the clock of its base, outside any time namespace
    # Its position among the timers with the same expiry. All endless sleeps on a host have the same expiry.
    ordinal: int


def armed_timers(function: bytes) -> dict[KernelTimer, int]:
    """Return the timers that will call this function of the kernel, with the nanoseconds that each has left."""
    timers, seen, base = {}, Counter[tuple[int, int]](), 0
    for clock, callback, expiry_ns, left_ns in _LINE.findall(Path("/proc/timer_list").read_bytes()):
        if clock:
            base = int(clock) % _BASES
        elif callback == function:
            moment = base, int(expiry_ns)
            timers[KernelTimer(*moment, seen[moment])] = int(left_ns)
            seen[moment] += 1
    return timers
