"""Reads the mounts of the caller's mount namespace. No file system is asked, so none can make this hang."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# These file systems hold no files of users, or cannot be written.
_WITHOUT_DATA = re.compile(
    r"autofs|binfmt_misc|bpf|cgroup2?|configfs|debugfs|devpts|devtmpfs|efivarfs|fuse\.lxcfs|fusectl|hugetlbfs|mqueue|"
    r"nfsd|nsfs|proc|pstore|rpc_pipefs|securityfs|selinuxfs|squashfs|sysfs|tracefs"
)
# Two hosts can have the same file system only if one of them mounts it with a type other than these.
_OF_ONE_HOST = re.compile(
    r"bcachefs|btrfs|erofs|exfat|ext[234]|f2fs|fuseblk|iso9660|jfs|ntfs3?|overlay|ramfs|reiserfs|tmpfs|udf|vfat|xfs|zfs"
)
# These types of file system keep all hosts' caches coherent by themselves.
_COHERENT = re.compile(r"beegfs|ceph|fuse\.ceph-fuse|gfs2|gpfs|lustre|ocfs2")
# These types may answer from the kernel's cache, which a remount drops. They have no other cache.
DROPPABLE = frozenset({"fuse.bindfs", "nfs", "nfs4"})


class Mount(NamedTuple):
    """One line of /proc/self/mountinfo."""

    id: int
    path: bytes
    device: int
    file_system: str
    source: str  # what is mounted, followed by the folder of it that is visible, if that is not its root
    is_read_only: bool = False
    device_name: str = ""  # `source` without the folder
    may_be_stale: bool = False  # A cache can hide other hosts' changes, and cannot be dropped.

    @property
    def holds_data(self) -> bool:
        return not _WITHOUT_DATA.fullmatch(self.file_system)


def is_local(file_system: str) -> bool:
    """Return whether a type of file system is one that only a single kernel can have mounted."""
    return bool(_OF_ONE_HOST.fullmatch(file_system))


def read() -> dict[bytes, Mount]:
    return parse(Path("/proc/self/mountinfo").read_bytes())


def parse(table: bytes) -> dict[bytes, Mount]:
    """Return the topmost mount at each mount point."""
    mounts = {}
    for line in table.removesuffix(b"\n").split(b"\n"):
        front, back = (part.split(b" ") for part in line.split(b" - ", 1))
        device, path = os.makedev(*map(int, front[2].split(b":"))), _unescaped(front[4])
        source = (back[1] + front[3].removesuffix(b"/")).decode(errors="replace")
        kind, name = (part.decode(errors="replace") for part in back[:2])
        is_uncached = kind == "9p" and not re.search(rb"cache=|loose|fscache", back[2])
        is_fresh = is_local(kind) or kind in DROPPABLE or is_uncached or _COHERENT.fullmatch(kind)
        mounts[path] = Mount(int(front[0]), path, device, kind, source, front[5].startswith(b"ro"), name, not is_fresh)
    return mounts


def _unescaped(path: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), path)
