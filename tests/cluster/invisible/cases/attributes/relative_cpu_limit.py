"""A limit on CPU time that it reckons from its own counter leaves it the time that it asked for."""

import resource
import time

from case import disturbed

LIMITED_CLOCK = -8  # the process's user and system time, by which the kernel judges


def spend_until(seconds):
    while time.clock_gettime(LIMITED_CLOCK) < seconds:
        sum(range(10_000))


resource.setrlimit(resource.RLIMIT_CPU, (1000, 1000))
spend_until(0.7)
disturbed()
limit = int(time.clock_gettime(LIMITED_CLOCK)) + 1
resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
spend_until(limit - 0.2)
