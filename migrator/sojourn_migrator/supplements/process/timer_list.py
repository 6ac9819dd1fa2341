"""Reads the kernel's list of armed timers, the only place that shows when a thread's wait will end.

The list does not say whose a timer is. It is not a snapshot either: a timer may be left out while others expire.
"""

import re
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(rb" clock (\d+):\n|>, (\w+)[^\n]*\n # expires at (\d+)-\d+ nsecs \[in (-?\d+) ")
_BASES = 4  # monotonic, wall clock, boot time and TAI. They repeat for timers that run in a soft interrupt.
MONOTONIC_BASE, REALTIME_BASE = 0, 1


class Timer(NamedTuple):
    """A wait's timer lies on the kernel's stack, at a random place each time, so its address does not identify it."""

    base: int
    expiry_ns: int  # on the clock of its base, outside any time namespace


def armed(function: bytes) -> dict[Timer, int]:
    """Return the timers that will call this function of the kernel, with the nanoseconds that each has left."""
    found, base = {}, 0
    for clock, called, expiry_ns, left_ns in _LINE.findall(Path("/proc/timer_list").read_bytes()):
        if clock:
            base = int(clock) % _BASES
        elif called == function:
            found[Timer(base, int(expiry_ns))] = int(left_ns)
    return found
