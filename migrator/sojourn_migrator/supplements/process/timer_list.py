"""Reads the kernel's list of armed timers, the only place that shows when a thread's wait will end.

The list does not say whose a timer is. It is not a snapshot either: a timer may be left out while others expire.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(rb" clock (\d+):\n|>, (\w+)[^\n]*\n # expires at (\d+)-\d+ nsecs \[in (-?\d+) ")
_BASES = 4  # monotonic, wall clock, boot time and TAI. They repeat for timers that run in a soft interrupt.
MONOTONIC_BASE = 0


class Timer(NamedTuple):
    """A wait's timer lies on the kernel's stack, at a random place each time, so its address does not identify it."""

    base: int
    expiry_ns: int  # on the clock of its base, outside any time namespace
    ordinal: int  # among the timers with that expiry, which is one and the same for all endless sleeps on a host


def armed(function: bytes) -> dict[Timer, int]:
    """Return the timers that will call this function of the kernel, with the nanoseconds that each has left."""
    found, seen, base = {}, Counter[tuple[int, int]](), 0
    for clock, called, expiry_ns, left_ns in _LINE.findall(Path("/proc/timer_list").read_bytes()):
        if clock:
            base = int(clock) % _BASES
        elif called == function:
            moment = base, int(expiry_ns)
            found[Timer(*moment, seen[moment])] = int(left_ns)
            seen[moment] += 1
    return found
