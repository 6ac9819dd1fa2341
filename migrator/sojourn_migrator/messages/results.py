"""The requests about the copy of an ended task's results on a second host. Only ever add to these messages."""

from sojourn.messages import task_requests
from sojourn.model.record import MoveId
from sojourn.rpc.envelope import Call


class StoreResults(Call[None], frozen=True):
    """An ended task's host asks another to keep a copy of its output and files, which follow over a page stream."""

    transfer: MoveId
    stream_key: bytes
    record: bytes  # the sender's name and the task's entry in its journal, in MessagePack
    size_bytes: int


class ReadCopiedOutput(Call[task_requests.Output], frozen=True):
    """A migrator asks the host that has a copy for what it would have asked the task's silent host."""

    epoch: int  # The task may have been restored since the copy was made.
    request: task_requests.ReadOutput


class ListCopiedPath(Call[task_requests.OwnListing], frozen=True):
    """Like `ReadCopiedOutput`."""

    epoch: int
    request: task_requests.ListOwnPath


class ReadCopiedFile(Call[task_requests.OwnFilePart], frozen=True):
    """Like `ReadCopiedOutput`."""

    epoch: int
    request: task_requests.ReadOwnFile


def to_copy(request: object, epoch: int) -> ReadCopiedOutput | ListCopiedPath | ReadCopiedFile | None:
    """Return the form of a request that a copy can answer, if there is one."""
    match request:
        case task_requests.ReadOutput():
            return ReadCopiedOutput(epoch, request)
        case task_requests.ListOwnPath():
            return ListCopiedPath(epoch, request)
        case task_requests.ReadOwnFile():
            return ReadCopiedFile(epoch, request)
    return None
