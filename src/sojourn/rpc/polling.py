"""Runs operations that take longer than one request may. The caller repeats its request until there is a result."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.limits import POLL_SECONDS

R = TypeVar("R")
_RESULT_KEPT_SECONDS = 60.0


class PolledOperations:
    """The operations under way in one daemon. One goes on unpolled for ever, or else for `patience_seconds`."""

    def __init__(self, daemon: str, patience_seconds: float | None = None) -> None:
        self._daemon, self._patience_seconds = daemon, patience_seconds
        self._running: dict[Hashable, asyncio.Future[Any]] = {}
        self._polled_at: dict[Hashable, float] = {}

    async def poll(self, key: Hashable, is_repeat: bool, work: Callable[[], Awaitable[R]]) -> R | None:
        """Start the work unless its key is known, and return its result, or None if it is not done in a short wait."""
        if key not in self._running:
            if is_repeat:
                raise SojournError(f"{self._daemon} restarted. `sojourn show` has the outcome.", ErrorKind.UNKNOWN)
            self._running[key] = asyncio.ensure_future(work())
            self._polled_at[key] = time.monotonic()
            spawn(self._watch(key))
        self._polled_at[key] = time.monotonic()
        done, _ = await asyncio.wait([running := self._running[key]], timeout=POLL_SECONDS)
        if running.cancelled():
            raise SojournError(f"{self._daemon} gave up, since nobody was waiting.", ErrorKind.UNKNOWN)
        result: R | None = running.result() if done else None
        return result

    async def _watch(self, key: Hashable) -> None:
        running, patience = self._running[key], self._patience_seconds
        while not (await asyncio.wait([running], timeout=patience and POLL_SECONDS))[0]:
            if patience and time.monotonic() - self._polled_at[key] > patience:
                running.cancel()
        await asyncio.sleep(_RESULT_KEPT_SECONDS)
        del self._running[key], self._polled_at[key]
