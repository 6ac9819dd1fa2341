"""The records that describe a task: how it is started, what stays fixed, its present state and its checkpoints."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import replace

from sojourn.model.batch import BatchIdentity, LaunchFile, Redirections, TimeLimit
from sojourn.model.homes import Home, HomeTraffic
from sojourn.model.reasons import HELD_CODES, Reason, ReasonCode
from sojourn.model.record import Record, Segment, TaskId, User
from sojourn.model.undo import Mark, UndoSpec
from sojourn.text import format_size

# Each pod has its own instance of these folders, which moves with the task.
PRIVATE_FOLDERS = (b"/tmp", b"/var/tmp", b"/dev/shm")
SCRIPT_ARGUMENT = b"<sojourn-script>"


def within(path: bytes, folders: tuple[bytes, ...]) -> bool:
    """Return whether the path is one of the folders, or lies below one."""
    return path.startswith(folders) and any(path == folder or path.startswith(folder + b"/") for folder in folders)


def innermost_folder(path: bytes, folders: Iterable[bytes]) -> bytes | None:
    """Return the longest of the folders that the path is within, or None if the path is outside all of them."""
    return max((folder for folder in folders if within(path, (folder,))), key=len, default=None)


class TaskState(StrEnum):
    """The state of a task, as `sojourn ps` shows it."""

    QUEUED = "queued"  # The task waits for room, or its command has not begun yet.
    RUNNING = "running"
    SUSPENDED = "suspended"
    MOVING = "moving"
    CHECKPOINTED = "checkpointed"  # The task has no process, and can continue from a checkpoint.
    EXITED = "exited"
    LOST = "lost"  # The task is gone, and left no exit status.
    UNKNOWN = "unknown"  # The task's host is silent, or its move is in doubt.


class Checkpoint(Record, frozen=True):
    """Describes one checkpoint of a task. A task's record lists its checkpoints."""

    number: int  # The checkpoints that were taken together of a job's tasks have the same number.
    taken_at: float
    size_bytes: int
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    hosts: tuple[str, ...]  # The hosts that have a copy.
    new_bytes: int | None = None  # The part of `size_bytes` that it does not share with the checkpoint before it.
    mark: Mark = 0  # Its mark in the job's undo log, or 0 if the job has no such log.

    def with_hosts(self, more: Iterable[str]) -> "Checkpoint":
        return replace(self, hosts=tuple(dict.fromkeys((*self.hosts, *more))))

    @property
    def summary(self) -> str:
        size = format_size(self.size_bytes)
        if self.new_bytes is not None and self.new_bytes < self.size_bytes:
            size += f", of which {format_size(self.new_bytes)} new"
        return f"checkpoint {self.number}: {size}, on {' and '.join(self.hosts)}"


class StreamPosition(Record, frozen=True):
    """The point to which the last restore or restart rewound a task's streams. Readers get it with the output."""

    count: int = 0  # The number of rewinds so far.
    cursor: int = 0  # The position in the task's output.
    input_offset: int = 0  # The number of input bytes that the task had been given.


class TerminalSize(Record, frozen=True):
    """The window size of a task's terminal, which an attached command sends to the task's keeper."""

    rows: Annotated[int, Meta(ge=0, le=65535)] = 24
    columns: Annotated[int, Meta(ge=0, le=65535)] = 80


