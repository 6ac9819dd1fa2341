"""What the balancer knows of hosts and tasks, and how heartbeats and load samples change it.

This module has no clock and does no I/O: the caller passes `now`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Protocol

from msgspec.structs import replace

from sojourn import policy
from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.checkpoint_copies import CheckpointCopies
from sojourn.balancer.state.homes import Homes
from sojourn.balancer.state.observations import Backoff, HostTracker, TaskTracker
from sojourn.balancer.state.reported_tasks import has_only_run, may_follow
from sojourn.balancer.state.restore_claims import RestoreClaims
from sojourn.balancer.state.task_history import TaskHistory
from sojourn.balancer.state.task_index import TaskIndex
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.dependants import home_waits
from sojourn.model.hosts import HostAvailability, HostInfo, PendingWait, Sample
from sojourn.model.limits import START_SECONDS
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import ACCESS_CODES, Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.selectors import host_matches, must_stop_together
from sojourn.model.signals import MEMORY_HOLD, OWNER_HOLD, SHARE_HOLD, SUSPEND_HOLD
from sojourn.model.tasks import TaskInfo, TaskState, with_known_facts
from sojourn.policy.snapshot import SMALL_MOVE_BYTES
from sojourn.protocol import contact, epochs

SILENCE_SECONDS = 4.0
ORDER_SECONDS = 5.0
MISSING_SECONDS = START_SECONDS + 5


def _durable_fields(task: TaskInfo) -> object:
    """Return the fields whose change must be written to the store."""
    return (
        task.host,
        task.epoch,
        task.state,
        task.checkpoints,
        task.in_queue,
        task.displaced,
        task.restart,
        task.copy_host,
        task.time_limit,
    )


class ReserveConfig(Protocol):
    """The part of the configuration that the registry needs: how much memory each host keeps back from tasks."""

    def memory_reserve_bytes(self, host: str) -> int: ...


class Registry:
    """Holds the balancer's view of every host and task, and builds the policy's snapshots from it."""

    def __init__(
        self,
        config: ReserveConfig,
        tasks: Iterable[TaskInfo],
        claims: Iterable[RestoreClaim] = (),
        *,
        timing: policy.MoveTiming | None = None,
        began_at: float = 0.0,
        term: int = 0,
        history: TaskHistory | None = None,
    ) -> None:
        self.config, self.timing, self._term = config, timing or policy.MoveTiming(), term
        self.began_at = began_at  # when the balancer could first hear from hosts
        self.tasks: dict[str, TaskInfo] = {}
        self.history = history or TaskHistory()
        self.copies = CheckpointCopies()
        self.index = TaskIndex(self.tasks)
        # Each is called with a task's old and new record, unless the task has only run on.
        self.observers: list[Callable[[TaskInfo | None, TaskInfo], None]] = []
        self.claims = RestoreClaims(self.tasks, claims, MISSING_SECONDS)
        self.waiting: set[str] = set()  # tasks that wait for room, because they are queued or preempted
        self.starting: set[str] = set()  # tasks that are assigned to a host that has not been told yet
        # by uid and submit host: the hosts that do not admit the user from there
        self.denied_hosts: dict[tuple[int, str], frozenset[str]] = {}
        self.leased: set[str] = set()
        self._doubts: dict[str, tuple[TaskInfo, ...]] = {}  # by host: its frozen copies whose moves are in doubt
        self._jobs: dict[str, set[str]] = defaultdict(set)
        self._live = defaultdict[str, set[str]](set)
        self._hosts = defaultdict[str, HostTracker](HostTracker)
        self._notes: dict[str, TaskTracker] = {}  # only for tasks that are active
        self._linked_jobs: set[str] = set()  # jobs whose tasks can only be stopped together
        self._matching: dict[tuple[str, ...], frozenset[str]] = {}
        self.homes = Homes(self._hosts, self._notes, self._live)
        for task in tasks:
            self.put(task)

    def put(self, task: TaskInfo) -> bool:
        """Add or replace the task's record, and return whether the change must be written to the store."""
        old = self.tasks.get(task.task)
        if old:
            task = with_known_facts(task, old)
            self.history.record_change(old, task)
            self._live[old.host].discard(task.task)
            if (task.is_inactive or task.host != old.host) and (notes := self._notes.get(task.task)):
                self._hosts[old.host].freed[task.task] = notes.sampled_bytes(old.host)
            if old.host != task.host and task.task in self._notes:
                self._notes[task.task].missing_since = None
            if task.state is TaskState.CHECKPOINTED or task.restarting:
                last = self._notes[task.task].sample if task.task in self._notes else None
                saved_bytes = max(old.saved_bytes, old.memory_bytes, last.memory_bytes if last else 0)
                task = replace(task, saved_bytes=saved_bytes)
        self.tasks[task.task] = task
        self._jobs[task.job].add(task.task)
        self.index.put(old, task)
        for observer in self.observers:
            observer(old, task)
        hosts = [one.host if one and not one.is_inactive else None for one in (old, task)]
        for host in hosts if hosts[0] != hosts[1] else ():
            if host and host in self._hosts:
                self._hosts[host].turnover += 1
        if must_stop_together([task]):
            self._linked_jobs.add(task.job)
        (self.waiting.add if task.in_queue or task.displaced else self.waiting.discard)(task.task)
        (self.leased.add if task.lease_seconds and not task.ended else self.leased.discard)(task.task)
        self.homes.put(task, is_waiting=task.task in self.waiting)
        if task.is_inactive:
            self._notes.pop(task.task, None)
        else:
            if task.task not in self._notes:
                self._notes[task.task] = TaskTracker.of(task)
            self._live[task.host].add(task.task)
            if task.host in self._hosts:
                self._hosts[task.host].freed.pop(task.task, None)
        return old is None or _durable_fields(old) != _durable_fields(task)

    def drop(self, task_id: str) -> None:
        if task := self.tasks.pop(task_id, None):
            self._live[task.host].discard(task_id)
            self._notes.pop(task_id, None)
            self.homes.drop(task)
            self.index.drop(task)
            self.history.drop(task_id)
            self.waiting.discard(task_id)
            self.leased.discard(task_id)
            self._matching.pop(task.hosts, None)
            self._jobs[task.job].discard(task_id)
            if not self._jobs[task.job]:
                del self._jobs[task.job]
                self._linked_jobs.discard(task.job)

    def drop_copy(self, task_id: str, digest: str, host: str) -> None:
        """Take a checkpoint's copy off the record. It also counts as unusable, in case the task's host lists it."""
        task = self.tasks[task_id]
        listed = (
            replace(one, hosts=tuple(other for other in one.hosts if other != host)) if one.digest == digest else one
            for one in task.checkpoints
        )
        self.tasks[task_id] = replace(task, checkpoints=tuple(listed))
        self.copies.unusable.add((digest, host))

    def live_tasks(self) -> list[TaskInfo]:
        return self.index.unended()

    def job_ids(self) -> Collection[str]:
        return self._jobs.keys()

    def job(self, job: str) -> list[TaskInfo]:
        return sorted((self.tasks[task] for task in self._jobs.get(job, ())), key=lambda task: task.index)

    def unit(self, task: TaskInfo) -> list[TaskInfo]:
        """Return the task, together with any tasks that can only be stopped and started with it."""
        return self.job(task.job) if task.job in self._linked_jobs else [task]

    def tasks_on(self, host: str) -> list[TaskInfo]:
        return [self.tasks[task] for task in sorted(self._live[host])]

    def unended_on(self, host: str) -> set[str]:
        return {task.task for task in self.live_tasks() if task.host == host}

    def in_doubt(self) -> dict[str, TaskInfo]:
        """Return the copies that are frozen on a source that does not know whether the destination took over.

        A copy is left out if its task is known to have stopped or moved again since, or if the copy is fenced.
        """
        return {
            copy.task: copy
            for copies in self._doubts.values()
            for copy in copies
            if (known := self.tasks.get(copy.task))
            and not known.is_inactive
            and known.epoch <= copy.epoch + 1
            and not epochs.is_fenced(copy.epoch, known.epoch)
        }

    def reserved_on(self, task: str) -> set[str]:
        """Return the hosts that were last heard to be taking the task, or to be finishing its move."""
        return {host for host, notes in self._hosts.items() if task in notes.reserved}

    def destinations(self, task: TaskInfo) -> set[str]:
        """Return the hosts to which the task was last heard to be moving."""
        named = task.destination, *(notes.destinations.get(task.task) for notes in self._hosts.values())
        return {host for host in named if host}

    def is_move_unknown(self, doubt: TaskInfo) -> bool:
        """Return whether the destination of this copy in doubt has answered that it has no record of the move."""
        return doubt.task in self._hosts[doubt.host].unknown_moves

    def last_contact(self, host: str) -> contact.Period:
        """Return when the host last heard from a balancer. All times before this balancer's term count as `-inf`."""
        return self._hosts[host].contact_since, self._hosts[host].reported_at

    def hosts_matching(self, globs: tuple[str, ...]) -> frozenset[str] | None:
        """Return the hosts that match the globs. With no globs, return None, which stands for any host."""
        if globs and globs not in self._matching:
            self._matching[globs] = frozenset(host for host in self._hosts if host_matches(host, globs))
        return self._matching[globs] if globs else None

    def is_current(self, task: TaskInfo) -> bool:
        """Return whether the host in this record may still accept a signal request for the task.

        It may not once a restore has claimed the task, because the restored copy may be running before it is reported.
        """
        known = self.tasks.get(task.task)
        return task.task not in self.claims and (known is None or known.epoch == task.epoch)

    def observe(self, host: str, sample: Sample, now: float) -> None:
        notes = self._hosts[host]
        notes.sample, notes.sampled_at = replace(sample, tasks=()), now
        notes.swapped_bytes = sum(usage.swapped_bytes for usage in sample.tasks)
        # The sample may still include the pod of a task that has just gone.
        notes.freed = {usage.task: usage.memory_bytes for usage in sample.tasks if usage.task in notes.freed}
        notes.record_owner_load(sample.owner_load, amid_own_work=len(sample.tasks) < len(self._live[host]))
        for usage in sample.tasks:
            if usage.task in self._live[host]:
                task, task_notes = self.tasks[usage.task], self._notes[usage.task]
                task_notes.sample, task_notes.sampled_on = usage, host
                # A task that is frozen for a move, an owner, memory or a share looks idle, but is not once it goes on.
                is_held = any(hold in (OWNER_HOLD, MEMORY_HOLD, SHARE_HOLD) for hold in task.holds)
                if task.state in (TaskState.RUNNING, TaskState.SUSPENDED) and not is_held:
                    task_notes.loads.append(usage.load)
                if task_notes.files and task.home == host:
                    task_notes.files.record_sample_at_home(usage, now)

    def report(self, host: str, heartbeat: Heartbeat, now: float, wall_time: float) -> list[TaskInfo]:
        """Apply a host's heartbeat, and return the tasks that must be written to the store."""
        notes = self._hosts[host]
        if notes.reported_at == -inf:
            self._matching.clear()
        notes.reported_at, notes.reserved, notes.roster_version = now, heartbeat.reserved, heartbeat.roster_version
        notes.waits, notes.unknown_moves = heartbeat.waits, heartbeat.unknown_moves
        notes.destinations, notes.home_support = heartbeat.destinations, heartbeat.home_support
        notes.runs_batch_jobs = heartbeat.runs_batch_jobs
        if heartbeat.contact is None:  # The host's only contact can be the reply to this heartbeat.
            notes.contact_since = now
        else:
            notes.contact_since = heartbeat.contact.at if heartbeat.contact.term == self._term else -inf
        if doubts := tuple(task for task in heartbeat.tasks if task.state is TaskState.UNKNOWN and task.host == host):
            self._doubts[host] = doubts
        else:
            self._doubts.pop(host, None)
        if heartbeat.availability:
            notes.availability, notes.availability_at = heartbeat.availability, now
        for move in (move for move in heartbeat.moves if move.source == host and move.task in self.tasks):
            self.history.record_move(move)
        moved = [task for move in heartbeat.moves if move.source == host and (task := self._apply_move(move, now))]
        changed = [self.tasks[task.task] for task in moved if self.put(task)]
        for task in heartbeat.tasks:
            known = self.tasks.get(task.task)
            if task.host == host and known and has_only_run(known, task):
                self.tasks[task.task] = task
            elif task.host == host and (known is None or may_follow(known, task, task.task in self.claims)):
                # The suspend hold was lost with the task's pod, so the record must keep it.
                suspended = known and task.restarting and SUSPEND_HOLD in known.holds
                if self.put(replace(task, holds=(SUSPEND_HOLD,)) if suspended else task):
                    changed.append(self.tasks[task.task])
            is_taken = (now_known := self.tasks.get(task.task)) and (now_known.host, now_known.epoch) == (
                host,
                task.epoch,
            )
            if task.home and is_taken and task.task in self._notes:
                self._notes[task.task].record_report(task, now)
        if heartbeat.complete:
            present = {*heartbeat.reserved, *self.starting, *(task.task for task in heartbeat.tasks)}
            changed += self._mark_lost(host, present, now, wall_time)
        return changed

    def record_order(self, task: str, destination: str, now: float) -> None:
        """Count the task as moving until its host has had time to report the move."""
        self._notes[task].ordered_to, self._notes[task].ordered_until = destination, now + ORDER_SECONDS

    def record_pause(self, task: str, now: float, *, is_paused: bool) -> None:
        """Count the task as paused or unpaused until its host has had time to report that."""
        if notes := self._notes.get(task):
            notes.ordered_pause, notes.pause_ordered_until, notes.changed_at = is_paused, now + ORDER_SECONDS, now

    def is_paused(self, task: TaskInfo, now: float) -> bool:
        return self._notes[task.task].is_paused(task, now)

    def runs_batch_jobs(self, host: str) -> bool | None:
        """Return whether the host knows batch jobs, time limits and output files, or None if it has not reported."""
        return None if (notes := self._hosts[host]).reported_at == -inf else notes.runs_batch_jobs

    def record_failed_move(self, task: str, destination: str, now: float) -> None:
        """Record that a move failed, so that the task avoids the destination for a while."""
        if notes := self._notes.get(task):
            notes.backoff.add(destination, now)
            notes.refusals.add(destination, now)
            notes.ordered_until = -inf

    def clear_order(self, task: str) -> None:
        if notes := self._notes.get(task):
            notes.ordered_until = -inf

    def record_evictions(self, tasks: Iterable[str], now: float) -> None:
        for task in tasks:
            if notes := self._notes.get(task):
                notes.record_eviction(now)

    def record_failed_checkpoint(self, task: str, now: float) -> None:
        if notes := self._notes.get(task):
            notes.failed_checkpoints.add("", now)

    def _apply_move(self, move: MoveInfo, now: float) -> TaskInfo | None:
        """Record a move's outcome, and return the task's new record if the move has changed it."""
        known = self.tasks.get(move.task)
        if known is None or move.epoch < known.epoch or (known.is_inactive and move.epoch == known.epoch):
            return None
        if move.predicted_bytes and known.memory_bytes > SMALL_MOVE_BYTES and move.task in self._notes:
            self._notes[move.task].traffic_ratio = move.predicted_bytes / known.memory_bytes
        if notes := self._notes.get(move.task):
            notes.record_reasons(move.source, move.reasons)
        # A host that denies access to the user says nothing about the task.
        if any(reason.code in ACCESS_CODES for reason in move.reasons):
            self.clear_order(move.task)
            return None
        # An abort says nothing about the destination.
        if any(reason.code == ReasonCode.ABORTED for reason in move.reasons):
            if notes := self._notes.get(move.task):  # The task gets the same cooldown as after a move.
                notes.ordered_until, notes.moved_at = -inf, now
            return None
        if move.outcome is not MoveOutcome.MOVED:
            if notes and any(reason.code == ReasonCode.MAX_FREEZE for reason in move.reasons):
                notes.record_long_freeze(move.destination, now)
            else:
                self.record_failed_move(move.task, move.destination, now)
            return None
        if notes := self._notes.get(move.task):
            notes.ordered_until, notes.moved_at, notes.previous_host = -inf, now, move.source
            notes.backoff.failures, notes.refusals, notes.wrote_on = 0, Backoff(), None
            notes.long_freezes = Backoff()
        if move.epoch == known.epoch:
            return None
        arrived = replace(known, host=move.destination, epoch=move.epoch, moves=known.moves + 1)
        # A restore is also reported as a move, of a task that had ended or was waiting.
        arrived = replace(arrived, exit_code=None, ended_at=None, displaced=False, in_queue=False, restarting=False)
        is_paused = SHARE_HOLD in known.holds and not known.is_inactive
        arrived = replace(arrived, copy_host=None, holds=(SHARE_HOLD,) * is_paused)
        return replace(arrived, state=TaskState.RUNNING, destination=None, reasons=(), home_traffic=None)

    def _mark_lost(self, host: str, present: set[str], now: float, wall_time: float) -> list[TaskInfo]:
        """Mark as lost, and return, the tasks that the host's complete heartbeats have kept leaving out.

        A host is the authority on which tasks it has.
        """
        lost = []
        for task_id in list(self._live[host]):
            notes = self._notes[task_id]
            if task_id in present:
                notes.missing_since = None
            elif notes.missing_since is None:
                notes.missing_since = now
            elif now - notes.missing_since > MISSING_SECONDS:
                reason = Reason(ReasonCode.NOT_ON_HOST, f"{host} answers and has no record of it.")
                lost.append(lost_tasks.after_loss(self.tasks[task_id], reason, wall_time))
                self.put(lost[-1])
        return lost

    def answers(self, host: str, now: float) -> bool:
        """Return whether the host's migrator has sent a heartbeat recently."""
        return now - self._hosts[host].reported_at < SILENCE_SECONDS

    def just_started(self, now: float) -> bool:
        """Return whether the balancer has started so recently that a working host may not have reported yet."""
        return now - self.began_at < SILENCE_SECONDS

    def is_up(self, host: str, now: float) -> bool:
        """Return whether both the host's migrator and its monitor have reported recently."""
        return self.answers(host, now) and now - self._hosts[host].sampled_at < SILENCE_SECONDS

    def silent_seconds(self, host: str, now: float) -> float:
        """Return the time since the last heartbeat from the host's migrator."""
        return now - self._hosts[host].reported_at

    def roster_version(self, host: str) -> int:
        return self._hosts[host].roster_version

    def pending_waits(self, hosts: Iterable[str], waiter: str, now: float) -> list[PendingWait]:
        """Return the rows for `sojourn status`: the waits of the balancer, of the other daemons and of tasks."""
        found: list[PendingWait] = []
        for host, notes in ((host, self._hosts[host]) for host in hosts):
            daemons = ("migrator", "a report", notes.reported_at), ("monitor", "a sample", notes.sampled_at)
            for role, what, heard_at in daemons:
                if (seconds := now - max(heard_at, self.began_at)) >= SILENCE_SECONDS:
                    found.append(PendingWait(waiter, f"the {role} on {host}", what, round(seconds, 1)))
            if self.answers(host, now):
                found += (*notes.waits, *home_waits(self.tasks[task] for task in self._live[host]))
        return found

    def availability(self, host: str) -> HostAvailability | None:
        return self._hosts[host].availability

    def task_info(self, task: TaskInfo, now: float) -> TaskInfo:
        if (
            task.ended
            and task.host
            and self.silent_seconds(task.host, now) >= SILENCE_SECONDS
            and not self.just_started(now)
        ):
            return replace(task, is_host_silent=True)
        if task.is_inactive:
            return task
        if not self.answers(task.host, now):
            return replace(task, state=TaskState.UNKNOWN)
        usage = self._notes[task.task].sample if task.task in self._notes else None
        return replace(task, cpu=usage.cpu) if usage and usage.cpu != task.cpu else task

    def host_info(self, host: str, now: float) -> HostInfo:
        tasks = [(self.tasks[task], self._notes[task]) for task in self._live[host]]
        return self._hosts[host].info(host, tasks, now, is_up=self.is_up(host, now))

    def snapshot(self, now: float) -> policy.PoolSnapshot:
        """Return the hosts that answer and their tasks. The caller adds the requests and the configured limits."""
        hosts = tuple(self._host_view(host, now) for host in self._hosts if self.answers(host, now))
        tasks = tuple(self.view(self.tasks[task], now) for host in hosts for task in self._live[host.name])
        return policy.PoolSnapshot(hosts, tasks, timing=self.timing)

    def _host_view(self, host: str, now: float) -> policy.HostView:
        notes, tasks = self._hosts[host], (self._notes[task] for task in self._live[host])
        fresh = self.is_up(host, now) and notes.availability is not None
        return notes.view(host, tasks, self.config.memory_reserve_bytes(host), fresh, now)

    def hosts_denying(self, subject: TaskInfo | User) -> frozenset[str]:
        return self.denied_hosts.get((subject.uid, subject.submit_host), frozenset())

    def view(self, task: TaskInfo, now: float) -> policy.TaskView:
        notes = self._notes.get(task.task) or TaskTracker.of(task)
        unit = task.job if task.job in self._linked_jobs else None
        view = notes.view(task, self.hosts_matching(task.hosts) if task.hosts else None, unit, now)
        if (identity := task.batch_identity) and identity.is_exclusive and identity.cores:
            view = replace(view, cores=sample.cpus) if (sample := self._hosts[task.host].sample) else view
        elif identity and task.parent and (first := self.tasks.get(f"{task.job}.0")) and first.ended:
            view = replace(view, cores=task.cpus)  # It has outlived the task whose cores it shared.
        if self.denied_hosts and (denied := self.hosts_denying(task)):
            return replace(view, avoided_hosts=view.avoided_hosts | denied, refused_by=view.refused_by | denied)
        return view
