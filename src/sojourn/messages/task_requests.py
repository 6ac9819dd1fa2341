"""The requests about one task, which a command's migrator passes on to the host that has the task."""

from typing import Annotated

from msgspec import Meta, field

from sojourn.messages.commands import (
    Offset,
)
from sojourn.model.limits import (
    MAX_COPIED_BYTES,
)
from sojourn.model.moves import MoveInfo, MoveOptions
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.signals import SignalRequest
from sojourn.model.tasks import StreamPosition, TaskInfo, TerminalSize
from sojourn.rpc.envelope import Call


class Output(Record, frozen=True):
    pieces: tuple[tuple[int, bytes], ...]  # descriptor, data
    cursor: int
    end: int  # the cursor that the newest output has
    dropped: bool  # older output is gone
    ended: TaskInfo | None  # set once there will never be more
    stopped: bool = False  # by ^Z on its terminal
    rewind: StreamPosition = StreamPosition()


class ReadOutput(Call[Output], frozen=True):
    wire_name = "Read"
    task: TaskId
    cursor: Offset = 0
    wait: bool = False
    ticket: int | None = None  # of an attached command; `run` has 0
    # How many the reader knows of. If there have been more, it gets no output, only word of that.
    rewinds: int | None = None


class Attachment(Record, frozen=True):
    ticket: int
    cursor: int  # after the output that an attached command has had
    input_offset: int


class Attach(Call[Attachment], frozen=True):
    """Takes the task's streams from whichever command had them."""

    task: TaskId


class Resize(Call[None], frozen=True):
    task: TaskId
    window: TerminalSize
    redraw: bool = False


class KeepAttached(Call[None], frozen=True):
    """An attached `run` is still there, however slowly it reads, so no output may be dropped before it has it."""

    wire_name = "Attend"

    task: TaskId


class WriteInput(Call[int | None], frozen=True):
    """Standard input. The reply counts all bytes taken so far, so a repeat is harmless; None wants no more."""

    wire_name = "Write"

    task: TaskId
    offset: Offset
    data: bytes  # empty for end of file
    ticket: int = 0


class RunInRshSlot(Call[None], frozen=True):
    """Runs a command in a berth."""

    wire_name = "Occupy"

    task: TaskId
    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]


class CopyIn(Call[None], frozen=True):
    """A folder, a link or a part of a file, for a staged task. Folders come before what they hold."""

    task: TaskId
    path: bytes
    mode: int
    modified_ns: int
    size: Annotated[int, Meta(ge=0, le=MAX_COPIED_BYTES)] = 0
    offset: Offset = 0
    data: bytes = b""  # of a link, its target


class WaitForTask(Call[TaskInfo], frozen=True):
    wire_name = "Wait"
    task: TaskId
    at_once: bool = False


class DeliverSignals(Call[bool], frozen=True):
    """In order. False means that the task is busy, and has had none of them. The balancer sends it too."""

    wire_name = "Deliver"

    task: TaskId
    requests: tuple[SignalRequest, ...] = field(name="notices")
    sent_at: float = 0.0
    term: int = 0  # of the balancer


class Migrate(Call[MoveInfo], frozen=True):
    """Begins a move and returns at once."""

    task: TaskId
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    options: MoveOptions = field(default=MoveOptions(), name="manner")


class MigrateProcess(Call[MoveInfo], frozen=True):
    """As `Migrate`, for a process on the caller's host."""

    wire_name = "Adopt"

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    options: MoveOptions = field(default=MoveOptions(), name="manner")


class Abort(Call[MoveInfo | None], frozen=True):
    """Ends the task's move, unless it has been handed over. The answer is the move to follow, if one is under way."""

    task: TaskId
    only_here: bool = False  # the host need not hold the task, since the source of a restore or an adoption does not


class AbortProcessMove(Call[MoveInfo | None], frozen=True):
    """As `Abort`, for a process on the caller's host."""

    wire_name = "AbortAdoption"

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]


class MoveProgress(Record, frozen=True):
    info: MoveInfo
    over: bool
    step: str = ""
    bytes_expected: int = 0
    doubt_seconds: float = 0.0


class FollowMove(Call[MoveProgress], frozen=True):
    wire_name = "Follow"
    task: TaskId
    move: MoveId
    source: str
