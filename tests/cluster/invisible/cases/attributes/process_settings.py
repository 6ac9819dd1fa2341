"""The settings of a whole process stay, and so do its limits."""

import ctypes
import resource
from pathlib import Path

from case import disturbed, expect, libc

FILES = {"oom_score_adj": "321", "coredump_filter": "0x15"}
SET_DUMPABLE, SET_SUBREAPER, SET_THP_DISABLE, SET_MDWE, SET_MEMORY_MERGE = 4, 36, 41, 65, 67
ARCH_PRCTL, MEMBARRIER, TILE_DATA = 158, 324, 18


def call(function, *arguments):
    return function(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)))


def state():
    subreaper, permitted = ctypes.c_int(), ctypes.c_uint64()
    call(libc.prctl, 37, ctypes.addressof(subreaper))
    call(libc.syscall, ARCH_PRCTL, 0x1022, ctypes.addressof(permitted))
    return (
        {name: Path("/proc/self", name).read_text() for name in (*FILES, "limits")},
        {option: call(libc.prctl, option) for option in (3, 42, 66, 68)},
        (subreaper.value, permitted.value, call(libc.syscall, MEMBARRIER, 1 << 3)),
    )


for name, text in FILES.items():
    Path("/proc/self", name).write_text(text)
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
resource.setrlimit(resource.RLIMIT_CPU, (1000, 2000))
expect([call(libc.prctl, *words) for words in ((SET_DUMPABLE, 0), (SET_SUBREAPER, 1))], [0, 0])
# A kernel or a processor may lack these.
for words in ((SET_THP_DISABLE, 1), (SET_THP_DISABLE, 1, 2), (SET_MDWE, 3), (SET_MEMORY_MERGE, 1)):
    call(libc.prctl, *words)
call(libc.syscall, ARCH_PRCTL, 0x1023, TILE_DATA)
call(libc.syscall, MEMBARRIER, 1 << 4)
before = state()
disturbed()
expect(state(), before)
