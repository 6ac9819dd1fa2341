"""Keeps SIGTRAP ignored. The code that CRIU runs in a process ends with a trap, which resets an ignored SIGTRAP."""

from signal import SIGTRAP

from sojourn_migrator.linux import process_info
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses

_ACTION_BYTES, _MASK_BYTES = 32, 8


class IgnoredSigtrap(Supplement[dict[int, bytes]]):
    """Saves the signal action of each process that ignores SIGTRAP, and sets it again after CRIU."""

    name = "ignored-sigtrap"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a process that ignores SIGTRAP" if _ignoring(task) else None

    async def save(self, task: StoppedTask) -> dict[int, bytes] | None:
        if not (actions := {pid: bytearray(_ACTION_BYTES) for pid in _ignoring(task)}):
            return None
        calls = (task.syscall(pid, "rt_sigaction", SIGTRAP, 0, action, _MASK_BYTES) for pid, action in actions.items())
        await task.tracer.require(calls, "the action for SIGTRAP")
        return {pid: bytes(action) for pid, action in actions.items()}

    async def restore(self, task: StoppedTask, saved: dict[int, bytes]) -> None:
        calls = (task.syscall(pid, "rt_sigaction", SIGTRAP, action, 0, _MASK_BYTES) for pid, action in saved.items())
        await task.tracer.require(calls, "the action for SIGTRAP")

    roll_back = restore


def _ignoring(task: TaskProcesses) -> list[int]:
    pids = [pid for pid in task.pids if process_info.has_signal(task.statuses.get(pid, {}), SIGTRAP, "SigIgn")]
    for pid in pids:
        task.require_x86(pid, "ignores SIGTRAP")
    return pids
