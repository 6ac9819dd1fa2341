"""The requests that the balancer sends to a migrator.

`term` is the balancer's leadership term. A migrator refuses an order once it has heard of a later term. An order about
a running task also carries the task's `epoch`, and is refused if the host's copy has another epoch.
"""

from typing import Annotated

from msgspec import Meta, field

from sojourn.messages.commands import OperationToken
from sojourn.model.hosts import SegmentNames
from sojourn.model.moves import MoveInfo
from sojourn.model.reasons import Reason
from sojourn.model.record import TaskId, User
from sojourn.model.tasks import Checkpoint, Launch, StreamPosition, TaskInfo, TaskSpec
from sojourn.model.undo import ChangedFiles, JobUndo, Mark, UndoReport
from sojourn.rpc.envelope import Call


class StartTask(Call[TaskInfo], frozen=True):
    """The balancer orders a migrator to build a task's pod and start the task. The reply describes the new task."""

    wire_name = "Start"
    term: int
    epoch: int
    spec: TaskSpec
    launch: Launch
    # A balancer of version 0.1.0 sets these, if the job may start here only if this host shares its working folder.
    probe: bytes | None = None
    on_submit_host: bool = field(default=True, name="at_home")
    staged: bool = False  # Run the command only after `ReleaseStaged`.
    names: SegmentNames | None = None  # The host names in the task's segment.
    # For a task that starts again: tells readers that its streams have started over.
    rewind: StreamPosition = StreamPosition()
    cpu_seconds: float = 0.0  # For a task that starts again: the CPU time that it has used so far.
    began_at: float | None = None  # Likewise, when its command first began.
    peak_memory_bytes: int = 0  # Likewise, its peak so far.


class CheckAccess(Call[Reason | None], frozen=True):
    """The balancer asks a migrator whether its host admits a user. The reply is the reason if not, or else None."""

    wire_name = "Admits"

    user: User


class UpdateNames(Call[None], frozen=True):
    """The balancer sends a segment's host names to a migrator, for the pods' /etc/hosts. The reply is empty."""

    wire_name = "Learn"
    names: SegmentNames
    term: int = 0


class AnnounceLeader(Call[None], frozen=True):
    """The balancer calls a migrator that is silent, or whose address seems to have changed.

    The migrator learns which balancer leads, and at what address. The empty reply shows that the host can be reached.
    """

    wire_name = "Hail"

    term: int


class EndAllPods(Call[bool], frozen=True):
    """The balancer tells a migrator that its host has been forgotten, and must end all its pods.

    The reply says whether all the pods have ended. The balancer repeats the order until they have.
    """

    wire_name = "Dismiss"

    term: int
    revoked: frozenset[str]  # The host's keys, which are no longer valid.


class ReleaseStaged(Call[None], frozen=True):
    """The balancer orders a migrator to run a staged task's command. An empty reply means success.

    With `withdraw`, the migrator removes the task instead, whether or not the command has begun.
    """

    wire_name = "Release"

    term: int
    task: TaskId
    withdraw: bool = False


class MoveTask(Call[MoveInfo], frozen=True):
    """The balancer orders a task's migrator to move the task. The reply describes the move, which has only begun."""

    wire_name = "Order"
    term: int
    epoch: int
    task: TaskId
    destination: str
    why: str  # The policy's reason, for the history of moves.
    must_leave: bool = False  # The task has to leave its host, so no freeze budget may prevent the move.
    max_freeze_seconds: float | None = None  # The longest estimated freeze of a move for balance alone.


class Preempt(Call[bool], frozen=True):
    """The balancer orders a task's migrator to checkpoint and stop the task, in order to make room.

    Tasks that must stop together with the task are preempted too. The reply is true once they have stopped. False means
    that the work goes on: repeat the order.
    """

    wire_name = "Displace"

    term: int
    operation: OperationToken = field(name="errand")
    task: TaskId
    epoch: int
    why: str


class RestorePreempted(Call[tuple[MoveInfo, ...] | None], frozen=True):
    """The balancer orders a migrator to restore a preempted task or job.

    The reply has a move record for each restore. None means that the work goes on: repeat the order.
    """

    wire_name = "Recall"

    term: int
    operation: OperationToken = field(name="errand")
    reference: str
    hosts: dict[TaskId, str]  # The destination of each task.
    mark: int | None = None  # The mark of the checkpoint that the balancer expects, and that the job's files are at.


class CopyCheckpoint(Call[bool | None], frozen=True):
    """The balancer orders a host that has a checkpoint to copy it to another. None means: repeat the order."""

    term: int
    operation: OperationToken
    task: TaskId
    checkpoint: Checkpoint
    destination: str


class PutFilesBack(Call[UndoReport | None], frozen=True):
    """The balancer orders a host to take a stopped job's files back to a mark. None means: repeat the order.

    An error of the kind ELSEWHERE means that the host does not have all the job's files.
    """

    term: int
    operation: OperationToken
    job: Annotated[str, Meta(pattern=r"\A[a-z0-9]+\Z")]
    log: JobUndo
    mark: Mark
    choice: ChangedFiles
    check_only: bool


class TidyUndoLog(Call[bool | None], frozen=True):
    """The balancer orders a host to delete what an ended job no longer needs of its undo log, as in `PutFilesBack`."""

    term: int
    operation: OperationToken
    job: Annotated[str, Meta(pattern=r"\A[a-z0-9]+\Z")]
    log: JobUndo
    has_checkpoints: bool
    has_expired: bool  # The job is no longer on record, so what was taken away goes too.
