"""A process has /dev/tty open from a session that it has left."""

import os
import pty

from case import disturbed, expect

leader, master = pty.fork()
if not leader:
    if not os.fork():
        fd = os.open("/dev/tty", os.O_RDWR)
        os.setsid()
        disturbed()
        os.write(fd, b"still here")
        os._exit(0)
    os._exit(os.wait()[1] != 0)
expect((os.waitpid(leader, 0)[1], os.read(master, 99)), (0, b"still here"))
