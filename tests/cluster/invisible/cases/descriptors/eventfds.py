"""An eventfd keeps its semaphore mode, all 64 bits of its count, and its place in a child and in an epoll set."""

import os
import select

from case import disturbed, expect

semaphore, empty = os.eventfd(3, os.EFD_SEMAPHORE), os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
large, all_ones = os.eventfd(0), os.eventfd(2**32 - 1)
os.eventfd_write(large, 2**40 + 5)
(poll := select.epoll()).register(empty, select.EPOLLIN)
if os.fork() == 0:
    disturbed()
    os._exit(os.eventfd_read(semaphore))
disturbed()
expect(os.waitstatus_to_exitcode(os.wait()[1]), 1)
expect([os.eventfd_read(fd) for fd in (semaphore, semaphore, large, all_ones)], [1, 1, 2**40 + 5, 2**32 - 1])
expect((select.select([semaphore], [], [], 0)[0], poll.poll(0)), ([], []))
os.eventfd_write(empty, 2)
expect((poll.poll(0), os.eventfd_read(empty)), ([(empty, select.EPOLLIN)], 1))
