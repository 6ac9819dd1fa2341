"""The requests that the balancer sends to a migrator."""

from msgspec import field

from sojourn.messages.commands import OperationToken
from sojourn.model.hosts import SegmentNames
from sojourn.model.moves import MoveInfo
from sojourn.model.reasons import Reason
from sojourn.model.record import TaskId, User
from sojourn.model.tasks import Launch, StreamPosition, TaskInfo, TaskSpec
from sojourn.rpc.envelope import Call


class StartTask(Call[TaskInfo], frozen=True):
    wire_name = "Start"
    term: int
    epoch: int
    spec: TaskSpec
    launch: Launch
    probe: bytes | None = None
    at_home: bool = True  # where it was submitted, so the probe proves nothing
    staged: bool = False
    names: SegmentNames | None = None
    rewind: StreamPosition = StreamPosition()  # of a task that starts again


class CheckAccess(Call[Reason | None], frozen=True):
    """The answer is why the host would turn the user away."""

    wire_name = "Admits"

    user: User


class UpdateNames(Call[None], frozen=True):
    wire_name = "Learn"
    names: SegmentNames
    term: int = 0


class AnnounceLeader(Call[None], frozen=True):
    """Shows a host that is not heard from which balancer leads, and at what address."""

    wire_name = "Hail"

    term: int


class EndAllPods(Call[bool], frozen=True):
    """The host has been forgotten. The answer says whether all its pods have ended."""

    wire_name = "Dismiss"

    term: int
    revoked: frozenset[str]


class ReleaseStaged(Call[None], frozen=True):
    """Runs a staged task's command, or with `withdraw` removes the task whether or not that has begun."""

    wire_name = "Release"

    term: int
    task: TaskId
    withdraw: bool = False


class MoveTask(Call[MoveInfo], frozen=True):
    wire_name = "Order"
    term: int
    epoch: int
    task: TaskId
    destination: str
    why: str
    must_leave: bool = False  # so no budget for its freeze holds it back


class Preempt(Call[bool], frozen=True):
    """Checkpoints and stops a task, with all that stop only with it. False means "ask again"."""

    wire_name = "Displace"

    term: int
    operation: OperationToken = field(name="errand")
    task: TaskId
    epoch: int
    why: str


class RestorePreempted(Call[tuple[MoveInfo, ...] | None], frozen=True):
    """Restores what was displaced. None means "ask again"."""

    wire_name = "Recall"

    term: int
    operation: OperationToken = field(name="errand")
    reference: str
    hosts: dict[TaskId, str]


class RemoveProbe(Call[None], frozen=True):
    """Removes the probe that a `run` left in its folder for a later start."""

    wire_name = "Sweep"

    user: User
    folder: bytes
    probe: bytes
    term: int = 0
