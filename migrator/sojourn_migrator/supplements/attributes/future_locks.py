"""Carries `mlockall(MCL_FUTURE)`, which shows only in the areas that a process maps next."""

import errno
import mmap

from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.attributes import calls
from sojourn_migrator.supplements.base import UNCARRIED, Stopped, Supplement

_MS_INVALIDATE, _MCL_FUTURE, _MCL_ONFAULT = 2, 2, 4


class FutureLocks(Supplement[dict[int, int]]):
    """It saves the flags of `mlockall` for each process."""

    name = "future-locks"
    saved_as = dict[int, int]

    async def save(self, task: Stopped) -> dict[int, int] | None:
        pids = [thread for thread, pid in calls.reachable(task).items() if thread == pid]
        # The tracer maps a new area for the data of a call, and this call fails on a locked area.
        results = await task.tracer.calls(Syscall(pid, pid, "msync", (b"\0", 1, _MS_INVALIDATE)) for pid in pids)
        locking = [pid for pid, result in zip(pids, results, strict=True) if result == -errno.EBUSY]
        return {pid: _MCL_FUTURE | _MCL_ONFAULT * await _waits_for_faults(task, pid) for pid in locking} or None

    async def restore(self, task: Stopped, saved: dict[int, int]) -> None:
        await task.tracer.require((Syscall(pid, pid, "mlockall", (flags,)) for pid, flags in saved.items()), "mlockall")


async def _waits_for_faults(task: Stopped, pid: int) -> bool:
    flags, present = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, bytearray(1)
    if (address := await task.tracer.call(pid, "mmap", 0, 1, mmap.PROT_READ, flags, -1, 0)) < 0:
        raise task.refusal(
            UNCARRIED, pid, "has locked all the memory that it may. Raise its limit, or try again later."
        )
    await task.tracer.calls(
        [Syscall(pid, pid, "mincore", (address, 1, present)), Syscall(pid, pid, "munmap", (address, 1))]
    )
    return not present[0] & 1
