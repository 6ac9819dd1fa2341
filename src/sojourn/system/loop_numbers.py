"""Adds and removes the loop devices of tasks. Their numbers are in a range that `losetup` never reaches by itself."""

import fcntl
import os
import secrets
from contextlib import suppress

from sojourn.system.procfs import read

CONTROL_FILE = "/dev/loop-control"
MAJOR = 7
_ADD, _REMOVE = 0x4C80, 0x4C81
_MINOR_BITS = 20


def _partition_bits() -> int:
    """Return how many low bits of a minor number the loop driver keeps for partitions."""
    return int(read("/sys/module/loop/parameters/max_part").strip() or 0).bit_length()


def random_minor() -> int:
    """Return a minor number from the upper half of the range, which is likely to be free on every other host too."""
    half, bits = 1 << _MINOR_BITS - 1, _partition_bits()
    return (half + secrets.randbelow(half)) >> bits << bits


def add(minor: int) -> None:
    """Make sure that there is a loop device with this minor number. It may be in use."""
    with open(CONTROL_FILE, "rb", buffering=0) as control, suppress(FileExistsError):
        fcntl.ioctl(control, _ADD, minor >> _partition_bits())


def remove_unused() -> None:
    """Remove the tasks' loop devices that are no longer in use. The kernel refuses to remove any other.

    A device lets go of its file by itself, but then stays in /dev. Removing one takes some tens of milliseconds.
    """
    with suppress(OSError), open(CONTROL_FILE, "rb", buffering=0) as control:
        first = 1 << _MINOR_BITS - 1 - _partition_bits()
        for name in os.listdir("/sys/block"):
            is_ours = name.startswith("loop") and int(name[4:]) >= first
            if is_ours and not os.path.exists(f"/sys/block/{name}/loop"):
                with suppress(OSError):
                    fcntl.ioctl(control, _REMOVE, int(name[4:]))
