"""The input of the policy.

Times are relative to now, so the policy needs no clock. The policy is never told how long a job will run.
"""

from math import inf

from msgspec import field

from sojourn.model.hosts import HostState
from sojourn.model.record import Record
from sojourn.text import MIB

NEW_TASK_LOAD = 1.0
SMALL_MOVE_BYTES = 32 * MIB  # the time of a move with less traffic is mostly fixed, and depends little on the link


class HostView(Record, frozen=True):
    """A host as the policy sees it. A host whose migrator is silent is left out of the snapshot, with its tasks."""

    name: str
    cpus: float
    owner_load: float
    memory_room_bytes: int  # free memory, less the host's reserve
    # How far the host's total load has recently been below and above the loads that this snapshot gives.
    load_dip: float = 0.0
    load_peak: float = 0.0
    memory_bytes: int = 0
    speed: float = 1.0  # the speed of one core, relative to the cores of other hosts
    instructions: frozenset[str] = frozenset()
    fresh: bool = True  # false if the monitor is silent, so that the figures above are old
    state: HostState = HostState.UP
    present: frozenset[int] = frozenset()  # the uids of the users whose activity has made the host `owned`
    closes_in_seconds: float = inf
    going_down: bool = False
    gpus: int = 0
    priority_gid: int | None = None
    access_seconds: float = inf
    vacate_seconds: float = 0.0
    owner_activity: float = 0.0  # from 0 to 1: how often the owner has recently run short commands
    mounts_homes: bool = True  # false if the host can take only the tasks whose home it is
    runs_batch_jobs: bool = True  # false if the host's Sojourn is too old for batch jobs, time limits and output files
    # The owner's load without Sojourn's own work of building and removing pods. None means the same as `owner_load`.
    steady_owner_load: float | None = None


class FileUse(Record, frozen=True):
    """What a task that mostly waits for its home's files did in each second, when last measured away from its home."""

    waiting: float  # the share of the time in which it had a file operation under way
    cpu: float  # the cores that it used
    requests_per_second: float
    bytes_per_second: float
    waited_seconds: float  # the total since it came to the host where this was measured


class TaskView(Record, frozen=True):
    """A task that is on a host, as the policy sees it."""

    id: str
    host: str
    load: float
    cpu_seconds: float
    memory_bytes: int
    movable: bool = True  # whether load balancing may move the task: it is running, and has been measured
    destination: str | None = None  # the destination of a move under way
    avoided_hosts: frozenset[str] = frozenset()  # hosts that recently refused the task, or that it is kept off
    gang: str | None = None  # an id shared by the ranks of a parallel job, which wait for each other
    previous_host: str | None = None
    since_move_seconds: float = inf
    uid: int = 0
    groups: frozenset[int] = frozenset()
    requested_bytes: int = 0  # the memory that is set aside for the task, however little it uses
    # The task's memory as the host's last sample counted it. None means the same as `memory_bytes`.
    sampled_bytes: int | None = None
    gpus: int = 0
    hosts: frozenset[str] | None = None  # the hosts that the task is limited to, or None for any host
    pinned: bool = False
    unit: str | None = None  # an id shared by tasks that can only be stopped and restored together
    # The fields below matter mainly when the task is evicted.
    vacated: bool = False  # the task's user has run `sojourn vacate` to get it off this host
    # Like `avoided_hosts`, but without the refusals that came before the task's present eviction began.
    refused_by: frozenset[str] = frozenset()
    stuck: bool = False  # the task has been refused so often that the cause must lie in the task
    can_checkpoint: bool = True
    held: bool = False  # the task is frozen because the host's owner is present or the host is closed
    leaving: bool = False  # the task is being checkpointed and stopped, or has been sent its kill signal
    traffic_ratio: float = 1.0  # bytes that a move sends for each byte of memory, by the source's last estimate
    home: str | None = None  # the host whose files the task sees, or None if it sees each host's own
    file_use: FileUse | None = None  # set only while the task mostly does I/O on its home's files
    waits_for_home: bool = False  # the task is in a file operation that its silent home has not answered
    wrote_on_host: bool = False  # the task has written a file that only its present host has
    must_free_memory: bool = False  # the task's host is short of memory, and has chosen the task to leave
    freezes_too_long: bool = False  # a recent move for balance was given up for the length of its freeze
    needs_batch_host: bool = False  # the task may be only on a host with `runs_batch_jobs`
    # The fields below are set only for the tasks of a batch job.
    batch_job: str | None = None  # the id of the job or element, whose tasks are paused and unpaused together
    cores: float = 0.0  # the cores that are set aside for the task while it is not paused, however few it uses
    run_seconds: float = 0.0  # how long the task has run
    paused: bool = False  # the task is frozen to give its cores to another job, or that order is on its way
    suspended: bool = False  # the task's user has suspended it
    has_terminal: bool = False  # the task's user works in it, as after `srun --pty`
    since_change_seconds: float = inf  # the time since the task was last started, restored, paused or unpaused
    batch_order: tuple[int, int] = (0, 0)  # the job's nice value and number, by which its user's jobs start

    @property
    def is_frozen(self) -> bool:
        return self.held or self.paused or self.suspended

    @property
    def why_fixed(self) -> str | None:
        """Why the policy moves the task to no host, for whatever purpose, or None if it may move the task."""
        if self.gpus or self.pinned:
            return "it was given GPUs" if self.gpus else "it is pinned"
        if self.wrote_on_host:
            return f"it has written a file that only {self.host} has"
        return f"it waits for its home, {self.home}, which does not answer" if self.waits_for_home else None

    @property
    def traffic_bytes(self) -> int:
        return int(self.memory_bytes * self.traffic_ratio)

    @property
    def size_bytes(self) -> int:
        return max(self.memory_bytes, self.requested_bytes)


