"""The requests that monitors and migrators send to the balancer."""

from msgspec import field

from sojourn.model.hosts import HostAvailability, HostSettings, PendingWait, Roster, Sample, SegmentNames
from sojourn.model.moves import MoveInfo
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.envelope import Call


class ReportSample(Call[None], frozen=True):
    wire_name = "Observe"
    sample: Sample


class HeartbeatReply(Record, frozen=True):
    term: int
    superseded: tuple[tuple[TaskId, int], ...] = ()  # dormant here, and restored since under this epoch
    names: tuple[SegmentNames, ...] = ()  # that the host does not have yet
    rules: HostSettings = HostSettings()  # for the host, in the balancer's configuration
    signal_in_seconds: float | None = None  # by when a guarantee needs its guests to be free for their kill signal
    roster: Roster | None = None  # if the host does not have this version
    roster_version: int = 0
    leases: tuple[tuple[TaskId, int], ...] = ()  # for these epochs, from when the report was sent
    # Each of these has the task's epoch now. A copy under a lower one is to be ended, or to become a checkpoint.
    void: tuple[tuple[TaskId, int], ...] = ()
    stale: tuple[tuple[TaskId, int], ...] = ()


class RestoreClaim(Call[None], frozen=True):
    """For a restore, the next epoch of a dormant task. Only one restore at a time gets it."""

    wire_name = "Claim"

    move: MoveId
    task: TaskId
    epoch: int
    destination: str


class FindObsoleteCheckpoints(Call[tuple[bool, ...]], frozen=True):
    """Which of a host's checkpoint files nobody can ask for any more."""

    wire_name = "Obsolete"

    files: tuple[tuple[TaskId, str, float], ...]  # task, digest, age in seconds


class Heartbeat(Call[HeartbeatReply], frozen=True):
    """All of a host's live tasks, and those ended tasks and moves that the balancer has not had."""

    wire_name = "Report"

    tasks: tuple[TaskInfo, ...]
    moves: tuple[MoveInfo, ...] = ()
    complete: bool = True  # no task was left for the next report
    reserved: tuple[TaskId, ...] = ()  # starting, arriving or leaving
    names: dict[int, int] = field(default_factory=dict)  # the version that it has, by segment
    forwarders: tuple[str, ...] = field(default=(), name="docks")  # the addresses of its `forward`s
    availability: HostAvailability | None = field(
        default=None, name="standing"
    )  # none until it has had the balancer's rules
    term: int = 0  # the highest that it has heard of
    roster_version: int = 0
    leases: tuple[tuple[TaskId, int], ...] = ()  # that it asks for, each with its copy's epoch
    waits: tuple[PendingWait, ...] = ()
