"""Takes the keeper's page faults before a freeze, so that they do not lengthen it.

Each fork write-protects all of the keeper's memory, so the code of a dump or a restore would cause hundreds of faults.
The pages that the keeper still shares with its fork server are left alone, since copying them would treble its memory.
"""

import asyncio
import os
import re
from mmap import PAGESIZE

from sojourn.system.libc import libc
from sojourn.system.procfs import read

_EXEC_SECONDS = 0.01  # By then the child has executed another program, and shares no page with the keeper.
_POPULATE_WRITE = 23
# This matches the heap, Python's arenas and the data of libraries. A thread's stack is told by its guard area.
_WRITABLE = re.compile(r"^(\w+)-(\w+) rw-p (?!.*\[stack\])", re.MULTILINE)
_GUARD = re.compile(r"^\w+-(\w+) ---p ", re.MULTILINE)
# This is the top byte of an entry of /proc/self/pagemap, for an anonymous page that no other process has.
_OWN_PAGES, _ENTRY_BYTES = re.compile(rb"\x81+"), 8


def schedule() -> asyncio.TimerHandle:
    """Schedule the prefaulting. Call this after a fork, and cancel the result when the freeze begins."""
    return asyncio.get_running_loop().call_later(_EXEC_SECONDS, _prefault_own_memory)


def _prefault_own_memory() -> None:
    maps = read("/proc/self/maps")
    stacks = set(_GUARD.findall(maps))
    areas = [(int(start, 16), int(end, 16)) for start, end in _WRITABLE.findall(maps) if start not in stacks]
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, end in areas:
            entries = os.pread(
                pagemap.fileno(), (end - start) // PAGESIZE * _ENTRY_BYTES, start // PAGESIZE * _ENTRY_BYTES
            )
            for run in _OWN_PAGES.finditer(bytes(entry >> 56 for entry in memoryview(entries).cast("Q"))):
                libc.madvise(start + run.start() * PAGESIZE, len(run[0]) * PAGESIZE, _POPULATE_WRITE)
