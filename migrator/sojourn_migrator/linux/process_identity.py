"""Identifies a process safely, even after its PID has been used again."""

from sojourn.model.record import Record


class ProcessIdentity(Record, frozen=True):
    """A plain process that is being adopted. Its keeper has no pod, and lasts for that one move."""

    pid: int
    start_ticks: int  # with the PID, it names one process
    cgroup: str  # its own, where it returns if it stays
