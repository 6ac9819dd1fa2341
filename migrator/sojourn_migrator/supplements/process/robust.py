"""Robust mutexes that a thread holds.

When a thread ends, the kernel marks those on its list "owner died", also in a file that the other copy has mapped. So
no copy that may yet be destroyed has the list: it is taken away before the dump, and given to the copy that goes on.
"""

import ctypes
import os
import struct
from contextlib import suppress

from sojourn.system.libc import syscall
from sojourn_migrator.supplements.base import Processes, Stopped, Supplement

_HEAD = struct.Struct("QqQ")  # the first mutex, an offset, and the mutex that is being taken or released


class RobustLists(Supplement[dict[int, int]]):
    name = "robust-mutexes"

    def look(self, task: Processes) -> str | None:
        return "it has a thread that holds a robust mutex" if _heads(task) else None

    async def save(self, task: Stopped) -> dict[int, int] | None:
        heads = _heads(task)
        await self.restore(task, dict.fromkeys(heads, 0))
        return heads or None

    async def restore(self, task: Stopped, saved: dict[int, int]) -> None:
        calls = (task.syscall(thread, "set_robust_list", head, _HEAD.size) for thread, head in saved.items())
        await task.tracer.calls(calls)

    roll_back = restore


def _heads(task: Processes) -> dict[int, int]:
    found = {}
    for thread in task.injectable_threads:
        head, size = ctypes.c_uint64(), ctypes.c_uint64()
        with suppress(OSError, OverflowError):  # the thread has ended, or has no list that the kernel could walk
            syscall("get_robust_list", thread, ctypes.addressof(head), ctypes.addressof(size))
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                first, _, pending = _HEAD.unpack(os.pread(memory.fileno(), _HEAD.size, head.value).ljust(_HEAD.size))
            if first != head.value or pending:
                found[thread] = head.value
    return found
