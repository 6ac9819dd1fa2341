"""The records that describe a task's home host: its folders, and how much the task uses them from elsewhere."""

from typing import Annotated

from msgspec import Meta, Struct

from sojourn.model.record import HostName, Record

MAX_HOME_PATHS = 256
AbsolutePath = Annotated[bytes, Meta(max_length=4096)]


class FileStatus(Struct, frozen=True, array_like=True):
    """What stat(2) says about a file on a home."""

    device: int
    inode: int
    mode: int
    links: int = 1
    uid: int = 0
    gid: int = 0
    special_device: int = 0
    size: int = 0
    block_size: int = 4096
    blocks: int = 0
    accessed_ns: int = 0
    modified_ns: int = 0
    changed_ns: int = 0


class HomePath(Record, frozen=True, array_like=True):
    """An entry of the home's root folder, one of its mount points, or a folder on the way to one."""

    path: AbsolutePath
    status: FileStatus
    target: bytes = b""  # The target of a symbolic link.
    file_system: str = ""  # The type of the file system that is mounted here, if this is a mount point.
    source: str = ""  # The source of that mount, such as `server:/export`.
    is_read_only: bool = False
    may_be_stale: bool = False  # The mount has a cache that can hide other hosts' changes, and that cannot be dropped.


class Home(Record, frozen=True):
    """A task's home host, as it was when the job was submitted.

    This record travels with the task, so that any host can build the task's pod while the home is silent.
    """

    host: HostName
    kernel: str = ""  # The boot id of the home's kernel. Containers on one machine have the same one.
    paths: Annotated[tuple[HomePath, ...], Meta(max_length=MAX_HOME_PATHS)] = ()
    scratch: tuple[AbsolutePath, ...] = ()  # The home's files.scratch: further folders that are the task's own.
    local: tuple[AbsolutePath, ...] = ()  # The home's files.local: further folders that are the current host's.
    # The folders that are the home's although they lie in a system folder, because the user can write to them.
    folders: tuple[AbsolutePath, ...] = ()
    in_use: tuple[AbsolutePath, AbsolutePath] = (b"/", b"/")  # The job's first working folder, and the user's folder.


class HomeTraffic(Record, frozen=True):
    """How much a task has used its home's files since it came to its present host, which is not its home."""

    requests: int = 0
    transferred_bytes: int = 0
    busy_seconds: float = 0.0  # The total time in which the task had a file operation under way.
    silent_seconds: float | None = None  # If the task waits for its silent home now, this is for how long it has.
