"""Write leases on a shared file and on a large one of the task's own. Opening either would end this with SIGIO."""

import fcntl
import os

from case import disturbed, expect

leased = [os.open(path, os.O_CREAT | os.O_RDWR) for path in ("shared", "/tmp/own")]
for fd in leased:
    os.write(fd, b"x" * (1 << 20))
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
disturbed()
expect([fcntl.fcntl(fd, fcntl.F_GETLEASE) for fd in leased], [fcntl.F_WRLCK] * 2)
