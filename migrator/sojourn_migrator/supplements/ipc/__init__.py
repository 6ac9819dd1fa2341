"""Carries the state of message queues, semaphores and shared memory."""

from sojourn_migrator.supplements.ipc.posix_queues import PosixQueues
from sojourn_migrator.supplements.ipc.shared_memory import SharedMemory
from sojourn_migrator.supplements.ipc.sysv import SysV

SHARED_MEMORY = SharedMemory()
ALL = (PosixQueues(), SysV(), SHARED_MEMORY)
