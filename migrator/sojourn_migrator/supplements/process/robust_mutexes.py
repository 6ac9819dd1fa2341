"""Carries the robust mutexes that a thread holds.

When a thread ends, the kernel marks each mutex on its robust list as "owner died", even in a file that the other copy
of the task has mapped. A copy that may still be destroyed must therefore have no list. The list is removed before the
dump, and is given to the copy that resumes.
"""

import ctypes
import os
import struct
from contextlib import suppress

from sojourn.system.libc import syscall
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses

# `robust_list_head`: the first mutex, an offset, and the mutex that is being taken or released.
_HEAD = struct.Struct("QqQ")


class RobustLists(Supplement[dict[int, int]]):
    """Saves the address of the robust list of each thread that holds a robust mutex."""

    name = "robust-mutexes"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a thread that holds a robust mutex" if _heads(task) else None

    async def save(self, task: StoppedTask) -> dict[int, int] | None:
        heads = _heads(task)
        await self.restore(task, dict.fromkeys(heads, 0))
        return heads or None

    async def restore(self, task: StoppedTask, saved: dict[int, int]) -> None:
        calls = (task.syscall(thread, "set_robust_list", head, _HEAD.size) for thread, head in saved.items())
        await task.tracer.calls(calls)

    roll_back = restore


def _heads(task: TaskProcesses) -> dict[int, int]:
    heads = {}
    for thread in task.injectable_threads:
        head, size = ctypes.c_uint64(), ctypes.c_uint64()
        # The thread has ended, or has no list that the kernel could walk.
        with suppress(OSError, OverflowError):
            syscall("get_robust_list", thread, ctypes.addressof(head), ctypes.addressof(size))
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                first, _, pending = _HEAD.unpack(os.pread(memory.fileno(), _HEAD.size, head.value).ljust(_HEAD.size))
            if first != head.value or pending:
                heads[thread] = head.value
    return heads
