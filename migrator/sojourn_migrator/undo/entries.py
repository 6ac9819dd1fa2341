"""The entries of an undo log, and how one writer's file stores them. Only ever add to this module.

Each entry is in a frame: "SJU", format | length | the bytes that were on disk when it was written | xxh3 | MessagePack
"""

import os
import stat
import struct
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

FORMAT_VERSION = 1
_MAGIC = b"SJU"
_HEADER = struct.Struct("!3sBIQQ")


class DamagedLog(Exception):
    """A part of the log that had been on disk cannot be read. The argument completes "The undo log …"."""


class _Entry(Struct, frozen=True, array_like=True, gc=False):
    """The base class of the entries and their parts, which are stored as arrays."""


class Stamp(_Entry, frozen=True):
    """The parts of a file's status that show whether somebody has changed the file."""

    changed_ns: int
    size: int
    modified_ns: int
    mode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ctime_ns, status.st_size, status.st_mtime_ns, status.st_mode)

    def covers(self, now: "Stamp") -> bool:
        """Return whether a file is as it was at this stamp or earlier. A mere link or rename is no change."""
        is_same = (now.size, now.modified_ns, now.mode) == (self.size, self.modified_ns, self.mode)
        return is_same or (now.changed_ns, now.size) <= (self.changed_ns, self.size)


class Metadata(_Entry, frozen=True):
    """What a program can set on a file or a folder, apart from its content."""

    mode: int
    uid: int
    gid: int
    times_ns: tuple[int, int]
    attributes: dict[bytes, bytes]

    @classmethod
    def of(cls, path: bytes, status: os.stat_result) -> "Metadata":
        attributes = {} if stat.S_ISLNK(status.st_mode) else attributes_of(path)
        return cls(status.st_mode, status.st_uid, status.st_gid, (status.st_atime_ns, status.st_mtime_ns), attributes)


def attributes_of(path: bytes) -> dict[bytes, bytes]:
    """Return the extended attributes that a user can change."""
    try:
        names = [name for name in os.listxattr(path) if name.startswith(("user.", "system.posix_acl_"))]
    except OSError:
        return {}
    return {os.fsencode(name): os.getxattr(path, name) for name in names}


class NameWasFree(_Entry, frozen=True, tag=0):
    """Nothing had this path at the mark."""

    path: bytes


class NameHadFile(_Entry, frozen=True, tag=1):
    """The path led to a file that is not a folder. The interval keeps a link to that file, or else a copy of it."""

    path: bytes
    inode: int
    stamp: Stamp
    kept_as: bytes  # the name among the interval's kept files
    is_copy: bool


class NameHadFolder(_Entry, frozen=True, tag=2):
    """The path led to a folder, which is about to be removed, replaced or given other metadata."""

    path: bytes
    metadata: Metadata


class FolderMoving(_Entry, frozen=True, tag=3):
    """A folder is about to be renamed. The writer's next `FolderMoved` says whether it was."""

    path: bytes
    new_path: bytes


class FolderMoved(_Entry, frozen=True, tag=4):
    """Gives the outcome of a writer's last `FolderMoving`. If that writer has crashed, another one adds this."""

    writer: bytes
    is_done: bool


class FileWas(_Entry, frozen=True, tag=5):
    """A file's content or metadata is about to change for the first time in the interval."""

    path: bytes  # This is empty if the file has no name any more.
    inode: int
    stamp: Stamp
    metadata: Metadata


class BytesWere(_Entry, frozen=True, tag=6):
    """A range of a file is about to change. The writer's data file has its bytes, unless the range was a hole."""

    inode: int
    offset: int
    length: int
    data_offset: int | None = None
    digest: int = 0


class Written(_Entry, frozen=True):
    """How a writer has left one file."""

    stamp: Stamp
    appended: list[tuple[int, int]] | None  # The ranges that were appended, or None if the size changed otherwise.
    is_gone: bool = False  # The writer has removed the file, so another file may get its inode number.


class Activity(_Entry, frozen=True, tag=7):
    """Ends a writer's last *window*, with all the files that it has changed in it, and may open the next one.

    A writer changes files only within a window. So after a crash, only a change whose time is in the open window can
    be the job's own without being in the log. The times are by the clock of the file system.
    """

    files: dict[int, Written]  # by inode number
    window_ns: tuple[int, int] | None
    retained_bytes: int = 0  # the size of the files that the job has removed, and that now only the log keeps


class Conflict(_Entry, frozen=True, tag=8):
    """The job is about to change a file that somebody else has changed since the job last did."""

    path: bytes
    inode: int


Entry = (
    NameWasFree | NameHadFile | NameHadFolder | FolderMoving | FolderMoved | FileWas | BytesWere | Activity | Conflict
)
_DECODER, _encode = msgspec.msgpack.Decoder(tuple[int, Entry]), msgspec.msgpack.Encoder().encode


def frame(serial: int, entry: Entry, synced_bytes: int) -> bytes:
    """Return an entry as it is stored. `serial` is higher than that of any entry which the writer has seen."""
    body = _encode((serial, entry))
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(body), synced_bytes, xxh3_64_intdigest(body, synced_bytes)) + body


def parse(data: bytes, offset: int) -> Iterator[tuple[int, Entry, int]]:
    """Yield each entry in a writer's file from an offset on, between its serial number and the offset of its end.

    The file may end in frames that are still being written, or that a crash has torn. No change has relied on those.
    """
    at = 0
    while found := _frame_at(data, at):
        at += _HEADER.size + len(found[0])
        try:
            yield *_DECODER.decode(found[0]), offset + at
        except msgspec.DecodeError:
            raise DamagedLog(f"has an entry before byte {offset + at} that this Sojourn cannot read") from None
    later = at
    while (later := data.find(_MAGIC, later + 1)) >= 0:
        if (found := _frame_at(data, later)) and found[1] > offset + at:
            raise DamagedLog(f"is damaged at byte {offset + at}")


def _frame_at(data: bytes, at: int) -> tuple[bytes, int] | None:
    """Return the body of the intact frame at an offset, and the size that its file had on disk before the frame."""
    if at + _HEADER.size > len(data):
        return None
    magic, version, length, synced_bytes, digest = _HEADER.unpack_from(data, at)
    body = data[at + _HEADER.size : at + _HEADER.size + length]
    if magic != _MAGIC or xxh3_64_intdigest(body, synced_bytes) != digest:
        return None
    if version > FORMAT_VERSION:
        raise DamagedLog(f"is of format {version}, and this Sojourn reads {FORMAT_VERSION}")
    return body, synced_bytes
