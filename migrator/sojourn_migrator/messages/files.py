"""The records that describe a task's files. Migrators exchange them with each other and with their user helpers."""

import os
from enum import StrEnum

from msgspec import field

from sojourn.model.record import Record

PROBE_PREFIX = b".sojourn-probe-"
SAMPLE_BYTES = 64 << 10


class Access(StrEnum):
    """How a task uses a path. It is part of each `OpenFile`."""

    READ = "read"
    WRITE = "write"
    CWD = "work"  # the working folder


class OpenFile(Record, frozen=True):
    """A path outside the pod that a task has open, has mapped or works in.

    The source of a move finds these paths in /proc, and sends them to its user helper and to the destination.
    """

    path: bytes
    access: Access
    also_reads: bool = False  # The file is open for reading as well as for writing.


class FileInfo(Record, frozen=True):
    """What a user helper reports to its migrator about one `OpenFile`, as the task's user sees the file.

    The source of a move passes it on to the destination, which compares it with its own file.
    """

    error: str | None = None  # why the user cannot open the file, as strerror(3) words it
    mode: int = 0
    device: int = 0
    inode: int = 0
    size: int = 0
    changed_ns: int = 0  # st_ctime
    digest: bytes | None = None  # the content's xxh3, if it was asked for and the file is not too large
    modified_ns: int = 0  # st_mtime
    writable: bool = False  # whether the user can write there; set only for a working folder
    errno: int = 0  # the number of `error`; it is 0 in a record from an older Sojourn
    sample: bytes | None = None  # the xxh3 of the content's first and last `SAMPLE_BYTES`, if that was asked for

    def is_unchanged_since(self, earlier: "FileInfo") -> bool:
        return (self.device, self.inode, self.changed_ns) == (earlier.device, earlier.inode, earlier.changed_ns)


class SharingProbe(Record, frozen=True):
    """A marker that tests whether two hosts share a folder: an empty file, or a lock on one byte of the folder.

    The source of a move has its user helper create the marker, and asks the destination to look for it.
    """

    path: bytes
    # The offset of the locked byte, or None if the marker is a file.
    lock_offset: int | None = field(default=None, name="lock")

    @classmethod
    def file_in(cls, folder: bytes) -> "SharingProbe":
        return cls(os.path.join(folder, PROBE_PREFIX + os.urandom(8).hex().encode()))


class Sharing(StrEnum):
    """What the probes showed about a folder. The source of a move tells the destination in each `RequiredFile`."""

    SHARED = "shared"
    UNSHARED = "unshared"
    BY_INODE = "alike"  # The file system counts as shared, so a path is shared if its inode numbers match.
    UNTESTED = "untested"  # No probe was needed, or the user cannot create one there.
