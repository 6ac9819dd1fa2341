"""The requests that a migrator sends to a user helper."""

from sojourn.model.record import Record, User
from sojourn.rpc import envelope
from sojourn_migrator.messages.files import FileInfo, OpenFile, SharingProbe


class BecomeUser(envelope.Call[int], frozen=True):
    """Answered with the deputy's PID."""

    user: User


class AccessDenial(Record, frozen=True):
    cause: str
    certain: bool = True  # or the check itself has failed


class CheckAccess(envelope.Call[AccessDenial | None], frozen=True):
    """Of a deputy that stays root. If it has no answer in time, it ends."""

    user: User
    allowed_groups: tuple[str, ...] | None
    seconds: float


class StatFiles(envelope.Call[tuple[FileInfo, ...]], frozen=True):
    uses: tuple[OpenFile, ...]
    digests: frozenset[bytes] = frozenset()
    flush: bool = False  # so that another client of the share sees all that was written


class OpenForReading(envelope.Call[int | None], frozen=True):
    """For the migrator to borrow, until the next `OpenForReading`. None if it is no longer as it looked."""

    path: bytes
    look: FileInfo


class CheckPrefix(envelope.Call[bool], frozen=True):
    """Whether a file still begins with all that it held when it looked so. With `cut`, the rest then goes."""

    path: bytes
    look: FileInfo
    cut: bool = False


class FindNewerFiles(envelope.Call[tuple[bytes, ...]], frozen=True):
    """Some of the user's files, and folders, at or below these folders that have changed since a time."""

    folders: tuple[bytes, ...]
    since: float


class CreateProbes(envelope.Call[tuple[int | None, ...]], frozen=True):
    """Probes last until `RemoveProbes` or the helper's end. The reply has each one's device, or None on failure."""

    signs: tuple[SharingProbe, ...]


class RemoveProbes(envelope.Call[None], frozen=True):
    pass


class LookForProbes(envelope.Call[tuple[bool, ...]], frozen=True):
    signs: tuple[SharingProbe, ...]
