"""What the supplements of this folder need in order to make system calls in a task, or about it from outside."""

from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.supplements.base import UNCARRIED, Processes, Stopped


def reachable(task: Stopped) -> dict[int, int]:
    """Return the process of each thread in which calls can be made. On x86-64 any other thread has been refused."""
    return task.threads if remote_syscalls.SUPPORTED else {}


def require_x86(task: Processes, pid: int, predicate: str) -> None:
    """Refuse a process that has what the predicate says, unless calls can be made in it."""
    if not remote_syscalls.SUPPORTED:
        problem = f"{predicate}, which Sojourn can carry only on x86-64."
        raise task.refusal(UNCARRIED, pid, f"{problem} The task can move once that has ended.")
