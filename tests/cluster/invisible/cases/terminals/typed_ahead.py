"""Input and output that wait in a terminal come once, and are not echoed or processed again."""

import os
import pty

from case import disturbed, expect

master, slave = pty.openpty()
os.write(master, b"first\n\x04second\nhalf-typed")
expect(os.read(slave, 99), b"first\n")
echo = b""
while not echo.endswith(b"typed"):
    echo += os.read(master, 99)
os.write(slave, b"an answer\n")

disturbed()

expect((os.get_blocking(master), os.get_blocking(slave)), (True, True))
expect(os.read(master, 99), b"an answer\r\n")
os.write(master, b"\x7f\x7f\n")  # erases two letters
expect([os.read(slave, 99) for _ in range(3)], [b"", b"second\n", b"half-typ\n"])
