"""Tells a task's terminals apart."""

import fcntl
import struct

from sojourn_migrator.supplements.base import Descriptor

TIOCGDEV = 0x80045432  # gives the slave's device, for either end and for /dev/tty
NUMBER = struct.Struct("i")


def is_master(one: Descriptor) -> bool:
    return one.target in (b"/dev/ptmx", b"/dev/pts/ptmx")


def ask(fd: int, request: int) -> int:
    """Make an ioctl that answers with a number."""
    return int(NUMBER.unpack(fcntl.ioctl(fd, request, bytes(NUMBER.size)))[0])
