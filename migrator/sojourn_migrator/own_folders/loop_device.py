"""Puts an image on a loop device, and mounts it."""

import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sojourn.errors import SojournError, explain
from sojourn.system import loop_numbers
from sojourn_migrator.linux import detached_mounts, selinux, syscalls

_CONFIGURE, _DROP_BUFFERS = 0x4C0A, 0x1261
_AUTOCLEAR = 0x4
_CONFIG = struct.Struct("=I56xI240x")  # struct loop_config, with the file's descriptor and lo_flags
_TRIES, _PAUSE_SECONDS = 40, 0.025
_OPTIONS = (
    "discard",  # A deleted file gives its room back to the host.
    "nobarrier",  # The task does not outlive its host, so its fsync need not wait for the host's disk.
    "errors=remount-ro",
    # With these two, the kernel does not fill in the image's unused parts in the background.
    "noinit_itable",
    "no_prefetch_block_bitmaps",
)


class LoopDevice:
    """A loop device, which lets go of its image once it is neither mounted nor open, however its users end."""

    def __init__(self, image: Path | str, wanted_minor: int = 0) -> None:
        """Use the wanted minor number if it is free. Raise BlockingIOError if the image is on another device."""
        with syscalls.closing_fd(os.open(image, os.O_RDWR | os.O_NOFOLLOW)) as file:
            # The device keeps this open file, and so the lock. Two mounts of one image would destroy it.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.minor = wanted_minor
            for tries_left in reversed(range(_TRIES)):
                try:
                    self.minor = self.minor or loop_numbers.random_minor()
                    self._fd = self._configure(file)
                    return
                except OSError as error:
                    # The number is taken, or another process is removing the unused device.
                    if error.errno not in (errno.EBUSY, errno.ENXIO) or not tries_left:
                        problem = f"The task's own folders need a loop device, and none can be had: {explain(error)}."
                        raise SojournError(f"{problem} `sojourn doctor` says more.") from None
                    if error.errno == errno.EBUSY:
                        self.minor = 0
                    else:
                        time.sleep(_PAUSE_SECONDS)

    def _configure(self, file: int) -> int:
        loop_numbers.add(self.minor)
        with self._node() as node, syscalls.closing_fd(os.open(node, os.O_RDWR)) as device:
            fcntl.ioctl(device, _CONFIGURE, _CONFIG.pack(file, _AUTOCLEAR))
            return os.dup(device)

    @contextmanager
    def _node(self) -> Iterator[str]:
        """Yield the path of a node for the device. A container's /dev gets none, and the pod's folder may be nodev."""
        with syscalls.closing_fd(detached_mounts.create("tmpfs", ["mode=700"])) as folder:
            os.mknod("own-folders", stat.S_IFBLK | 0o600, os.makedev(loop_numbers.MAJOR, self.minor), dir_fd=folder)
            yield f"/proc/self/fd/{folder}/own-folders"

    def mount(self, *, read_only: bool = False) -> int:
        """Return a detached mount of the image, which from now on is all that holds the device."""
        attributes = detached_mounts.NO_SUID | detached_mounts.NO_DEV | detached_mounts.READ_ONLY * read_only
        with syscalls.closing_fd(self._fd), self._node() as node:
            fcntl.ioctl(self._fd, _DROP_BUFFERS)  # udev may have read the device before the image had arrived.
            # A new image has no labels, and neither have the files that the task made on a host without SELinux.
            labels = [f"defcontext={selinux.TEMPORARY_FILE_LABEL}"] * selinux.is_enabled()
            options = (f"source={node}", *_OPTIONS, *labels, *["ro"] * read_only)
            return detached_mounts.create("ext4", options, attributes)
