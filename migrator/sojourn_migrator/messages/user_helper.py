"""The requests that a migrator sends to a user helper, the process that examines files as a task's user.

A helper never outlives the migrator that started it, so these messages may change freely between versions.
"""

from msgspec import field

from sojourn.model.record import Record, User
from sojourn.model.undo import ChangedFiles, UndoFolder, UndoReport
from sojourn.rpc import envelope
from sojourn_migrator.messages.files import FileInfo, OpenFile, SharingProbe


class BecomeUser(envelope.Call[int], frozen=True):
    """A migrator tells a new helper to give up root and take the user's ids. The reply is the helper's PID."""

    user: User
    keeper_pid: int = 0  # If this is set, the helper sees the files as that keeper's task does.


class AccessDenial(Record, frozen=True):
    """A helper's reply to `CheckAccess`, which tells the migrator why the host does not admit a user."""

    cause: str
    certain: bool = True  # False if the check itself failed, so that nothing is known about the user


class CheckAccess(envelope.Call[AccessDenial | None], frozen=True):
    """A migrator asks a new helper, which stays root, whether the host's rules admit a user.

    The reply is None if the user is admitted. A helper that finds no answer within `timeout_seconds` ends itself.
    """

    user: User
    allowed_groups: tuple[str, ...] | None
    client: str | None  # The name or address of the host where the command was typed, or None for this host.
    timeout_seconds: float


class StatFiles(envelope.Call[tuple[FileInfo, ...]], frozen=True):
    """A migrator asks its helper to examine files. The reply has one `FileInfo` for each file, in the same order."""

    files: tuple[OpenFile, ...]
    digest_paths: frozenset[bytes] = frozenset()  # the paths whose content is to be hashed too
    flush: bool = False  # Flush written files first, so that other clients of a shared file system see all their data.
    # Of these paths, a file that the user owns counts as writable if it is readable: the user could change its mode.
    home_paths: frozenset[bytes] = frozenset()
    # The home has all the data of these files already, and only their inode numbers will be compared.
    unbuffered_paths: frozenset[bytes] = frozenset()
    # For each of these paths, a size. `FileInfo.sample` is then the hash of both ends of that much of the file.
    sampled_sizes: dict[bytes, int | None] = field(default_factory=dict)  # None stands for the whole file.


class FlushFiles(envelope.Call[None], frozen=True):
    """A migrator asks its helper to flush files before the freeze. `StatFiles` later reports any failure."""

    paths: tuple[bytes, ...]


class HashListings(envelope.Call[tuple[bytes, ...]], frozen=True):
    """A migrator asks its helper for a hash of the names that are left in each folder's listing from a position on."""

    places: tuple[tuple[bytes, int], ...]


class PutFilesBack(envelope.Call[UndoReport], frozen=True):
    """A migrator has its helper undo a job's changes on one file system."""

    folder: UndoFolder
    mark: int
    choice: ChangedFiles
    check_only: bool


class TidyUndoFolder(envelope.Call[None], frozen=True):
    """A migrator has its helper delete what an ended job no longer needs of its undo log on one file system."""

    folder: UndoFolder
    has_checkpoints: bool
    has_expired: bool


class OpenForReading(envelope.Call[int | None], frozen=True):
    """A migrator asks its helper to open a file, so that the migrator can borrow the descriptor and read the file.

    The reply is the descriptor's number in the helper, which keeps it open until the next `OpenForReading`. The reply
    is None if the file cannot be opened, or has changed since `info` was taken.
    """

    path: bytes
    info: FileInfo


class CheckPrefix(envelope.Call[bool], frozen=True):
    """A migrator asks its helper whether a file still begins with the whole content that `info` describes.

    The reply is True if it does, which means that the file has at most been appended to.
    """

    path: bytes
    info: FileInfo
    truncate: bool = False  # If the beginning matches, truncate the file to the size in `info`.


class FindNewerFiles(envelope.Call[tuple[bytes, ...]], frozen=True):
    """A migrator asks its helper which of the user's files in or below `folders` were modified after `since`.

    The reply lists their paths, and those of modified folders. The search is limited, so the list may be incomplete.
    """

    folders: tuple[bytes, ...]
    since: float
    until: float | None = None  # With this, only the user's own folders count, and no later change.


class CreateProbes(envelope.Call[tuple[int | None, ...]], frozen=True):
    """The source's migrator asks its helper to create probes, which last until `RemoveProbes` or the helper's end.

    The reply has the device number of each probe's file system, or None for a probe that could not be created.
    """

    probes: tuple[SharingProbe, ...]


class RemoveProbes(envelope.Call[None], frozen=True):
    """The source's migrator asks its helper to remove all the probes that `CreateProbes` made."""


class LookForProbes(envelope.Call[tuple[bool, ...]], frozen=True):
    """The destination's migrator asks its helper to look for the source's probes.

    The reply says for each probe whether it is visible on this host.
    """

    probes: tuple[SharingProbe, ...]
