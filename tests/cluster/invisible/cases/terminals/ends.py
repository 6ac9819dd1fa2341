"""A terminal whose slave is closed stays hung up and keeps its last output. One in packet mode reports nothing new."""

import fcntl
import os
import pty
import select
import struct
import termios

from case import disturbed, expect


def events(fd):
    watch = select.poll()
    watch.register(fd, select.POLLIN | select.POLLPRI)
    return sum(found for _, found in watch.poll(0))


hung_up, slave = pty.openpty()
os.write(slave, b"last words")
os.close(slave)
unopened = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
in_packets, its_slave = pty.openpty()
fcntl.ioctl(in_packets, termios.TIOCPKT, struct.pack("i", 1))
os.write(in_packets, b"key")
echo = b""
while echo != b"key":
    echo += os.read(in_packets, 99)[1:]
os.write(its_slave, b"data")

disturbed()

expect(os.read(hung_up, 99), b"last words")
expect(events(hung_up), select.POLLHUP)
expect(events(unopened), 0)
expect(os.read(in_packets, 99), b"\0data")
expect(events(in_packets), 0)
