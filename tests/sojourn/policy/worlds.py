"""A small simulated cluster that carries out each plan, round after round, and records the results."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from sojourn.model.hosts import HostState
from sojourn.policy import Plan, plan
from sojourn.policy.snapshot import HostView, MoveTiming, NewTask, PoolSnapshot, StartRequest, TaskView
from sojourn.text import GIB

PRICES = MoveTiming(move_seconds=0.5, bytes_per_second=2 * GIB)
VISION, ROBOTS = 500, 501
GROUPS = defaultdict(frozenset, {1: frozenset({VISION}), 2: frozenset({VISION}), 3: frozenset({ROBOTS})})
BACKOFF_SECONDS = 15


@dataclass(frozen=True)
class Restriction:
    """A period in which a host is not open to all users."""

    start: int
    seconds: int
    state: HostState
    uid: int = 0  # the owner's uid
    memory_gib: int = 0  # the memory that the owner uses

    def overlaps(self, start, end):
        return self.start <= end and start < self.start + self.seconds


@dataclass(frozen=True)
class Machine:
    name: str
    cpus: int = 2
    memory_gib: int = 8
    gpus: int = 0
    owner_load: float = 0.0
    gid: int | None = None
    access_seconds: float = inf
    restriction: Restriction | None = None


@dataclass(frozen=True)
class Job:
    uid: int
    at: int = 0
    seconds: float = inf
    size_gib: int = 1
    gpus: int = 0
    count: int = 1
    load: float = 1.0
    found_on: str | None = None  # the host on which the job already runs at the start, if it fits
    claims: bool = True
    linked: bool = False
    hosts: frozenset[str] | None = None
    pinned: bool = False
    joins_job: bool = False
    restart: bool = False
    moves: bool = True
    saves: bool = True
    exits_on_signal: bool = False
    slowness: int = 1  # its moves and checkpoints take this many times the estimate, even when they fail
    vacated_at: float = inf


@dataclass(frozen=True)
class Scenario:
    machines: tuple[Machine, ...]
    jobs: tuple[Job, ...]
    seconds: int = 150
    round_seconds: int = 1
    vacate_seconds: int = 10
    moves_per_host: int = 2
    moves_per_link: int = 1


@dataclass(eq=False)
class Pod:
    id: str
    job: Job
    size_bytes: int
    siblings: list["Pod"] = field(repr=False)  # the pods that start together with this one
    waits_since: float | None = None
    host: str | None = None
    saved: bool = False
    ended: bool = False
    worked_seconds: float = 0.0
    started_at: float = inf  # when the pod first started
    destination: str | None = None
    saving: bool = False
    busy_until: float = -inf
    signal_ordered: bool = False  # the kill signal has been ordered, and arrives once the pod is not busy
    signalled_at: float = inf
    held: bool = False
    previous_host: str | None = None
    moved_at: float = -inf
    kept_off: frozenset[str] = frozenset()
    refusals: list[tuple[str, float]] = field(default_factory=list)  # each refusing host, and when its backoff ends
    failed_checkpoints: list[float] = field(default_factory=list)

    @property
    def unit(self):
        return [pod for pod in self.siblings if pod.host] if self.job.linked else [self]


@dataclass(frozen=True)
class Round:
    now: int
    snapshot: PoolSnapshot
    plan: Plan
    hosts: dict[str, HostView]
    tasks: dict[str, TaskView]
    requests: dict[str, StartRequest]
    # The fields below are measured after the plan was carried out. A moving task counts on both hosts.
    free_bytes: dict[str, int]
    free_gpus: dict[str, int]
    moving: list[tuple[str, str]]


class World:
    def __init__(self, scenario):
        self.scenario, self.now, self.rounds = scenario, 0, []
        self.machines = {machine.name: machine for machine in scenario.machines}
        self.pods, self._last, self._first_since = {}, Plan(), {}
        for number, job in enumerate(scenario.jobs):
            siblings = []
            siblings += [Pod(f"j{number}.{n}", job, job.size_gib * GIB, siblings, job.at) for n in range(job.count)]
            self.pods |= {pod.id: pod for pod in siblings}
            self._place_initially(job, siblings)
        while self.now < scenario.seconds:
            self._play()

    def _place_initially(self, job, pods):
        name = job.found_on
        if (
            name
            and job.count * job.size_gib * GIB <= self._free()[0][name]
            and job.count * job.gpus <= self._free()[1][name]
        ):
            for pod in pods:
                pod.host, pod.waits_since, pod.started_at = name, None, -inf
        elif not job.claims:  # The policy cannot know the memory of a job that requests none.
            for pod in pods:
                pod.size_bytes = 0

    def _restriction(self, name):
        restriction = self.machines[name].restriction
        return restriction if restriction and restriction.overlaps(self.now, self.now) else None

    def _free(self, *, arrivals=True):
        free_bytes, free_gpus = Counter(), Counter()
        for name, machine in self.machines.items():
            restriction = self._restriction(name)
            free_bytes[name] = (machine.memory_gib - (restriction.memory_gib if restriction else 0)) * GIB
            free_gpus[name] = machine.gpus
        for pod in self.pods.values():
            if pod.host:
                for name in filter(None, (pod.host, arrivals and pod.destination)):
                    free_bytes[name] -= pod.size_bytes
                    free_gpus[name] -= pod.job.gpus
        return free_bytes, free_gpus

    def _play(self):
        for pod in self.pods.values():
            if pod.host:
                self._advance(pod)
        room = self._free(arrivals=False)[0]
        hosts = {name: self._host(machine, room[name]) for name, machine in self.machines.items()}
        tasks = {pod.id: self._task(pod) for pod in self.pods.values() if pod.host}
        requests = {request.id: request for request in self._requests()}
        views = (tuple(view.values()) for view in (hosts, tasks, requests))
        snapshot = PoolSnapshot(*views, True, PRICES, self.scenario.moves_per_host, self.scenario.moves_per_link)
        snapshot = replace(snapshot, small_eviction_factor=1)  # as on a site that has set the limits
        self._last = plan(snapshot)
        self._carry_out(self._last)
        moving = [(pod.host, pod.destination) for pod in self.pods.values() if pod.destination]
        self.rounds.append(Round(self.now, snapshot, self._last, hosts, tasks, requests, *self._free(), moving))
        self.now += self.scenario.round_seconds

    def _advance(self, pod):
        job = pod.job
        pod.worked_seconds += self.scenario.round_seconds * (not pod.held)
        if job.vacated_at <= self.now and not pod.kept_off:
            pod.kept_off = frozenset({pod.host})
        if self.now < pod.busy_until:
            return
        if pod.destination and job.moves:
            pod.previous_host, pod.host, pod.moved_at, pod.refusals = pod.host, pod.destination, self.now, []
        elif pod.destination:
            pod.refusals.append((pod.destination, self.now + BACKOFF_SECONDS * 2 ** len(pod.refusals)))
        elif pod.saving and job.saves and not job.gpus:
            self._stop(pod, again=True, saved=True)
            return
        elif pod.saving:
            pod.failed_checkpoints.append(self.now + BACKOFF_SECONDS * 2 ** len(pod.failed_checkpoints))
        pod.destination, pod.saving, restriction = None, False, self._restriction(pod.host)
        if pod.signal_ordered:
            pod.signalled_at, pod.held = min(pod.signalled_at, self.now), False
            if job.exits_on_signal or self.now >= pod.signalled_at + self.scenario.vacate_seconds:
                self._stop(pod, again=job.restart, saved=False)
        elif pod.worked_seconds >= job.seconds:
            self._stop(pod, again=False, saved=False)
        elif not restriction or (restriction.state is HostState.OWNED and restriction.uid == job.uid):
            pod.held = False
        elif restriction.state is HostState.CLOSED:
            pod.held = True

    def _stop(self, pod, *, again, saved):
        pod.host, pod.saving, pod.signal_ordered, pod.signalled_at, pod.held = None, False, False, inf, False
        pod.saved, pod.ended, pod.previous_host = saved, not again, None
        pod.waits_since = self.now if again and not pod.kept_off else None
        pod.size_bytes *= saved or pod.job.claims

    def _host(self, machine, room_bytes):
        restriction, coming = self._restriction(machine.name), machine.restriction
        closes = coming and coming.state is HostState.CLOSED and coming.overlaps(self.now, inf)
        return HostView(
            machine.name,
            machine.cpus,
            machine.owner_load,
            room_bytes,
            memory_bytes=machine.memory_gib * GIB,
            state=restriction.state if restriction else HostState.UP,
            present=frozenset({restriction.uid} if restriction and restriction.state is HostState.OWNED else ()),
            closes_in_seconds=max(0, coming.start - self.now) if closes else inf,
            gpus=machine.gpus,
            priority_gid=machine.gid,
            access_seconds=machine.access_seconds,
            vacate_seconds=self.scenario.vacate_seconds,
        )

    def _task(self, pod):
        job = pod.job
        refused = frozenset(name for name, until in pod.refusals if self.now < until)
        return TaskView(
            pod.id,
            pod.host,
            job.load,
            job.load * (pod.worked_seconds + 10_000 * (pod.started_at < 0)),
            pod.size_bytes,
            movable=not (pod.held or pod.destination or pod.saving),
            destination=pod.destination,
            avoided_hosts=refused | pod.kept_off,
            previous_host=pod.previous_host,
            since_move_seconds=self.now - pod.moved_at,
            uid=job.uid,
            groups=GROUPS[job.uid],
            requested_bytes=pod.size_bytes * job.claims,
            gpus=job.gpus,
            hosts=job.hosts,
            pinned=job.pinned,
            unit=pod.siblings[0].id if job.linked else None,
            vacated=pod.host in pod.kept_off,
            refused_by=refused | pod.kept_off,
            stuck=bool(refused) and len(pod.refusals) > 1,
            can_checkpoint=self.now >= max(pod.failed_checkpoints, default=0),
            held=pod.held,
            leaving=pod.saving or pod.signal_ordered,
        )

    def _requests(self):
        groups = defaultdict(list)
        for pod in self.pods.values():
            if pod.waits_since is not None and pod.waits_since <= self.now and not (pod.job.linked and pod.unit):
                groups[pod.siblings[0] if pod.job.linked or pod.started_at == inf else pod].append(pod)
        first_since, served = {}, set()
        for pods in sorted(groups.values(), key=lambda pods: pods[0].waits_since):
            first, job = pods[0], pods[0].job
            if job.uid not in served:
                first_since[first.id] = self._first_since.get(first.id, self.now)
                served.update(() if first.id in self._last.unsatisfiable else [job.uid])
            reservation = self._last.reservations.get(first.id)
            yield StartRequest(
                first.id,
                tuple(map(self._pending_task, pods)),
                job.uid,
                GROUPS[job.uid],
                waited_seconds=self.now - first.waits_since,
                head_seconds=self.now - first_since.get(first.id, self.now),
                joins_job=job.joins_job,
                is_restore=first.saved,
                reserved_hosts=reservation.hosts if reservation else (),
            )
        self._first_since = first_since

    def _pending_task(self, pod):
        size, job = pod.size_bytes, pod.job
        return NewTask(pod.id, job.load, size * pod.saved, size, job.gpus, job.hosts)

    def _carry_out(self, plan):
        for decision in (decision for decisions in plan.starts.values() for decision in decisions):
            pod = self.pods[decision.task]
            pod.host, pod.waits_since, pod.started_at = decision.host, None, min(pod.started_at, self.now)
        for decision in plan.signals:
            for pod in self.pods[decision.task].unit:
                pod.signal_ordered = True
        for decision in plan.moves:
            pod = self.pods[decision.task]
            pod.destination, pod.busy_until = decision.host, self._done_at(pod)
        for decision in plan.checkpoints:
            unit = self.pods[decision.task].unit
            if not any(pod.destination or pod.saving for pod in unit):
                for pod in unit:
                    pod.saving, pod.busy_until = True, self._done_at(pod)
        for decision in plan.suspensions:
            self.pods[decision.task].held = True

    def _done_at(self, pod):
        return self.now + pod.job.slowness * PRICES.seconds(pod.size_bytes)