class NewTask(Record, frozen=True):
    """A task that needs a host to start or be restored on."""

    id: str
    load: float = NEW_TASK_LOAD
    memory_bytes: int = 0  # the memory that the task is expected to use
    requested_bytes: int = 0  # the memory that must be free for the task to start
    gpus: int = 0
    hosts: frozenset[str] | None = None
    origin: str = ""  # the host that is preferred among equals: the job's home, or for a restore the task's last host
    is_rank: bool = False
    computes: bool = True  # false for a parallel job's launcher, which stays on its origin
    home: str | None = None
    cores: float = 0.0  # for a batch job: the cores that must be free for the task to start, or inf for a whole host


class StartRequest(Record, frozen=True):
    """A request to start a group of tasks, either all together or not at all."""

    id: str
    tasks: tuple[NewTask, ...]
    uid: int = 0
    groups: frozenset[int] = frozenset()
    waited_seconds: float = 0.0
    head_seconds: float = 0.0  # how long the request has been at the head of its user's queue
    avoided_hosts: frozenset[str] = frozenset()
    joins_job: bool = False  # the tasks join a running job, which may be waiting for them
    is_restore: bool = False  # the tasks are restored from checkpoints, which is not worth doing for a short stay
    reserved_hosts: tuple[str, ...] = ()  # the host that the last plan reserved for each task
    needs_batch_host: bool = False
    # A batch job's requests are in the order in which their user wants them started. They are only the first of those
    # that are ready, and each element of an array has its own.
    batch_job: str | None = None
    run_seconds: float = 0.0  # for a restore: how long the job has run
    spread_hosts: int = 0  # the tasks must start on at least this many hosts
    batch_order: tuple[int, int] = (0, 0)

    @property
    def waits_for_cores(self) -> bool:
        """Whether the request is a batch job's. Tasks that join a batch job use the cores that the job already has."""
        return self.batch_job is not None and not self.joins_job


class UserView(Record, frozen=True):
    """What the queue knows of a user who has jobs."""

    name: str
    weight: float = 1.0
    recent_core_seconds: float = 0.0  # the user's past use, in which older use counts for less


class MoveTiming(Record, frozen=True):
    """Predicts how long a move takes. The defaults apply until `learning` has seen real moves."""

    # The fixed time that every move takes, whatever its size.
    move_seconds: float = 0.5
    bytes_per_second: float = 100 * MIB
    links: dict[tuple[str, str], float] = field(default_factory=dict)  # bytes a second, for each link that was measured
    overlap_bytes: int = 256 * MIB  # the most of a task's memory that the destination briefly holds twice

    def seconds(self, size_bytes: int, source: str = "", destination: str = "") -> float:
        return self.move_seconds + size_bytes / self.links.get((source, destination), self.bytes_per_second)


class PoolSnapshot(Record, frozen=True):
    """Everything that the policy knows in one round: hosts, tasks, waiting requests and the limits on moves."""

    hosts: tuple[HostView, ...]
    tasks: tuple[TaskView, ...] = ()
    requests: tuple[StartRequest, ...] = ()
    automatic: bool = True  # whether tasks are moved to balance the load
    timing: MoveTiming = MoveTiming()
    moves_per_host: int = 2
    moves_per_link: int = 1
    small_eviction_factor: int = 4  # small tasks that must leave a host may exceed those two limits by this factor
    users: dict[int, UserView] = field(default_factory=dict)  # by uid
    promised: tuple[str, ...] = ()  # that of the last plan
    long_turns: frozenset[tuple[str, int]] = frozenset()  # likewise
    dry_run: bool = False  # only starts and unpauses will be carried out
