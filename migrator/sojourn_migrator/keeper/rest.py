"""Holds the keeper's periodic measurements back while the task uses no CPU, which the migrator watches for."""

import asyncio


class Rest:
    """A rest lasts only as long as the migrator has asked for, so the keeper goes on by itself if that one hangs."""

    def __init__(self) -> None:
        self._is_over = asyncio.Event()
        self._is_over.set()
        self._timer: asyncio.TimerHandle | None = None

    def last_for(self, seconds: float) -> None:
        """Begin or renew a rest, or with 0 end it."""
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._is_over.clear()
            self._timer = asyncio.get_running_loop().call_later(seconds, self._is_over.set)
        else:
            self._is_over.set()

    async def sleep(self, seconds: float) -> None:
        """Sleep for so long, and then until any rest is over."""
        await asyncio.sleep(seconds)
        await self._is_over.wait()
