"""The records that describe hosts: their state, their rules, their load and their membership."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from sojourn.model.record import (
    Address,
    HostName,
    PublicKey,
    Record,
    Segment,
)


class HostState(StrEnum):
    UP = "up"
    OWNED = "owned"
    CLOSED = "closed"
    DRAINING = "draining"
    UNKNOWN = "unknown"


class SegmentNames(Record, frozen=True):
    """Of the tasks in one segment of the network."""

    segment: Segment
    version: int
    addresses: dict[
        Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,23}\Z")], Annotated[str, Meta(pattern=r"\A[0-9.]{7,15}\Z")]
    ]


class HostInfo(Record, frozen=True):
    """A row of `sojourn hosts`. A figure is None until somebody has measured it."""

    host: str
    state: HostState
    tasks: int = 0
    cpus: float | None = None
    load: float | None = None
    owner_load: float | None = None
    memory_bytes: int | None = None
    memory_free_bytes: int | None = None
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    io_pressure: float | None = None
    speed: float | None = None
    gpus: int | None = None
    gpus_free: int | None = None
    cause: str | None = None  # of its state
    present: tuple[int, ...] = ()  # the users who have made it `owned`, and whose tasks it still takes
    silent_seconds: float | None = None  # of an unknown host, whose figures are at least that old


class PendingWait(Record, frozen=True):
    """A row of `sojourn status`."""

    waiter: str
    awaited: str
    what: str
    seconds: float


class JoinedHost(Record, frozen=True):
    """A host that a token has let in: its daemons' keys, and where it asked from."""

    migrator: PublicKey
    monitor: PublicKey
    address: Address


class Roster(Record, frozen=True):
    """What the balancer knows of the members beyond their list."""

    addresses: dict[HostName, Address] = field(default_factory=dict)
    revoked: frozenset[str] = frozenset()  # keys
    barred: frozenset[str] = frozenset()  # hosts that are forgotten, and have yet to end their pods
    joined: dict[HostName, JoinedHost] = field(default_factory=dict)


class HostSettings(Record, frozen=True, omit_defaults=True):
    """What the [hosts] tables of one file set for one host."""

    closed: tuple[str, ...] | None = None
    timezone: str | None = None
    yield_to_owner: bool | None = None
    idle_time: float | None = None
    owners: tuple[str, ...] | None = None
    priority_group: str | None = None
    access_within: float | None = None
    gpus: int | None = None
    speed: float | None = None
    allowed_groups: tuple[str, ...] | None = None

    def over(self, base: "HostSettings") -> "HostSettings":
        return replace(base, **{key: value for key, value in asdict(self).items() if value is not None})


class HostAvailability(Record, frozen=True):
    """Whom a host is open to, and on what terms, by its migrator's word."""

    state: HostState = HostState.UP
    cause: str | None = None
    present: tuple[int, ...] = ()  # the users who have made it `owned`
    closes_in_seconds: float | None = None
    going_down: bool = False
    speed: Annotated[float, Meta(gt=0)] = 1.0
    instructions: str = ""  # of its processor, with spaces between
    gpus: int = 0
    lingering_gpus: int = 0  # whose task has ended, though not every process of it has gone
    priority_group: str | None = None
    priority_gid: int | None = None
    access_seconds: float | None = None
    vacate_seconds: float = 0.0
    complaint: str | None = None  # about its configuration


class TaskSample(Record, frozen=True):
    task: str
    cpu: float  # cores used
    load: float  # threads that ran or wanted to
    memory_bytes: int


class Sample(Record, frozen=True):
    """One look at a host. Loads count runnable threads; pressures are the share of time that something stalled."""

    cpus: float
    owner_load: float
    memory_bytes: int
    memory_free_bytes: int
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    io_pressure: float | None = None
    tasks: tuple[TaskSample, ...] = ()


class Candidate(Record, frozen=True):
    """A host as the policy sees it for one task."""

    host: str
    cost: float
    terms: dict[str, float]
    obstacle: str | None = None