class Launch(Record, frozen=True):
    """The command to run, and what it inherits from the user's shell. `run` sends it with `Submit`.

    The environment may contain secrets, so a launch is never logged. The balancer stores it only while the job is
    queued, or if the job may restart.
    """

    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]
    environment: tuple[bytes, ...]
    folder: bytes
    umask: int = 0o022
    nice: int = 0
    limits: tuple[tuple[int, int, int], ...] = ()  # Each resource with its soft and hard limit.
    has_input: bool = False
    one_stream: bool = False  # Output and errors share one pipe, as after 2>&1, which keeps them in order.
    copies_in: bool = False  # Files are copied into the pod before the command runs.
    # The commands that a launcher will run, and that the host must therefore have.
    required_commands: tuple[bytes, ...] = field(default=(), name="needs")
    window: TerminalSize | None = None  # If this is set, the task's streams are a terminal of this size.
    terminal_modes: Annotated[bytes, Meta(max_length=64)] = b""  # The result of the TCGETS ioctl.
    no_new_privileges: bool = False
    bounding_set: int | None = None  # The capability bounding set, with one bit for each capability.
    # The balancer expands the patterns of these two fields for each task, and adds the entries to `environment`.
    redirections: Redirections | None = None
    environment_patterns: tuple[bytes, ...] = ()
    # A script that becomes an executable file in the pod, outside its own folders. An argument that equals
    # `SCRIPT_ARGUMENT` is replaced with that file's path.
    script: bytes | None = None
    files: tuple[LaunchFile, ...] = ()
    ends_with_first: bool = False  # When the first process exits, the others are killed, unless the task is cancelled.


class TaskSpec(Record, frozen=True):
    """The facts that stay the same for a task's whole life. The balancer makes them, and they move with the task."""

    task: TaskId
    name: str | None
    user: User
    command: tuple[str, ...]  # The command line for display: decoded, and cut short.
    address: str  # The IP address, with its prefix length.
    started_at: float
    pinned: bool = False  # The balancer may not move the task.
    attached: bool = False  # The `run` that started the task stayed to relay its streams.
    memory_limit_bytes: int | None = None
    # The working folder, if it lies in one of the `own_folders`. The home's folder is mounted there in the pod.
    bound_folder: bytes | None = None
    # The host name that a plain process goes on seeing after it has become a task.
    first_hostname: str | None = None
    batch: int = 1  # The number of tasks that were started together, including this one.
    inner: bool = False  # The task's output and exit status go to a `run` or `rsh` inside its job.
    tty: bool = False
    kill_signal: int = 15
    checkpoint_seconds: float | None = None
    segment: Segment = 0  # The network segment. A pod reaches only the pods in its own segment.
    leader: str | None = None  # For a rank: the task that launches it. The rank is cancelled when that task ends.
    # The task waits for its leader to give it a command through `rsh`. The manual calls such a task a berth.
    is_rsh_slot: bool = field(default=False, name="berth")
    # Sojourn has wrapped the command in a launcher, such as mpirun.
    has_launcher: bool = field(default=False, name="launches")
    parent: str | None = None  # The task in which the `run` that started this task ran.
    batch_of: str | None = None  # The first of the tasks that were started together with this one.
    cpus: float = 1.0  # The cores that the task is expected to keep busy, until it has been measured.
    gpus: int = 0
    hosts: tuple[str, ...] = ()  # Globs of the hosts that the task may use. Empty means all hosts.
    restart: bool = False  # The task continues elsewhere if its host is lost, or if it is killed to make room.
    # If this is set, the task runs only while the balancer renews a lease of this length.
    lease_seconds: float | None = None
    home: Home | None = None  # This is None for a task that version 0.1.0 started, which sees each host's own files.
    undo: UndoSpec | None = None  # This is set if the job's changes to files are logged, so that they can be undone.
    time_limit: TimeLimit | None = None  # This is the one field that can change, by a `SignalRequest`.
    batch_identity: BatchIdentity | None = None  # This is set for the tasks of a batch job.
    limit_offset_seconds: float = 0.0  # How much of the job's time limit had been used when the task joined the job.
    has_own_limit: bool = False  # The task has joined a job with a time limit that is only for its own `run`.
    # The paths of the files of --output and --error, for display. The host that starts the task fills them in.
    output_file: str | None = None
    error_file: str | None = None

    @property
    def needs_batch_host(self) -> bool:
        """Whether a host of version 0.1.0 would drop the task's time limit, or could not pause it."""
        return self.batch_identity is not None or self.time_limit is not None

    def with_time_limit(self, limit: TimeLimit | None, parent: "TaskInfo | None") -> "TaskSpec":
        """Return the spec with its request's limit. Without one, a task that joins a job gets the job's."""
        if limit or parent is None:
            return replace(self, time_limit=limit, has_own_limit=parent is not None)
        used_seconds = parent.limit_offset_seconds + parent.run_seconds
        inherited = replace(self, time_limit=parent.time_limit, limit_offset_seconds=used_seconds)
        return self if parent.has_own_limit else inherited

    @property
    def own_folders(self) -> tuple[bytes, ...]:
        """The folders that start empty and travel with the task."""
        return PRIVATE_FOLDERS + (self.home.scratch if self.home else ())

    def with_default_submit_host(self, host: str) -> "TaskSpec":
        """Return the spec with a submit host. Version 0.1.0 recorded none, so its task counts as typed where it is."""
        return replace(self, user=replace(self.user, submit_host=self.user.submit_host or host))

    def is_own(self, path: bytes) -> bool:
        """Return whether a path is in the task's own folders, and not in the home's folder that is mounted there."""
        return within(path, self.own_folders) and not (self.bound_folder and within(path, (self.bound_folder,)))

    @property
    def job(self) -> str:
        return self.task.partition(".")[0]

    @property
    def hostname(self) -> str:
        return self.first_hostname or self.task.replace(".", "-")


