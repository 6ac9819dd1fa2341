"""The requests about a single task, and the records in their replies.

A command sends each request to its local migrator, which passes it on to the *holder*, the migrator that has the task.
A *cursor* is a position in the task's output. A *ticket* identifies the one command that is attached to the task.
"""

from typing import Annotated

from msgspec import Meta, field

from sojourn.messages.commands import Offset
from sojourn.model.limits import MAX_COPIED_BYTES
from sojourn.model.moves import MoveInfo, MoveOptions
from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.signals import SignalRequest
from sojourn.model.tasks import StreamPosition, TaskInfo, TerminalSize
from sojourn.rpc.envelope import Call


class Output(Record, frozen=True):
    """The reply to `ReadOutput`: the next part of a task's output."""

    pieces: tuple[tuple[int, bytes], ...]  # Pairs of a descriptor (1 or 2) and the data written to it.
    cursor: int  # The cursor for the next request.
    end: int  # The cursor at the end of all the output so far.
    dropped: bool  # Some of the requested output is gone, because an attached command has read it.
    ended: TaskInfo | None  # The task's final record, once there will never be more output.
    stopped: bool = False  # The task was stopped by ^Z on its terminal.
    rewind: StreamPosition = StreamPosition()
    warnings: tuple[Reason, ...] = ()  # as in `TaskInfo`

    @classmethod
    def rewound(cls, cursor: int, rewind: StreamPosition) -> "Output":
        """Return the reply that tells a reader that a restore has set the output back."""
        return cls((), min(cursor, rewind.cursor), cursor + 1, False, None, rewind=rewind)


class ReadOutput(Call[Output], frozen=True):
    """A command asks the holder for a task's output from `cursor` on. The reply has the next part, if any."""

    wire_name = "Read"
    task: TaskId
    cursor: Offset = 0
    wait: bool = False  # Wait up to `POLL_SECONDS` if there is no new output.
    ticket: int | None = None  # An attached command's ticket. The `run` that started the task has 0.
    # The number of rewinds that the reader knows of. If there have been more, the reply has no output, and only reports
    # the last rewind.
    rewinds: int | None = None


class Attachment(Record, frozen=True):
    """The reply to `Attach`: the command's ticket, and where it takes up the task's streams."""

    ticket: int
    cursor: int  # The end of the output that earlier attached commands have read.
    input_offset: int  # The number of input bytes that the task has been given.


class Attach(Call[Attachment], frozen=True):
    """`attach` asks the holder for a task's streams, which the command that had them loses. The reply has a ticket."""

    task: TaskId


class Resize(Call[None], frozen=True):
    """An attached command tells the holder the new size of the task's terminal. The reply is empty."""

    task: TaskId
    window: TerminalSize
    redraw: bool = False  # Make the program redraw its screen, even if the size is unchanged.


class KeepAttached(Call[None], frozen=True):
    """An attached command tells the holder that it is still there, however slowly it reads. The reply is empty.

    The holder then drops no output that the command has yet to read.
    """

    wire_name = "Attend"

    task: TaskId


class WriteInput(Call[int | None], frozen=True):
    """An attached command sends the holder a part of the task's standard input, which begins at `offset`.

    The reply counts all the bytes that the task has been given so far, so a repeated request is harmless. None means
    that the task takes no more input.
    """

    wire_name = "Write"

    task: TaskId
    offset: Offset
    data: bytes  # Empty data means the end of the input.
    ticket: int = 0


class RunInRshSlot(Call[None], frozen=True):
    """`rsh` asks the holder to run a command in a task that is a free rsh slot. An empty reply means success."""

    wire_name = "Occupy"

    task: TaskId
    arguments: Annotated[tuple[bytes, ...], Meta(min_length=1)]


class CopyIn(Call[None], frozen=True):
    """`run --copy-in` sends the holder of a staged task a folder, a symbolic link or a part of a file.

    An empty reply means success. A folder must be sent before its contents.
    """

    task: TaskId
    path: bytes
    mode: int
    modified_ns: int
    size: Annotated[int, Meta(ge=0, le=MAX_COPIED_BYTES)] = 0
    offset: Offset = 0
    data: bytes = b""  # For a symbolic link, this is the link's target.


