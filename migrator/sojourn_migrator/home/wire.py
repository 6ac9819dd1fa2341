"""The requests that a client of home files sends to the server, and the server's replies.

The server carries requests out, and answers them, in the order in which they were sent. Both ends outlive upgrades, so
only ever add to this module, and add fields only at the end of a class.
"""

import os

from msgspec import Struct

from sojourn.model.homes import FileStatus

UTIME_NOW, UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2


class _Message(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The base class of the messages, which are sent as arrays."""


class FilePlace(_Message, frozen=True):
    """Names a file on the home: by an open handle, or else by its folder and its name there.

    The server keeps recently used folders open, so a folder that somebody renames stays usable.
    """

    folder: int = 0  # the client's number for the folder
    folder_path: bytes = b""
    folder_inode: int = 0
    name: bytes = b""  # This is empty for the folder itself.
    inode: int = 0  # If this is not 0 and the name leads to another file, the request fails with ESTALE.
    handle: int = 0
    parent: int = 0  # the client's number for the folder's own folder
    folder_name: bytes = b""  # the folder's name there


class LockRange(_Message, frozen=True):
    """A range of a file that is locked."""

    exclusive: bool
    start: int
    length: int  # 0 means up to the end of the file


class Resumption(_Message, frozen=True, tag=0):
    """Begins each connection. The reply's `number` is 1 if the server still has this client's handles and locks."""


class Barrier(_Message, frozen=True, tag=1):
    """Does nothing. Its reply shows that all earlier requests have been carried out."""


class StatFile(_Message, frozen=True, tag=2):
    """Asks for a file's status."""

    place: FilePlace


class StatEntries(_Message, frozen=True, tag=3):
    """Asks for the `statuses` of up to `limit` entries of a folder."""

    place: FilePlace
    limit: int


class ReadLink(_Message, frozen=True, tag=4):
    """Asks for the target of a symbolic link."""

    place: FilePlace


class CheckMode(_Message, frozen=True, tag=5):
    """Does access(2)."""

    place: FilePlace
    mode: int


class StatVolume(_Message, frozen=True, tag=6):
    """Asks for the fields of statvfs(3), in `numbers`."""

    place: FilePlace


class GetAttribute(_Message, frozen=True, tag=7):
    """Asks for an extended attribute, or without a name for the list of names."""

    place: FilePlace
    name: bytes | None


class OpenHandle(_Message, frozen=True, tag=8):
    """Opens or creates a file, or opens a folder, under a number that the client has chosen.

    The reply has the status, and up to `head` bytes of a file. Its `number` is 1 if the file's last change is old
    enough that a further change would give it another change time.
    """

    place: FilePlace
    handle: int
    flags: int
    head: int = 0
    mode: int = 0
    umask: int = 0
    # The task has had the file open before, so the mode of a file that its user owns is no obstacle. Git, tar and cp
    # write to files that are read-only from the start.
    as_owner: bool = False


class CloseHandle(_Message, frozen=True, tag=9):
    """Closes a handle."""

    handle: int


class ReadData(_Message, frozen=True, tag=10):
    """Reads from a file."""

    handle: int
    offset: int
    size: int


class ReadEntries(_Message, frozen=True, tag=11):
    """Reads a folder from one of the home's own positions. The reply's `number` is 1 if the listing ends with it."""

    handle: int
    position: int


class SeekData(_Message, frozen=True, tag=12):
    """Looks for the next data or hole, whose offset is the reply's `number`."""

    handle: int
    offset: int
    whence: int


class SyncFile(_Message, frozen=True, tag=13):
    """Does fsync(2) or fdatasync(2)."""

    handle: int
    data_only: bool


class SyncChanges(_Message, frozen=True, tag=14):
    """Starts to write the client's changes to disk. The reply's `number` is the id up to which all are there."""

    wait: bool


class FindLock(_Message, frozen=True, tag=15):
    """Asks for a lock that conflicts with a range, in `locks`."""

    handle: int
    owner: int
    range: LockRange


class SetLock(_Message, frozen=True, tag=16):
    """Locks or unlocks a range without waiting. The reply has the status, and all the owner's `locks` on the file.

    Its `number` is 1 if the file is the index of an SQLite database whose other files may have changed.
    """

    handle: int
    owner: int
    is_flock: bool
    range: LockRange
    unlock: bool = False


class DropLocks(_Message, frozen=True, tag=17):
    """Releases an owner's locks on a file, as closing the file does."""

    handle: int
    owner: int
    is_flock: bool


class LocateFolders(_Message, frozen=True, tag=28):
    """Asks for the present path of each folder that the server keeps open, in `entries` with the folder's number."""


class FileChange(_Message, frozen=True):
    """The base class of the requests that change something on the home."""


class WriteData(FileChange, frozen=True, tag=18):
    """Writes to a file. The reply has the status, and in `numbers` the offset and the count of bytes written.

    Its `number` is 1 if the file system is nearly full.
    """

    handle: int
    offset: int  # for an append, the size that the client knows
    data: bytes
    append: bool = False


class AllocateSpace(FileChange, frozen=True, tag=19):
    """Does fallocate(2)."""

    handle: int
    mode: int
    offset: int
    length: int


class SetStatus(FileChange, frozen=True, tag=20):
    """Changes a file's size, owner, mode or times. The reply has the new status."""

    place: FilePlace
    size: int | None = None
    owner: tuple[int, int] | None = None
    mode: int | None = None
    times: tuple[int, int, int, int] | None = None  # the two timespecs of utimensat(2)


class SetAttribute(FileChange, frozen=True, tag=21):
    """Sets an extended attribute, or without a value removes it."""

    place: FilePlace
    name: bytes
    value: bytes | None
    flags: int = 0


class MakeEntry(FileChange, frozen=True, tag=22):
    """Makes a folder, a symbolic link or a special file, as `mode` says. The reply has its status."""

    place: FilePlace
    mode: int
    umask: int = 0
    target: bytes = b""
    device: int = 0


class LinkEntry(FileChange, frozen=True, tag=23):
    """Gives a file another name. The reply has its status."""

    place: FilePlace
    new: FilePlace


class RemoveEntry(FileChange, frozen=True, tag=24):
    """Removes a file or an empty folder."""

    place: FilePlace
    is_folder: bool


class RenameEntry(FileChange, frozen=True, tag=25):
    """Does renameat2(2)."""

    place: FilePlace
    new: FilePlace
    flags: int


class RepairData(FileChange, frozen=True, tag=26):
    """Makes sure that a write which an earlier server acknowledged is in the file, or with `size` that a resize is.

    The request fails with ESTALE if the file needs a repair and somebody else has changed it after `changed_ns`.
    The reply's `number` is 1 if the file has needed the repair.
    """

    place: FilePlace
    changed_ns: int
    offset: int = 0
    data: bytes = b""
    size: int | None = None


class HoldFile(_Message, frozen=True, tag=27):
    """Asks for a file's status, and keeps the file under a handle that is only good for opening it."""

    place: FilePlace
    handle: int


FileRequest = (
    Resumption | Barrier | StatFile | StatEntries | ReadLink | CheckMode | StatVolume | GetAttribute | OpenHandle
    | CloseHandle | ReadData | ReadEntries | SeekData | SyncFile | SyncChanges | FindLock | SetLock | DropLocks
    | WriteData | AllocateSpace | SetStatus | SetAttribute | MakeEntry | LinkEntry | RemoveEntry | RenameEntry
    | RepairData | LocateFolders | HoldFile
)  # fmt: skip
FolderEntry = tuple[bytes, int, int, int]  # name, inode, d_type, and the position of the next entry


def changes_something(request: FileRequest) -> bool:
    if isinstance(request, OpenHandle):
        return bool(request.flags & (os.O_CREAT | os.O_TRUNC))
    return isinstance(request, FileChange)


class RequestFrame(_Message, frozen=True):
    """Carries one request. After a new connection, the client sends every unanswered request again with the same id."""

    id: int
    answered: int  # The client has the reply with this id, so the server may forget that reply and those before it.
    request: FileRequest
    in_doubt: bool = False  # An earlier server may have carried the request out.
    marks: tuple[int, int] = (0, 0)  # as in `FileView`


class FileReply(_Message, frozen=True):
    """Answers the oldest unanswered request. Each request says which fields it fills in."""

    errno: int = 0
    status: FileStatus | None = None
    number: int = 0
    data: bytes = b""
    numbers: tuple[int, ...] = ()
    entries: tuple[FolderEntry, ...] = ()
    statuses: tuple[tuple[bytes, FileStatus], ...] = ()
    locks: tuple[LockRange, ...] = ()
