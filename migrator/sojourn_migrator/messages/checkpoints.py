"""The requests that migrators send each other to save, replicate and restore checkpoints.

The *coordinator* is the migrator that checkpoints or restores a whole job, such as the one on the host where the
command was typed. The other migrator may run another version, so only ever add to these messages.
"""

from typing import Annotated

from msgspec import Meta, field

from sojourn.model.moves import MoveInfo
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState
from sojourn.rpc.envelope import Call
from sojourn.rpc.versions import FIRST


class SaveCheckpoint(Call[bool], frozen=True):
    """The coordinator asks a task's host to begin a checkpoint, or to take the checkpoint one step further.

    The steps are pre-copy (`precopy_only`), freeze (neither flag) and write (`write`). The reply says whether the
    requested step is complete, and the coordinator repeats the request until it is. No task is written until every task
    of the job is frozen, because only then do the files that they share stop changing. Once written, the task stays
    frozen and waits for `FinishCheckpoint`.
    """

    wire_name = "Save"

    task: TaskId
    number: Annotated[int, Meta(ge=1)]  # the checkpoint's number, the same for all tasks that are saved together
    token: int  # a random id of this attempt
    # This request is not the attempt's first, so it must not begin a new checkpoint.
    is_repeat: bool = field(default=False, name="again")
    write: bool = False
    # The task's user did not ask for this checkpoint. Only that user may accept that the task's locks lapse.
    involuntary: bool = field(default=False, name="unasked")
    # Stop before the freeze, once the task is pre-copied and ready to be frozen.
    precopy_only: bool = field(default=False, name="ahead")
    mark: int = 0  # the checkpoint's mark in the job's undo log, if the job has one


class FinishCheckpoint(Call[Checkpoint | None], frozen=True):
    """The coordinator tells a task's host to keep or to abandon the checkpoint that `SaveCheckpoint` began.

    The reply is the finished checkpoint. With `keep`, None means that the host is still at work and that the request
    must be repeated. An abandoned checkpoint is always answered with None.
    """

    wire_name = "Conclude"

    task: TaskId
    token: int  # the same as in `SaveCheckpoint`
    keep: bool
    stop: bool = False  # End the task's processes, instead of resuming them.


class RestoreCheckpoint(Call[MoveInfo], frozen=True):
    """The coordinator asks a host that has a checkpoint's file to restore the task on `destination`.

    A restore is a move with that host as its source. The reply comes at once, and describes the move that has just
    begun. The coordinator then learns the outcome with `FollowMove`.
    """

    wire_name = "Revive"

    task: TaskInfo
    checkpoint: Checkpoint
    destination: str
    check_only: bool = field(name="check")  # Only find out whether the restore is possible.
    truncate: bool  # Files that have only grown since the checkpoint may be truncated to their old size.
    held: bool = False  # Keep the restored task frozen until the rest of its job is restored too.
    # The task was preempted, and has not run since the checkpoint.
    preempted: bool = field(default=False, name="displaced")
    skips_files: bool = False  # This is a check before the job's files are put back, so they are not compared.
    accepts_changes: bool = False  # The user wants the task to go on with its files as they are.


def is_stopped_at(task: TaskInfo, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has stopped the task, which has therefore not run since."""
    return task.state is TaskState.CHECKPOINTED and not task.restarting and task.checkpoints[-1] == checkpoint


class Supersede(Call[None], frozen=True):
    """The coordinator tells a task's former host that the task has been restored under `epoch`.

    The host then discards its record of the task, if that record is inactive and has a lower epoch. A host with
    a copy of the task's results drops that in the same way.
    """

    task: TaskId
    epoch: int


class RemoveLink(Call[None], frozen=True):
    """Before a restore, the coordinator asks the host of an ended task to remove the pod's network link.

    Sockets can linger after their task has ended. Their packets must not reach peers that the restore takes back to an
    earlier time.
    """

    wire_name = "Unplug"

    task: TaskId


class Pack(Record, frozen=True, array_like=True):
    """Describes one file of pages, which any number of a task's checkpoints may share."""

    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    pages: int
    frame_bytes: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return sum(self.frame_bytes)


class StoreCheckpoint(Call[tuple[str, ...]], frozen=True):
    """A migrator that has a checkpoint asks another migrator to store a replica.

    The reply has the digests of the packs that the receiver lacks. Those follow over a page stream, and then the file.
    """

    transfer: MoveId  # the id with which the page stream will introduce itself
    task: TaskId
    checkpoint: Checkpoint
    stream_key: bytes
    packs: tuple[tuple[Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")], int], ...]  # each one's digest and size


class StoreReplica(Call[None], frozen=True):
    """A migrator of version 0.1.0 asks another to store a replica of a checkpoint, which is a single file.

    The reply means that the receiver has room and expects the file, which then follows over a page stream.
    """

    wire_name = "Deposit"

    transfer: MoveId  # the id with which the page stream will introduce itself
    task: TaskId
    checkpoint: Checkpoint
    stream_key: bytes  # the key that encrypts the page stream
    stream_version: int = FIRST


class DiscardReplica(Call[None], frozen=True):
    """A task's host asks each host that has the file of an old checkpoint to delete that file."""

    wire_name = "Discard"
    task: TaskId
    checkpoint: Checkpoint
