"""Lets only one restore of a task go ahead at a time, and decides when that restore's claim has ended.

This module has no clock: the caller passes `now`.
"""

from collections.abc import Container, Iterable, Iterator, Mapping

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.tasks import TaskInfo


class RestoreClaims(Mapping[str, RestoreClaim]):
    """Holds the claims of the restores under way, by task. The registry owns `tasks`, and keeps it up to date."""

    def __init__(self, tasks: Mapping[str, TaskInfo], claims: Iterable[RestoreClaim], missing_seconds: float) -> None:
        self._tasks, self._claims = tasks, {claim.task: claim for claim in claims}
        self._missing_seconds = missing_seconds  # how long a destination's heartbeats may leave a claimed task out
        self._missing_since: dict[str, float] = {}  # by move

    def __getitem__(self, task_id: str) -> RestoreClaim:
        return self._claims[task_id]

    def __contains__(self, task_id: object) -> bool:
        # The inherited method raises and catches KeyError, which is slow for a test that each queued task gets.
        return task_id in self._claims

    def __iter__(self) -> Iterator[str]:
        return iter(self._claims)

    def __len__(self) -> int:
        return len(self._claims)

    def grant(self, claim: RestoreClaim, gone: Container[str] = ()) -> None:
        """Grant an inactive task's next epoch to one restore, and refuse it to every other."""
        if claim.destination in gone:  # The source of the restore does not have the new roster yet.
            raise SojournError(f"{claim.destination} was forgotten.", ErrorKind.REFUSED)
        task = self._tasks.get(claim.task)
        is_taken = self._claims.get(claim.task, claim) != claim
        if is_taken or task is None or not task.is_inactive or task.epoch != claim.epoch:
            raise SojournError(f"Another restore of {claim.task} came first.", ErrorKind.REFUSED)
        self._claims[claim.task] = claim

    def revoke(self, task_id: str) -> bool:
        """Drop the claim on a task that the balancer has given up, and return whether there was one."""
        return self._claims.pop(task_id, None) is not None

    def settle(self, host: str, report: Heartbeat, now: float) -> bool:
        """Drop the claims that are over, and return whether there were any.

        A claim ends with its restore, or once its destination has kept reporting that no such task is arriving.
        """
        before, finished = len(self._claims), {move.move for move in report.moves}
        for claim in list(self._claims.values()):
            task = self._tasks.get(claim.task)
            can_tell = host == claim.destination and report.complete
            if host == claim.destination and claim.task in report.reserved:
                self._missing_since.pop(claim.move, None)
            elif can_tell:
                self._missing_since.setdefault(claim.move, now)
            missing_seconds = now - self._missing_since.get(claim.move, now)
            missing = can_tell and missing_seconds > self._missing_seconds
            if missing or claim.move in finished or task is None or task.epoch > claim.epoch:
                del self._claims[claim.task]
                self._missing_since.pop(claim.move, None)
        return len(self._claims) < before
