"""Output that ^S or tcflow has stopped stays stopped, and goes on for the same cause as before."""

import os
import pty
import select
import termios
import time

from case import disturbed, expect


def takes_output(slave, seconds=0):
    return bool(select.select([], [slave], [], seconds)[1])


keyed_master, keyed = pty.openpty()
called_master, called = pty.openpty()
os.write(keyed, b"before\n")
os.write(keyed_master, b"\x13")
termios.tcflow(called, termios.TCOOFF)
while takes_output(keyed):
    time.sleep(0.01)

disturbed()

expect((takes_output(keyed), takes_output(called)), (False, False))
expect(os.read(keyed_master, 99), b"before\r\n")
os.write(keyed_master, b"\x11")
termios.tcflow(called, termios.TCOON)
expect((takes_output(keyed, 30), takes_output(called, 30)), (True, True))
