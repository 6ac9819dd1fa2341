"""What the registry notes down about a host or a task between reports, and how the policy is to see each. Pure."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from statistics import median_low

from sojourn import policy
from sojourn.model.hosts import HostAvailability, PendingWait, Sample, TaskSample
from sojourn.model.signals import OWNER_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.policy import learning

FIRST_BAR_SECONDS, LONGEST_BAR_SECONDS = 15.0, 3600.0
OUSTED_SECONDS = 600.0  # that a task counts as wanted out, after the last plan that said so
STUCK_AFTER = 2  # refusals, by any hosts
_WINDOW = 3  # samples; their median ignores a burst
_NONE = frozenset[str]()


@dataclass
class Backoff:
    """Keeps the policy from trying again what has failed, for twice as long each time."""

    until: dict[str, float] = field(default_factory=dict)
    failures: int = 0

    def add(self, what: str, now: float) -> None:
        self.until[what] = now + min(LONGEST_BAR_SECONDS, FIRST_BAR_SECONDS * 2**self.failures)
        self.failures = min(self.failures + 1, 20)

    def at(self, now: float) -> frozenset[str]:
        return frozenset(what for what, until in self.until.items() if now < until) if self.until else _NONE


@dataclass
class HostNotes:
    reported_at: float = -inf
    sampled_at: float = -inf
    sample: Sample | None = None
    freed: dict[str, int] = field(default_factory=dict)  # bytes that the sample counts for tasks that have gone
    standing: HostAvailability | None = None
    standing_at: float = 0.0
    owner_loads: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    bustle: float = 0.0
    amid_own_work: bool = False  # at the last sample
    # As its last report had them.
    reserved: tuple[str, ...] = ()
    roster_version: int = 0
    waits: tuple[PendingWait, ...] = ()

    def note_load(self, owner_load: float, *, amid_own_work: bool) -> None:
        """Starting a task takes CPU time outside its pod, which looks like an owner's command."""
        if self.owner_loads and not (amid_own_work or self.amid_own_work):
            self.bustle = learning.bustle(self.bustle, self.owner_loads[-1], owner_load)
        self.owner_loads.append(owner_load)
        self.amid_own_work = amid_own_work

    def view(self, name: str, tasks: Iterable["TaskNotes"], reserve_bytes: int, fresh: bool, now: float) -> policy.Host:
        sample, standing = self.sample or Sample(1.0, 0.0, 0, 0), self.standing or HostAvailability()
        # An owner's load that two samples in a row have shown is believed, whatever came before.
        owner_load, lately = median_low(self.owner_loads or [0.0]), list(self.owner_loads)[-2:] or [0.0]
        windows = [sorted(task.loads) for task in tasks]
        middles = sum(window[(len(window) - 1) // 2] for window in windows) + owner_load
        closes_in = inf if standing.closes_in_seconds is None else standing.closes_in_seconds - (now - self.standing_at)
        return policy.Host(
            name,
            sample.cpus,
            owner_load,
            sample.memory_free_bytes + sum(self.freed.values()) - reserve_bytes,
            load_dip=max(0.0, middles - sum(window[0] for window in windows) - min(lately)),
            load_peak=max(0.0, sum(window[-1] for window in windows) + max(lately) - middles),
            memory_bytes=sample.memory_bytes,
            speed=standing.speed,
            instructions=_words(standing.instructions),
            fresh=fresh,
            state=standing.state,
            present=frozenset(standing.present),
            closes_in_seconds=max(0.0, closes_in),
            going_down=standing.going_down,
            gpus=standing.gpus - standing.lingering_gpus,
            priority_gid=standing.priority_gid,
            access_seconds=standing.access_seconds or inf,
            vacate_seconds=standing.vacate_seconds,
            bustle=self.bustle,
        )


@dataclass
class TaskNotes:
    loads: deque[float]
    sample: TaskSample | None = None
    sampled_on: str = ""
    ordered_to: str = ""
    ordered_until: float = -inf
    moved_at: float = -inf
    came_from: str | None = None
    bars: Backoff = field(default_factory=Backoff)
    # An old refusal must not cost a task that has to leave its chance of leaving alive, so these start afresh.
    ousted_at: float = -inf
    refusals: Backoff = field(default_factory=Backoff)
    failed_saves: Backoff = field(default_factory=Backoff)
    traffic: float = 1.0
    missing_since: float | None = None

    @classmethod
    def of(cls, task: TaskInfo) -> "TaskNotes":
        return cls(deque([task.cpus] * 2, maxlen=_WINDOW))

    def sampled_bytes(self, host: str) -> int:
        return self.sample.memory_bytes if self.sample and self.sampled_on == host else 0

    def ousted(self, now: float) -> None:
        if now - self.ousted_at > OUSTED_SECONDS:
            self.refusals, self.failed_saves = Backoff(), Backoff()
        self.ousted_at = now

    def view(self, task: TaskInfo, hosts: frozenset[str] | None, unit: str | None, now: float) -> policy.Task:
        ousted = now - self.ousted_at <= OUSTED_SECONDS
        refused = self.refusals.at(now) if ousted else _NONE
        return policy.Task(
            id=task.task,
            host=task.host,
            load=sorted(self.loads)[(len(self.loads) - 1) // 2],
            cpu_seconds=task.cpu_seconds,
            memory_bytes=task.memory_bytes,
            # Until it has been measured, its load is only a guess.
            movable=task.state is TaskState.RUNNING and self.sample is not None,
            heading=task.destination or (self.ordered_to if now < self.ordered_until else None),
            barred=self.bars.at(now),
            gang=task.leader,
            came_from=self.came_from,
            rested_seconds=now - self.moved_at,
            uid=task.uid,
            groups=_numbers(task.groups),
            claim_bytes=task.memory_limit_bytes or 0,
            sampled_bytes=self.sampled_bytes(task.host),
            gpus=task.gpus,
            hosts=hosts,
            pinned=task.pinned,
            unit=unit,
            refused=refused,
            stuck=bool(refused) and self.refusals.failures >= STUCK_AFTER,
            savable=not (ousted and self.failed_saves.at(now)),
            held=OWNER_HOLD in task.holds,
            leaving=task.leaving,
            traffic=self.traffic,
        )


@lru_cache(maxsize=256)
def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@lru_cache(maxsize=4096)
def _numbers(numbers: tuple[int, ...]) -> frozenset[int]:
    return frozenset(numbers)
