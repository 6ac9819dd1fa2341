"""A job in the foreground of a shell's terminal has /dev/tty open, as a pager has, and can open it again."""

import os
import pty
import signal

from case import disturbed, expect


def job():
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    early = os.open("/dev/tty", os.O_RDWR)
    disturbed()
    late = os.open("/dev/tty", os.O_RDWR)
    expect((os.tcgetpgrp(early), os.get_blocking(early)), (os.getpid(), True))
    os.write(early, b"early ")
    os.write(late, b"late")


leader, master = pty.fork()
if not leader:
    if not os.fork():
        job()
        os._exit(0)
    os._exit(os.wait()[1] != 0)
status = os.waitpid(leader, 0)[1]
expect((status, os.read(master, 999)), (0, b"early late"))
