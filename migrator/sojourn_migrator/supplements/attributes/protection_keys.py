"""Carries the memory protection keys that a process has allocated, and each thread's rights to them."""

import errno

from sojourn.model.record import Record
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.supplements.attributes.setting_table import PROCESSOR_FLAGS
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_KEYS = range(1, 16)
# pkey_mprotect fails at this address with ENOMEM if the key is allocated, and with another error if it is not.
_NO_AREA = 1 << 62
_INITIAL_PKRU = 0x55555554  # the PKRU of a new program, which may use only key 0


class SavedKeys(Record, frozen=True):
    """Records the protection keys of one process."""

    allocated: list[int]
    rights: dict[int, int]  # the PKRU register of each thread


class ProtectionKeys(Supplement[dict[int, SavedKeys]]):
    """Allocates the same protection keys in the copy, and restores each thread's PKRU register."""

    name = "protection-keys"

    async def save(self, task: StoppedTask) -> dict[int, SavedKeys] | None:
        if "ospke" not in PROCESSOR_FLAGS:
            return None
        threads = task.injectable_threads
        firsts = await task.tracer.xsave_states([thread for thread, pid in threads.items() if thread == pid])
        # The kernel allocates the lowest free key, so all keys are tested only if the first two or the PKRU show one in
        # use.
        lowest = await task.tracer.calls(_test_call(pid, key) for pid in firsts for key in _KEYS[:2])
        saved = {}
        for index, (pid, first) in enumerate(firsts.items()):
            if first.pkru != _INITIAL_PKRU or -errno.ENOMEM in lowest[2 * index : 2 * index + 2]:
                results = await task.tracer.calls(_test_call(pid, key) for key in _KEYS)
                if allocated := [key for key, result in zip(_KEYS, results, strict=True) if result == -errno.ENOMEM]:
                    states = await task.tracer.xsave_states([thread for thread in threads if threads[thread] == pid])
                    saved[pid] = SavedKeys(allocated, {thread: state.pkru for thread, state in states.items()})
        # CRIU reads a process's memory through its first thread, which therefore needs the rights to every key.
        await task.tracer.set_pkru(dict.fromkeys(saved, 0))
        return saved or None

    async def roll_back(self, task: StoppedTask, saved: dict[int, SavedKeys]) -> None:
        await task.tracer.set_pkru({thread: pkru for keys in saved.values() for thread, pkru in keys.rights.items()})

    async def restore(self, task: StoppedTask, saved: dict[int, SavedKeys]) -> None:
        for pid, keys in saved.items():
            taken = await task.tracer.calls(Syscall(pid, pid, "pkey_alloc", (0, 0)) for _ in _KEYS)
            if not set(keys.allocated) <= set(taken):
                raise OSError(errno.ENOSPC, "the destination does not grant the same keys")
            spare = (key for key in taken if key > 0 and key not in keys.allocated)
            await task.tracer.require((Syscall(pid, pid, "pkey_free", (key,)) for key in spare), "pkey_free")
        await self.roll_back(task, saved)


def _test_call(pid: int, key: int) -> Syscall:
    return Syscall(pid, pid, "pkey_mprotect", (_NO_AREA, 1, 0, key))
