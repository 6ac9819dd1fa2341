"""The requests about one task, which a command's migrator passes on to the host that has the task."""

from typing import Annotated

from msgspec import Meta

from sojourn.messages.commands import (
    Offset,
)
from sojourn.model.limits import (
    MAX_COPIED_BYTES,
)
from sojourn.model.moves import Manner, MoveInfo
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.signals import Notice
from sojourn.model.tasks import Rewind, TaskInfo, Window
from sojourn.rpc.envelope import Ask


class Output(Record, frozen=True):
    pieces: tuple[tuple[int, bytes], ...]  # descriptor, data
    cursor: int
    end: int  # the cursor that the newest output has
    dropped: bool  # older output is gone
    ended: TaskInfo | None  # set once there will never be more
    stopped: bool = False  # by ^Z on its terminal
    rewind: Rewind = Rewind()


class Read(Ask[Output], frozen=True):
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


class Attach(Ask[Attachment], frozen=True):
    """Takes the task's streams from whichever command had them."""

    task: TaskId


class Resize(Ask[None], frozen=True):
    task: TaskId
    window: Window
    redraw: bool = False


class Attend(Ask[None], frozen=True):
    """An attached `run` is still there, however slowly it reads, so no output may be dropped before it has it."""

    task: TaskId


class Write(Ask[int | None], frozen=True):
    """Standard input. The reply counts all bytes taken so far, so a repeat is harmless; None wants no more."""

    task: TaskId
    offset: Offset
    data: bytes  # empty for end of file
    ticket: int = 0


class Occupy(Ask[None], frozen=True):
    """Runs a command in a berth."""

    task: TaskId
    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]


class CopyIn(Ask[None], frozen=True):
    """A folder, a link or a part of a file, for a staged task. Folders come before what they hold."""

    task: TaskId
    path: bytes
    mode: int
    modified_ns: int
    size: Annotated[int, Meta(ge=0, le=MAX_COPIED_BYTES)] = 0
    offset: Offset = 0
    data: bytes = b""  # of a link, its target


class Wait(Ask[TaskInfo], frozen=True):
    task: TaskId
    at_once: bool = False


class Deliver(Ask[bool], frozen=True):
    """In order. False means that the task is busy, and has had none of them. The balancer sends it too."""

    task: TaskId
    notices: tuple[Notice, ...]
    sent_at: float = 0.0
    term: int = 0  # of the balancer


class Migrate(Ask[MoveInfo], frozen=True):
    """Begins a move and returns at once."""

    task: TaskId
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    manner: Manner = Manner()


class Adopt(Ask[MoveInfo], frozen=True):
    """As `Migrate`, for a process on the caller's host."""

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    manner: Manner = Manner()


class Abort(Ask[MoveInfo | None], frozen=True):
    """Ends the task's move, unless it has been handed over. The answer is the move to follow, if one is under way."""

    task: TaskId
    only_here: bool = False  # the host need not hold the task, since the source of a restore or an adoption does not


class AbortAdoption(Ask[MoveInfo | None], frozen=True):
    """As `Abort`, for a process on the caller's host."""

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]


class Progress(Record, frozen=True):
    info: MoveInfo
    over: bool
    step: str = ""
    bytes_expected: int = 0
    doubt_seconds: float = 0.0


class Follow(Ask[Progress], frozen=True):
    task: TaskId
    move: MoveId
    source: str
