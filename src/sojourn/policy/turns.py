"""The rules by which a batch job may take cores from another. They use what jobs have had, and never their lengths."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf

from sojourn.policy.cores import ROUNDING
from sojourn.policy.snapshot import StartRequest, TaskView, UserView

MIN_RUN_SECONDS = 10.0  # a job is not paused until it has run this long since it last got its cores
SHARE_TOLERANCE = 0.9  # a user who has this part of another user's cores gets no turn from that user
NEW_SECONDS = 3600.0  # a job counts as new for this long after it became ready
TRIAL_SECONDS = 30.0  # a new job goes before another user's job that has run this long without a break
OWN_TRIAL_SECONDS = 300.0  # it goes before a job of its own user that has also run this long in all
MOST_STOPPED = 3.0  # but only while the user's stopped jobs have less than this many times the user's cores
# A job waits for its next turn for as long as it has run, within these limits.
SHORTEST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 120.0, 1800.0
HEAVY_USE_FACTOR = 4.0  # the wait is this many times as long for the user with more recent use
_TOGETHER_SECONDS = 5.0  # more than the lag of the reports of run times
_UNKNOWN_USER = UserView("")


class Ground(IntEnum):
    """The reasons for which a job may take another job's cores, the strongest first."""

    PRIORITY = 0  # The host belongs to the job's priority group.
    SHARE = 1  # The other user still has at least as much afterwards.
    BACKFILL = 2  # The other job is a narrower and later one of the same user.
    TURN = 3  # The cores cannot be divided fairly, and the job has waited for long enough.
    TRIAL = 4  # The job is new, and may well be short.


@dataclass(eq=False, slots=True)
class BatchJob:
    """The tasks of a batch job that run, or those that are paused, or a request to start or restore some."""

    id: str
    uid: int
    groups: frozenset[int]
    order: tuple[int, int]
    cores: float = 0.0  # of all the tasks together
    gpus: int = 0
    run_seconds: float = 0.0
    state_seconds: float = inf  # how long it has run without a break, or been paused, or waited for its turn
    tasks: list[TaskView] = field(default_factory=list)
    request: StartRequest | None = None

    @property
    def has_started(self) -> bool:
        return self.request is None or self.request.is_restore

    @property
    def is_new(self) -> bool:
        return self.request is not None and not self.has_started and self.request.waited_seconds < NEW_SECONDS


class Shares:
    """Tracks the cores and GPUs that each user has, including those of the tasks of `run`."""

    def __init__(self, users: Mapping[int, UserView]) -> None:
        self._users = users
        self.cores: dict[int, float] = defaultdict(float)
        self.gpus: dict[int, int] = defaultdict(int)
        self.stopped_cores: dict[int, float] = defaultdict(float)  # of the jobs that are paused or checkpointed

    def name(self, uid: int) -> str:
        return self._users.get(uid, _UNKNOWN_USER).name or f"user {uid}"

    def weight(self, uid: int) -> float:
        return self._users.get(uid, _UNKNOWN_USER).weight

    def level(self, uid: int, change: float = 0.0) -> float:
        """Return the user's cores for each unit of weight. Shares are fair when all who wait have the top level."""
        return round((self.cores[uid] + change) / self.weight(uid), 6)

    def recent_use(self, uid: int) -> float:
        return self._users.get(uid, _UNKNOWN_USER).recent_core_seconds / self.weight(uid)

    def claim(self, job: BatchJob, other: BatchJob, taken: Mapping[int, float]) -> tuple[Ground, float]:
        """Return the ground on which the job may take the other job's place, and in how many seconds, or inf.

        `taken` has the cores that the job is already taking from each user.
        """
        if job.uid == other.uid:
            return self._claim_on_own(job, other)
        mine, theirs = -taken.get(job.uid, 0.0), -taken.get(other.uid, 0.0)
        if self.level(job.uid, mine + job.cores) <= self.level(other.uid, theirs - other.cores):
            return Ground.SHARE, 0.0
        if self.level(job.uid, mine) >= SHARE_TOLERANCE * self.level(other.uid, theirs):
            return Ground.TURN, inf
        is_heavier = self.recent_use(job.uid) > self.recent_use(other.uid)
        turn_seconds = _wait_seconds(job) * (HEAVY_USE_FACTOR if is_heavier else 1) - job.state_seconds
        if turn_seconds > 0 and job.is_new and self.stopped_cores[job.uid] <= ROUNDING:
            return Ground.TRIAL, max(0.0, min(turn_seconds, TRIAL_SECONDS - other.state_seconds))
        return Ground.TURN, max(0.0, turn_seconds)

    def _claim_on_own(self, job: BatchJob, other: BatchJob) -> tuple[Ground, float]:
        if job.order[0] > other.order[0] or other.id == job.id:
            return Ground.TURN, inf
        if job.has_started:  # This turn changes no user's share, so it is rare.
            wait_seconds = max(LONGEST_WAIT_SECONDS, HEAVY_USE_FACTOR * _wait_seconds(job))
            return Ground.TURN, max(0.0, wait_seconds - job.state_seconds)
        if job.order < other.order and job.cores > other.cores and job.order[1] < other.order[1]:
            return Ground.BACKFILL, 0.0
        # Jobs that were submitted together, such as an array's elements, never displace each other.
        is_newer = (
            job.request is not None
            and job.is_new
            and job.request.waited_seconds + _TOGETHER_SECONDS < other.run_seconds
        )
        if is_newer and self.stopped_cores[job.uid] < MOST_STOPPED * self.cores[job.uid]:
            return Ground.TRIAL, max(0.0, TRIAL_SECONDS - other.state_seconds, OWN_TRIAL_SECONDS - other.run_seconds)
        return Ground.TURN, inf


def _wait_seconds(job: BatchJob) -> float:
    return min(max(job.run_seconds, SHORTEST_WAIT_SECONDS), LONGEST_WAIT_SECONDS)


def dispensability(job: BatchJob) -> tuple[bool, bool, float, tuple[int, int]]:
    """Return a key by which the first of a user's jobs to be paused sorts first.

    A paused job's GPUs would lie idle. A job that has run for long is likely to go on for long, so a pause slows it
    down by the smallest factor.
    """
    return job.gpus > 0, job.state_seconds < MIN_RUN_SECONDS, -job.run_seconds, (-job.order[0], -job.order[1])
