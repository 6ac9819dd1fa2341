"""Identifies a task's terminals."""

import fcntl
import struct

from sojourn_migrator.supplements.base import Descriptor

TIOCGDEV = 0x80045432  # This returns the slave's device, for either end and for /dev/tty.
NUMBER = struct.Struct("i")


def is_master(file: Descriptor) -> bool:
    return file.target in (b"/dev/ptmx", b"/dev/pts/ptmx")


def ioctl_number(fd: int, request: int) -> int:
    """Make an ioctl that returns a number in its buffer."""
    return int(NUMBER.unpack(fcntl.ioctl(fd, request, bytes(NUMBER.size)))[0])
