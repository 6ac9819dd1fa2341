"""The records that the feeds publish.

Each field is copied by name, so that a private field that is added to an internal record is never published.
"""

from typing import Literal, get_args

import msgspec

from sojourn.model.hosts import HostInfo, HostState
from sojourn.model.moves import MoveInfo, MoveOutcome, MovePhase
from sojourn.model.record import Record
from sojourn.model.tasks import TaskInfo, TaskState

VERSION = 1
Topic = Literal["hosts", "tasks", "moves", "decisions"]
TOPICS: tuple[Topic, ...] = get_args(Topic)
SNAPSHOT = "snapshot"


class FeedHost(Record, frozen=True):
    """A host's state and load, as the feeds publish them."""

    host: str
    state: HostState
    cause: str | None
    tasks: int
    cpus: float | None
    load: float | None
    owner_load: float | None
    memory_bytes: int | None
    memory_free_bytes: int | None
    gpus: int | None
    gpus_free: int | None
    silent_seconds: float | None
    mounts_homes: bool | None = None

    @classmethod
    def of(cls, info: HostInfo) -> "FeedHost":
        return cls(*(getattr(info, name) for name in cls.__struct_fields__))


class FeedTask(Record, frozen=True):
    """A task as the feeds publish it, without its command line."""

    task: str
    job: str
    name: str | None
    user: str
    host: str
    state: TaskState
    cpu: float
    memory_bytes: int
    moves: int
    exit_code: int | None
    started_at: float
    destination: str | None
    path: tuple[str, ...]
    home: str | None = None
    unsaved_since: float | None = None
    held: bool = False

    @classmethod
    def of(cls, info: TaskInfo, path: tuple[str, ...]) -> "FeedTask":
        """Build the record. `path` lists the hosts of the task's moves, so it lacks a host reached by a restart."""
        if info.host and path[-1:] != (info.host,):
            path = (*path, info.host)
        who = info.task, info.job, info.name, info.user, info.host, info.state
        usage = round(info.cpu, 2), info.memory_bytes, info.moves
        alarms = None if info.is_inactive else info.unsaved_since, info.is_held
        return cls(*who, *usage, info.exit_code, info.started_at, info.destination, path, info.home, *alarms)


class FeedMove(Record, frozen=True):
    """A finished move, as the feeds publish it."""

    move: str
    task: str
    source: str
    destination: str
    outcome: MoveOutcome
    mode: str
    started_at: float
    freeze_seconds: float | None
    total_seconds: float | None
    bytes_sent: int
    why: str
    phases: tuple[MovePhase, ...]
    reasons: tuple[str, ...]  # only the codes, because the messages name files and peers
    checkpoint: int | None = None

    @classmethod
    def of(cls, info: MoveInfo) -> "FeedMove":
        what = info.move, info.task, info.source, info.destination, info.outcome, info.mode, info.started_at
        cost = info.freeze_seconds, info.total_seconds, info.bytes_sent
        return cls(*what, *cost, info.why, info.phases, tuple(reason.code for reason in info.reasons), info.checkpoint)


class FeedDecision(Record, frozen=True):
    """A decision of the balancer, with the sentence that explains it."""

    time: float
    kind: str
    task: str
    host: str
    sentence: str
    dry_run: bool = False


class FeedMessage(Record, frozen=True):
    """The header that every message of a feed has."""

    version: int
    topic: str
    term: int
    time: float
    period_seconds: float


class FeedUpdate(FeedMessage, frozen=True):
    """A message with the new or changed records of one topic, and the keys of those that were removed."""

    sequence: int
    records: msgspec.Raw
    removed: tuple[str, ...]


class FeedSnapshot(FeedMessage, frozen=True):
    """A message with the whole state, and the sequence number that each topic has reached."""

    sequences: dict[str, int]
    hosts: tuple[FeedHost, ...]
    tasks: tuple[FeedTask, ...]
    moves: tuple[FeedMove, ...]
    decisions: tuple[FeedDecision, ...]
