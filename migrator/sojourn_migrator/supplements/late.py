"""For supplements that also roll back late, when CRIU has been killed in the dump and the task has run on."""

from sojourn_migrator.linux import process_info
from sojourn_migrator.supplements.base import Stopped


def has_run_on(task: Stopped) -> bool:
    """In every other rollback, a tracer has stopped the task's processes."""
    return not any(process_info.stat_fields(pid)[:1] == ["t"] for pid in task.pids)


def still_open(task: Stopped) -> set[tuple[int, int]]:
    """The process and the number of each descriptor whose link in /proc is as it was in the freeze."""
    return {(pid, fd) for pid, fd, target in task.descriptors if process_info.link_target(pid, f"fd/{fd}") == target}
