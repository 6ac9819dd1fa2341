"""Coordinates the checkpoints of whole jobs, from the host where the command or the timer runs."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from sojourn.background import spawn, wait_event
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, orders
from sojourn.model.record import User
from sojourn.model.selectors import must_stop_together
from sojourn.model.tasks import Checkpoint, TaskState
from sojourn.rpc.polling import PolledOperations
from sojourn_migrator.cluster.task_locator import TaskLocator
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import checkpoints
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
DOUBT_SECONDS = 10.0
_PREEMPT_TRIES = 3
BALANCER = User(0, 0, (), "The balancer")  # The user for requests that Sojourn makes by itself.
Checkpoints = dict[str, Checkpoint]  # The checkpoint of each task.


class JobCheckpointer:
    """Checkpoints the tasks of a job together, by sending requests to the hosts that have them."""

    def __init__(self, tasks: TaskManager, locator: TaskLocator) -> None:
        self._tasks, self._locator = tasks, locator
        self._operations = PolledOperations("The migrator on this host")
        self._preempting: set[str] = set()
        self._timers: dict[str, asyncio.Task[None]] = {}

    async def checkpoint(self, user: User, request: commands.CheckpointJob) -> Checkpoints | None:
        operation, work = request.operation, partial(self._checkpoint, user, request.reference, request.stop)
        return await self._operations.poll((user.uid, operation.token), operation.is_repeat, work)

    async def poll_preemption(self, order: orders.Preempt, task: Callable[[], Task]) -> bool:
        """Begin or poll the preemption that the balancer has ordered, and return whether it is done."""

        async def work() -> bool:
            await self.preempt(task(), order.why)
            return True

        return bool(await self._operations.poll((0, order.operation.token), order.operation.is_repeat, work))

    async def preempt(self, task: Task, why: str) -> None:
        """Checkpoint and stop the task, with any that must stop with it, to be restored once there is room."""
        job = await self._locator.find(task.spec.job, BALANCER)
        if (reference := task.spec.job if must_stop_together(job) else task.id) in self._preempting:
            raise SojournError(f"{reference} is being checkpointed already.", ErrorKind.ELSEWHERE)
        self._preempting.add(reference)
        try:
            await self._tasks.apply(task, lifecycle.PreemptionBegan())
            log.info("%s is to be checkpointed and stopped. %s", reference, why)
            for tries_left in reversed(range(_PREEMPT_TRIES)):
                try:
                    await self._checkpoint(BALANCER, reference, stop=True, involuntary=True)
                    break
                except SojournError as error:  # A suspension aborts the checkpoint, but must not cost the job its work.
                    if error.kind is not ErrorKind.ABORTED or not tries_left:
                        raise
        finally:
            self._preempting.discard(reference)
            await wait_event(task.idle, DOUBT_SECONDS)
            await self._tasks.apply(task, lifecycle.PreemptionEnded())
            self._tasks.changed.set()

    async def save_stale_copy(self, task: Task) -> None:
        """Checkpoint and stop a copy that may be stale. It is restored automatically only if it has `restart`."""
        await self._tasks.apply(task, lifecycle.PreemptionBegan())
        try:
            await self._checkpoint(BALANCER, task.id, stop=True)
        finally:
            await wait_event(task.idle, DOUBT_SECONDS)
            await self._tasks.apply(task, lifecycle.StaleCopySaved())
            self._tasks.changed.set()

    async def run_timers(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            for task in (task for task in self._tasks.unended.values() if task.state.spec.checkpoint_seconds):
                if task.shown_as in (TaskState.QUEUED, TaskState.SUSPENDED):
                    task.running_since = time.time()
                if task.spec.checkpoint_seconds and not task.state.is_inactive and task.id not in self._timers:
                    self._timers[task.id] = spawn(self._timer(task, task.spec.checkpoint_seconds))

    async def _timer(self, task: Task, seconds: float) -> None:
        """Wait until the task's timed checkpoint is due. The job's first active task with a timer then takes it."""
        try:
            last = max([task.spec.started_at, *(checkpoint.taken_at for checkpoint in task.state.checkpoints)])
            with suppress(TimeoutError):
                await asyncio.wait_for(task.over.wait(), max(last, task.timed_checkpoint_at) + seconds - time.time())
            if self._tasks.admitted.get(task.id) is task and task.shown_as is TaskState.RUNNING and not task.hindrance:
                task.timed_checkpoint_at = time.time()
                tasks = await self._locator.find(task.spec.job, task.spec.user)
                if next((one.task for one in tasks if one.checkpoint_seconds and not one.is_inactive), None) == task.id:
                    await self._checkpoint(task.spec.user, task.spec.job, stop=False)
        except SojournError as error:
            log.warning("The timed checkpoint of %s failed. %s", task.spec.job, error)
        finally:
            del self._timers[task.id]

    async def _checkpoint(self, user: User, reference: str, stop: bool, involuntary: bool = False) -> Checkpoints:
        """Take every task through each step of the checkpoint, before any task takes the next step.

        No task resumes until all are written. Otherwise one task's checkpoint could contain a message that the sender's
        checkpoint has not sent yet.
        """
        known = await self._locator.find(reference, user)
        job = known if reference == known[0].job else await self._locator.find(known[0].job, user)
        known = known if known[0].undo_mark is None else job  # The job's files can go back only for all its tasks.
        if not (tasks := [task.task for task in known if not task.is_inactive]):
            problem = f"{known[0].task} is {known[0].state}, so there is nothing to checkpoint."
            raise SojournError(problem, ErrorKind.REFUSED)
        # A failed checkpoint leaves its number to the next one, but not its mark. The clock covers an unreported one.
        mark = max(time.time_ns() // 1_000_000, *(1 + (task.undo_mark or 0) for task in job))
        number = 1 + max((checkpoint.number for task in job for checkpoint in task.checkpoints), default=0)
        token, failures = secrets.randbits(63), list[SojournError]()
        steps = {step: set(tasks) for step in ("precopy", "freeze", "write")}  # The tasks that have not done each step.

        async def save(task: str) -> Checkpoint | None:
            request = checkpoints.SaveCheckpoint(task, number, token, involuntary=involuntary, mark=mark)
            try:
                for step, waiting in steps.items():
                    request = replace(request, precopy_only=step == "precopy", write=step == "write")
                    while waiting and not failures:
                        if await self._locator.call_holder(task, request, user):
                            waiting.discard(task)
                            await asyncio.sleep(0.002 if waiting else 0)
                        request = replace(request, is_repeat=True)
                finish = checkpoints.FinishCheckpoint(task, token, not failures, stop)
                while (checkpoint := await self._locator.call_holder(task, finish, user)) is None and finish.keep:
                    pass
            except SojournError as error:
                failures.append(error)
                return None
            return checkpoint

        taken = await asyncio.gather(*map(save, tasks))
        if failures:
            raise failures[0]
        return {task: checkpoint for task, checkpoint in zip(tasks, taken, strict=True) if checkpoint}
