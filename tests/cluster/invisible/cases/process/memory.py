"""Its memory and its PID stay."""

import os

from case import disturbed, expect

pid, data = os.getpid(), os.urandom(1 << 16)
copy = bytearray(data)
disturbed()
expect((os.getpid(), bytes(copy)), (pid, data))
