"""Delivers signals, suspensions and cancels to a task on this host, even during its move or checkpoint."""

import time
from contextlib import suppress

from msgspec.structs import replace

from sojourn.background import wait_event
from sojourn.errors import SojournError
from sojourn.model.limits import POLL_SECONDS
from sojourn.model.record import User
from sojourn.protocol.signals import allowed_during_precopy, cause_to_abort, kills_all
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.task import Requests
from sojourn_migrator.messages import keeper
from sojourn_migrator.tasks.handle import KEEPER_SECONDS
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

_BUSY_SECONDS = 0.25  # Requests wait this long for a busy task. A later cancel waits behind them for as long.


async def deliver(tasks: TaskManager, task_id: str, user: User, requests: Requests) -> bool:
    """Deliver the requests as `try_deliver` does, but first abort a move or a checkpoint if one calls for that."""
    if (operation := (task := tasks.task_for(task_id, user)).operation) is None:
        return await try_deliver(tasks, task, requests)
    cause = cause_to_abort(requests)
    stays = cause is not None and operation.abort(cause)
    if await try_deliver(tasks, task, requests):
        return True
    if not await wait_event(operation.ended, _BUSY_SECONDS):
        return stays and await _kill_in_operation(tasks, task, requests)
    delivered = await try_deliver(tasks, tasks.task_for(task_id, user), requests)
    if stays and task.state.cancellation is None:  # The user's next command should find the task no longer moving.
        await wait_event(task.idle, POLL_SECONDS / 2)
    return delivered


async def try_deliver(tasks: TaskManager, task: Task, requests: Requests) -> bool:
    """Deliver the requests. Return False if the task is busy and has had none of them, so that they are sent again."""
    state, jobs, status = task.state, tasks.environment.config.jobs, None
    requests = lifecycle.deliverable(state, _with_defaults(tasks, task, requests))
    if task.operation and state.ended_at is None:
        # Only the keeper knows whether the dump has begun. If it gives no answer, the task may have moved.
        if allowed_during_precopy(requests) and state.phase not in lifecycle.STALE:
            with suppress(SojournError):
                status = await task.handle.call(keeper.DeliverSignals(requests))
    else:
        await _note_arrival(tasks, task, requests, jobs.vacate_time + KEEPER_SECONDS)
        if not lifecycle.has_processes(state):
            return lifecycle.settles_without_processes(state, requests)
        try:
            status = await task.handle.call(keeper.DeliverSignals(requests))
        except SojournError:
            return not (task.handle.has_keeper or task.state.wants_restart)
        if status:  # The vacate time counts from the signal, however long its delivery took.
            await tasks.apply(task, lifecycle.SignalsDelivered(requests, time.monotonic() + jobs.vacate_time))
        tasks.changed.set()
    task.status = status or task.status
    return status is not None


async def _kill_in_operation(tasks: TaskManager, task: Task, requests: Requests) -> bool:
    """Carry out a SIGKILL among the requests, if there is one, without waiting for an aborted dump to end."""
    if kills := tuple(filter(kills_all, _with_defaults(tasks, task, requests))):
        task.killed_in_operation = True
        await _note_arrival(tasks, task, kills, 0.0)
        task.handle.cgroup.kill()
    return bool(kills)


async def _note_arrival(tasks: TaskManager, task: Task, requests: Requests, vacate_seconds: float) -> None:
    event = lifecycle.SignalsArrived(requests, time.monotonic(), vacate_seconds, time.time(), task.cpu_seconds)
    await tasks.apply(task, event)


def _with_defaults(tasks: TaskManager, task: Task, requests: Requests) -> Requests:
    """Fill in what the requests leave to the job's and this host's settings."""
    first_only = tasks.environment.config.jobs.signal_first_only
    requests = tuple(replace(one, signal=one.signal or task.spec.kill_signal) for one in requests)
    return tuple(replace(one, first_only=first_only) if one.first_only is None else one for one in requests)
