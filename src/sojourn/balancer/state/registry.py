"""What the balancer knows of hosts and tasks, and how reports change it. No clock and no I/O: `now` is passed in."""

from collections import defaultdict
from collections.abc import Container, Iterable
from math import inf
from statistics import median_low
from typing import Protocol

from msgspec.structs import replace

from sojourn import policy
from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.observations import Backoff, HostNotes, TaskNotes
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.hosts import HostAvailability, HostInfo, HostState, PendingWait, Sample
from sojourn.model.limits import START_SECONDS
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import ACCESS_CODES, Reason, ReasonCode
from sojourn.model.selectors import matches, stop_together
from sojourn.model.signals import OWNER_HOLD, SUSPEND_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.policy.learning import SMALL_BYTES

SILENCE_SECONDS = 4.0
ORDER_SECONDS = 5.0
MISSING_SECONDS = START_SECONDS + 5


def _essence(task: TaskInfo) -> object:
    return task.host, task.epoch, task.state, task.checkpoints, task.in_queue, task.displaced, task.restart


def _may_follow(known: TaskInfo, told: TaskInfo) -> bool:
    """An epoch is one host's, and a task one user's. A report can be overtaken, and a host tells of an exit once."""
    if told.uid != known.uid or told.epoch != known.epoch:
        return told.uid == known.uid and told.epoch > known.epoch
    return known.host in (told.host, "") and (told.ended or known.state is not TaskState.EXITED)


def _has_only_run(known: TaskInfo, told: TaskInfo) -> bool:
    """As nearly every task has between two reports."""
    same = replace(known, cpu_seconds=told.cpu_seconds, memory_bytes=told.memory_bytes) == told
    return same and told.state is TaskState.RUNNING and not told.restarting


class MemoryReserves(Protocol):
    """The part of the configuration that the registry needs: how much memory each host keeps back from tasks."""

    def memory_reserve_bytes(self, host: str) -> int: ...


