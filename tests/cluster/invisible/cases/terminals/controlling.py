"""The leader of a session waits to read /dev/tty, as a password prompt under `expect` does."""

import os
import pty

from case import disturbed, expect

child, master = pty.fork()
if not child:
    os.write(1, b"name? ")
    os._exit(os.read(os.open("/dev/tty", os.O_RDONLY), 99) != b"Ada\n")
os.write(master, b"A")

disturbed()

os.write(master, b"da\n")
expect(os.waitpid(child, 0)[1], 0)
expect(sorted(os.read(master, 99)), sorted(b"name? Ada\r\n"))
