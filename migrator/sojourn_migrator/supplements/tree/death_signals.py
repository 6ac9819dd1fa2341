"""Refuses a child that is to get a signal when the thread that forked it ends, unless that is the first thread.

CRIU makes every child in the first thread of its parent, and the kernel lets nobody hand a child to another thread.
Only the child itself can say whether it has asked for such a signal, so this is found out in the freeze.
"""

from sojourn.model.reasons import ReasonCode
from sojourn_migrator.linux import process_info
from sojourn_migrator.refusal import REMEDY_END
from sojourn_migrator.supplements.base import Stopped, Supplement

_PR_GET_PDEATHSIG = 2


class DeathSignals(Supplement[None]):
    name = "death-signal-checks"

    async def save(self, task: Stopped) -> None:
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