class Registry:
    def __init__(
        self, reserves: MemoryReserves, tasks: Iterable[TaskInfo], claims: Iterable[RestoreClaim] = ()
    ) -> None:
        self.reserves = reserves
        self.began_at = 0.0  # when the balancer could first hear from hosts
        self.prices = policy.Prices()
        self.tasks: dict[str, TaskInfo] = {}
        self.claims = {claim.task: claim for claim in claims}  # by restores under way
        self.waiting: set[str] = set()  # for room: in the queue, or displaced
        self.starting: set[str] = set()  # claimed for a host that has not been told yet
        self.turned_away: dict[int, frozenset[str]] = {}  # by uid: the hosts that do not admit the user
        self.leased: set[str] = set()
        self._doubts: dict[str, tuple[TaskInfo, ...]] = {}  # by host: its copies that wait for a destination's word
        self._claims_missing_since: dict[str, float] = {}
        self._jobs: dict[str, set[str]] = defaultdict(set)
        self._live: dict[str, set[str]] = defaultdict(set)
        self._hosts: dict[str, HostNotes] = defaultdict(HostNotes)
        self._notes: dict[str, TaskNotes] = {}  # of tasks that are not dormant
        self._linked: set[str] = set()  # jobs whose tasks stop only together
        self._matching: dict[tuple[str, ...], frozenset[str]] = {}
        for task in tasks:
            self.put(task)

    def put(self, task: TaskInfo) -> bool:
        """Says whether the change is worth storing."""
        old = self.tasks.get(task.task)
        if old:
            self._live[old.host].discard(task.task)
            if (task.is_inactive or task.host != old.host) and (notes := self._notes.get(task.task)):
                self._hosts[old.host].freed[task.task] = notes.sampled_bytes(old.host)
            if old.host != task.host and task.task in self._notes:
                self._notes[task.task].missing_since = None
            if task.state is TaskState.CHECKPOINTED or task.restarting:
                last = self._notes[task.task].sample if task.task in self._notes else None
                task = replace(
                    task, saved_bytes=max(old.saved_bytes, old.memory_bytes, last.memory_bytes if last else 0)
                )
        self.tasks[task.task] = task
        self._jobs[task.job].add(task.task)
        if stop_together([task]):
            self._linked.add(task.job)
        (self.waiting.add if task.in_queue or task.displaced else self.waiting.discard)(task.task)
        (self.leased.add if task.lease_seconds and not task.ended else self.leased.discard)(task.task)
        if task.is_inactive:
            self._notes.pop(task.task, None)
        else:
            if task.task not in self._notes:
                self._notes[task.task] = TaskNotes.of(task)
            self._live[task.host].add(task.task)
            if task.host in self._hosts:
                self._hosts[task.host].freed.pop(task.task, None)
        return old is None or _essence(old) != _essence(task)

    def drop(self, task_id: str) -> None:
        if task := self.tasks.pop(task_id, None):
            self._live[task.host].discard(task_id)
            self._notes.pop(task_id, None)
            self.waiting.discard(task_id)
            self.leased.discard(task_id)
            self._matching.pop(task.hosts, None)
            self._jobs[task.job].discard(task_id)
            if not self._jobs[task.job]:
                del self._jobs[task.job]
                self._linked.discard(task.job)

    def live_tasks(self) -> list[TaskInfo]:
        return [task for task in self.tasks.values() if not task.ended]

    def job(self, job: str) -> list[TaskInfo]:
        return sorted((self.tasks[task] for task in self._jobs.get(job, ())), key=lambda task: task.index)

    def unit(self, task: TaskInfo) -> list[TaskInfo]:
        """The task, with any that stop and start only with it."""
        return self.job(task.job) if task.job in self._linked else [task]

    def tasks_on(self, host: str) -> list[TaskInfo]:
        return [self.tasks[task] for task in sorted(self._live[host])]

    def unended_on(self, host: str) -> set[str]:
        return {task.task for task in self.tasks.values() if task.host == host and not task.ended}

    def doubts(self) -> dict[str, TaskInfo]:
        """The copies that are held still on a source, where nothing later is known than that their move was made."""
        return {
            copy.task: copy
            for copies in self._doubts.values()
            for copy in copies
            if (known := self.tasks.get(copy.task))
            and not known.is_inactive
            and known.epoch <= copy.epoch + 1
            and not lost_tasks.is_fenced(copy.epoch, known)
        }

    def may_be_elsewhere(self, task: TaskInfo, gone: Container[str], now: float) -> bool:
        """A host that is not gone was last heard to be taking it over, or has not been heard on that."""
        if any(task.task in notes.reserved for host, notes in self._hosts.items() if host not in gone):
            return True
        return task.destination is not None and task.destination not in gone and not self.answers(task.destination, now)

    def fenced_copies(self, report: Heartbeat) -> tuple[tuple[tuple[str, int], ...], tuple[tuple[str, int], ...]]:
        """The copies that are to end, and those that are to become checkpoints, each with its task's epoch now."""
        void, stale = list[tuple[str, int]](), list[tuple[str, int]]()
        for copy in report.tasks:
            known = self.tasks.get(copy.task)
            if known is None or known is copy or known.epoch < copy.epoch or copy.is_inactive:
                continue
            in_doubt = copy.state is TaskState.UNKNOWN
            if lost_tasks.is_fenced(copy.epoch, known):
                kept = known.host == copy.host and known.epoch % lost_tasks.EPOCH_STRIDE == 0 and not known.is_inactive
                (stale if kept else void).append((copy.task, known.epoch))
            elif in_doubt and known.host != copy.host and known.epoch > copy.epoch + (not known.is_inactive):
                void.append((copy.task, known.epoch))  # it has run on the destination, and gone on or stopped since
        return tuple(void), tuple(stale)

    def hosts_matching(self, globs: tuple[str, ...]) -> frozenset[str] | None:
        """None for any host."""
        if globs and globs not in self._matching:
            self._matching[globs] = frozenset(host for host in self._hosts if matches(host, globs))
        return self._matching[globs] if globs else None

    def claim(self, claim: RestoreClaim) -> None:
        task = self.tasks.get(claim.task)
        if (
            self.claims.get(claim.task, claim) != claim
            or task is None
            or not task.is_inactive
            or task.epoch != claim.epoch
        ):
            raise SojournError(f"Another restore of {claim.task} came first.", ErrorKind.REFUSED)
        self.claims[claim.task] = claim

    def settle_claims(self, host: str, report: Heartbeat, now: float) -> bool:
        """One ends with its restore, or once its destination keeps showing that no copy can start there."""
        before, over = len(self.claims), {move.move for move in report.moves}
        for claim in list(self.claims.values()):
            task = self.tasks.get(claim.task)
            if host == claim.destination and (claim.task in report.reserved or not report.complete):
                self._claims_missing_since.pop(claim.move, None)
            elif host == claim.destination:
                self._claims_missing_since.setdefault(claim.move, now)
            missing = (
                host == claim.destination and now - self._claims_missing_since.get(claim.move, now) > MISSING_SECONDS
            )
            if missing or claim.move in over or task is None or task.epoch > claim.epoch:
                del self.claims[claim.task]
                self._claims_missing_since.pop(claim.move, None)
        return len(self.claims) < before

    def speaks_for(self, task: TaskInfo) -> bool:
        """Whether this record's host can take a notice for the task. A restored copy may be running unreported."""
        known = self.tasks.get(task.task)
        return task.task not in self.claims and (known is None or known.epoch == task.epoch)

    def superseded(self, report: Heartbeat) -> tuple[tuple[str, int], ...]:
        return tuple(
            (task.task, epoch)
            for task in report.tasks
            if (epoch := self.tasks.get(task.task, task).epoch) > task.epoch and task.is_inactive
        )

    def observe(self, host: str, sample: Sample, now: float) -> None:
        notes = self._hosts[host]
        notes.sample, notes.sampled_at = replace(sample, tasks=()), now
        # The pod of one that has just gone may still be in it.
        notes.freed = {use.task: use.memory_bytes for use in sample.tasks if use.task in notes.freed}
        notes.note_load(sample.owner_load, amid_own_work=len(sample.tasks) < len(self._live[host]))
        for use in sample.tasks:
            if use.task in self._live[host]:
                task, task_notes = self.tasks[use.task], self._notes[use.task]
                task_notes.sample, task_notes.sampled_on = use, host
                # One that is frozen for a move or an owner looks idle, but will not be when it arrives.
                if task.state in (TaskState.RUNNING, TaskState.SUSPENDED) and OWNER_HOLD not in task.holds:
                    task_notes.loads.append(use.load)

    def report(self, host: str, report: Heartbeat, now: float, wall_time: float) -> list[TaskInfo]:
        """Returns the tasks that must be stored again."""
        notes = self._hosts[host]
        if notes.reported_at == -inf:
            self._matching.clear()
        notes.reported_at, notes.reserved, notes.roster_version = now, report.reserved, report.roster_version
        notes.waits = report.waits
        self._doubts[host] = tuple(
            task for task in report.tasks if task.state is TaskState.UNKNOWN and task.host == host
        )
        if not self._doubts[host]:
            del self._doubts[host]
        if report.availability:
            notes.standing, notes.standing_at = report.availability, now
        news = [task for move in report.moves if move.source == host and (task := self._after(move, now))]
        changed = [task for task in news if self.put(task)]
        for task in report.tasks:
            known = self.tasks.get(task.task)
            if task.host == host and known and _has_only_run(known, task):
                self.tasks[task.task] = task
            elif task.host == host and (known is None or _may_follow(known, task)):
                suspended = known and task.restarting and SUSPEND_HOLD in known.holds  # which went with its pod
                if self.put(replace(task, holds=(SUSPEND_HOLD,)) if suspended else task):
                    changed.append(self.tasks[task.task])
        if report.complete:
            changed += self._mourn(
                host, {*report.reserved, *self.starting, *(task.task for task in report.tasks)}, now, wall_time
            )
        return changed

    def ordered(self, task: str, destination: str, now: float) -> None:
        self._notes[task].ordered_to, self._notes[task].ordered_until = destination, now + ORDER_SECONDS

    def failed(self, task: str, destination: str, now: float) -> None:
        if notes := self._notes.get(task):
            notes.bars.add(destination, now)
            notes.refusals.add(destination, now)
            notes.ordered_until = -inf

    def unordered(self, task: str) -> None:
        if notes := self._notes.get(task):
            notes.ordered_until = -inf

    def ousted(self, tasks: Iterable[str], now: float) -> None:
        for task in tasks:
            if notes := self._notes.get(task):
                notes.ousted(now)

    def unsaved(self, task: str, now: float) -> None:
        if notes := self._notes.get(task):
            notes.failed_saves.add("", now)

    def _after(self, move: MoveInfo, now: float) -> TaskInfo | None:
        known = self.tasks.get(move.task)
        if known is None or move.epoch < known.epoch or (known.is_inactive and move.epoch == known.epoch):
            return None
        if move.predicted_bytes and known.memory_bytes > SMALL_BYTES and move.task in self._notes:
            self._notes[move.task].traffic = move.predicted_bytes / known.memory_bytes
        if any(reason.code in ACCESS_CODES for reason in move.reasons):  # no fault of the task's
            self.unordered(move.task)
            return None
        if any(reason.code == ReasonCode.ABORTED for reason in move.reasons):  # nor of the destination's
            if notes := self._notes.get(move.task):  # the task stays for as long as after a move
                notes.ordered_until, notes.moved_at = -inf, now
            return None
        if move.outcome is not MoveOutcome.MOVED:
            self.failed(move.task, move.destination, now)
            return None
        if notes := self._notes.get(move.task):
            notes.ordered_until, notes.moved_at, notes.came_from = -inf, now, move.source
            notes.bars.failures, notes.refusals = 0, Backoff()
        if move.epoch == known.epoch:
            return None
        arrived = replace(known, host=move.destination, epoch=move.epoch, moves=known.moves + 1)
        # A restore is a move too, of a task that had ended or was waiting.
        arrived = replace(arrived, exit_code=None, ended_at=None, displaced=False, in_queue=False, restarting=False)
        return replace(arrived, state=TaskState.RUNNING, destination=None, holds=(), reasons=())

    def _mourn(self, host: str, present: set[str], now: float, wall_time: float) -> list[TaskInfo]:
        """A host is the authority on its tasks. One that it keeps not naming, while it names the rest, is lost."""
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
        return now - self._hosts[host].reported_at < SILENCE_SECONDS

    def is_new(self, now: float) -> bool:
        """A host may be up, and not heard from yet."""
        return now - self.began_at < SILENCE_SECONDS

    def is_up(self, host: str, now: float) -> bool:
        return self.answers(host, now) and now - self._hosts[host].sampled_at < SILENCE_SECONDS

    def silent_seconds(self, host: str, now: float) -> float:
        """Of its migrator."""
        return now - self._hosts[host].reported_at

    def roster_version(self, host: str) -> int:
        return self._hosts[host].roster_version

    def delays(self, hosts: Iterable[str], waiter: str, now: float) -> list[PendingWait]:
        """The balancer's for each host's word, and those that the hosts have reported."""
        found: list[PendingWait] = []
        for host, notes in ((host, self._hosts[host]) for host in hosts):
            for role, what, heard_at in (
                ("migrator", "a report", notes.reported_at),
                ("monitor", "a sample", notes.sampled_at),
            ):
                if (seconds := now - max(heard_at, self.began_at)) >= SILENCE_SECONDS:
                    found.append(PendingWait(waiter, f"the {role} on {host}", what, round(seconds, 1)))
            found += notes.waits if self.answers(host, now) else ()
        return found

    def standing(self, host: str) -> HostAvailability | None:
        return self._hosts[host].standing

    def task_info(self, task: TaskInfo, now: float) -> TaskInfo:
        if task.is_inactive:
            return task
        if not self.answers(task.host, now):
            return replace(task, state=TaskState.UNKNOWN)
        use = self._notes[task.task].sample if task.task in self._notes else None
        return replace(task, cpu=use.cpu) if use else task

    def host_info(self, host: str, now: float) -> HostInfo:
        notes, tasks = self._hosts[host], self._live[host]
        info = HostInfo(host, HostState.UP if self.is_up(host, now) else HostState.UNKNOWN, len(tasks))
        if info.state is HostState.UNKNOWN and (heard_at := min(notes.reported_at, notes.sampled_at)) > -inf:
            info = replace(info, silent_seconds=round(now - heard_at, 1))
        if standing := notes.standing:
            taken = standing.lingering_gpus + sum(self.tasks[task].gpus for task in tasks)
            info = replace(info, speed=standing.speed, gpus=standing.gpus, gpus_free=max(0, standing.gpus - taken))
            info = replace(info, state=standing.state, cause=standing.cause) if info.state is HostState.UP else info
            info = replace(info, present=standing.present) if info.state is HostState.OWNED else info
        if (sample := notes.sample) is None:
            return info
        owner_load = median_low(notes.owner_loads)
        return replace(
            info,
            cpus=sample.cpus,
            load=round(owner_load + sum(median_low(self._notes[task].loads) for task in tasks), 2),
            owner_load=owner_load,
            memory_bytes=sample.memory_bytes,
            memory_free_bytes=sample.memory_free_bytes,
            cpu_pressure=sample.cpu_pressure,
            memory_pressure=sample.memory_pressure,
            io_pressure=sample.io_pressure,
        )

    def snapshot(self, now: float) -> policy.Snapshot:
        hosts = tuple(
            notes.view(
                name,
                (self._notes[task] for task in self._live[name]),
                self.reserves.memory_reserve_bytes(name),
                self.is_up(name, now) and notes.standing is not None,
                now,
            )
            for name, notes in self._hosts.items()
            if self.answers(name, now)
        )
        tasks = tuple(self.view(self.tasks[task], now) for host in hosts for task in self._live[host.name])
        return policy.Snapshot(hosts, tasks, prices=self.prices)

    def view(self, task: TaskInfo, now: float) -> policy.Task:
        notes = self._notes.get(task.task) or TaskNotes.of(task)
        view = notes.view(task, self.hosts_matching(task.hosts), task.job if task.job in self._linked else None, now)
        off = self.turned_away.get(task.uid)
        return replace(view, barred=view.barred | off, refused=view.refused | off) if off else view
