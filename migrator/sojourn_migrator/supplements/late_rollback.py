"""Helps a supplement to roll back late, after CRIU was killed during the dump and the task has run on."""

from sojourn_migrator.linux import process_info
from sojourn_migrator.supplements.base import StoppedTask


def has_run_on(task: StoppedTask) -> bool:
    """Return whether the task has run since the dump. In every other rollback, a tracer keeps its processes stopped."""
    return not any(process_info.stat_fields(pid)[:1] == ["t"] for pid in task.pids)


def still_open(task: StoppedTask) -> set[tuple[int, int]]:
    """Return the PID and number of each descriptor whose link in /proc is the same as during the freeze."""
    return {(pid, fd) for pid, fd, target in task.descriptors if process_info.link_target(pid, f"fd/{fd}") == target}
