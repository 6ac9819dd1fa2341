"""What commands, the balancer, monitors and migrators ask of each other.

Class and field names are the wire protocol: add to them, with defaults, and never rename one.
"""

from typing import Annotated, Literal

from msgspec import Meta, field

from sojourn.model.hosts import Candidate, HostInfo, PendingWait
from sojourn.model.limits import (
    LEAST_CHECKPOINT_SECONDS,
    LEAST_CPUS,
    LEAST_MEMORY_BYTES,
    MAX_BATCH,
    MAX_CPUS,
    MAX_GLOB_LENGTH,
    MAX_GLOBS,
    MAX_GPUS,
    MAX_TOKEN_SECONDS,
    SECONDS_PER_TASK,
    START_SECONDS,
)
from sojourn.model.moves import MoveInfo
from sojourn.model.record import PublicKey, Record, TaskId, User
from sojourn.model.signals import SignalRequest
from sojourn.model.tasks import Checkpoint, Launch, TaskInfo, TaskSpec
from sojourn.rpc.envelope import Call

LOCAL_SOCKET = "/run/sojourn/migrator.sock"
Offset = Annotated[int, Meta(ge=0)]


# From a command to the migrator on its host, and from there to the balancer.


class Ping(Call[None], frozen=True):
    """Comes before a request that is slow and must not be repeated, so that a daemon that is down is found quickly."""


class Submit(Call[tuple[TaskInfo, ...]], frozen=True):
    launch: Launch
    name: str | None = None
    on: str | None = None
    pin: bool = False
    probe: bytes | None = None  # a file that exists in the working folder, for a host to show that it shares the folder
    memory_limit_bytes: Annotated[int, Meta(ge=LEAST_MEMORY_BYTES)] | None = None
    staged: bool = False  # its pod is built, and its command waits for `BeginStaged`
    count: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1
    kill_signal: Annotated[int, Meta(ge=1, le=64)] = 15
    checkpoint_seconds: Annotated[float, Meta(ge=LEAST_CHECKPOINT_SECONDS)] | None = None
    parent: TaskId | None = None  # that the caller is a process of; the migrator fills it in
    attached: bool = False
    rsh_slots: Annotated[int, Meta(ge=0, le=MAX_BATCH)] = field(
        default=0, name="berths"
    )  # pods that wait beside it for its `rsh`
    is_rank: bool = False  # of its own berths' program, or else of its parent's
    shown: tuple[bytes, ...] = ()  # the user's own command, if a launcher stands in front of it
    cpus: Annotated[float, Meta(ge=LEAST_CPUS, le=MAX_CPUS)] = 1.0
    gpus: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    hosts: Annotated[tuple[Annotated[str, Meta(max_length=MAX_GLOB_LENGTH)], ...], Meta(max_length=MAX_GLOBS)] = ()
    restart: bool = False

    @property
    def seconds(self) -> float:
        return 2 * START_SECONDS + SECONDS_PER_TASK * (self.count + self.rsh_slots)


class BeginStaged(Call[None], frozen=True):
    """Runs the commands of staged tasks, or with `withdraw` forgets them. If one cannot run, all are withdrawn."""

    wire_name = "Begin"

    tasks: tuple[TaskId, ...]
    withdraw: bool = False


class AwaitStart(Call[bool], frozen=True):
    """True once a task that was queued has a pod, or has ended."""

    wire_name = "AwaitTurn"

    task: TaskId


class Vacate(Call[bool], frozen=True):
    """Or with `undo`, lets the tasks back in. The answer says whether any was being kept out."""

    reference: str
    undo: bool = False


class TaskOutlook(Record, frozen=True):
    task: str
    sentence: str
    stranded: bool = False  # it has to leave, and cannot


class Explanation(Record, frozen=True):
    subject: str
    state: str
    sentences: tuple[str, ...]
    candidates: tuple[Candidate, ...] = ()
    due_at: float | None = None  # of a guarantee
    tasks: tuple[TaskOutlook, ...] = ()  # on a host
    stalled: str | None = None  # why none of them will leave, whatever is asked


class Explain(Call[Explanation], frozen=True):
    wire_name = "Why"
    subject: str  # a host, or else a task or job


class Allocation(Record, frozen=True):
    spec: TaskSpec
    best_host: str | None


class Allocate(Call[Allocation], frozen=True):
    """An id and an address for a plain process, in case it moves, or for a `forward`."""

    wire_name = "Allot"

    user: User
    arguments: tuple[bytes, ...]


class TaskList(Record, frozen=True):
    tasks: tuple[TaskInfo, ...]
    caveat: str | None = None


class ListTasks(Call[TaskList], frozen=True):
    ended: bool = False


