"""Refuses an arm64 thread whose SVE or SME state CRIU would lose, and checks the vector lengths of a restored copy.

The state changes from one instruction to the next, so only a check of the stopped thread is sound. CRIU has stopped
every thread by then, and has not yet changed a register or made a call in one, so a refusal leaves the task unharmed.
native/vector_state.c reads the state. A signal frame is in the task's memory, and stays valid with the same lengths.
"""

import errno

from sojourn_migrator.linux import vector_lengths
from sojourn_migrator.linux.remote_syscalls import VectorState
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_OWN_LENGTH = "has an SVE or SME vector length other than the host's default, or hands its length on through exec"


class VectorRegisters(Supplement[tuple[int, int]]):
    """Saves the SVE and SME vector lengths in bytes, which all of the task's threads must share."""

    name = "vector-registers"

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it may be using the SVE or SME registers" if vector_lengths.default_bytes() else None

    async def save(self, task: StoppedTask) -> tuple[int, int] | None:
        if not vector_lengths.default_bytes():
            return None
        owners = task.threads | {pid: pid for pid in task.pids}  # This includes the shepherd.
        states = await task.tracer.vector_states(owners)
        for thread, state in states.items():
            if state.has_own_length:
                problem = f"{_OWN_LENGTH}, which CRIU does not restore. Start it with --pin."
                raise task.refusal(KERNEL_STATE, owners[thread], problem)
        for thread, state in states.items():
            if state.is_live:
                problem = "has data in the SVE or SME registers, which CRIU does not save"
                raise task.transient_refusal(owners[thread], problem)
        return _lengths(states[task.pids[0]])

    async def restore(self, task: StoppedTask, saved: tuple[int, int]) -> None:
        """Fail unless the copy has the same lengths. A length of 0 means that the program knows of no such unit."""
        (state,) = (await task.tracer.vector_states(task.pids[:1])).values()
        if any(old not in (0, new) for old, new in zip(saved, _lengths(state), strict=True)):
            raise OSError(errno.EINVAL, "the destination has another SVE or SME vector length")


def _lengths(state: VectorState) -> tuple[int, int]:
    return state.sve_bytes, state.sme_bytes