class OwnEntry(Record, frozen=True, array_like=True):
    """Describes a file, folder or symbolic link in a task's own folders."""

    name: bytes
    mode: Annotated[int, Meta(ge=0, le=0xFFFF)]
    modified_ns: int
    target: bytes = b""  # The target of a symbolic link.


class OwnListing(Record, frozen=True):
    """The reply to `ListOwnPath`: the path's own entry, and for a folder some of the entries in it."""

    entry: OwnEntry
    entries: tuple[OwnEntry, ...] = ()
    next_after: bytes | None = None  # If this is set, the folder may have more entries, whose names come after it.


class ListOwnPath(Call[OwnListing], frozen=True):
    """`sojourn cp` asks the holder what a path in a task's own folders is. Entries are listed in the order of names."""

    task: TaskId
    path: bytes
    after: bytes = b""


class OwnFilePart(Record, frozen=True):
    """The reply to `ReadOwnFile`. Whatever lies between the requested offset and this one is a hole."""

    offset: Offset
    data: bytes
    is_last: bool


class ReadOwnFile(Call[OwnFilePart], frozen=True):
    """`sojourn cp` asks the holder for the next part of a file in a task's own folders."""

    task: TaskId
    path: bytes
    offset: Offset = 0


class WaitForTask(Call[TaskInfo], frozen=True):
    """A command asks the holder to wait up to `POLL_SECONDS` for a task to end.

    The reply is the task's record, whether or not the task has ended.
    """

    wire_name = "Wait"
    task: TaskId
    at_once: bool = False  # Reply without waiting.


class DeliverSignals(Call[bool], frozen=True):
    """The balancer sends the holder signal requests for a task, to be delivered in order.

    While the balancer is down, a command's local migrator sends them instead. The reply is true if the task has
    accepted them. False means that the task is busy with a move or a checkpoint, and has accepted none.
    """

    wire_name = "Deliver"

    task: TaskId
    requests: tuple[SignalRequest, ...] = field(name="notices")
    sent_at: float = 0.0  # The sender's time, with which the holder converts each `stored_at` to its own clock.
    term: int = 0  # The leadership term, if the balancer is the sender.


class Migrate(Call[MoveInfo], frozen=True):
    """`migrate` asks the holder to begin moving a task. The immediate reply names the move for `FollowMove`."""

    task: TaskId
    destination: str | None = None  # With None, the local migrator has the balancer choose.
    check: bool = False  # Only run the pre-flight check.
    move_locks: bool = False  # Accept that the task's locks on shared files are released for an instant.
    options: MoveOptions = field(default=MoveOptions(), name="manner")


class MigrateProcess(Call[MoveInfo], frozen=True):
    """`migrate PID` asks the local migrator to begin moving a process. The options and reply are as for `Migrate`."""

    wire_name = "Adopt"

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]
    destination: str | None = None
    check: bool = False
    move_locks: bool = False
    options: MoveOptions = field(default=MoveOptions(), name="manner")


class Abort(Call[MoveInfo | None], frozen=True):
    """`migrate --abort` asks the holder to abort a task's move, unless the task has been handed over.

    The reply is the move that is under way, or None if there is none. The move's outcome shows whether the abort came
    in time.
    """

    task: TaskId
    # Look only at the moves from the host that is asked, which need not hold the task. The source of a restore, or of a
    # plain process's move, does not hold it.
    only_here: bool = False


class AbortProcessMove(Call[MoveInfo | None], frozen=True):
    """`migrate --abort PID` asks the local migrator to abort a process's move. The reply is as for `Abort`."""

    wire_name = "AbortAdoption"

    pid: Annotated[int, Meta(ge=0, lt=1 << 31)]


class MoveProgress(Record, frozen=True):
    """The reply to `FollowMove`: how far a move has got."""

    info: MoveInfo
    over: bool  # The move has ended, and `info` has its outcome.
    step: str = ""
    bytes_expected: int = 0
    doubt_seconds: float = 0.0  # How long the source has waited for the destination to confirm the handover.


class FollowMove(Call[MoveProgress], frozen=True):
    """`migrate`, or a migrator that restores a job, polls the source of a move. The reply is the move's progress."""

    wire_name = "Follow"
    task: TaskId
    move: MoveId
    source: str
