"""Terminals that are full in both directions lose nothing. How much one holds depends on the size of the writes."""

import os
import pty
import select
import tty
from contextlib import suppress

from case import disturbed, expect


def fill(fd, size):
    written = b""
    os.set_blocking(fd, False)
    while select.select([], [fd], [], 0.05)[1]:
        with suppress(BlockingIOError):
            while piece := os.urandom(size):
                written += piece[: os.write(fd, piece)]
    return written


def drain(fd):
    data = b""
    while select.select([fd], [], [], 0)[0]:
        data += os.read(fd, 4096)
    return data


waiting = {}
for size in (7, 100, 300, 600, 1792, 4096):
    master, slave = pty.openpty()
    tty.setraw(slave)
    waiting[master], waiting[slave] = fill(slave, size), fill(master, size)

disturbed()

for fd, wanted in waiting.items():
    got = drain(fd)
    expect((len(got), got == wanted), (len(wanted), True))
