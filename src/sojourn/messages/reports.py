"""The requests that monitors and migrators send to the balancer."""

from msgspec import field

from sojourn.model.hosts import Delay, Names, Roster, Rules, Sample, Standing
from sojourn.model.moves import MoveInfo
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.envelope import Ask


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
