"""Takes the keeper's page faults before a freeze, so that they do not lengthen it.

Each fork write-protects all of the keeper's memory, so the code of a dump or a restore would cause hundreds of faults.
"""

import asyncio
import re
from contextlib import suppress

from sojourn.system.libc import checked, libc
from sojourn.system.procfs import read

_EXEC_SECONDS = 0.01  # By then the child has executed another program, and shares no page with the keeper.
_POPULATE_WRITE = 23
# This matches the heap, Python's arenas and the data of libraries. A thread's stack is told by its guard area.
_WRITABLE = re.compile(r"^(\w+)-(\w+) rw-p (?!.*\[stack\])", re.MULTILINE)
_GUARD = re.compile(r"^\w+-(\w+) ---p ", re.MULTILINE)


def schedule() -> asyncio.TimerHandle:
    """Schedule the prefaulting. Call this after a fork, and cancel the result when the freeze begins."""
    return asyncio.get_running_loop().call_later(_EXEC_SECONDS, _prefault_own_memory)


def _prefault_own_memory() -> None:
    maps = read("/proc/self/maps")
    stacks = set(_GUARD.findall(maps))
    for start, end in _WRITABLE.findall(maps):
        if start not in stacks:
            with suppress(OSError):
                checked(libc.madvise(int(start, 16), int(end, 16) - int(start, 16), _POPULATE_WRITE), "madvise")
