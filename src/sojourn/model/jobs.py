"""A job as a whole, whether it waits in the queue, runs, or has ended and is only in the accounting records."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from sojourn.model import limits
from sojourn.model.batch import Dependency, IndexRange, TimeLimit
from sojourn.model.record import Record


class JobState(StrEnum):
    """The state of a job. The states from `COMPLETED` on say why it has ended."""

    HELD = "held"  # The job waits for `sojourn release`.
    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"  # by its user, for a host's owner, or for another job's share
    CHECKPOINTED = "checkpointed"
    UNKNOWN = "unknown"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out-of-memory"
    PREEMPTED = "preempted"  # It was killed because it had to leave its host, and could neither move nor be saved.
    NOT_STARTED = "not-started"
    LOST = "lost"

    @property
    def is_final(self) -> bool:
        return list(JobState).index(self) >= list(JobState).index(JobState.COMPLETED)


class WaitCause(StrEnum):
    """Why a job that has not ended does not run."""

    HELD = "held"
    DEPENDENCY = "dependency"
    NEVER_READY = "never-ready"  # Its dependencies can never be met.
    BEGIN_TIME = "begin-time"
    ARRAY_CAP = "array-cap"
    RESOURCES = "resources"
    SHARE = "share"  # Other jobs go first.
    STARTING = "starting"  # The job has been assigned to hosts, which are starting or restoring it.


class TaskResult(Record, frozen=True, array_like=True):
    """Says where an ended task of a batch job has left its output, for when the balancer has dropped its record."""

    index: int
    host: str
    epoch: int
    exit_code: int | None
    copy_host: str | None = None
    left_folders: tuple[str, ...] = ()


class JobInfo(Record, frozen=True, omit_defaults=True):
    """One job, one element of an array, or with `indices` all those elements that are in one state and never started.

    The balancer stores these records for ended jobs, so a new field needs a default.
    """

    job: str
    user: str
    uid: int
    gid: int
    state: JobState
    submitted_at: float
    name: str | None = None
    group: str = ""  # The name of the user's primary group.
    command: tuple[str, ...] = ()
    number: int | None = None  # This is None for a job that is no batch job.
    array: str | None = None  # The id of the element's array.
    array_number: int | None = None
    index: int | None = None
    indices: tuple[IndexRange, ...] = ()
    array_cap: int | None = None
    began_at: float | None = None
    ended_at: float | None = None
    run_seconds: float = 0.0  # The time that counts against its time limit.
    suspended_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0  # The peak of its largest task.
    exit_code: int | None = None  # As `sojourn wait` gives it.
    signal: int = 0  # The signal that ended its first process, if one did.
    cancelled_by: int | None = None  # a uid
    suspended_by_user: bool = False  # Its user or root has suspended it.
    wait_cause: WaitCause | None = None
    explanation: str = ""  # A sentence about why it waits or has ended. Other users get none if it could name a file.
    hosts: tuple[str, ...] = ()  # Where its tasks are, or last were.
    submit_host: str = ""
    tasks: int = 1  # The tasks that compute, without a launcher.
    cpus: float = 1.0  # This and the next two fields are for each task.
    gpus: int = 0
    memory_limit_bytes: int | None = None
    time_limit: TimeLimit | None = None
    restart: bool = False
    restarts: int = 0  # How often it has been started again from its beginning.
    nice: int = 0
    begin_at: float | None = None
    dependencies: tuple[Dependency, ...] = ()  # Those that are not met yet. Each names its job by its number.
    labels: dict[str, str] = field(default_factory=dict)
    # Only the job's user and root get the rest. The names of the files are expanded as far as they can be.
    folder: bytes = b""
    output: bytes | None = None
    error: bytes | None = None
    input: bytes | None = None
    results: tuple[TaskResult, ...] = ()


class JobFilter(Record, frozen=True):
    """Selects jobs. A job must pass each field that is set, by matching any of that field's values."""

    # Ids, prefixes of ids, names and numbers. An array stands for all its elements. ARRAY_7 and ARRAY_[1-9:2,20] stand
    # for some of them, where ARRAY is an id or a number.
    references: Annotated[tuple[str, ...], Meta(max_length=limits.MAX_LISTED)] = ()
    users: tuple[str, ...] = ()  # names or uids
    names: tuple[str, ...] = ()
    states: tuple[JobState, ...] = ()
    hosts: tuple[str, ...] = ()
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    is_batch: bool = False  # Leave out the jobs of `run`.
    since: float | None = None  # Leave out the jobs that ended before this Unix time.
    until: float | None = None  # Leave out the jobs that were submitted after it.


class UsageRow(Record, frozen=True):
    """What one user, group or host has used or given in a period."""

    subject: str
    jobs: int  # The jobs that began in the period.
    core_seconds: float  # The cores that tasks asked for, times the time that they ran.
    cpu_seconds: float  # What they really used.
    gpu_seconds: float
    mean_wait_seconds: float
    longest_wait_seconds: float
