"""Refuses a child that has a parent-death signal and was not forked by the first thread of its parent.

The signal is sent when the thread that forked the child ends. CRIU forks every child from its parent's first thread,
and the kernel cannot hand a child to another thread. Only the child itself can read its parent-death signal, so the
check is made during the freeze.
"""

from sojourn.model.reasons import ReasonCode
from sojourn_migrator.linux import process_info
from sojourn_migrator.refusal import REMEDY_END
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_PR_GET_PDEATHSIG = 2


class DeathSignalCheck(Supplement[None]):
    """Checks for parent-death signals that a restore would tie to the wrong thread, and saves no state."""

    name = "death-signal-checks"

    async def save(self, task: StoppedTask) -> None:
        later_threads = ((thread, pid) for thread, pid in task.injectable_threads.items() if thread != pid)
        children = {child for thread, pid in later_threads for child in process_info.children_of_thread(pid, thread)}
        signals = {thread: bytearray(4) for thread, pid in task.threads.items() if pid in children}
        calls = (task.syscall(thread, "prctl", _PR_GET_PDEATHSIG, data) for thread, data in signals.items())
        await task.tracer.require(calls, "PR_GET_PDEATHSIG")
        for thread, data in signals.items():
            if any(data):
                problem = "is to get a signal when the thread that forked it ends (PR_SET_PDEATHSIG)."
                cause = "Only a child of a process's first thread can be restored with that."
                raise task.refusal(ReasonCode.FAMILY, task.threads[thread], f"{problem} {cause} {REMEDY_END}")
