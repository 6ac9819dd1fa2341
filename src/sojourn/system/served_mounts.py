"""Ends the FUSE connections of killed pods whose processes would otherwise never exit.

A connection ends when its client closes /dev/fuse. But a thread of a killed client may be waiting, with that device
open, for a page that only the client itself could have written.
"""

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from sojourn.system.cgroups import Cgroup
from sojourn.system.libc import NATIVE, checked, libc
from sojourn.system.procfs import read

FILE_SYSTEM = "sojourn"  # Served folders have the type fuse.sojourn.
_SERVED = re.compile(rf"^\S+ \S+ 0:(\d+) .* - fuse\.{FILE_SYSTEM} ", re.MULTILINE)
_CLOSE_ON_EXEC, _CREATE = 1, 6


def abort_connections(killed: Cgroup) -> None:
    """Abort the served mounts of the threads that remain in and below a cgroup, all of which must have been killed."""
    for child in killed.children():
        abort_connections(child)
    tables = (read(f"/proc/{thread}/mountinfo") for thread in killed.read("cgroup.threads").split())
    for number in {number for table in tables for number in _SERVED.findall(table)}:
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, new := checked(libc.syscall(NATIVE["fsopen"], b"fusectl", _CLOSE_ON_EXEC)))
            checked(libc.syscall(NATIVE["fsconfig"], new, _CREATE, None, None, 0))
            stack.callback(os.close, controls := checked(libc.syscall(NATIVE["fsmount"], new, _CLOSE_ON_EXEC, 0)))
            Path(f"/proc/self/fd/{controls}/{number}/abort").write_text("1")
