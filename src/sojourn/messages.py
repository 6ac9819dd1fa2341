"""What commands, the balancer, monitors and migrators ask of each other.

Class and field names are the wire protocol: add to them, with defaults, and never rename one.
"""

from typing import Annotated, Literal

from msgspec import Meta, field

from sojourn.model import (
    Candidate,
    Checkpoint,
    Delay,
    HostInfo,
    Launch,
    Manner,
    MoveId,
    MoveInfo,
    Names,
    Notice,
    PublicKey,
    Reason,
    Record,
    Rewind,
    Roster,
    Rules,
    Sample,
    Standing,
    TaskId,
    TaskInfo,
    TaskSpec,
    User,
    Window,
)
from sojourn.rpc import Ask

LOCAL_SOCKET = "/run/sojourn/migrator.sock"
POLL_SECONDS = 2.0  # the longest that a migrator holds back its answer to a request that waits
START_SECONDS = 15.0
LEAST_MEMORY_BYTES = 16 << 20  # CRIU restores a task from within its limit
MAX_LISTED = 10_000
AFTERLIFE_SECONDS = 30.0  # that an ended task keeps its address
MAX_RANKS_PER_CORE = 4
MAX_BATCH, MAX_JOB_TASKS = 256, 10_000  # tasks of one `run`, and of one job in all its life
SECONDS_PER_TASK = 2.0  # that a start may take longer for each
LEAST_CHECKPOINT_SECONDS = 1.0
MAX_COPIED_BYTES, MAX_COPIED_FILES = 1 << 30, 10_000
LEAST_CPUS, MAX_CPUS, MAX_GPUS = 0.01, 4096, 64
MAX_GLOBS, MAX_GLOB_LENGTH = 64, 128
MAX_TOKEN_SECONDS = 30 * 86400
STAGED_SECONDS = 60.0  # that a staged task waits for the next word of its `run`
Offset = Annotated[int, Meta(ge=0)]


# From a command to the migrator on its host, and from there to the balancer.


class Ping(Ask[None], frozen=True):
    """Comes before a request that is slow and must not be repeated, so that a daemon that is down is found quickly."""


class Submit(Ask[tuple[TaskInfo, ...]], frozen=True):
    launch: Launch
    name: str | None = None
    on: str | None = None
    pin: bool = False
    probe: bytes | None = None  # a file that exists in the working folder, for a host to show that it shares the folder
    memory_limit_bytes: Annotated[int, Meta(ge=LEAST_MEMORY_BYTES)] | None = None
    staged: bool = False  # its pod is built, and its command waits for `Begin`
    count: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1
    kill_signal: Annotated[int, Meta(ge=1, le=64)] = 15
    checkpoint_seconds: Annotated[float, Meta(ge=LEAST_CHECKPOINT_SECONDS)] | None = None
    parent: TaskId | None = None  # that the caller is a process of; the migrator fills it in
    attached: bool = False
    berths: Annotated[int, Meta(ge=0, le=MAX_BATCH)] = 0  # pods that wait beside it for its `rsh`
    is_rank: bool = False  # of its own berths' program, or else of its parent's
    shown: tuple[bytes, ...] = ()  # the user's own command, if a launcher stands in front of it
    cpus: Annotated[float, Meta(ge=LEAST_CPUS, le=MAX_CPUS)] = 1.0
    gpus: Annotated[int, Meta(ge=0, le=MAX_GPUS)] = 0
    hosts: Annotated[tuple[Annotated[str, Meta(max_length=MAX_GLOB_LENGTH)], ...], Meta(max_length=MAX_GLOBS)] = ()
    restart: bool = False

    @property
    def seconds(self) -> float:
        return 2 * START_SECONDS + SECONDS_PER_TASK * (self.count + self.berths)


class Begin(Ask[None], frozen=True):
    """Runs the commands of staged tasks, or with `withdraw` forgets them. If one cannot run, all are withdrawn."""

    tasks: tuple[TaskId, ...]
    withdraw: bool = False


class AwaitTurn(Ask[bool], frozen=True):
    """True once a task that was queued has a pod, or has ended."""

    task: TaskId


class Vacate(Ask[bool], frozen=True):
    """Or with `undo`, lets the tasks back in. The answer says whether any was being kept out."""

    reference: str
    undo: bool = False


