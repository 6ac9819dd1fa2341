"""What the registry remembers about each host and task between reports, and the views that it gives of each."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from statistics import median_low

from msgspec.structs import replace

from sojourn import policy
from sojourn.balancer.state.file_use import FileUseTracker
from sojourn.model.dependants import home_wait_seconds
from sojourn.model.hosts import HomeSupport, HostAvailability, HostInfo, HostState, PendingWait, Sample, TaskSample
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import OWNER_HOLD, SHARE_HOLD, SUSPEND_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.policy import learning

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 15.0, 3600.0
EVICTION_SECONDS = 600.0  # how long a task counts as being evicted, after the last plan that evicted it
STUCK_AFTER = 2  # a task counts as stuck after this many refusals, by any hosts
_WINDOW = 3  # the number of load samples whose median is used, so that one burst is ignored
_NONE = frozenset[str]()


@dataclass
class Backoff:
    """Keeps the policy from retrying what has failed, for twice as long after each failure."""

    until: dict[str, float] = field(default_factory=dict)
    failures: int = 0

    def add(self, key: str, now: float) -> None:
        self.until[key] = now + min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2**self.failures)
        self.failures = min(self.failures + 1, 20)

    def at(self, now: float) -> frozenset[str]:
        """Return the keys that must not be retried yet."""
        return frozenset(key for key, until in self.until.items() if now < until) if self.until else _NONE


@dataclass
class HostTracker:
    """Holds a host's latest heartbeat and load samples, and turns them into the users' and the policy's views of it."""

    reported_at: float = -inf
    sampled_at: float = -inf
    sample: Sample | None = None
    freed: dict[str, int] = field(default_factory=dict)  # the memory that the sample still counts for departed tasks
    swapped_bytes: int = 0  # the tasks' pages in swap, which count in their sizes and will need memory again
    availability: HostAvailability | None = None
    availability_at: float = 0.0
    owner_loads: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    owner_activity: float = 0.0
    # The owner's loads without Sojourn's own work on pods, and the tasks that came or went before the last two samples.
    steady_loads: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    turnover: int = 0
    last_turnover: int = 0
    amid_own_work: bool = False  # whether a task was starting at the last sample
    # The earliest time that the host's last contact can have. The last replies may not have reached the host.
    contact_since: float = -inf
    # These are copied from the last heartbeat.
    reserved: tuple[str, ...] = ()
    unknown_moves: tuple[str, ...] = ()
    destinations: dict[str, str] = field(default_factory=dict)
    roster_version: int = 0
    waits: tuple[PendingWait, ...] = ()
    home_support: HomeSupport | None = None
    runs_batch_jobs: bool = False

    @property
    def mounts_homes(self) -> bool:
        return self.home_support is not None and self.home_support.problem is None

    def record_owner_load(self, owner_load: float, *, amid_own_work: bool) -> None:
        """Record a sample of the owner's load, and update the owner activity.

        `amid_own_work` says that Sojourn is starting a task on the host. That takes CPU time outside the pod, which
        would look like an owner's command, so this sample and the next do not count as activity.
        """
        if self.owner_loads and not (amid_own_work or self.amid_own_work):
            self.owner_activity = learning.owner_activity(self.owner_activity, self.owner_loads[-1], owner_load)
        self.owner_loads.append(owner_load)
        self.amid_own_work = amid_own_work
        # Building or removing a pod keeps about two threads busy outside it, in this sample or the next.
        own_load, earlier = (
            2 * (self.turnover + self.last_turnover),
            self.steady_loads[-1] if self.steady_loads else 0.0,
        )
        self.steady_loads.append(max(min(earlier, owner_load), owner_load - own_load))
        self.turnover, self.last_turnover = 0, self.turnover

    def info(
        self, name: str, tasks: Collection[tuple[TaskInfo, "TaskTracker"]], now: float, *, is_up: bool
    ) -> HostInfo:
        """Return the host's row for `sojourn hosts` and the feeds."""
        info = HostInfo(name, HostState.UP if is_up else HostState.UNKNOWN, len(tasks))
        if info.state is HostState.UNKNOWN and (heard_at := min(self.reported_at, self.sampled_at)) > -inf:
            info = replace(info, silent_seconds=round(now - heard_at, 1))
        if self.reported_at > -inf:
            info = replace(info, mounts_homes=self.mounts_homes)
        if availability := self.availability:
            gpus_free = availability.gpus - availability.lingering_gpus - sum(task.gpus for task, _ in tasks)
            info = replace(info, speed=availability.speed, gpus=availability.gpus, gpus_free=max(0, gpus_free))
            if info.state is HostState.UP:
                info = replace(info, state=availability.state, cause=availability.cause)
            info = replace(info, present=availability.present) if info.state is HostState.OWNED else info
        if (sample := self.sample) is None:
            return info
        owner_load = median_low(self.owner_loads)
        return replace(
            info,
            cpus=sample.cpus,
            load=round(owner_load + sum(median_low(notes.loads) for _, notes in tasks), 2),
            owner_load=owner_load,
            memory_bytes=sample.memory_bytes,
            memory_free_bytes=sample.memory_free_bytes,
            cpu_pressure=sample.cpu_pressure,
            memory_pressure=sample.memory_pressure,
            io_pressure=sample.io_pressure,
        )

    def view(
        self, name: str, tasks: Iterable["TaskTracker"], reserve_bytes: int, fresh: bool, now: float
    ) -> policy.HostView:
        sample, availability = self.sample or Sample(1.0, 0.0, 0, 0), self.availability or HostAvailability()
        # Only the owner's last two samples count as recent, so a load that both have shown is trusted.
        owner_load, last_two = median_low(self.owner_loads or [0.0]), list(self.owner_loads)[-2:] or [0.0]
        windows = [sorted(task.loads) for task in tasks]
        median_load = sum(window[(len(window) - 1) // 2] for window in windows) + owner_load
        closes_in = inf if availability.closes_in_seconds is None else availability.closes_in_seconds
        free_bytes = sample.memory_free_bytes - self.swapped_bytes
        return policy.HostView(
            name,
            sample.cpus,
            owner_load,
            free_bytes + sum(self.freed.values()) - max(reserve_bytes, availability.memory_kept_bytes),
            load_dip=max(0.0, median_load - sum(window[0] for window in windows) - min(last_two)),
            load_peak=max(0.0, sum(window[-1] for window in windows) + max(last_two) - median_load),
            memory_bytes=sample.memory_bytes,
            speed=availability.speed,
            instructions=_instruction_set(availability.instructions),
            fresh=fresh,
            state=availability.state,
            present=frozenset(availability.present),
            closes_in_seconds=max(0.0, closes_in - (now - self.availability_at)),
            going_down=availability.going_down,
            gpus=availability.gpus - availability.lingering_gpus,
            priority_gid=availability.priority_gid,
            access_seconds=availability.access_seconds or inf,
            vacate_seconds=availability.vacate_seconds,
            owner_activity=self.owner_activity,
            mounts_homes=self.mounts_homes,
            runs_batch_jobs=self.runs_batch_jobs,
            steady_owner_load=median_low(self.steady_loads or [0.0]),
        )


@dataclass
class TaskTracker:
    """Holds a task's load samples and recent moves and failures, and turns them into the policy's view of the task."""

    loads: deque[float]
    sample: TaskSample | None = None
    sampled_on: str = ""
    ordered_to: str = ""
    ordered_until: float = -inf
    moved_at: float = -inf
    previous_host: str | None = None
    backoff: Backoff = field(default_factory=Backoff)
    long_freezes: Backoff = field(default_factory=Backoff)  # of moves that exceeded their budget, to whichever host
    # The two backoffs below start afresh with each eviction, so that an old failure does not get the task killed.
    evicted_at: float = -inf
    refusals: Backoff = field(default_factory=Backoff)
    failed_checkpoints: Backoff = field(default_factory=Backoff)
    traffic_ratio: float = 1.0
    missing_since: float | None = None
    files: FileUseTracker | None = None  # only once the task has used its home's files from another host
    wrote_on: str | None = None  # the host that has refused to let the task go, because the task wrote a file there
    # For a batch job: the last order to pause or unpause, which counts until its host has had time to report it.
    ordered_pause: bool = False
    pause_ordered_until: float = -inf
    changed_at: float | None = None  # when it was paused or unpaused, or else first seen by this balancer's policy

    _last_view: tuple[object, policy.TaskView] | None = None  # the last view, after what it was made from

    @classmethod
    def of(cls, task: TaskInfo) -> "TaskTracker":
        return cls(deque([task.cpus] * 2, maxlen=_WINDOW))

    def sampled_bytes(self, host: str) -> int:
        return self.sample.memory_bytes if self.sample and self.sampled_on == host else 0

    def is_paused(self, task: TaskInfo, now: float) -> bool:
        return self.ordered_pause if now < self.pause_ordered_until else SHARE_HOLD in task.holds

    def record_report(self, task: TaskInfo, now: float) -> None:
        """Record what the task's host has reported about the task's files."""
        if task.reasons:
            self.record_reasons(task.host, task.reasons)
        if task.home_traffic and self.files is None:
            self.files = FileUseTracker()
        if self.files and task.host != task.home:
            self.files.record_report(task, now)

    def record_reasons(self, host: str, reasons: Iterable[Reason]) -> None:
        if any(reason.code == ReasonCode.WROTE_ON_HOST for reason in reasons):
            self.wrote_on = host

    def record_long_freeze(self, destination: str, now: float) -> None:
        """Record a move that exceeded its budget. An eviction has no budget, so this must not hinder one."""
        if self.ordered_to == destination:  # A user's own budget says nothing.
            self.long_freezes.add("", now)
        self.backoff.add(destination, now)
        self.ordered_until = -inf

    def record_eviction(self, now: float) -> None:
        """Record that a plan wants the task off its host. A new eviction starts with no failures on record."""
        if now - self.evicted_at > EVICTION_SECONDS:
            self.refusals, self.failed_checkpoints = Backoff(), Backoff()
        self.evicted_at = now

    def view(self, task: TaskInfo, hosts: frozenset[str] | None, unit: str | None, now: float) -> policy.TaskView:
        """Return the policy's view. That of an idle task is mostly the last one, which is then not built again."""
        is_timed = (
            self.backoff.until or self.files or now <= max(self.ordered_until, self.evicted_at + EVICTION_SECONDS)
        )
        facts = (
            task,
            hosts,
            unit,
            self.sample,
            self.sampled_on,
            tuple(self.loads),
            self.moved_at,
            self.wrote_on,
            self.traffic_ratio,
        )
        if is_timed or self._last_view is None or self._last_view[0] != facts:
            self._last_view = None if is_timed else facts, self._build_view(task, hosts, unit, now)
        view = self._last_view[1]
        if self.moved_at > -inf:
            view = replace(view, since_move_seconds=now - self.moved_at)
        return self._with_batch_fields(view, task, now)

    def _build_view(
        self, task: TaskInfo, hosts: frozenset[str] | None, unit: str | None, now: float
    ) -> policy.TaskView:
        is_evicted = now - self.evicted_at <= EVICTION_SECONDS
        refused = self.refusals.at(now) if is_evicted else _NONE
        return policy.TaskView(
            id=task.task,
            host=task.host,
            load=sorted(self.loads)[(len(self.loads) - 1) // 2],
            cpu_seconds=task.cpu_seconds,
            memory_bytes=task.memory_bytes,
            # Until the task has been measured, its load is only a guess.
            movable=task.state is TaskState.RUNNING and self.sample is not None,
            destination=task.destination or (self.ordered_to if now < self.ordered_until else None),
            avoided_hosts=self.backoff.at(now),
            gang=task.leader,
            previous_host=self.previous_host,
            uid=task.uid,
            groups=_group_set(task.groups),
            requested_bytes=task.memory_limit_bytes or 0,
            sampled_bytes=self.sampled_bytes(task.host),
            gpus=task.gpus,
            hosts=hosts,
            pinned=task.pinned,
            unit=unit,
            refused_by=refused,
            stuck=bool(refused) and self.refusals.failures >= STUCK_AFTER,
            can_checkpoint=not (is_evicted and self.failed_checkpoints.at(now)),
            held=OWNER_HOLD in task.holds,
            leaving=task.leaving,
            traffic_ratio=self.traffic_ratio,
            home=task.home,
            file_use=self.files.current if self.files else None,
            waits_for_home=home_wait_seconds(task) is not None,
            wrote_on_host=self.wrote_on == task.host,
            must_free_memory=any(reason.code == ReasonCode.MEMORY_SHORT for reason in task.reasons),
            freezes_too_long=bool(self.long_freezes.at(now)),
            needs_batch_host=task.needs_batch_host,
        )

    def _with_batch_fields(self, view: policy.TaskView, task: TaskInfo, now: float) -> policy.TaskView:
        if (identity := task.batch_identity) is None:
            return view
        if self.changed_at is None:
            self.changed_at = now
        return replace(
            view,
            batch_job=task.job,
            batch_order=(0, identity.number),
            cores=identity.cores,
            run_seconds=task.run_seconds,
            paused=self.is_paused(task, now),
            suspended=SUSPEND_HOLD in task.holds,
            has_terminal=task.tty,
            since_change_seconds=now - self.changed_at,
        )


@lru_cache(maxsize=256)
def _instruction_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


@lru_cache(maxsize=4096)
def _group_set(numbers: tuple[int, ...]) -> frozenset[int]:
    return frozenset(numbers)
