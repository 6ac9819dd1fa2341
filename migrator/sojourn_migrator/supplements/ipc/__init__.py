"""The state of message queues, semaphores and shared memory."""

from typing import Any

from sojourn_migrator.supplements.base import Supplement

ALL: tuple[Supplement[Any], ...] = ()
