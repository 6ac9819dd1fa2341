"""Runs coroutines in the background, and waits for events with a time limit."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_running: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run a coroutine in the background, and log its exception if it fails.

    The event loop keeps only a weak reference to a task, so `_running` protects the task from the garbage collector.
    """
    task = asyncio.create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_on_done)
    return task


def _on_done(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logging.getLogger(__name__).error("A background job met a bug.", exc_info=error)


async def wait_event(event: asyncio.Event, within_seconds: float) -> bool:
    """Wait up to `within_seconds` for the event, and return whether it is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within_seconds):
            await event.wait()
    return event.is_set()


async def best_effort(coroutine: Coroutine[Any, Any, object], *expected: type[Exception]) -> None:
    """Await a coroutine whose failure does no harm, and ignore the `expected` exceptions."""
    with suppress(*expected):
        await coroutine
