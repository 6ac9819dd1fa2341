"""Runs the balancer's real policy among owners, for the jobs of `sojourn run` or for those of `sojourn submit`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, inf

from msgspec.structs import replace

from sojourn import policy
from sojourn.model.hosts import HostState
from sojourn.simulator.balancer import SAMPLE_SECONDS
from sojourn.simulator.batch_pool import DECAY_SECONDS, round_after
from sojourn.simulator.owners.office import HostUse
from sojourn.simulator.owners.pool import DECISION_RANK, Guest, Host, OwnedPool, Story
from sojourn.simulator.processor import Action
from sojourn.simulator.workload import UNLIMITED_BYTES

_STATES = {HostUse.OPEN: HostState.UP, HostUse.OWNED: HostState.OWNED, HostUse.ASLEEP: HostState.DRAINING}
_MEASURING_SECONDS = 2 * SAMPLE_SECONDS  # The monitor needs two samples of a new task.


@dataclass(eq=False, slots=True)
class _Task:
    """Holds what Sojourn is doing with a job."""

    id: str
    guest: Guest
    size_bytes: int
    changed_at: float  # when it was last queued, started, restored, paused or unpaused
    began_at: float = inf
    moved_at: float = -inf
    previous_host: str | None = None
    destination: Host | None = None
    is_frozen: bool = False  # by a start, a move, a checkpoint or a restore
    is_held: bool = False
    is_paused: bool = False
    is_leaving: bool = False  # as a checkpoint
    is_saved: bool = False


class SojournRun(OwnedPool):
    """Carries out what `plan` decides for jobs that share the open hosts' processors."""

    is_batch = False
    skips_idle_rounds = True

    def __init__(self, story: Story) -> None:
        super().__init__(story)
        self._costs, self._timing = story.costs, story.costs.timing()
        self._hosts = {host.name: host for host in self.hosts}
        self._views = {host: policy.HostView(host.name, host.cores, 0.0, UNLIMITED_BYTES) for host in self.hosts}
        self._tasks: dict[str, _Task] = {}
        self._head_since: dict[str, float] = {}  # for each user's first waiting job
        self._recent: dict[int, float] = defaultdict(float)  # each user's core-seconds, as of `_counted_at`
        self._plan = policy.Plan()
        self._round_at, self._changed_at, self._counted_at = inf, 0.0, 0.0

    def submitted(self, guest: Guest) -> None:
        def enqueue() -> None:
            size_bytes = self.story.task_bytes if guest.job.memory_bytes is None else guest.job.memory_bytes
            self._tasks[_id(guest)] = _Task(_id(guest), guest, size_bytes, self.clock.now)
            self._changed()

        self.clock.at(self.clock.now + self._costs.submit_seconds, enqueue)

    def use_changed(self, host: Host) -> None:
        self._views[host] = replace(self._views[host], state=_STATES[host.use], going_down=host.use is HostUse.ASLEEP)
        for task in [self._tasks[_id(guest)] for guest in host.guests]:
            task.is_held &= host.use is not HostUse.OPEN
            self._update(task)
        self._changed()

    def ended(self, guest: Guest) -> None:
        del self._tasks[_id(guest)]
        self._changed()

    def _update(self, task: _Task) -> None:
        """Run or stop the task. A real guest goes on at idle priority until it has left, but that is not counted."""
        is_open = task.guest.host is not None and task.guest.host.use is HostUse.OPEN
        self.set_running(task.guest, is_open and not (task.is_frozen or task.is_paused))

    def _changed(self) -> None:
        self._changed_at = self.clock.now
        self._schedule_round(self.clock.now)

    def _schedule_round(self, seconds: float) -> None:
        if (round_at := round_after(seconds)) < self._round_at:
            self._round_at = round_at
            self.clock.at(round_at, self._round, DECISION_RANK)

    def _round(self) -> None:
        if (now := self.clock.now) != self._round_at:
            return
        self._round_at = inf
        if self.is_batch:
            self._count_use()
        if self.skips_idle_rounds and not self._might_act():
            self._plan = policy.Plan()
            return
        self._plan = policy.plan(self._snapshot())
        self._carry_out(self._plan)
        if not self.skips_idle_rounds:
            self._schedule_round(now)
        elif self._is_uneven():
            # Time alone can allow a move for balance. Ever rarer rounds find it soon enough, and never too early.
            self._schedule_round(now + max(_MEASURING_SECONDS, now - self._changed_at))
        self._schedule_round(now + self._plan.review_in_seconds)

    def _might_act(self) -> bool:
        tasks = self._tasks.values()
        return self._is_uneven() or any(not (task.guest.thread or task.destination or task.is_frozen) for task in tasks)

    def _is_uneven(self) -> bool:
        """Return whether some task shares a core, and would have more of one on another host."""
        loads = {host: 0 for host in self.hosts if host.use is HostUse.OPEN}
        for task in self._tasks.values():
            if (host := task.destination or task.guest.host) in loads and not task.is_paused:
                loads[host] += 1
        most = max((load / host.cores for host, load in loads.items()), default=0.0)
        return most > 1 and (self.is_batch or any((load + 1) / host.cores < most for host, load in loads.items()))

    def _count_use(self) -> None:
        kept, self._counted_at = exp((self._counted_at - self.clock.now) / DECAY_SECONDS), self.clock.now
        for uid in self._recent:
            self._recent[uid] *= kept
        for task in self._tasks.values():
            self._recent[task.guest.job.home] += bool(task.guest.thread) * DECAY_SECONDS * (1 - kept)

    def _snapshot(self) -> policy.PoolSnapshot:
        # A host drains before it sleeps, and is then silent.
        awaited = {task.destination for task in self._tasks.values()}
        hosts = (view for host, view in self._views.items() if not view.going_down or host.guests or host in awaited)
        return policy.PoolSnapshot(
            tuple(hosts),
            tuple(self._view(task, task.guest.host) for task in self._tasks.values() if task.guest.host),
            tuple(self._requests()),
            timing=self._timing,
            users={uid: policy.UserView("", recent_core_seconds=seconds) for uid, seconds in self._recent.items()},
            promised=self._plan.promised,
            long_turns=self._plan.long_turns,
        )

    def _view(self, task: _Task, host: Host) -> policy.TaskView:
        now, guest = self.clock.now, task.guest
        done_seconds = guest.job.cpu_seconds - guest.left_seconds
        return policy.TaskView(
            task.id,
            host.name,
            policy.NEW_TASK_LOAD,
            done_seconds,
            task.size_bytes,
            movable=bool(guest.thread) and not task.destination and now >= task.began_at + _MEASURING_SECONDS,
            destination=task.destination.name if task.destination else None,
            previous_host=task.previous_host,
            since_move_seconds=now - task.moved_at,
            uid=guest.job.home,
            held=task.is_held,
            leaving=task.is_leaving,
            batch_job=task.id if self.is_batch else None,
            cores=float(self.is_batch),
            run_seconds=done_seconds,
            paused=task.is_paused,
            since_change_seconds=now - task.changed_at,
            batch_order=(0, guest.number),
        )

    def _requests(self) -> Iterator[policy.StartRequest]:
        now, earlier, uids = self.clock.now, self._head_since, set[int]()
        self._head_since = {}
        for task in (task for task in self._tasks.values() if not task.guest.host):
            if (job := task.guest.job).home not in uids:
                uids.add(job.home)
                self._head_since[task.id] = earlier.get(task.id, now)
            saved_bytes = task.size_bytes * task.is_saved
            yield policy.StartRequest(
                task.id,
                (policy.NewTask(task.id, policy.NEW_TASK_LOAD, saved_bytes, saved_bytes, cores=float(self.is_batch)),),
                job.home,
                waited_seconds=now - task.changed_at,
                head_seconds=now - self._head_since.get(task.id, now),
                is_restore=task.is_saved,
                batch_job=task.id if self.is_batch else None,
                run_seconds=job.cpu_seconds - task.guest.left_seconds,
                batch_order=(0, task.guest.number),
            )

    def _carry_out(self, plan: policy.Plan) -> None:
        for decision in plan.suspensions:
            self._tasks[decision.task].is_held = True
        for decisions, is_paused in ((plan.pauses, True), (plan.unpauses, False)):
            for task in (self._tasks[decision.task] for decision in decisions):
                task.is_paused, task.changed_at = is_paused, self.clock.now
                self.set_running(task.guest, False)
                task.guest.stopped_left_seconds += self._costs.pause_seconds
                self._update(task)
                self._changed()
        for (decision,) in plan.starts.values():
            self._start(self._tasks[decision.task], self._hosts[decision.host])
        for decision in plan.moves:
            self._move(self._tasks[decision.task], self._hosts[decision.host])
        for decision in plan.checkpoints:
            self._checkpoint(self._tasks[decision.task], self._hosts[decision.host])

    def _start(self, task: _Task, host: Host) -> None:
        def begin() -> None:
            task.is_frozen, task.began_at = False, self.clock.now
            self._update(task)
            self._changed()

        seconds = self._costs.destination.seconds_for(task.size_bytes) if task.is_saved else self._costs.start_seconds
        task.guest.lost_seconds += seconds * task.is_saved
        task.is_frozen, task.changed_at = True, self.clock.now
        self.put(task.guest, host)
        host.processor.add(seconds, begin)

    def _move(self, task: _Task, destination: Host) -> None:
        """Have both hosts spend their CPU time on the move, and then freeze the task, unless it has ended."""
        guest, source, parts_left = task.guest, task.guest.host, 2
        assert source is not None

        def freeze() -> None:
            nonlocal parts_left
            parts_left -= 1
            if not parts_left and guest.host:
                task.is_frozen = True
                self._update(task)
                self.clock.at(self.clock.now + self._costs.freeze.seconds_for(task.size_bytes), thaw)

        def thaw() -> None:
            self.put(guest, destination)
            task.destination, task.previous_host, task.moved_at = None, source.name, self.clock.now
            task.is_frozen = task.is_held = False
            task.began_at = min(task.began_at, self.clock.now)
            self._update(task)
            self._changed()

        task.destination = destination
        guest.moves += 1
        self._charge(task, source, self._costs.source.seconds_for(task.size_bytes), freeze)
        self._charge(task, destination, self._costs.destination.seconds_for(task.size_bytes), freeze)

    def _checkpoint(self, task: _Task, host: Host) -> None:
        """Save and stop the task, which costs its host as much as a move."""

        def stop() -> None:
            self.put(task.guest, None)
            task.is_frozen = task.is_held = task.is_paused = task.is_leaving = False
            task.is_saved, task.changed_at = True, self.clock.now
            self._changed()

        task.is_frozen = task.is_leaving = True
        self._update(task)
        self._charge(task, host, self._costs.source.seconds_for(task.size_bytes), stop)

    def _charge(self, task: _Task, host: Host, cpu_seconds: float, then: Action) -> None:
        task.guest.lost_seconds += cpu_seconds
        host.processor.add(cpu_seconds, then)


class SojournSubmit(SojournRun):
    """Carries out what `plan` decides for jobs that each ask for a core of their own."""

    is_batch = True


def _id(guest: Guest) -> str:
    return f"j{guest.number}"
