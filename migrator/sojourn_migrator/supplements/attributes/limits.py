"""Verifies a copy's resource limits and sets its OOM score. CRIU sets both, but ignores a failure."""

from pathlib import Path

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_NAME_COLUMNS = 26


class ProcessLimits(Record, frozen=True):
    """Records the resource limits and the OOM score adjustment of one process."""

    # The text of /proc/PID/limits. Without CAP_SYS_RESOURCE, nothing else shows the limits of another user's process.
    limits: str
    oom_score_adj: str


def _read_limits(pid: int) -> ProcessLimits:
    return ProcessLimits(read(f"/proc/{pid}/limits"), read(f"/proc/{pid}/oom_score_adj"))


def _by_name(limits: str) -> dict[str, list[str]]:
    """Return the soft and the hard value of each limit."""
    return {line[:_NAME_COLUMNS].rstrip(): line[_NAME_COLUMNS:].split()[:2] for line in limits.splitlines()}


class ResourceLimits(Supplement[dict[int, ProcessLimits]]):
    """Fails a restore in which the destination has not granted a process its resource limits."""

    name = "limits"

    async def save(self, task: StoppedTask) -> dict[int, ProcessLimits]:
        return {pid: _read_limits(pid) for pid in task.pids if pid != task.shepherd}

    def is_needed(self, saved: dict[int, ProcessLimits]) -> bool:
        return False

    async def restore(self, task: StoppedTask, saved: dict[int, ProcessLimits]) -> None:
        for pid, wanted in saved.items():
            if (actual := _read_limits(pid)) == wanted:
                continue
            granted = _by_name(actual.limits)
            for name, values in _by_name(wanted.limits).items():
                if granted.get(name, values) != values:
                    problem = f"has the hard limit “{name}” at {values[1]}, and the destination grants only"
                    raise SojournError(f"{task.describe(pid)} {problem} {granted[name][1]}. Choose another host")
            # CRIU does not write a 0, so the copy may have inherited the daemon's lower score.
            Path(f"/proc/{pid}/oom_score_adj").write_text(wanted.oom_score_adj)
