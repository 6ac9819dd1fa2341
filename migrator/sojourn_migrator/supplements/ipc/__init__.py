"""The state of message queues, semaphores and shared memory."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement
from sojourn_migrator.supplements.ipc.queues import Queues
from sojourn_migrator.supplements.ipc.sysv import SysV

ALL: tuple[Supplement[Any], ...] = (Queues(), SysV())
