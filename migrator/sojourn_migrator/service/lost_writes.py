"""After a crash of this host, holds each task that had left this home before the task's writes were on disk."""

import asyncio
from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.protocol import epochs
from sojourn_migrator.cluster.task_locator import TaskLocator
from sojourn_migrator.home.direct_writes import DirectWrites, UnsyncedDeparture
from sojourn_migrator.messages import homes
from sojourn_migrator.refusal import REMEDY_HELD

_RETRY_SECONDS = 0.5


class LostWrites:
    """Tells the tasks' hosts, and keeps trying until each has been told."""

    def __init__(self, host: str, direct_writes: DirectWrites, locator: TaskLocator) -> None:
        self._host, self._interrupted, self._locator = host, direct_writes.interrupted, locator
        self._lock = asyncio.Lock()

    async def run(self) -> None:
        while self._interrupted:
            for departure in list(self._interrupted):
                with suppress(SojournError):
                    await self.report(departure.task)
            await asyncio.sleep(_RETRY_SECONDS)

    async def report(self, task: str) -> None:
        """Have the task held if it may have lost writes. If that fails, the task must not be served yet."""
        for departure in [one for one in self._interrupted if one.task == task]:
            async with self._lock:
                if departure in self._interrupted:
                    await self._hold(departure)
                    await self._interrupted.pop(departure).drop()

    async def _hold(self, departure: UnsyncedDeparture) -> None:
        try:
            (record,) = await self._locator.find(departure.task, departure.user)
        except SojournError as error:
            if error.is_unanswered:
                raise
            return  # Nobody knows the task any more.
        # A restore compares the task's files with its checkpoint, and so finds a loss by itself.
        if not (record.ended or record.is_inactive or epochs.is_fenced(departure.epoch, record.epoch)):
            problem = f"Its home {self._host} crashed just after it had left, and may lack what it had written there."
            reason = Reason(ReasonCode.HOME_LOST_FILE, f"{problem} {REMEDY_HELD}")
            await self._locator.call_holder(record.task, homes.HoldForLostWrites(record.task, reason), departure.user)
