"""Keeps the tasks' images within `files.size_limit`, and within the room on the host's disk.

An image is sparse, so ext4 accepts a write for which the host's disk may have no room, and would lose the data when it
writes it back. ext4's `reserved_clusters` therefore withholds the blocks that the host cannot back, and the task gets
ENOSPC from the write itself.
"""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sojourn.system.procfs import read
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.own_folders import image
from sojourn_migrator.own_folders.image import BLOCK_BYTES

_SPARE_BYTES = 8 * MIB  # This is left on the host's disk for new inodes, and for the migrator's own files.
_RESTING_TOLERANCE = 0.05  # A smaller change of a resting task's allowance waits until the task runs.
_MAX_OWN_RESERVE_BLOCKS = 4096  # ext4 itself reserves 2% of its blocks, and at most this many.


def settings_folder(mount: Path | str) -> Path:
    """Return the folder in /sys that has the settings and counters of a mounted image."""
    device = os.stat(mount).st_dev
    return Path("/sys/fs/ext4", os.path.basename(os.readlink(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")))


class MountedImage:
    """Measures and limits one pod's mounted image. `inside` is the pod's folder as its keeper sees it."""

    def __init__(self, inside: Path) -> None:
        self._file, self._mount = inside / keeper.OWN_IMAGE, inside / keeper.OWN_MOUNT
        self._settings = settings_folder(self._mount)
        self._reserved_blocks = self._logged_problems = 0
        self._has_journal_room = False
        self.used_bytes = self.unbacked_bytes = 0
        self.is_growing = False
        self.is_resting = False  # Its task has not run since the last measurement, so that one still holds.
        self._allowed_bytes = 0

    @property
    def is_settled(self) -> bool:
        """Whether all that the task has written has its room on the host's disk."""
        return self._has_journal_room and not (self.is_growing or self.unbacked_bytes)

    def measure(self) -> None:
        earlier, self.used_bytes = self.used_bytes, image.used_bytes(self._mount)
        self.is_growing = self.used_bytes > earlier
        self.unbacked_bytes = max(0, self.used_bytes - self._file.stat().st_blocks * 512)

    def allow(self, more_bytes: int) -> None:
        """Let the task use this much more than it does now, as far as the image has room."""
        if self.is_resting and math.isclose(more_bytes, self._allowed_bytes, rel_tol=_RESTING_TOLERANCE):
            return
        with suppress(OSError):  # The pod has just ended.
            status = os.statvfs(self._mount)
            least = min(status.f_blocks // 50, _MAX_OWN_RESERVE_BLOCKS)
            blocks = max(least, status.f_bfree - max(0, more_bytes) // BLOCK_BYTES)
            if blocks != self._reserved_blocks:
                (self._settings / "reserved_clusters").write_text(str(blocks))
            self._reserved_blocks, self._allowed_bytes = blocks, more_bytes

    def write_back(self) -> None:
        """Claim the room on the host's disk for what the task has written, before somebody else takes it."""
        if int(read(f"{self._settings}/delayed_allocation_blocks") or 0):
            syscalls.sync_file_system_of(self._mount)

    def allocate_journal(self) -> None:
        if not self._has_journal_room:
            image.allocate_journal(self._file)
            self._has_journal_room = True

    def has_logged_problems(self) -> bool:
        """Return whether ext4 has logged an error or a warning since the last call, as it does for a failed write."""
        counts = (read(f"{self._settings}/{kind}_count") for kind in ("errors", "warning"))
        earlier, self._logged_problems = self._logged_problems, sum(int(count or 0) for count in counts)
        return self._logged_problems > earlier


def share_room(images: Sequence[MountedImage], host_folder: Path, limit_bytes: int) -> int:
    """Set how much more each image may hold. Return an image's share of the room on the host's disk.

    Each image gets half of the room, and the growing ones share that half. What a task may use thus shrinks as the disk
    fills, and several tasks that begin to write between two calls are unlikely to overrun it.
    """
    for one in (one for one in images if not one.is_resting):
        with suppress(OSError):  # The pod has just ended.
            one.measure()
    host = os.statvfs(host_folder)
    room_bytes = host.f_bavail * host.f_frsize - _SPARE_BYTES - sum(one.unbacked_bytes for one in images)
    share_bytes = room_bytes // 2 // max(1, sum(one.is_growing for one in images))
    for one in images:
        one.allow(min(share_bytes, limit_bytes - one.used_bytes))
    return share_bytes
