"""Makes the image of a task's own folders, and says where things are in it."""

import os
import struct
import subprocess
from functools import lru_cache
from pathlib import Path

from sojourn.errors import SojournError, explain
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec, within
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.child_processes import TOOL_ENVIRONMENT
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.stream.criu_page_files import pwrite_all

BLOCK_BYTES, INODE_BYTES = 4096, 256
_BYTES_PER_INODE = 8192
_MKFS_SECONDS = 30.0
# The features are spelt out, because a newer mke2fs turns on some that an older host's kernel cannot mount. The journal
# makes the image consistent whenever nothing writes to it, and lets a mount free the files that were deleted while
# open.
_FEATURES = (
    "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,huge_file,"
    "dir_nlink,extra_isize,metadata_csum"
)
_MKFS = (
    "mke2fs", "-q", "-F", "-O", _FEATURES, "-m", "0", "-J", "size=4",
    "-b", str(BLOCK_BYTES), "-I", str(INODE_BYTES), "-i", str(_BYTES_PER_INODE),
    "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0",
)  # fmt: skip
# The superblock has a copy of the journal's first extent: its length, and the low half of its first block's number.
_JOURNAL_EXTENT, _JOURNAL_EXTENT_OFFSET = struct.Struct("<H2xI"), 1024 + 0x10C + 16


def places(spec: TaskSpec) -> dict[bytes, str]:
    """Return the name in the image of each of the task's own folders, with outer folders before those in them.

    A task with a GPU keeps a tmpfs as its /dev/shm, because the kernel does not let a driver pin pages of ext4 files.
    """
    names = {b"/tmp": "tmp", b"/var/tmp": "var-tmp"} | ({} if spec.gpus else {b"/dev/shm": "shm"})
    scratch = (folder for folder in spec.own_folders if not within(folder, PRIVATE_FOLDERS))
    return dict(sorted((names | {folder: f"scratch-{number}" for number, folder in enumerate(scratch)}).items()))


def folders_in_pod(spec: TaskSpec, has_image: bool) -> dict[bytes, str]:
    """Return where each of the task's own folders is, relative to the pod's folder as the keeper sees it."""
    areas = {os.fsencode(place): area for area, place in keeper.AREAS.items() if place != keeper.SUPPORT_FOLDER}
    in_image = {place: f"{keeper.OWN_MOUNT}/{name}" for place, name in places(spec).items()}
    return areas | in_image if has_image else areas


def empty(limit_bytes: int) -> OwnImage:
    """Describe the image of a task that starts on a host with this `files.size_limit`."""
    return OwnImage(limit_bytes // MIB * MIB)


def create(pod_folder: Path, image: OwnImage) -> None:
    """Create the image's file. It gets an empty file system, unless its content will arrive in a page stream."""
    (pod_folder / keeper.OWN_IMAGE_AREA).mkdir(0o700)
    with syscalls.closing_fd(os.open(pod_folder / keeper.OWN_IMAGE, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
        os.ftruncate(fd, image.size_bytes)
        for offset, data in () if image.arrives else _empty_file_system(image.size_bytes):
            pwrite_all(fd, memoryview(data), offset)


@lru_cache(maxsize=1)
def _empty_file_system(size_bytes: int) -> tuple[tuple[int, bytes], ...]:
    """Return the offset and content of each part that is not a hole. Writing these is faster than running mke2fs."""
    with syscalls.closing_fd(os.memfd_create("own-folders")) as fd:
        os.ftruncate(fd, size_bytes)
        try:
            subprocess.run(
                [*_MKFS, f"/proc/self/fd/{fd}"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=[fd],
                env=TOOL_ENVIRONMENT | {"MKE2FS_CONFIG": os.devnull},
                timeout=_MKFS_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or explain(error)
            problem = f"mke2fs could not make the task's own folders: {cause.rstrip('.')}."
            raise SojournError(f"{problem} It is in the package e2fsprogs.") from None
        return tuple((start, os.pread(fd, end - start, start)) for start, end in syscalls.extents(fd, size_bytes))


def allocate_journal(path: Path) -> None:
    """Give the journal its room on the host's disk, so that a task which only reads its files survives a full disk."""
    with syscalls.closing_fd(os.open(path, os.O_RDWR)) as fd:
        blocks, first = _JOURNAL_EXTENT.unpack(os.pread(fd, _JOURNAL_EXTENT.size, _JOURNAL_EXTENT_OFFSET))
        # posix_fallocate would write zeros if the file system lacks the call, and so race with the journal's writes.
        syscalls.allocate(fd, first * BLOCK_BYTES, blocks * BLOCK_BYTES)


def used_bytes(mount: Path | str) -> int:
    """Return the room that a mounted image's files take, including data that has not been written back yet."""
    status = os.statvfs(mount)
    return (status.f_blocks - status.f_bfree) * BLOCK_BYTES + (status.f_files - status.f_ffree) * INODE_BYTES


def describe(inside: Path) -> OwnImage:
    """Describe a running pod's image for its destination."""
    size_bytes, mount = (inside / keeper.OWN_IMAGE).stat().st_size, inside / keeper.OWN_MOUNT
    return OwnImage(size_bytes, arrives=True, minor=os.minor(mount.stat().st_dev), used_bytes=used_bytes(mount))