class Fate(Record, frozen=True):
    task: str
    sentence: str
    stranded: bool = False  # it has to leave, and cannot


class Explanation(Record, frozen=True):
    subject: str
    state: str
    sentences: tuple[str, ...]
    candidates: tuple[Candidate, ...] = ()
    due_at: float | None = None  # of a guarantee
    tasks: tuple[Fate, ...] = ()  # on a host
    stalled: str | None = None  # why none of them will leave, whatever is asked


class Why(Ask[Explanation], frozen=True):
    subject: str  # a host, or else a task or job


class Allotment(Record, frozen=True):
    spec: TaskSpec
    best_host: str | None


class Allot(Ask[Allotment], frozen=True):
    """An id and an address for a plain process, in case it moves, or for a `forward`."""

    user: User
    arguments: tuple[bytes, ...]


class Tasks(Record, frozen=True):
    tasks: tuple[TaskInfo, ...]
    caveat: str | None = None


class ListTasks(Ask[Tasks], frozen=True):
    ended: bool = False


class Hosts(Record, frozen=True):
    hosts: tuple[HostInfo, ...]
    caveat: str | None = None
    complaint: str | None = None  # about a configuration file


class ListHosts(Ask[Hosts], frozen=True):
    pass


class Status(Record, frozen=True):
    balancer: str | None = None  # the host of the one that leads, if it answers
    term: int | None = None
    store: str | None = None
    standbys: tuple[str, ...] = ()
    waits: tuple[Delay, ...] = ()


class Dispatches(Record, frozen=True):
    term: int
    position: int
    messages: tuple[bytes, ...]


class ReadFeed(Ask[Dispatches], frozen=True):
    """Waits a while for what follows an earlier answer. After none, or another term's, a snapshot comes."""

    term: int = 0
    position: int = 0


class ReadLoads(Ask[bytes], frozen=True):
    """The whole pool's recent load, as the JSON of `feeds.history.Loads`."""

    seconds: float


class GetStatus(Ask[Status], frozen=True):
    pass


class Farewell(Record, frozen=True):
    settled: bool
    tasks: tuple[Fate, ...]


class Forget(Ask[Farewell], frozen=True):
    """It can be repeated, to see what has become of the host's tasks."""

    host: str
    leaving: bool = False  # it is the asker's own, and has no pod


class Invitation(Record, frozen=True):
    host: str  # the balancer's, with
    address: str
    key: PublicKey
    expires_at: float


class Invite(Ask[Invitation], frozen=True):
    """Whoever has the secret half of this key may join for so long."""

    key: PublicKey
    seconds: Annotated[float, Meta(ge=1, le=MAX_TOKEN_SECONDS)]


class Uninvite(Ask[int], frozen=True):
    """Withdraws every token. The answer is how many had not expired."""


class ListMoves(Ask[tuple[MoveInfo, ...]], frozen=True):
    task: str | None = None


class Find(Ask[tuple[TaskInfo, ...]], frozen=True):
    """The caller's own task or job, by id, prefix or name, as far as anybody knows."""

    reference: str


class Choose(Ask[str], frozen=True):
    """The best other host for a task."""

    task: TaskId


class Place(Ask[tuple[str, ...]], frozen=True):
    """Hosts for tasks that are to be restored, each by its id and its last host."""

    tasks: tuple[tuple[TaskId, str], ...]


class Delivery(Record, frozen=True):
    waiting: int = 0  # tasks that are busy moving, so ask again
    silent_hosts: tuple[str, ...] = ()
    kept: bool = True  # for those hosts, by the balancer
    dormant: bool = False  # none of the tasks had a process
    unstored: bool = False  # the balancer keeps it only in memory, until it can write to its store again


class Notify(Ask[Delivery], frozen=True):
    """Tells the live tasks of a job, or with `only` some of them. It can be repeated."""

    job: str
    notice: Notice
    only: tuple[TaskId, ...] = ()


# From a command to the migrator on its host, which sees it through. The answer None means "ask again".


class Dock(Record, frozen=True):
    port: int
    pid: int


