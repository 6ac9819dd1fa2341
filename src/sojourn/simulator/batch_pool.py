"""Runs the balancer's real policy as a batch queue, in a pool without owners and with ample memory.

Each task asks for one core. A job's tasks wait for each other, so whatever delays one task delays the whole job.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, floor, inf, log

from sojourn import policy
from sojourn.policy.turns import MIN_RUN_SECONDS
from sojourn.simulator.balancer import ROUND_SECONDS
from sojourn.simulator.pool import SimulationSettings
from sojourn.simulator.workload import UNLIMITED_BYTES, Job

DECAY_SECONDS = 86400 / log(2)  # for the default of `queue.half_life`


@dataclass(eq=False, slots=True)
class _Task:
    id: str
    host: str
    destination: str | None = None
    moved_at: float = -inf  # when its last move ended, or will end


@dataclass(eq=False, slots=True)
class _Job:
    number: int
    job: Job
    size_bytes: int
    new_tasks: tuple[policy.NewTask, ...]
    left_seconds: float  # the time on its cores that it still needs, including delays
    tasks: list[_Task] = field(default_factory=list)
    run_seconds: float = 0.0
    changed_at: float = 0.0
    is_paused: bool = False


class BatchPool:
    """Runs one simulation. After `run`, its attributes hold the results."""

    def __init__(self, jobs: Sequence[Job], settings: SimulationSettings) -> None:
        self._jobs, self._settings, self._costs = jobs, settings, settings.costs
        self._hosts = tuple(
            policy.HostView(f"h{number + 1}", machine.cores, 0.0, UNLIMITED_BYTES)
            for number, machine in enumerate(settings.machines)
        )
        self._timing = self._costs.timing()
        self._waiting: dict[str, _Job] = {}
        self._started: dict[str, _Job] = {}
        self._heads: dict[int, tuple[_Job, float]] = {}  # each user's first waiting job, and since when it is first
        self._recent: dict[int, float] = defaultdict(float)
        self._now, self._plan = 0.0, policy.Plan()
        self.end_times = [0.0] * len(jobs)
        self.core_seconds_by_last_submission = 0.0  # the work that was done until then, without the delays
        self.moves = self.pauses = 0

    def run(self) -> None:
        arrived, next_round, last_submission = 0, inf, self._jobs[-1].submit_seconds
        while arrived < len(self._jobs) or self._waiting or self._started:
            arrival = (
                self._jobs[arrived].submit_seconds + self._costs.submit_seconds if arrived < len(self._jobs) else inf
            )
            ends = (self._now + job.left_seconds for job in self._started.values() if not job.is_paused)
            now = min(
                arrival, next_round, min(ends, default=inf), last_submission if self._now < last_submission else inf
            )
            if now == inf:
                raise RuntimeError(f"The policy leaves {', '.join([*self._waiting, *self._started])} waiting for ever.")
            has_changed = self._advance(now)
            if now == last_submission:
                self._count_work()
            if now == arrival:
                self._submit(arrived)
                arrived, has_changed = arrived + 1, True
            if now == next_round:
                next_round = round_after(self._round())
            elif has_changed:
                next_round = min(next_round, round_after(now))

    def _advance(self, now: float) -> bool:
        """Let time pass, and return whether a job has ended."""
        seconds, count = now - self._now, len(self._started)
        kept = exp(-seconds / DECAY_SECONDS)
        for uid in self._recent:
            self._recent[uid] *= kept
        for name, job in list(self._started.items()):
            if not job.is_paused:
                self._recent[job.job.home] += job.job.tasks * DECAY_SECONDS * (1 - kept)
                if self._now + job.left_seconds <= now:
                    self.end_times[job.number] = now
                    del self._started[name]
                job.left_seconds, job.run_seconds = job.left_seconds - seconds, job.run_seconds + seconds
        self._now = now
        return len(self._started) < count

    def _count_work(self) -> None:
        ended = sum(job.tasks * job.cpu_seconds for job, end in zip(self._jobs, self.end_times, strict=True) if end)
        done = (one.job.tasks * max(0.0, one.job.cpu_seconds - one.left_seconds) for one in self._started.values())
        self.core_seconds_by_last_submission = ended + sum(done)

    def _submit(self, number: int) -> None:
        job, name = self._jobs[number], f"j{number}"
        size_bytes = self._settings.task_bytes if job.memory_bytes is None else job.memory_bytes
        tasks = tuple(policy.NewTask(f"{name}.{rank}", cores=1.0) for rank in range(job.tasks))
        self._waiting[name] = _Job(number, job, size_bytes, tasks, job.cpu_seconds + self._costs.start_seconds)

    def _round(self) -> float:
        """Make a plan and carry it out. Return the time before which no further plan is needed, unless jobs change."""
        moving = [task for job in self._started.values() for task in job.tasks if task.destination]
        for task in moving:
            if task.destination and task.moved_at <= self._now:
                task.host, task.destination = task.destination, None
        if not self._has_demand():
            return inf
        plan = self._plan = policy.plan(self._snapshot())
        self._carry_out(plan)
        if not self._has_demand():
            return inf
        if plan.pauses or plan.moves:
            return self._now
        # A job that has just got its cores cannot be paused yet.
        seconds = min(plan.review_in_seconds, MIN_RUN_SECONDS if plan.starts or plan.unpauses else inf)
        return min([self._now + seconds, *(task.moved_at for task in moving if task.destination)])

    def _has_demand(self) -> bool:
        return bool(self._waiting) or any(job.is_paused for job in self._started.values())

    def _snapshot(self) -> policy.PoolSnapshot:
        now, requests, heads = self._now, [], dict[int, tuple[_Job, float]]()
        for name, job in self._waiting.items():
            if (uid := job.job.home) not in heads:
                heads[uid] = self._heads[uid] if uid in self._heads and self._heads[uid][0] is job else (job, now)
            request = policy.StartRequest(
                name,
                job.new_tasks,
                uid,
                waited_seconds=now - job.job.submit_seconds,
                head_seconds=now - heads[uid][1] if heads[uid][0] is job else 0.0,
                batch_job=name,
                batch_order=(0, job.number),
            )
            requests.append(request)
        self._heads = heads
        tasks = tuple(self._view(name, job, task) for name, job in self._started.items() for task in job.tasks)
        uids = heads.keys() | {job.job.home for job in self._started.values()}
        users = {uid: policy.UserView("", recent_core_seconds=self._recent[uid]) for uid in uids}
        # No host ever has more load than cores, so load balancing would have nothing to do.
        return policy.PoolSnapshot(
            self._hosts,
            tasks,
            tuple(requests),
            False,
            self._timing,
            users=users,
            promised=self._plan.promised,
            long_turns=self._plan.long_turns,
        )

    def _view(self, name: str, job: _Job, task: _Task) -> policy.TaskView:
        return policy.TaskView(
            task.id,
            task.host,
            1.0,
            job.run_seconds,
            job.size_bytes,
            not (job.is_paused or task.destination),
            task.destination,
            since_move_seconds=max(0.0, self._now - task.moved_at),
            uid=job.job.home,
            batch_job=name,
            cores=1.0,
            run_seconds=job.run_seconds,
            paused=job.is_paused,
            since_change_seconds=self._now - job.changed_at,
            batch_order=(0, job.number),
        )

    def _carry_out(self, plan: policy.Plan) -> None:
        for decisions, is_paused in ((plan.pauses, True), (plan.unpauses, False)):
            for name in {decision.task.partition(".")[0] for decision in decisions}:
                job = self._started[name]
                job.is_paused, job.changed_at = is_paused, self._now
                job.left_seconds += self._costs.pause_seconds
                self.pauses += is_paused
        for name, decisions in plan.starts.items():
            job = self._started[name] = self._waiting.pop(name)
            job.tasks, job.changed_at = [_Task(one.task, one.host) for one in decisions], self._now
        if plan.moves:
            self._move(plan.moves)

    def _move(self, moves: Sequence[policy.PlanDecision]) -> None:
        """Begin the moves. The CPU time that a move takes on a host is lost by every job that runs there."""
        lost, frozen = defaultdict[str, float](float), set[_Job]()
        for move in moves:
            name, _, rank = move.task.partition(".")
            job = self._started[name]
            task = job.tasks[int(rank)]
            task.destination, task.moved_at = move.host, self._now + self._costs.move_seconds(job.size_bytes)
            lost[task.host] += self._costs.source.seconds_for(job.size_bytes)
            lost[move.host] += self._costs.destination.seconds_for(job.size_bytes)
            frozen.add(job)
        self.moves += len(moves)
        for job in self._started.values():
            if not job.is_paused:
                job.left_seconds += max(lost.get(task.host, 0.0) for task in job.tasks)
                job.left_seconds += (job in frozen) * self._costs.freeze.seconds_for(job.size_bytes)


def round_after(seconds: float) -> float:
    return (floor(seconds / ROUND_SECONDS) + 1) * ROUND_SECONDS if seconds < inf else inf
