"""Gives a move up when its freeze has lasted as long as `--max-freeze` allows."""

import asyncio
import time
from math import inf

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.text import format_duration
from sojourn_migrator.tasks.task import Task

REMEDY = "Allow more with --max-freeze."


class FreezeBudget:
    """Times each freeze of one move, and aborts the move when the time is up. After the handover, that does nothing."""

    def __init__(self, task: Task) -> None:
        self._task, self.seconds = task, inf
        self._timer: asyncio.TimerHandle | None = None

    def start(self, frozen_at: float) -> None:
        """Time a freeze that begins at this monotonic time. That replaces any earlier time."""
        self.stop()
        if self.seconds != inf and (operation := self._task.operation):
            problem = f"Its freeze reached the budget of {format_duration(self.seconds)}."
            reason = Reason(ReasonCode.MAX_FREEZE, f"{problem} {REMEDY}")
            left_seconds = frozen_at + self.seconds - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(left_seconds, operation.abort, reason)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
