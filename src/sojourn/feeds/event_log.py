"""Turns the balancer's picture into numbered messages, an edition at a time. Every feed reads from here.

A reader is only a position in the one list of recent messages. So it costs nothing while it does not read, and one
that has fallen behind gets a snapshot.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec

from sojourn import policy
from sojourn.background import happens
from sojourn.feeds import records
from sojourn.feeds.history import History
from sojourn.feeds.move_metrics import MoveMetrics
from sojourn.feeds.records import SNAPSHOT, TOPICS, VERSION, Topic
from sojourn.model.hosts import HostInfo
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.tasks import TaskInfo
from sojourn.text import MIB

log = logging.getLogger(__name__)
R = TypeVar("R", records.Host, records.Task)
RECENT, LONGEST_PATH = 200, 8
# In a large pool editions come less often, so that they take about this share of a core.
_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 1.0, 10.0
_KEPT_MESSAGES, _KEPT_BYTES = 256, 8 * MIB
_MOST_WAITING = 10_000  # moves or decisions between two editions
_encode = msgspec.json.encode


class FeedEvent(NamedTuple):
    topic: str
    data: bytes  # JSON, on one line


class EventLog:
    def __init__(self, term: int, earlier: Sequence[MoveInfo]) -> None:
        self.term, self.history, self.move_metrics = term, History(), MoveMetrics()
        self.hosts: dict[str, records.Host] = {}
        self.tasks: dict[str, records.Task] = {}
        self.moves = deque(map(records.Move.of, earlier[-RECENT:]), RECENT)
        self.decisions: deque[records.Decision] = deque(maxlen=RECENT)
        self.decided = Counter[str]()  # by kind
        self.position = 0  # how many messages there have been
        self.published_at, self._period_seconds = time.time(), _SHORTEST_SECONDS
        self._sequences = dict.fromkeys(TOPICS, 0)
        self._new_moves: dict[str, records.Move] = {}
        self._new_decisions: deque[records.Decision] = deque(maxlen=_MOST_WAITING)
        self._paths: dict[str, tuple[str, ...]] = {}
        self._recent: deque[FeedEvent] = deque()
        self._snapshot: FeedEvent | None = None
        self._next_edition = asyncio.Event()
        for move in earlier:
            self._trace(move)

    def moved(self, move: MoveInfo) -> None:
        """A host repeats its report of a move until it has an answer."""
        known = move.move in self._new_moves or any(one.move == move.move for one in self.moves)
        if not known and len(self._new_moves) < _MOST_WAITING:
            self._new_moves[move.move] = records.Move.of(move)
            self._trace(move)
            self.move_metrics.count(move)

    def decide(self, kind: str, decision: policy.Decision, dry_run: bool = False) -> None:
        self.decided[kind] += not dry_run
        told = decision.task, decision.host, decision.sentence
        self._new_decisions.append(records.Decision(round(time.time(), 3), kind, *told, dry_run))

    async def run(self, look: Callable[[], tuple[Iterable[HostInfo], Iterable[TaskInfo]]]) -> None:
        while True:
            began = time.thread_time()
            try:
                self.publish(*look(), time.time())
            except Exception:
                log.exception("The feeds met a bug.")
            promised_seconds, cost_seconds = self._period_seconds, time.thread_time() - began
            self._period_seconds = round(min(max(_SHORTEST_SECONDS, cost_seconds / _SHARE), _LONGEST_SECONDS), 1)
            await asyncio.sleep(promised_seconds)

    def publish(self, hosts: Iterable[HostInfo], tasks: Iterable[TaskInfo], now: float) -> None:
        self.published_at, self._snapshot, paths = now, None, self._paths
        old_hosts, self.hosts = self.hosts, {host.host: records.Host.of(host) for host in hosts}
        old_tasks, self.tasks = self.tasks, {t.task: records.Task.of(t, paths.get(t.task, ())) for t in tasks}
        self._paths = {task: path for task, path in paths.items() if task in self.tasks}
        self.history.note(self.hosts.values(), now)
        self._tell("hosts", *_changes(old_hosts, self.hosts))  # even with nothing in it, as a sign of life
        if any(changes := _changes(old_tasks, self.tasks)):
            self._tell("tasks", *changes)
        if moves := list(self._new_moves.values()):
            self.moves += moves
            self._tell("moves", moves)
        if decisions := list(self._new_decisions):
            self.decisions += decisions
            self._tell("decisions", decisions)
        self._new_moves.clear()
        self._new_decisions.clear()
        recent = self._recent
        while len(recent) > _KEPT_MESSAGES or sum(len(one.data) for one in recent) > _KEPT_BYTES:
            recent.popleft()
        self._next_edition.set()
        self._next_edition = asyncio.Event()

    def snapshot(self) -> FeedEvent:
        if self._snapshot is None:
            whole = records.Snapshot(
                *self._heading(SNAPSHOT),
                {str(topic): number for topic, number in self._sequences.items()},
                *(tuple(self.hosts.values()), tuple(self.tasks.values()), tuple(self.moves), tuple(self.decisions)),
            )
            self._snapshot = FeedEvent(SNAPSHOT, _encode(whole))
        return self._snapshot

    async def after(self, position: int | None, within_seconds: float) -> tuple[int, list[FeedEvent]]:
        """What a reader at that position lacks, and its position once it has that."""
        if position == self.position:
            await happens(self._next_edition, within_seconds)
        if position is None or not 0 <= (behind := self.position - position) <= len(self._recent):
            return self.position, [self.snapshot()]
        return self.position, list(islice(self._recent, len(self._recent) - behind, None))

    def _trace(self, move: MoveInfo) -> None:
        if move.outcome is MoveOutcome.MOVED:
            path = self._paths.get(move.task, ())
            hops = (move.destination,) if path[-1:] == (move.source,) else (move.source, move.destination)
            self._paths[move.task] = (*path, *hops)[-LONGEST_PATH:]

    def _heading(self, topic: str) -> tuple[int, str, int, float, float]:
        return VERSION, topic, self.term, round(self.published_at, 3), self._period_seconds

    def _tell(self, topic: Topic, changed: Sequence[object], removed: tuple[str, ...] = ()) -> None:
        self._sequences[topic] += 1
        news = records.News(*self._heading(topic), self._sequences[topic], msgspec.Raw(_encode(changed)), removed)
        self._recent.append(FeedEvent(topic, _encode(news)))
        self.position += 1


def _changes(old: Mapping[str, R], new: Mapping[str, R]) -> tuple[list[R], tuple[str, ...]]:
    return [record for name, record in new.items() if old.get(name) != record], tuple(old.keys() - new.keys())
