"""The records that every part shares. They are stored and sent: add fields with defaults, and never rename one."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from sojourn.model.reasons import Reason
from sojourn.model.record import (
    Record,
    Segment,
    TaskId,
    User,
)
from sojourn.text import format_size

# Inside a pod these are the task's own, and they travel with it.
PRIVATE_FOLDERS = (b"/tmp", b"/var/tmp", b"/dev/shm")


def within(path: bytes, folders: tuple[bytes, ...]) -> bool:
    return any(path == folder or path.startswith(folder + b"/") for folder in folders)


class TaskState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    MOVING = "moving"
    CHECKPOINTED = "checkpointed"
    EXITED = "exited"
    LOST = "lost"
    UNKNOWN = "unknown"


class Checkpoint(Record, frozen=True):
    number: int  # the same for all that were taken together
    taken_at: float
    size_bytes: int
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    hosts: tuple[str, ...]  # that have a copy

    @property
    def summary(self) -> str:
        return f"checkpoint {self.number}: {format_size(self.size_bytes)}, on {' and '.join(self.hosts)}"


class StreamPosition(Record, frozen=True):
    """Where the last restore took a task's streams back to."""

    count: int = 0
    cursor: int = 0
    input_offset: int = 0


class TerminalSize(Record, frozen=True):
    rows: Annotated[int, Meta(ge=0, le=65535)] = 24
    columns: Annotated[int, Meta(ge=0, le=65535)] = 80


class Launch(Record, frozen=True):
    """What a command inherits from the shell that ran it. It holds secrets: it is sent, but never stored or logged."""

    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]
    environment: tuple[bytes, ...]
    folder: bytes
    umask: int = 0o022
    nice: int = 0
    limits: tuple[tuple[int, int, int], ...] = ()  # resource, soft, hard
    has_input: bool = False
    one_stream: bool = False  # as after 2>&1, which only one pipe keeps in order
    copies_in: bool = False
    needs: tuple[bytes, ...] = ()  # commands that its host must have
    window: TerminalSize | None = None  # with one, its streams are a terminal
    terminal_modes: Annotated[bytes, Meta(max_length=64)] = b""  # as TCGETS gives them
    no_new_privileges: bool = False
    bounding_set: int | None = None  # of capabilities, a bit for each


class TaskSpec(Record, frozen=True):
    """What stays the same for the whole life of a task."""

    task: TaskId
    name: str | None
    user: User
    command: tuple[str, ...]  # for display: decoded, and cut short
    address: str  # with its prefix length
    started_at: float
    pinned: bool = False
    attached: bool = False
    memory_limit_bytes: int | None = None
    bound_folder: bytes | None = None  # a folder in the first host's /tmp, which the task can never leave
    first_hostname: str | None = None  # that an adopted process goes on seeing
    batch: int = 1  # how many tasks were started with it, itself included
    inner: bool = False  # its output and status belong to a `run` inside its job
    tty: bool = False
    kill_signal: int = 15
    checkpoint_seconds: float | None = None
    segment: Segment = 0  # of the network; pods reach those in their own
    leader: str | None = None  # of a rank: the task that launches it, and that it ends with
    is_rsh_slot: bool = field(default=False, name="berth")  # its command comes from its leader, through `rsh`
    launches: bool = False  # its command is a launcher of Sojourn's choosing
    parent: str | None = None  # the task whose `run` started it
    batch_of: str | None = None  # the first of the tasks that were started with it
    cpus: float = 1.0  # that it is expected to keep busy, until it has been measured
    gpus: int = 0
    hosts: tuple[str, ...] = ()  # globs, if it is limited to some
    restart: bool = False
    lease_seconds: float | None = None  # if it runs only under a lease from the balancer

    @property
    def job(self) -> str:
        return self.task.partition(".")[0]

    @property
    def hostname(self) -> str:
        return self.first_hostname or self.task.replace(".", "-")


class TaskInfo(Record, frozen=True):
    """A row of `sojourn ps`."""

    task: TaskId
    job: str
    name: str | None
    user: str
    uid: int
    host: str
    state: TaskState
    command: tuple[str, ...]
    address: str
    epoch: int
    started_at: float
    pinned: bool = False
    cpu: float = 0.0  # cores, over the last sample
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    moves: int = 0
    exit_code: int | None = None
    ended_at: float | None = None
    left_in: str | None = None  # where, on its last host, the files that it left in its /tmp are
    destination: str | None = None  # of a move under way
    step: str | None = None  # that the move is at
    holds: tuple[str, ...] = ()
    reasons: tuple[Reason, ...] = ()  # why it was last kept from moving, why it waits, or why it is lost
    inner: bool = False
    tty: bool = False
    checkpoints: tuple[Checkpoint, ...] = ()
    segment: int = 0
    leader: str | None = None
    is_rsh_slot: bool = field(default=False, name="berth")
    parent: str | None = None
    batch_of: str | None = None
    checkpoint_seconds: float | None = None
    restores: int = 0
    groups: tuple[int, ...] = ()
    cpus: float = 1.0
    gpus: int = 0
    gpu_devices: tuple[int, ...] = ()
    memory_limit_bytes: int | None = None
    hosts: tuple[str, ...] = ()
    restart: bool = False
    in_queue: bool = False  # it waits for room. Until it first has some, its host is ""
    displaced: bool = False  # it was checkpointed to make room, and goes on by itself once there is some
    leaving: bool = False  # it has had its kill signal, or is being displaced
    saved_bytes: int = 0  # the memory that it had when it was stopped
    lease_seconds: float | None = None
    restarting: bool = False  # its copy went with its host, and it goes on because of `restart`

    @classmethod
    def of(cls, spec: TaskSpec, host: str, state: TaskState, epoch: int) -> "TaskInfo":
        return cls(
            task=spec.task,
            job=spec.job,
            name=spec.name,
            user=spec.user.name,
            uid=spec.user.uid,
            host=host,
            state=state,
            command=spec.command,
            address=spec.address.partition("/")[0],
            epoch=epoch,
            started_at=spec.started_at,
            pinned=spec.pinned,
            inner=spec.inner,
            tty=spec.tty,
            segment=spec.segment,
            leader=spec.leader,
            is_rsh_slot=spec.is_rsh_slot,
            parent=spec.parent,
            batch_of=spec.batch_of,
            checkpoint_seconds=spec.checkpoint_seconds,
            groups=tuple(sorted({spec.user.gid, *spec.user.groups})),
            cpus=spec.cpus,
            gpus=spec.gpus,
            memory_limit_bytes=spec.memory_limit_bytes,
            hosts=spec.hosts,
            restart=spec.restart,
            lease_seconds=spec.lease_seconds,
        )

    @property
    def ended(self) -> bool:
        return self.state in (TaskState.EXITED, TaskState.LOST)

    @property
    def is_inactive(self) -> bool:
        """No copy of it runs or can, so a restore may start one."""
        return self.ended or self.in_queue or self.state is TaskState.CHECKPOINTED

    @property
    def hostname(self) -> str:
        return self.task.replace(".", "-")

    @property
    def index(self) -> int:
        return int(self.task.partition(".")[2])
