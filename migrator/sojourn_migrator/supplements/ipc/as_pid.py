"""Runs work under a chosen PID, because the kernel records in a SysV object which process last used it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from sojourn_migrator.linux.namespaces import next_pid
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.ipc import namespace

Step = tuple[int, Callable[[], object]]  # a PID, or 0 if any will do, and the work to run under it


async def run(task: StoppedTask, steps: Iterable[Step]) -> None:
    """Fork a child of the keeper with each PID, in the task's IPC namespace. If the PID is taken, another is used."""
    by_pid = defaultdict(list)
    for pid, work in steps:
        by_pid[pid].append(work)

    def child(works: list[Callable[[], object]]) -> None:
        with namespace.entered(task.pids[0]):
            for work in works:
                work()

    for pid, works in by_pid.items():
        with next_pid(pid):
            await task.children.evaluate(partial(child, works), type(None), "The restore of the task's SysV IPC")
