"""Compares the tasks that a host reports with the balancer's records, to decide which of the two is out of date."""

from collections.abc import Mapping

from msgspec.structs import replace

from sojourn.messages.reports import Heartbeat
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.protocol import epochs


def _predates_restore(known: TaskInfo, told: TaskInfo, is_restoring: bool = False) -> bool:
    """Return whether a record is left from before the task's last restore, or before the one under way.

    Its epoch can still be the higher one, if its host raised that unseen before the host was forgotten.
    """
    return told.is_inactive and told.restores < known.restores + is_restoring and told.started_at == known.started_at


def may_follow(known: TaskInfo, told: TaskInfo, is_restoring: bool) -> bool:
    """Return whether a record that a host has reported may replace the known one.

    A task never changes its user, and each epoch belongs to one host. Heartbeats can arrive out of order, and a host
    reports an exit only once, so a late heartbeat must not undo an exit.
    """
    if told.uid != known.uid or told.epoch != known.epoch:
        return told.uid == known.uid and told.epoch > known.epoch and not _predates_restore(known, told, is_restoring)
    return known.host in (told.host, "") and (told.ended or known.state is not TaskState.EXITED)


def has_only_run(known: TaskInfo, told: TaskInfo) -> bool:
    """Return whether only the CPU time, memory and traffic of a running task have changed, which is the usual case."""
    ran = replace(known, cpu_seconds=told.cpu_seconds, memory_bytes=told.memory_bytes, home_traffic=told.home_traffic)
    ran = replace(ran, run_seconds=told.run_seconds, peak_memory_bytes=told.peak_memory_bytes)
    return ran == told and told.state is TaskState.RUNNING and not told.restarting


def fenced_copies(
    tasks: Mapping[str, TaskInfo], report: Heartbeat
) -> tuple[tuple[tuple[str, int], ...], tuple[tuple[str, int], ...]]:
    """Return the host's copies that must end, and those that must become checkpoints.

    Each copy is given as its task's id and the task's present epoch.
    """
    void, stale = list[tuple[str, int]](), list[tuple[str, int]]()
    for copy in report.tasks:
        known = tasks.get(copy.task)
        if known is None or known is copy or known.epoch < copy.epoch or copy.is_inactive:
            continue
        in_doubt = copy.state is TaskState.UNKNOWN
        if epochs.is_fenced(copy.epoch, known.epoch):
            kept = known.host == copy.host and known.epoch % epochs.STRIDE == 0 and not known.is_inactive
            (stale if kept else void).append((copy.task, known.epoch))
        elif in_doubt and known.host != copy.host and known.epoch > copy.epoch + (not known.is_inactive):
            # The task ran on the destination, and has moved on or stopped since.
            void.append((copy.task, known.epoch))
    return tuple(void), tuple(stale)


def superseded(tasks: Mapping[str, TaskInfo], report: Heartbeat) -> tuple[tuple[str, int], ...]:
    """Return the host's inactive tasks that have gone on elsewhere, each with an epoch above the host's."""
    pairs = ((tasks.get(told.task, told), told) for told in report.tasks if told.is_inactive)
    return tuple(
        (told.task, max(known.epoch, told.epoch + 1))
        for known, told in pairs
        if known.epoch > told.epoch or _predates_restore(known, told)
    )
