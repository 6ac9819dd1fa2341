"""What migrators ask of each other about checkpoints. Only ever add to it."""

from typing import Annotated

from msgspec import Meta, field

from sojourn.model.moves import MoveInfo
from sojourn.model.record import MoveId, TaskId
from sojourn.model.tasks import Checkpoint, TaskInfo
from sojourn.rpc.envelope import Call
from sojourn.rpc.versions import FIRST


class SaveCheckpoint(Call[bool], frozen=True):
    """Begins a task's checkpoint. The answer says whether it is frozen, or with `write` whether it is written.

    Only once all of its job are frozen do the files that they share stand still. Then it waits for `FinishCheckpoint`.
    """

    wire_name = "Save"

    task: TaskId
    number: Annotated[int, Meta(ge=1)]
    token: int
    again: bool = False
    write: bool = False
    unasked: bool = False  # by its user, who alone may decide that it can do without its locks
    precopy_only: bool = field(
        default=False, name="ahead"
    )  # the answer says only whether it has been copied ahead, and is ready to be frozen


class FinishCheckpoint(Call[Checkpoint | None], frozen=True):
    """None means "ask again", unless the checkpoint is not to be kept."""

    wire_name = "Conclude"

    task: TaskId
    token: int
    keep: bool
    stop: bool = False


class RestoreCheckpoint(Call[MoveInfo], frozen=True):
    """To a host that has a copy. Begins a restore, and returns at once."""

    wire_name = "Revive"

    task: TaskInfo
    checkpoint: Checkpoint
    destination: str
    check: bool
    truncate: bool
    held: bool = False  # until it is told that the rest of its job is back
    displaced: bool = False


class Supersede(Call[None], frozen=True):
    """The task has been restored under this epoch, so an older record of it can go."""

    task: TaskId
    epoch: int


class RemoveLink(Call[None], frozen=True):
    """What is left of an ended task's sockets must not reach peers that go back to an earlier time."""

    wire_name = "Unplug"

    task: TaskId


class StoreReplica(Call[None], frozen=True):
    """A copy is about to come by the page stream."""

    wire_name = "Deposit"

    transfer: MoveId
    task: TaskId
    checkpoint: Checkpoint
    stream_key: bytes
    stream_version: int = FIRST


class DiscardReplica(Call[None], frozen=True):
    wire_name = "Discard"
    task: TaskId
    checkpoint: Checkpoint
