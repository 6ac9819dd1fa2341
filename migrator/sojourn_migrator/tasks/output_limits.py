"""Keeps each keeper's limit on its task's output up to date, as commands detach and the configuration changes."""

import asyncio
from contextlib import suppress

from sojourn.errors import SojournError, UnhandledRequest
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool
from sojourn_migrator.tasks.manager import TaskManager

_PERIOD_SECONDS = 1.0


async def run(tasks: TaskManager) -> None:
    while True:
        configured = tasks.environment.config.jobs.output_limit
        # A task that rests writes nothing, but a reader may still come or go while it waits for room.
        due = (task for task in tasks.unended.values() if not task.is_resting or task.spec.attached)
        for task in [task for task in due if task.handle.has_keeper and not task.has_fixed_limit]:
            if (limit_bytes := spool.limit_for(configured, is_attached=task.is_attached)) != task.output_limit_bytes:
                with suppress(SojournError):
                    try:
                        await task.handle.call(keeper.SetOutputLimit(limit_bytes), _PERIOD_SECONDS)
                    except UnhandledRequest:  # A keeper of version 0.1.0 has the limit that it started with.
                        task.has_fixed_limit, limit_bytes = True, spool.limit_for(configured, is_attached=True)
                    task.output_limit_bytes = limit_bytes
                    task.wake()
        await asyncio.sleep(_PERIOD_SECONDS)
