"""The records that describe hosts: their state, settings, load and membership, and the names in their segments."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from sojourn.model.record import Address, HostName, PublicKey, Record, Segment

_TaskHostName = Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,23}\Z")]
_TaskAddress = Annotated[str, Meta(pattern=r"\A[0-9.]{7,15}\Z")]


class HostState(StrEnum):
    """Says whether a host accepts tasks, and if not, why."""

    UP = "up"
    OWNED = "owned"  # An owner is using the host or has taken it, so other users' tasks give way.
    CLOSED = "closed"  # The host is within its closed hours.
    DRAINING = "draining"
    UNKNOWN = "unknown"  # The host's migrator or monitor is silent.


class SegmentNames(Record, frozen=True):
    """The host names of the tasks in one network segment, which the balancer sends to hosts for /etc/hosts."""

    segment: Segment
    version: int
    addresses: dict[_TaskHostName, _TaskAddress]


class HostInfo(Record, frozen=True):
    """A host as the balancer describes it to `sojourn hosts` and the feeds. A figure is None until it is measured."""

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
    cause: str | None = None  # A sentence that explains the state.
    # The uids of the users who have made the host `owned`, and whose tasks it still accepts.
    present: tuple[int, ...] = ()
    # How long an `unknown` host has been silent. Its figures are at least that old.
    silent_seconds: float | None = None
    mounts_homes: bool | None = None  # Whether the host can take tasks whose home is another host.


class PendingWait(Record, frozen=True):
    """Says that one daemon has been waiting long for something. It is a row of `sojourn status`."""

    waiter: str
    awaited: str
    what: str
    seconds: float


class JoinedHost(Record, frozen=True):
    """The roster's entry for a host that joined with a token: its daemons' keys, and the address it joined from."""

    migrator: PublicKey
    monitor: PublicKey
    address: Address


class Contact(Record, frozen=True):
    """The moment at which the balancer answered a heartbeat. `sojourn.protocol.contact` explains its use."""

    term: int
    at: float  # This is on the monotonic clock of that term's balancer.


class Roster(Record, frozen=True):
    """What the balancer knows about the members beyond the members file. Hosts get it in a `HeartbeatReply`."""

    addresses: dict[HostName, Address] = field(default_factory=dict)  # The hosts' learned addresses.
    revoked: frozenset[str] = frozenset()  # The keys of forgotten hosts.
    # Forgotten hosts that have yet to end their pods, and until then are not admitted even with new keys.
    blocked: frozenset[str] = field(default=frozenset(), name="barred")
    joined: dict[HostName, JoinedHost] = field(default_factory=dict)


class HostSettings(Record, frozen=True, omit_defaults=True):
    """What the [hosts] tables of one configuration file set for one host. None means that a key is not set.

    The balancer sends each host the settings from its own file, in a `HeartbeatReply`.
    """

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
    yield_memory: bool | None = None

    def merged_over(self, base: "HostSettings") -> "HostSettings":
        """Return these settings, with each unset key taken from `base`."""
        return replace(base, **{key: value for key, value in asdict(self).items() if value is not None})


class HostAvailability(Record, frozen=True):
    """Says whose tasks a host accepts, and what it offers them. The host's migrator sends it in each `Heartbeat`."""

    state: HostState = HostState.UP
    cause: str | None = None  # A sentence that explains the state.
    present: tuple[int, ...] = ()  # The uids of the users who have made the host `owned`.
    closes_in_seconds: float | None = None  # The time until the host's next closed hours, if it has any.
    going_down: bool = False  # The host is about to sleep or shut down.
    speed: Annotated[float, Meta(gt=0)] = 1.0
    instructions: str = ""  # The processor's features, separated by spaces.
    gpus: int = 0
    lingering_gpus: int = 0  # GPUs whose task has ended, but still has processes that have not exited.
    priority_group: str | None = None  # The group that has guaranteed access to the host.
    priority_gid: int | None = None
    access_seconds: float | None = None  # The longest that a job of the priority group may have to wait.
    vacate_seconds: float = 0.0  # The time between a task's kill signal and SIGKILL.
    # A problem with the host's configuration.
    config_warning: str | None = field(default=None, name="complaint")
    memory_kept_bytes: int = 0  # The memory that arriving tasks must leave free for the owner, whatever the reserve.


class HomeSupport(Record, frozen=True):
    """Says whether a host can mount other hosts' home files. The host's migrator sends it in each `Heartbeat`."""

    problem: str | None = None  # A sentence on why it cannot.


class TaskSample(Record, frozen=True):
    """One task's share of a `Sample`."""

    task: str
    cpu: float  # The number of cores that the task used.
    load: float  # The mean number of its threads that were running or waiting to run.
    memory_bytes: int
    kernel_cpu: float = 0.0  # The part of `cpu` that the task spent in the kernel.
    swapped_bytes: int = 0  # The part of `memory_bytes` that is in swap.


class Sample(Record, frozen=True):
    """One measurement of a host, which the host's monitor sends to the balancer.

    A load is a number of runnable threads. A pressure is the share of time in which something waited for a resource.
    """

    cpus: float
    owner_load: float  # The load of everything that is not a task.
    memory_bytes: int
    memory_free_bytes: int
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    io_pressure: float | None = None
    tasks: tuple[TaskSample, ...] = ()


class Candidate(Record, frozen=True):
    """The policy's rating of one host for one task. It is a row of `sojourn why`."""

    host: str
    cost: float
    terms: dict[str, float]  # The named parts that add up to the cost.
    obstacle: str | None = None  # Why the task cannot go to the host.
