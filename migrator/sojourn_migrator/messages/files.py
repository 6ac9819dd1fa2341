"""The records that describe a task's files to another host."""

from enum import StrEnum

from sojourn.model.record import Record


class Access(StrEnum):
    READ = "read"
    WRITE = "write"
    WORK = "work"  # the working folder


class OpenFile(Record, frozen=True):
    """A path outside the pod that the task depends on."""

    path: bytes
    access: Access
    also_reads: bool = False


class FileInfo(Record, frozen=True):
    error: str | None = None
    mode: int = 0
    device: int = 0
    inode: int = 0
    size: int = 0
    changed_ns: int = 0
    digest: bytes | None = None
    modified_ns: int = 0
    writable: bool = False  # of a working folder

    def is_unchanged_since(self, earlier: "FileInfo") -> bool:
        return (self.device, self.inode, self.changed_ns) == (earlier.device, earlier.inode, earlier.changed_ns)


class SharingProbe(Record, frozen=True):
    """Something for another host to look for: an empty file, or a lock on one byte of a folder."""

    path: bytes
    lock: int | None = None


class Sharing(StrEnum):
    SHARED = "shared"
    UNSHARED = "unshared"
    ALIKE = "alike"  # its file system is shared, so it is too if the inode number is the same
    UNTESTED = "untested"  # the user cannot write there
