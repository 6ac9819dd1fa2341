"""Carries `mlockall(MCL_FUTURE)`, which is visible only in the memory areas that a process maps afterwards."""

import errno
import mmap

from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement

_MS_INVALIDATE, _MCL_FUTURE, _MCL_ONFAULT = 2, 2, 4


class FutureLocks(Supplement[dict[int, int]]):
    """Saves the flags of `mlockall` for each process that locks its future mappings."""

    name = "future-locks"

    async def save(self, task: StoppedTask) -> dict[int, int] | None:
        pids = [thread for thread, pid in task.injectable_threads.items() if thread == pid]
        # The tracer maps a new area for the data of a call, and this msync fails if that area is locked.
        results = await task.tracer.calls(task.syscall(pid, "msync", b"\0", 1, _MS_INVALIDATE) for pid in pids)
        locking = [pid for pid, result in zip(pids, results, strict=True) if result == -errno.EBUSY]
        return {pid: _MCL_FUTURE | _MCL_ONFAULT * await _locks_on_fault(task, pid) for pid in locking} or None

    async def restore(self, task: StoppedTask, saved: dict[int, int]) -> None:
        await task.tracer.require((task.syscall(pid, "mlockall", flags) for pid, flags in saved.items()), "mlockall")


async def _locks_on_fault(task: StoppedTask, pid: int) -> bool:
    """Return whether the process has set MCL_ONFAULT, with which a newly mapped page is not yet present."""
    flags, present = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, bytearray(1)
    if (page := await task.tracer.call(pid, "mmap", 0, 1, mmap.PROT_READ, flags, -1, 0)) < 0:
        problem = "has locked as much memory as its limit allows."
        raise task.refusal(KERNEL_STATE, pid, f"{problem} Raise its limit, or try again later.")
    await task.tracer.calls([task.syscall(pid, "mincore", page, 1, present), task.syscall(pid, "munmap", page, 1)])
    return not present[0] & 1
