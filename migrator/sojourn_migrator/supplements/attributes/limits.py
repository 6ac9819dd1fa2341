"""Makes sure of the limits and the OOM score of a copy. CRIU sets them, but ignores a failure."""

from pathlib import Path

from sojourn.cgroups import read
from sojourn.errors import SojournError
from sojourn.model import Record
from sojourn_migrator.supplements.base import Stopped, Supplement

_NAME_COLUMNS = 26


class OfProcess(Record, frozen=True):
    limits: dict[str, tuple[str, str]]  # the soft and the hard one, as /proc names and shows them
    oom_score_adj: int


def limits_of(pid: int) -> dict[str, tuple[str, str]]:
    """Without CAP_SYS_RESOURCE, only /proc tells the limits of another user's process."""
    rows = (
        (line[:_NAME_COLUMNS], line[_NAME_COLUMNS:].split()) for line in read(f"/proc/{pid}/limits").splitlines()[1:]
    )
    return {name.rstrip(): (values[0], values[1]) for name, values in rows}


def _of(pid: int) -> OfProcess:
    return OfProcess(limits_of(pid), int(read(f"/proc/{pid}/oom_score_adj") or 0))


class Limits(Supplement[dict[int, OfProcess]]):
    name = "limits"
    saved_as = dict[int, OfProcess]

    async def save(self, task: Stopped) -> dict[int, OfProcess]:
        return {pid: _of(pid) for pid in task.pids if pid != task.shepherd}

    def is_needed(self, saved: dict[int, OfProcess]) -> bool:
        return False

    async def restore(self, task: Stopped, saved: dict[int, OfProcess]) -> None:
        for pid, wanted in saved.items():
            if (found := _of(pid)) == wanted:
                continue
            for name, (soft, hard) in wanted.limits.items():
                if found.limits.get(name, (soft, hard)) != (soft, hard):
                    problem = f"{task.holder(pid)} has the limit “{name}” at {hard}, and the destination grants only"
                    raise SojournError(f"{problem} {found.limits[name][1]}. Raise that, or choose another host")
            # CRIU does not write a 0, so the copy may have kept the daemon's shield against the OOM killer.
            Path(f"/proc/{pid}/oom_score_adj").write_text(str(wanted.oom_score_adj))
