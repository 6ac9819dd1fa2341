"""Reads the mounts of the caller's mount namespace. No file system is asked, so none can make this hang."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# These file systems hold no files of users, or cannot be written.
_WITHOUT_DATA = re.compile(
    r"autofs|binfmt_misc|bpf|cgroup2?|configfs|debugfs|devpts|devtmpfs|efivarfs|fusectl|hugetlbfs|mqueue|nfsd|nsfs|proc|"
    r"pstore|rpc_pipefs|securityfs|selinuxfs|squashfs|sysfs|tracefs"
)
# Two hosts can have the same file system only if one of them mounts it with a type other than these.
_OF_ONE_HOST = re.compile(
    r"bcachefs|btrfs|erofs|exfat|ext[234]|f2fs|fuseblk|iso9660|jfs|ntfs3?|overlay|ramfs|reiserfs|tmpfs|udf|vfat|xfs|zfs"
)


class Mount(NamedTuple):
    """One line of /proc/self/mountinfo."""

    id: int
    path: bytes
    device: int
    file_system: str
    source: str  # what is mounted, followed by the folder of it that is visible, if that is not its root
    is_read_only: bool = False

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
        mounts[path] = Mount(
            int(front[0]), path, device, back[0].decode(errors="replace"), source, front[5].startswith(b"ro")
        )
    return mounts


def _unescaped(path: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), path)
