"""Answers for a task that no host has, because it is in the queue, has ended there, or has ended on a silent host."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere
from sojourn.messages import task_requests
from sojourn.model import limits
from sojourn.model.tasks import StreamPosition, TaskInfo

_LOCATE_INTERVAL_SECONDS = 0.4


async def answer(task: TaskInfo, request: object, locate: Callable[[], Awaitable[TaskInfo]]) -> object:
    """Answer as a host would for a task that has done nothing yet. Raise `TaskElsewhere` once the task has a host."""
    waits = isinstance(request, task_requests.WriteInput)
    waits |= isinstance(request, task_requests.ReadOutput) and request.wait
    waits |= isinstance(request, task_requests.WaitForTask) and not request.at_once
    deadline = time.monotonic() + limits.POLL_SECONDS
    while waits and not task.ended and time.monotonic() < deadline:
        await asyncio.sleep(_LOCATE_INTERVAL_SECONDS)
        if (task := await locate()).host:
            raise TaskElsewhere(task.host)
    match request:
        case task_requests.ReadOutput():
            ended, rewind = task if task.ended else None, StreamPosition(request.rewinds or 0)
            return task_requests.Output(
                (), request.cursor, request.cursor, False, ended, rewind=rewind, warnings=task.warnings
            )
        case task_requests.WaitForTask():
            return task
        case task_requests.WriteInput():
            return None if task.ended else request.offset
        case task_requests.Attach():
            return task_requests.Attachment(0, 0, 0)
        case task_requests.KeepAttached() | task_requests.Resize():
            return None
    problem = "has ended" if task.ended else f"is {task.state}, and on no host"
    raise SojournError(f"{task.task} {problem}.", ErrorKind.REFUSED)
