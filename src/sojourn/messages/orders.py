"""The requests that the balancer sends to a migrator."""

from sojourn.messages.commands import Errand
from sojourn.model.hosts import Names
from sojourn.model.moves import MoveInfo
from sojourn.model.reasons import Reason
from sojourn.model.record import TaskId, User
from sojourn.model.tasks import Launch, Rewind, TaskInfo, TaskSpec
from sojourn.rpc.envelope import Ask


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