class Forward(Ask[Dock], frozen=True):
    """The local port stays open for as long as the caller lives."""

    task: TaskId
    port: Annotated[int, Meta(ge=1, le=65535)]
    local_port: Annotated[int, Meta(ge=0, le=65535)]


class Moor(Ask[int], frozen=True):
    """A listening socket on the caller's segment, which the answer names. It is passed through the caller's hatch."""

    token: Annotated[int, Meta(ge=0)]

    @property
    def hatch(self) -> str:
        return f"\0sojourn-hatch-{self.token:x}"


class Errand(Record, frozen=True):
    token: int
    again: bool = False


class CheckpointJob(Ask[dict[str, Checkpoint] | None], frozen=True):
    errand: Errand
    reference: str
    stop: bool = False


class RestoreJob(Ask[tuple[MoveInfo, ...] | None], frozen=True):
    errand: Errand
    reference: str
    on: str | None = None
    number: int | None = None
    truncate: bool = False


# From a command to the migrator on its host, and from there to the host that it is about.


class Mark(Ask[str], frozen=True):
    """The answer is what now holds of the host, in a sentence."""

    host: str | None  # by default, the caller's
    mark: Literal["drain", "undrain", "take", "give-back"]


# From a command to the migrator on its host, and from there to the one that holds the task.


class Output(Record, frozen=True):
    pieces: tuple[tuple[int, bytes], ...]  # descriptor, data
    cursor: int
    end: int  # the cursor that the newest output has
    dropped: bool  # older output is gone
    ended: TaskInfo | None  # set once there will never be more
    stopped: bool = False  # by ^Z on its terminal
    rewind: Rewind = Rewind()


class Read(Ask[Output], frozen=True):
    task: TaskId
    cursor: Offset = 0
    wait: bool = False
    ticket: int | None = None  # of an attached command; `run` has 0
    # How many the reader knows of. If there have been more, it gets no output, only word of that.
    rewinds: int | None = None


class Attachment(Record, frozen=True):
    ticket: int
    cursor: int  # after the output that an attached command has had
    input_offset: int


class Attach(Ask[Attachment], frozen=True):
    """Takes the task's streams from whichever command had them."""

    task: TaskId


class Resize(Ask[None], frozen=True):
    task: TaskId
    window: Window
    redraw: bool = False


class Attend(Ask[None], frozen=True):
    """An attached `run` is still there, however slowly it reads, so no output may be dropped before it has it."""

    task: TaskId


class Write(Ask[int | None], frozen=True):
    """Standard input. The reply counts all bytes taken so far, so a repeat is harmless; None wants no more."""

    task: TaskId
    offset: Offset
    data: bytes  # empty for end of file
    ticket: int = 0


class Occupy(Ask[None], frozen=True):
    """Runs a command in a berth."""

    task: TaskId
    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]


class CopyIn(Ask[None], frozen=True):
    """A folder, a link or a part of a file, for a staged task. Folders come before what they hold."""

    task: TaskId
    path: bytes
    mode: int
    modified_ns: int
    size: Annotated[int, Meta(ge=0, le=MAX_COPIED_BYTES)] = 0
    offset: Offset = 0
    data: bytes = b""  # of a link, its target


class Wait(Ask[TaskInfo], frozen=True):
    task: TaskId
    at_once: bool = False


class Deliver(Ask[bool], frozen=True):
    """In order. False means that the task is busy, and has had none of them. The balancer sends it too."""

    task: TaskId
    notices: tuple[Notice, ...]
    sent_at: float = 0.0
    term: int = 0  # of the balancer


class Migrate(Ask[MoveInfo], frozen=True):
    """Begins a move and returns at once."""

    task: TaskId
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    manner: Manner = Manner()


class Adopt(Ask[MoveInfo], frozen=True):
    """As `Migrate`, for a process on the caller's host."""

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    manner: Manner = Manner()


class Abort(Ask[MoveInfo | None], frozen=True):
    """Ends the task's move, unless it has been handed over. The answer is the move to follow, if one is under way."""

    task: TaskId
    only_here: bool = False  # the host need not hold the task, since the source of a restore or an adoption does not


class AbortAdoption(Ask[MoveInfo | None], frozen=True):
    """As `Abort`, for a process on the caller's host."""

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]


class Progress(Record, frozen=True):
    info: MoveInfo
    over: bool
    step: str = ""
    bytes_expected: int = 0
    doubt_seconds: float = 0.0


