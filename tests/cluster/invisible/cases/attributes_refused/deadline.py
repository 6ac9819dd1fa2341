"""It runs under SCHED_DEADLINE."""

import os
import struct

from case import checked, disturbed, expect, libc

SCHED_SETATTR, DEADLINE, MILLISECOND = 314, 6, 10**6

periods = (10 * MILLISECOND, 100 * MILLISECOND, 100 * MILLISECOND)
checked(libc.syscall(SCHED_SETATTR, 0, struct.pack("IIQiI3Q", 48, DEADLINE, 0, 0, 0, *periods), 0))
disturbed()
expect(os.sched_getscheduler(0), DEADLINE)
