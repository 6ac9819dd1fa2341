"""Publishes the balancer's state at intervals, as numbered messages. Every feed reads from this log.

A reader is only a position in the shared list of recent messages. A reader that does not read therefore costs nothing,
and a reader that has fallen too far behind gets a snapshot.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from sojourn import policy
from sojourn.background import wait_event
from sojourn.feeds import queue_rows, records
from sojourn.feeds.decisions import DecisionLog
from sojourn.feeds.history import LoadHistory, Loads
from sojourn.feeds.move_metrics import MoveMetrics
from sojourn.feeds.records import RECENT, SNAPSHOT, TOPICS, VERSION, Topic
from sojourn.model.hosts import HostInfo
from sojourn.model.jobs import JobInfo, UsageRow
from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.model.record import Record
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.text import MIB

R = TypeVar("R", bound=Record)
JobEventReader = Callable[[str], list[records.FeedJobEvent] | None]
LONGEST_PATH = 8
# In a large pool, updates are spaced out so that they use about this share of a core.
_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0, 10.0
_KEPT_MESSAGES, _KEPT_BYTES = 256, 8 * MIB
_MOST_WAITING = 10_000  # the most moves that are kept between two updates
_encode = msgspec.json.encode


class PoolDetails(Record, frozen=True):
    """What an update is made from, besides the hosts and the tasks."""

    waiting: Sequence[JobInfo] = ()
    usage: Sequence[UsageRow] = ()
    planned: Mapping[str, str] = msgspec.field(default_factory=dict)  # by task: why the policy lets it wait
    unlisted: Mapping[str, int] = msgspec.field(default_factory=dict)  # by task: as in `FeedTask`


class FeedEvent(NamedTuple):
    """One encoded message of a feed, with its topic."""

    topic: str
    data: bytes  # JSON, on one line


class EventLog:
    """Holds the last published state and the recent messages, and wakes the readers when there are new ones."""

    def __init__(self, term: int, earlier: Sequence[MoveInfo]) -> None:
        self.term, self.history, self.move_metrics = term, LoadHistory(), MoveMetrics()
        self.hosts: dict[str, records.FeedHost] = {}
        self.tasks: dict[str, records.FeedTask] = {}
        self.moves = deque(map(records.FeedMove.of, earlier[-RECENT:]), RECENT)
        self.queue: dict[str, records.FeedJob] = {}
        self.users: dict[str, records.FeedUser] = {}
        self.queue_totals = queue_rows.queue_totals(())
        self.decisions_log = DecisionLog(self._name_and_user)
        self.decisions = self.decisions_log.recent
        self.job_events: JobEventReader = lambda _: None
        self._on_record: Mapping[str, TaskInfo] = {}
        self.position = 0  # the number of messages so far
        self.published_at, self._period_seconds = time.time(), _SHORTEST_SECONDS
        self._sequences = dict.fromkeys(TOPICS, 0)
        self._new_moves: dict[str, records.FeedMove] = {}
        self._paths: dict[str, tuple[str, ...]] = {}
        self._task_facts: dict[str, object] = {}  # what each record in `tasks` was made from
        self._recent: deque[FeedEvent] = deque()
        self._snapshot: FeedEvent | None = None
        self._published = asyncio.Event()
        for move in earlier:
            self._extend_path(move)

    def resume(
        self,
        tasks: Mapping[str, TaskInfo],
        job_events: JobEventReader,
        decisions: Iterable[records.FeedDecision],
        loads: Iterable[Loads],
    ) -> None:
        """Connect the log to the balancer's records, and go on from an earlier balancer's decisions and loads."""
        self._on_record, self.job_events = tasks, job_events
        for place, move in enumerate(list(self.moves)):
            name, user = self._name_and_user(move.task)
            self.moves[place] = replace(move, name=name, user=user)
        self.decisions_log.resume(decisions, tasks)
        for piece in loads:
            self.history.resume(piece)

    def record_move(self, move: MoveInfo) -> None:
        """Record a finished move, unless it is known already. A host repeats its report until it gets an answer."""
        known = move.move in self._new_moves or any(one.move == move.move for one in self.moves)
        if not known and len(self._new_moves) < _MOST_WAITING:
            self._new_moves[move.move] = records.FeedMove.of(move, *self._name_and_user(move.task))
            self._extend_path(move)
            self.move_metrics.count(move)

    def record_decision(self, kind: str, decision: policy.PlanDecision, dry_run: bool = False) -> None:
        self.decisions_log.record(kind, decision, dry_run)

    def pace(self, cost_seconds: float) -> float:
        """Set the period from what an update has cost, and return the period that the update announced."""
        announced_seconds = self._period_seconds
        self._period_seconds = round(min(max(_SHORTEST_SECONDS, cost_seconds / _SHARE), _LONGEST_SECONDS), 1)
        return announced_seconds

    def publish(
        self, hosts: Iterable[HostInfo], tasks: Iterable[TaskInfo], now: float, details: PoolDetails | None = None
    ) -> None:
        """Append messages for all that has changed since the last call, and wake the readers."""
        self.published_at, self._snapshot, details, tasks = now, None, details or PoolDetails(), list(tasks)
        old_hosts, self.hosts = self.hosts, {host.host: records.FeedHost.of(host) for host in hosts}
        old_tasks, self.tasks = self.tasks, {task.task: self._task_record(task, details) for task in tasks}
        old_queue, self.queue = self.queue, queue_rows.queue_rows(details.waiting, tasks)
        old_users, self.users = self.users, queue_rows.user_rows(details.waiting, tasks, details.usage)
        self.queue_totals = queue_rows.queue_totals(details.waiting)
        self._paths = {task: path for task, path in self._paths.items() if task in self.tasks}
        for task in old_tasks.keys() - self.tasks.keys():
            self._task_facts.pop(task, None)
        self.history.record(self.hosts.values(), now)
        # This message is sent even if it is empty, to show that the balancer is alive.
        self._append("hosts", *_changes(old_hosts, self.hosts))
        self._append_changes("tasks", old_tasks, self.tasks)
        self._append_changes("queue", old_queue, self.queue)
        self._append_changes("users", old_users, self.users)
        if moves := list(self._new_moves.values()):
            self.moves += moves
            self._append("moves", moves)
        self._new_moves.clear()
        if decisions := self.decisions_log.take_new(now):
            self._append("decisions", decisions)
        recent = self._recent
        while len(recent) > _KEPT_MESSAGES or sum(len(one.data) for one in recent) > _KEPT_BYTES:
            recent.popleft()
        self._published.set()
        self._published = asyncio.Event()

    def snapshot(self) -> FeedEvent:
        if self._snapshot is None:
            snapshot = records.FeedSnapshot(
                *self._header(SNAPSHOT),
                {str(topic): number for topic, number in self._sequences.items()},
                *(tuple(self.hosts.values()), tuple(self.tasks.values()), tuple(self.moves), tuple(self.decisions)),
                *(tuple(self.queue.values()), tuple(self.users.values())),
            )
            self._snapshot = FeedEvent(SNAPSHOT, _encode(snapshot))
        return self._snapshot

    async def after(self, position: int | None, within_seconds: float) -> tuple[int, list[FeedEvent]]:
        """Return a reader's new position and the messages that it lacks. Wait for some if it is up to date."""
        if position == self.position:
            await wait_event(self._published, within_seconds)
        return self.since(position)

    def since(self, position: int | None) -> tuple[int, list[FeedEvent]]:
        """Return a reader's new position and the messages that it lacks, which may be none."""
        if position is None or not 0 <= (behind := self.position - position) <= len(self._recent):
            return self.position, [self.snapshot()]
        return self.position, list(islice(self._recent, len(self._recent) - behind, None))

    def _name_and_user(self, task: str) -> tuple[str | None, str]:
        known = self._on_record.get(task) or self.tasks.get(task)
        return (known.name, known.user) if known else (None, "")

    def _task_record(self, task: TaskInfo, details: PoolDetails) -> records.FeedTask:
        # The policy explains the wait of a group of tasks under the first one's id.
        planned = details.planned.get(task.task) or (task.in_queue and details.planned.get(task.batch_of or "")) or ""
        facts = task, self._paths.get(task.task, ()), planned, details.unlisted.get(task.task, 0)
        is_same = (
            task.state is TaskState.RUNNING and task.task in self.tasks and self._task_facts.get(task.task) == facts
        )
        self._task_facts[task.task] = facts
        return self.tasks[task.task] if is_same else records.FeedTask.of(*facts)

    def _extend_path(self, move: MoveInfo) -> None:
        """Extend the list of hosts that the task has run on."""
        if move.outcome is MoveOutcome.MOVED:
            path = self._paths.get(move.task, ())
            hops: tuple[str, ...] = (
                (move.destination,) if path[-1:] == (move.source,) else (move.source, move.destination)
            )
            if move.mode == RESTORE_MODE:  # The source is only the host that had the checkpoint.
                hops = (move.destination,) * (path[-1:] != (move.destination,))
            self._paths[move.task] = (*path, *hops)[-LONGEST_PATH:]

    def _header(self, topic: str) -> tuple[int, str, int, float, float]:
        return VERSION, topic, self.term, round(self.published_at, 3), self._period_seconds

    def _append_changes(self, topic: Topic, old: Mapping[str, R], new: Mapping[str, R]) -> None:
        if any(changes := _changes(old, new)):
            self._append(topic, *changes)

    def _append(self, topic: Topic, changed: Sequence[object], removed: tuple[str, ...] = ()) -> None:
        self._sequences[topic] += 1
        body = msgspec.Raw(_encode(changed))
        update = records.FeedUpdate(*self._header(topic), self._sequences[topic], body, removed)
        self._recent.append(FeedEvent(topic, _encode(update)))
        self.position += 1


def _changes(old: Mapping[str, R], new: Mapping[str, R]) -> tuple[list[R], tuple[str, ...]]:
    return [record for name, record in new.items() if old.get(name) != record], tuple(old.keys() - new.keys())
