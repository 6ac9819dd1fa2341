"""Priorities that only root can take stay."""

import os

from case import checked, disturbed, expect, libc

IOPRIO_SET, IOPRIO_GET, REAL_TIME = 251, 252, 1 << 13 | 3

os.nice(-3 - os.nice(0))
checked(libc.syscall(IOPRIO_SET, 1, 0, REAL_TIME))
os.sched_setscheduler(0, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(2))
disturbed()
expect((os.nice(0), libc.syscall(IOPRIO_GET, 1, 0)), (-3, REAL_TIME))
expect((os.sched_getscheduler(0), os.sched_getparam(0).sched_priority), (os.SCHED_RR | os.SCHED_RESET_ON_FORK, 2))
