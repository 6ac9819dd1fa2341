"""Identifies a process safely, even after its PID has been used again."""

from sojourn.model.record import Record


class ProcessIdentity(Record, frozen=True):
    """Identifies one process, such as a plain process that is being moved, and records its cgroup.

    A plain process was started outside Sojourn. Its keeper has no pod, and lasts only for that one move.
    """

    pid: int
    start_ticks: int  # The start time, which together with the PID identifies one process.
    cgroup: str  # The process's own cgroup, to which it returns if it stays on this host.
