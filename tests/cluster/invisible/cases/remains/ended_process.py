"""A task may keep the folder in /proc of a process that has ended, or a file in that folder."""

import os
import signal
from contextlib import suppress

from case import disturbed, expect

if not (child := os.fork()):
    signal.pause()
folder, status = os.open(f"/proc/{child}", os.O_RDONLY), os.open(f"/proc/{child}/status", os.O_RDONLY)
os.kill(child, signal.SIGKILL)
os.waitpid(child, 0)

disturbed()

expect(os.access("status", os.F_OK, dir_fd=folder), False)
with suppress(ProcessLookupError):
    expect(os.read(status, 99), "an error")