class HostList(Record, frozen=True):
    hosts: tuple[HostInfo, ...]
    caveat: str | None = None
    complaint: str | None = None  # about a configuration file


class ListHosts(Call[HostList], frozen=True):
    pass


class ClusterStatus(Record, frozen=True):
    balancer: str | None = None  # the host of the one that leads, if it answers
    term: int | None = None
    store: str | None = None
    standbys: tuple[str, ...] = ()
    waits: tuple[PendingWait, ...] = ()


class FeedBatch(Record, frozen=True):
    term: int
    position: int
    messages: tuple[bytes, ...]


class ReadFeed(Call[FeedBatch], frozen=True):
    """Waits a while for what follows an earlier answer. After none, or another term's, a snapshot comes."""

    term: int = 0
    position: int = 0


class ReadLoads(Call[bytes], frozen=True):
    """The whole pool's recent load, as the JSON of `feeds.history.Loads`."""

    seconds: float


class GetStatus(Call[ClusterStatus], frozen=True):
    pass


class ForgetResult(Record, frozen=True):
    settled: bool
    tasks: tuple[TaskOutlook, ...]


class Forget(Call[ForgetResult], frozen=True):
    """It can be repeated, to see what has become of the host's tasks."""

    host: str
    leaving: bool = False  # it is the asker's own, and has no pod


class TokenDetails(Record, frozen=True):
    host: str  # the balancer's, with
    address: str
    key: PublicKey
    expires_at: float


class CreateToken(Call[TokenDetails], frozen=True):
    """Whoever has the secret half of this key may join for so long."""

    wire_name = "Invite"

    key: PublicKey
    seconds: Annotated[float, Meta(ge=1, le=MAX_TOKEN_SECONDS)]


class RevokeTokens(Call[int], frozen=True):
    """Withdraws every token. The answer is how many had not expired."""

    wire_name = "Uninvite"


class ListMoves(Call[tuple[MoveInfo, ...]], frozen=True):
    task: str | None = None


class Find(Call[tuple[TaskInfo, ...]], frozen=True):
    """The caller's own task or job, by id, prefix or name, as far as anybody knows."""

    reference: str


class ChooseHost(Call[str], frozen=True):
    """The best other host for a task."""

    wire_name = "Choose"

    task: TaskId


class PlaceRestores(Call[tuple[str, ...]], frozen=True):
    """Hosts for tasks that are to be restored, each by its id and its last host."""

    wire_name = "Place"

    tasks: tuple[tuple[TaskId, str], ...]


class Delivery(Record, frozen=True):
    waiting: int = 0  # tasks that are busy moving, so ask again
    silent_hosts: tuple[str, ...] = ()
    kept: bool = True  # for those hosts, by the balancer
    dormant: bool = False  # none of the tasks had a process
    unstored: bool = False  # the balancer keeps it only in memory, until it can write to its store again


class SignalJob(Call[Delivery], frozen=True):
    """Tells the live tasks of a job, or with `only` some of them. It can be repeated."""

    wire_name = "Notify"

    job: str
    request: SignalRequest = field(name="notice")
    only: tuple[TaskId, ...] = ()


# From a command to the migrator on its host, which sees it through. The answer None means "ask again".


class Forwarder(Record, frozen=True):
    port: int
    pid: int


class Forward(Call[Forwarder], frozen=True):
    """The local port stays open for as long as the caller lives."""

    task: TaskId
    port: Annotated[int, Meta(ge=1, le=65535)]
    local_port: Annotated[int, Meta(ge=0, le=65535)]


class ListenOnSegment(Call[int], frozen=True):
    """A listening socket on the caller's segment, which the answer names. It is passed through the caller's hatch."""

    wire_name = "Moor"

    token: Annotated[int, Meta(ge=0)]

    @property
    def callback_socket(self) -> str:
        return f"\0sojourn-hatch-{self.token:x}"


class OperationToken(Record, frozen=True):
    token: int
    again: bool = False


class CheckpointJob(Call[dict[str, Checkpoint] | None], frozen=True):
    operation: OperationToken = field(name="errand")
    reference: str
    stop: bool = False


class RestoreJob(Call[tuple[MoveInfo, ...] | None], frozen=True):
    operation: OperationToken = field(name="errand")
    reference: str
    on: str | None = None
    number: int | None = None
    truncate: bool = False


# From a command to the migrator on its host, and from there to the host that it is about.


class SetAvailability(Call[str], frozen=True):
    """The answer is what now holds of the host, in a sentence."""

    wire_name = "Mark"

    host: str | None  # by default, the caller's
    action: Literal["drain", "undrain", "take", "give-back"] = field(name="mark")


# From a command to the migrator on its host, and from there to the one that holds the task.


# From a monitor or a migrator to the balancer.


# From the balancer to a migrator.
