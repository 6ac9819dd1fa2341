"""A terminal keeps its name when the many before it have been closed, and stays closed to further opens."""

import fcntl
import os
import pty
import termios

from case import disturbed, expect

*earlier, (master, slave) = [pty.openpty() for _ in range(100)]
name = os.ttyname(slave)
fcntl.ioctl(slave, termios.TIOCEXCL)
for ends in earlier:
    for fd in ends:
        os.close(fd)

disturbed()

os.write(master, b"line\n")
expect((os.ttyname(slave), os.read(slave, 9)), (name, b"line\n"))
try:
    expect(os.open(name, os.O_RDWR | os.O_NOCTTY), "an error")
except OSError as error:
    expect(error.strerror, "Device or resource busy")
