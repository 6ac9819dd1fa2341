"""The requests that monitors and migrators send to the balancer."""

from msgspec import field

from sojourn.model.dependants import Dependants
from sojourn.model.hosts import (
    Contact,
    HomeSupport,
    HostAvailability,
    HostSettings,
    PendingWait,
    Roster,
    Sample,
    SegmentNames,
)
from sojourn.model.moves import MoveInfo
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.envelope import Call


class ReportSample(Call[None], frozen=True):
    """A monitor sends its host's latest load sample to the balancer. The reply is empty."""

    wire_name = "Observe"
    sample: Sample


class HeartbeatReply(Record, frozen=True):
    """The reply to `Heartbeat`: the settings, leases and fencing decisions that the balancer has for the host."""

    term: int
    # The tasks that are inactive on the host and have since been restored, each with its new epoch.
    superseded: tuple[tuple[TaskId, int], ...] = ()
    names: tuple[SegmentNames, ...] = ()  # The segments' host names of which the host lacks the latest version.
    # What the balancer's configuration sets for the host.
    settings: HostSettings = field(default=HostSettings(), name="rules")
    # The vacate deadline. Guaranteed access needs the host's guests to get their kill signal by then, so moves and
    # checkpoints that still keep a guest busy are ended.
    signal_in_seconds: float | None = None
    roster: Roster | None = None  # This is sent only if the host does not have `roster_version` yet.
    roster_version: int = 0
    # The tasks and epochs whose leases are renewed. The host counts each lease from when it sent the heartbeat.
    leases: tuple[tuple[TaskId, int], ...] = ()
    # Fencing. Each entry is a task and its current epoch, and applies to the host's copy if that has a lower epoch. A
    # `void` copy must be ended, because the task has gone on without it.
    void: tuple[tuple[TaskId, int], ...] = ()
    # A `stale` copy was left frozen by a move whose destination fell silent. The destination may have run the task for
    # a while, so this copy may be out of date. It is the only copy left, so the host turns it into a checkpoint.
    stale: tuple[tuple[TaskId, int], ...] = ()
    answered_at: float = 0.0  # With `term`, this is the host's new `Contact`.
    dependants: Dependants | None = None  # The tasks elsewhere, or waiting to run, whose home the host is.
    # Heartbeats may leave resting tasks out. The balancer of 0.1.0 would then let no restore claim expire.
    accepts_incomplete: bool = False


class RestoreClaim(Call[None], frozen=True):
    """The source of a restore asks the balancer for the next epoch of an inactive task.

    An empty reply grants the epoch. Only one restore at a time gets it, and the others are refused. The balancer stores
    the claim until the restore has an outcome.
    """

    wire_name = "Claim"

    move: MoveId
    task: TaskId
    epoch: int  # The task's epoch before the restore.
    destination: str
    mark: int | None = None  # The checkpoint's mark in the job's undo log.


class FindObsoleteCheckpoints(Call[tuple[bool, ...]], frozen=True):
    """A migrator asks the balancer which of its checkpoint files no restore can need any more.

    The reply has one flag for each file, which is true if the file may be deleted.
    """

    wire_name = "Obsolete"

    files: tuple[tuple[TaskId, str, float], ...]  # Each file's task, digest and age in seconds.


class ChooseCopyHosts(Call[tuple[str, ...]], frozen=True):
    """A migrator asks the balancer where to put a second copy of a task's checkpoint or results, best host first."""

    task: TaskId


class ReportDamage(Call[None], frozen=True):
    """A migrator tells the balancer that its copy of a checkpoint is damaged. The reply is empty."""

    task: TaskId
    digest: str
    message: str


class Heartbeat(Call[HeartbeatReply], frozen=True):
    """A migrator reports its host's state to the balancer, every second and after each change.

    The heartbeat has the host's live tasks, and those ended tasks and finished moves that the balancer has not
    acknowledged. The reply acknowledges them. A host with many tasks that have not changed mostly leaves those out.
    """

    wire_name = "Report"

    tasks: tuple[TaskInfo, ...]
    moves: tuple[MoveInfo, ...] = ()
    complete: bool = True  # No task or move was left out.
    # Tasks that are starting, arriving or leaving, and so must not count as missing from the host.
    reserved: tuple[TaskId, ...] = ()
    # The version of each segment's host names that the host has.
    names: dict[int, int] = field(default_factory=dict)
    # The addresses of the host's forwarders and segment listeners, which no task may be given.
    forwarders: tuple[str, ...] = field(default=(), name="docks")
    # This is None until the host has received its settings from the balancer.
    availability: HostAvailability | None = field(default=None, name="standing")
    term: int = 0  # The highest leadership term that the host has heard of.
    roster_version: int = 0
    # The tasks whose leases the host asks to renew, each with the epoch of the host's copy.
    leases: tuple[tuple[TaskId, int], ...] = ()
    waits: tuple[PendingWait, ...] = ()  # The migrator's long waits for its peers, for `sojourn status`.
    contact: Contact | None = None  # This is from the last reply that the host has received since it booted.
    # The tasks in doubt whose destination has answered that it has no record of the move.
    unknown_moves: tuple[TaskId, ...] = ()
    # The destination of each move under way. Its task may be missing from `tasks`, as a plain process is.
    destinations: dict[TaskId, str] = field(default_factory=dict)
    home_support: HomeSupport | None = None  # This is None from version 0.1.0, which knows nothing of homes.
    runs_batch_jobs: bool = False  # Version 0.1.0 would ignore time limits, redirections, scripts and pauses.