class TaskInfo(Record, frozen=True):
    """A task's present state, which its host reports and the balancer stores. It is a row of `sojourn ps`.

    `TaskSpec` explains the fields that are copied from it.
    """

    task: TaskId
    job: str
    name: str | None
    user: str
    uid: int
    host: str
    state: TaskState
    command: tuple[str, ...]
    address: str
    epoch: int  # This rises whenever the task changes hands. The copy with the higher epoch is the valid one.
    started_at: float
    pinned: bool = False
    cpu: float = 0.0  # The cores that the task used in the last sample.
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    moves: int = 0
    exit_code: int | None = None
    ended_at: float | None = None
    # The folder on the task's last host that has the files that the task left in its /tmp.
    left_in: str | None = None
    destination: str | None = None  # The destination of a move that is under way.
    step: str | None = None  # The current step of that move.
    holds: tuple[str, ...] = ()  # The reasons for which the task is kept frozen.
    reasons: tuple[Reason, ...] = ()  # Why the task was last kept from moving, why it waits, or why it is lost.
    inner: bool = False
    tty: bool = False
    checkpoints: tuple[Checkpoint, ...] = ()
    segment: int = 0
    leader: str | None = None
    is_rsh_slot: bool = field(default=False, name="berth")
    parent: str | None = None
    batch_of: str | None = None
    checkpoint_seconds: float | None = None
    restores: int = 0  # How often the task has been restored or started again.
    groups: tuple[int, ...] = ()
    cpus: float = 1.0
    gpus: int = 0
    gpu_devices: tuple[int, ...] = ()
    memory_limit_bytes: int | None = None
    hosts: tuple[str, ...] = ()
    restart: bool = False
    in_queue: bool = False  # The task waits for room to start. Its `host` is "" until it is first given one.
    # The task is checkpointed and waits for room, and the balancer restores it without being asked. It was preempted,
    # or it has `restart` and lost its running copy.
    displaced: bool = False
    # The task is about to free its host: it has had its kill signal, or is being checkpointed for preemption.
    leaving: bool = False
    saved_bytes: int = 0  # The memory that the task had when it was stopped, and so needs for a restore.
    lease_seconds: float | None = None
    # The task's running copy was lost with its host or its pod. Because the task has `restart`, it will continue
    # elsewhere, from a checkpoint or from its beginning.
    restarting: bool = False
    home: str | None = None  # The host whose files the task sees.
    home_traffic: HomeTraffic | None = None  # This is set once the task has used its home's files from this host.
    left_folders: tuple[str, ...] = ()  # The ended task's own folders in which it left files, for `sojourn cp`.
    undo_mark: Mark | None = None  # The task's latest mark in its job's undo log, or None if the job has no such log.
    # If the task's checkpoints are overdue or get no second copy, this is the time since which its work is not safe.
    unsaved_since: float | None = None
    copy_host: str | None = None  # The second host that has the ended task's output and files.
    is_host_silent: bool = False  # The task has ended on a host that does not answer now.
    submit_host: str = ""  # The host where the job was typed.
    batch_identity: BatchIdentity | None = None
    time_limit: TimeLimit | None = None  # The limit that holds now.
    began_at: float | None = None  # When its command first began. `started_at` is when its record was made.
    run_seconds: float = 0.0  # The time for which it has run on any host, without holds and the time in checkpoints.
    peak_memory_bytes: int = 0
    exit_signal: int = 0  # The signal that ended its first process, if one did.
    limit_offset_seconds: float = 0.0
    has_own_limit: bool = False
    gid: int | None = None  # The user's primary group. Version 0.1.0 reports none.
    output_file: str | None = None
    error_file: str | None = None

    @classmethod
    def of(cls, spec: TaskSpec, host: str, state: TaskState, epoch: int) -> "TaskInfo":
        return cls(
            task=spec.task,
            job=spec.job,
            name=spec.name,
            user=spec.user.name,
            uid=spec.user.uid,
            gid=spec.user.gid,
            submit_host=spec.user.submit_host,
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
            home=spec.home.host if spec.home else None,
            undo_mark=spec.undo.first_mark if spec.undo else None,
            batch_identity=spec.batch_identity,
            time_limit=spec.time_limit,
            limit_offset_seconds=spec.limit_offset_seconds,
            has_own_limit=spec.has_own_limit,
            output_file=spec.output_file,
            error_file=spec.error_file,
        )

    @property
    def needs_batch_host(self) -> bool:
        return self.batch_identity is not None or self.time_limit is not None

    @property
    def has_timed_out(self) -> bool:
        """Whether the task has had its kill signal, or has ended, because of a time limit."""
        return any(reason.code == ReasonCode.TIME_LIMIT for reason in self.reasons)

    @property
    def ended(self) -> bool:
        return self.state in (TaskState.EXITED, TaskState.LOST)

    @property
    def is_inactive(self) -> bool:
        """Return whether no copy of the task runs or can resume, so that a restore may start one."""
        return self.ended or self.in_queue or self.state is TaskState.CHECKPOINTED

    @property
    def is_held(self) -> bool:
        """Whether the task would restart, but waits for its user to say what to do with its files."""
        return self.is_inactive and not self.ended and any(reason.code in HELD_CODES for reason in self.reasons)

    @property
    def warnings(self) -> tuple[Reason, ...]:
        """The reasons that a command which waits for the task should print."""
        if self.is_held:
            return tuple(reason for reason in self.reasons if reason.code in HELD_CODES)
        codes = (ReasonCode.CHECKPOINT_OVERDUE, ReasonCode.CHECKPOINT_FAILED) if self.unsaved_since else ()
        return tuple(reason for reason in self.reasons if reason.code in codes)

    @property
    def hostname(self) -> str:
        return self.task.replace(".", "-")

    @property
    def index(self) -> int:
        return int(self.task.partition(".")[2])


def with_known_facts(task: TaskInfo, known: TaskInfo) -> TaskInfo:
    """Add to a host's record what only the balancer knows: the figures from before a crash, and further copies."""
    if task.started_at != known.started_at:
        return task
    if task.cpu_seconds < known.cpu_seconds and (task.is_inactive or task.state is TaskState.QUEUED):
        task = replace(task, cpu_seconds=known.cpu_seconds)
    if task.state is TaskState.LOST or task.in_queue:
        task = replace(task, run_seconds=max(task.run_seconds, known.run_seconds))
    if task.is_inactive:
        peak_bytes = max(task.peak_memory_bytes, known.peak_memory_bytes)
        task = replace(task, began_at=task.began_at or known.began_at, peak_memory_bytes=peak_bytes)
    if task.checkpoints and task.checkpoints != known.checkpoints:
        hosts = {one.digest: one.hosts for one in known.checkpoints}
        task = replace(task, checkpoints=tuple(one.with_hosts(hosts.get(one.digest, ())) for one in task.checkpoints))
    return task
