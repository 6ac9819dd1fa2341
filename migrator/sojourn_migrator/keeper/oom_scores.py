"""Makes a guest's processes the first victims of the kernel's OOM killer, and remembers their own scores."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sojourn.system.procfs import read
from sojourn_migrator.linux import privileges, process_info

# This is one below the highest adjustment, so that it differs from the 1000 that a program sets for itself.
GUEST_SCORE = 999
_KEEPER_SCORE = -900


def set_score(pid: int | str, score: int) -> None:
    """Set a process's `oom_score_adj`. With CAP_SYS_RESOURCE, that would also become the lowest that it may set."""
    with suppress(OSError), privileges.without_capability(privileges.CAP_SYS_RESOURCE):  # The process may have ended.
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))


def protect_keeper() -> None:
    """Keep the OOM killer from this process, whose death would lose the task. The task must not inherit this."""
    with suppress(PermissionError):  # A container may withhold CAP_SYS_RESOURCE.
        Path("/proc/self/oom_score_adj").write_text(str(_KEEPER_SCORE))


def _scores(pids: Iterable[int]) -> dict[int, int]:
    return {pid: int(text) for pid in pids if (text := read(f"/proc/{pid}/oom_score_adj"))}


class OomScores:
    """Raises the scores of a task's processes, and puts them back. A process's own score is 0 unless it set another."""

    def __init__(self) -> None:
        self._own: dict[int, int] = {}  # the scores other than 0 that have been overridden

    def raise_defaults(self, pids: Iterable[int]) -> None:
        """Raise the score of each process that has not set its own. Children inherit the raised score."""
        for pid, score in _scores(pids).items():
            if score == 0:
                set_score(pid, GUEST_SCORE)

    def raise_all(self, pids: Iterable[int]) -> None:
        scores = _scores(pids)
        self._own = {pid: score for pid, score in self._own.items() if pid in scores}
        for pid, score in scores.items():
            if score < GUEST_SCORE:
                self._own[pid] = score
                set_score(pid, GUEST_SCORE)

    def put_back(self, pids: Iterable[int], default: int) -> None:
        """Undo the raising. A process that has no score of its own, or from an ancestor, gets `default`."""
        if self._own or default != GUEST_SCORE:
            for pid, score in _scores(pids).items():
                if score == GUEST_SCORE and (own := self._own_score(pid) or default) != score:
                    set_score(pid, own)
            self._own = {}

    def _own_score(self, pid: int) -> int:
        while self._own and pid > 1 and pid not in self._own:
            pid = int((process_info.stat_fields(pid) or ["", "0"])[1])
        return self._own.get(pid, 0)
