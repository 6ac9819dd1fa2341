"""A child waits to read its controlling terminal, as a shell under `script` does."""

import os
import pty

from case import disturbed, expect

child, master = pty.fork()
if not child:
    os.write(1, b"name? ")
    os._exit(os.read(0, 99) != b"Ada\n")
os.write(master, b"A")

disturbed()

os.write(master, b"da\n")
expect(os.waitpid(child, 0)[1], 0)
expect(sorted(os.read(master, 99)), sorted(b"name? Ada\r\n"))
