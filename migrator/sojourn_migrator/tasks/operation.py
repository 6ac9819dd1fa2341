"""The part of a move or a checkpoint that may take a task's processes away, and the means to abort it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from sojourn.model.reasons import Reason

T = TypeVar("T")


class Aborted(Exception):
    """Raised inside a move or a checkpoint once it has been aborted."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.message)
        self.reason = reason


class Operation:
    """A move or a checkpoint of one task. It can be aborted until it is committed, and a commit undoes no abort."""

    def __init__(self) -> None:
        self.abort_reason: Reason | None = None
        self.ended = asyncio.Event()  # This is set once the task has left or stopped, or may run here again.
        self._committed = False
        self._step: asyncio.Future[Any] | None = None

    def abort(self, reason: Reason) -> bool:
        """Abort if it is not too late, and return whether the task stays. `ended` is set after the rollback."""
        if not (self._committed or self.abort_reason):
            self.abort_reason = reason
            if self._step:
                self._step.cancel()
        return self.abort_reason is not None

    def commit(self) -> None:
        self._committed = True

    def check(self) -> None:
        """Raise `Aborted` if the operation has been aborted. A thread may call this too."""
        if self.abort_reason:
            raise Aborted(self.abort_reason)

    async def run(self, step: Callable[[], Awaitable[T]]) -> T:
        """Run a step that an abort cancels, wherever it waits. The step's own clean-up ends before this does."""
        self.check()
        self._step = running = asyncio.ensure_future(step())
        try:
            return await running
        finally:
            self._step = None
            self.check()