class Follow(Ask[Progress], frozen=True):
    task: TaskId
    move: MoveId
    source: str


# From a monitor or a migrator to the balancer.


class Observe(Ask[None], frozen=True):
    sample: Sample


class Receipt(Record, frozen=True):
    term: int
    superseded: tuple[tuple[TaskId, int], ...] = ()  # dormant here, and restored since under this epoch
    names: tuple[Names, ...] = ()  # that the host does not have yet
    rules: Rules = Rules()  # for the host, in the balancer's configuration
    signal_in_seconds: float | None = None  # by when a guarantee needs its guests to be free for their kill signal
    roster: Roster | None = None  # if the host does not have this version
    roster_version: int = 0
    leases: tuple[tuple[TaskId, int], ...] = ()  # for these epochs, from when the report was sent
    # Each of these has the task's epoch now. A copy under a lower one is to be ended, or to become a checkpoint.
    void: tuple[tuple[TaskId, int], ...] = ()
    stale: tuple[tuple[TaskId, int], ...] = ()


class Claim(Ask[None], frozen=True):
    """For a restore, the next epoch of a dormant task. Only one restore at a time gets it."""

    move: MoveId
    task: TaskId
    epoch: int
    destination: str


class Obsolete(Ask[tuple[bool, ...]], frozen=True):
    """Which of a host's checkpoint files nobody can ask for any more."""

    files: tuple[tuple[TaskId, str, float], ...]  # task, digest, age in seconds


class Report(Ask[Receipt], frozen=True):
    """All of a host's live tasks, and those ended tasks and moves that the balancer has not had."""

    tasks: tuple[TaskInfo, ...]
    moves: tuple[MoveInfo, ...] = ()
    complete: bool = True  # no task was left for the next report
    reserved: tuple[TaskId, ...] = ()  # starting, arriving or leaving
    names: dict[int, int] = field(default_factory=dict)  # the version that it has, by segment
    docks: tuple[str, ...] = ()  # the addresses of its `forward`s
    standing: Standing | None = None  # none until it has had the balancer's rules
    term: int = 0  # the highest that it has heard of
    roster_version: int = 0
    leases: tuple[tuple[TaskId, int], ...] = ()  # that it asks for, each with its copy's epoch
    waits: tuple[Delay, ...] = ()


# From the balancer to a migrator.


class Start(Ask[TaskInfo], frozen=True):
    term: int
    epoch: int
    spec: TaskSpec
    launch: Launch
    probe: bytes | None = None
    at_home: bool = True  # where it was submitted, so the probe proves nothing
    staged: bool = False
    names: Names | None = None
    rewind: Rewind = Rewind()  # of a task that starts again


class Admits(Ask[Reason | None], frozen=True):
    """The answer is why the host would turn the user away."""

    user: User


class Learn(Ask[None], frozen=True):
    names: Names
    term: int = 0


class Hail(Ask[None], frozen=True):
    """Shows a host that is not heard from which balancer leads, and at what address."""

    term: int


class Dismiss(Ask[bool], frozen=True):
    """The host has been forgotten. The answer says whether all its pods have ended."""

    term: int
    revoked: frozenset[str]


class Release(Ask[None], frozen=True):
    """Runs a staged task's command, or with `withdraw` removes the task whether or not that has begun."""

    term: int
    task: TaskId
    withdraw: bool = False


class Order(Ask[MoveInfo], frozen=True):
    term: int
    epoch: int
    task: TaskId
    destination: str
    why: str
    must_leave: bool = False  # so no budget for its freeze holds it back


class Displace(Ask[bool], frozen=True):
    """Checkpoints and stops a task, with all that stop only with it. False means "ask again"."""

    term: int
    errand: Errand
    task: TaskId
    epoch: int
    why: str


class Recall(Ask[tuple[MoveInfo, ...] | None], frozen=True):
    """Restores what was displaced. None means "ask again"."""

    term: int
    errand: Errand
    reference: str
    hosts: dict[TaskId, str]


class Sweep(Ask[None], frozen=True):
    """Removes the probe that a `run` left in its folder for a later start."""

    user: User
    folder: bytes
    probe: bytes
    term: int = 0
