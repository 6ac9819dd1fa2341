"""Coordinates the checkpoints and restores of whole jobs, from the host where the command or the timer runs."""

import asyncio
import logging
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from sojourn.background import best_effort, spawn, wait_event
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, orders, task_requests
from sojourn.model import limits
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import BAD_CHECKPOINT_CODES
from sojourn.model.record import User
from sojourn.model.selectors import check_host, must_stop_together
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState
from sojourn_migrator.cluster.task_locator import HOLDER_SECONDS, TaskLocator
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import checkpoints
from sojourn_migrator.messages.checkpoints import RestoreCheckpoint
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
R = TypeVar("R")
_RESULT_KEPT_SECONDS = 60.0
_DOUBT_SECONDS = 10.0
_RESTORES_AT_ONCE = 8
_PREEMPT_TRIES = 3
BALANCER = User(0, 0, (), "The balancer")  # The user for requests that Sojourn makes by itself.
Checkpoints = dict[str, Checkpoint]  # The checkpoint of each task.


class JobCheckpointer:
    """Checkpoints and restores the tasks of a job together, by sending requests to the hosts that have them."""

    def __init__(self, tasks: TaskManager, locator: TaskLocator) -> None:
        self._tasks, self._locator = tasks, locator
        self._running: dict[tuple[int, int], asyncio.Future[Any]] = {}
        self._preempting: set[str] = set()
        self._timers: dict[str, asyncio.Task[None]] = {}

    async def checkpoint(self, user: User, request: commands.CheckpointJob) -> Checkpoints | None:
        reference, stop = request.reference, request.stop
        return await self._poll(user, request.operation, lambda: self._checkpoint(user, reference, stop))

    async def restore(self, user: User, request: commands.RestoreJob) -> list[MoveInfo] | None:
        return await self._poll(user, request.operation, lambda: self._restore(user, request))

    async def poll_preemption(self, order: orders.Preempt, task: Callable[[], Task]) -> bool:
        """Begin or poll the preemption that the balancer has ordered, and return whether it is done."""

        async def work() -> bool:
            await self.preempt(task(), order.why)
            return True

        return bool(await self._poll(BALANCER, order.operation, work))

    async def restore_preempted(self, order: orders.RestorePreempted) -> list[MoveInfo] | None:
        request = commands.RestoreJob(order.operation, order.reference)
        return await self._poll(BALANCER, order.operation, lambda: self._restore(BALANCER, request, order.hosts))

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
            await wait_event(task.idle, _DOUBT_SECONDS)
            await self._tasks.apply(task, lifecycle.PreemptionEnded())
            self._tasks.changed.set()

    async def save_stale_copy(self, task: Task) -> None:
        """Checkpoint and stop a copy that may be stale. It is restored automatically only if it has `restart`."""
        await self._tasks.apply(task, lifecycle.PreemptionBegan())
        try:
            await self._checkpoint(BALANCER, task.id, stop=True)
        finally:
            await wait_event(task.idle, _DOUBT_SECONDS)
            await self._tasks.apply(task, lifecycle.StaleCopySaved())
            self._tasks.changed.set()

    async def run_timers(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            for task in self._tasks.admitted.values():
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

    async def _poll(self, user: User, operation: commands.OperationToken, work: Callable[[], Awaitable[R]]) -> R | None:
        """Start the work unless its token is known, and return its result, or None if it is not done in a short wait.

        The work goes on even if the command that polls it is interrupted.
        """
        if (key := (user.uid, operation.token)) not in self._running:
            if operation.is_repeat:
                problem = "The migrator on this host restarted."
                raise SojournError(f"{problem} `sojourn show` has the outcome.", ErrorKind.UNKNOWN)
            self._running[key] = running = asyncio.ensure_future(work())
            loop = asyncio.get_running_loop()
            running.add_done_callback(lambda _: loop.call_later(_RESULT_KEPT_SECONDS, self._running.pop, key))
        done, _ = await asyncio.wait([self._running[key]], timeout=limits.POLL_SECONDS)
        result: R | None = done.pop().result() if done else None
        return result

    async def _checkpoint(self, user: User, reference: str, stop: bool, involuntary: bool = False) -> Checkpoints:
        """Take every task through each step of the checkpoint, before any task takes the next step.

        No task resumes until all are written. Otherwise one task's checkpoint could contain a message that the sender's
        checkpoint has not sent yet.
        """
        known = await self._locator.find(reference, user)
        if not (tasks := [task.task for task in known if not task.is_inactive]):
            problem = f"{known[0].task} is {known[0].state}, so there is nothing to checkpoint."
            raise SojournError(problem, ErrorKind.REFUSED)
        job = known if reference == known[0].job else await self._locator.find(known[0].job, user)
        number = 1 + max((checkpoint.number for task in job for checkpoint in task.checkpoints), default=0)
        token, failures = secrets.randbits(63), list[SojournError]()
        steps = {step: set(tasks) for step in ("precopy", "freeze", "write")}  # The tasks that have not done each step.

        async def save(task: str) -> Checkpoint | None:
            request = checkpoints.SaveCheckpoint(task, number, token, involuntary=involuntary)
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

    async def _restore(
        self, user: User, request: commands.RestoreJob, chosen: dict[str, str] | None = None
    ) -> list[MoveInfo]:
        """Restore a job's tasks. For a preempted job, the balancer has `chosen` the host of each task."""
        locator = self._locator
        if request.on is not None:
            check_host(request.on, locator.hosts())
        await locator.require_balancer(commands.Ping(), user, "Nothing can be restored without it.")
        tasks = await locator.find(request.reference, user)
        plans = newest_complete_set(tasks, request.number)
        restored, several = [task for task, _ in plans], len(plans) > 1
        if chosen is None:
            hosts = [request.on] * len(plans) if request.on else await locator.place_restores(restored, user)
        elif {task.task for task in restored if task.state is TaskState.CHECKPOINTED} == chosen.keys():
            hosts = [chosen.get(task.task, task.host) for task in restored]
        else:
            raise SojournError(f"{request.reference} has changed since the balancer's order.", ErrorKind.REFUSED)
        ended = (task for task in restored if task.ended)
        calls = (locator.call_host(task.host, checkpoints.RemoveLink(task.task), user, 2.0) for task in ended)
        await asyncio.gather(*(best_effort(call, SojournError) for call in calls))
        slots = asyncio.Semaphore(_RESTORES_AT_ONCE)

        async def one(task: TaskInfo, checkpoint: Checkpoint, host: str, check: bool) -> MoveInfo:
            restore = RestoreCheckpoint(task, checkpoint, host, check, request.truncate, several, chosen is not None)
            async with slots:
                move = await self._restore_task(user, restore)
            if move.outcome is MoveOutcome.MOVED:  # If this request is lost, the balancer tells the former host.
                supersede = checkpoints.Supersede(task.task, move.epoch)
                await best_effort(locator.call_host(task.host, supersede, user, 0.5), SojournError)
            return move

        for check in (True, False) if several else (False,):  # All tasks are checked before any is restored.
            moves = await asyncio.gather(*(one(*plan, host, check) for plan, host in zip(plans, hosts, strict=True)))
            if refused := [move for move in moves if check and move.outcome is not MoveOutcome.MOVABLE]:
                return refused
        # Withdraw the tasks that the job started after the checkpoint, since it will start them again.
        last = max(task.index for task in restored)
        later = tuple(task.task for task in tasks if task.index > last and task.started_at > plans[0][1].taken_at)
        if later and all(move.outcome is MoveOutcome.MOVED for move in moves):
            withdraw = commands.BeginStaged(later, withdraw=True)
            await best_effort(locator.require_balancer(withdraw, user, "", HOLDER_SECONDS), SojournError)
        if several:
            await self._release(user, moves)
        return moves

    async def _release(self, user: User, moves: list[MoveInfo]) -> None:
        """Let the restored tasks run if all were restored. Otherwise cancel them, so that the restore can be retried.

        They cannot run without the others, because their peers would be missing.
        """
        whole = all(move.outcome is MoveOutcome.MOVED for move in moves)
        action = SignalAction.RELEASE if whole else SignalAction.CANCEL
        if restored := tuple(move.task for move in moves if move.outcome in (MoveOutcome.MOVED, MoveOutcome.UNKNOWN)):
            request = SignalRequest(secrets.randbits(63), action, signal.SIGKILL)
            call = commands.SignalJob(restored[0].partition(".")[0], request, restored)
            otherwise = "The job is restored, and held until `sojourn resume`."
            await self._locator.require_balancer(call, user, otherwise, HOLDER_SECONDS)

    async def _restore_task(self, user: User, request: RestoreCheckpoint) -> MoveInfo:
        """Restore one task from the first host that has an intact file, and try the destination's own file first."""
        task, checkpoint, problems, move = request.task, request.checkpoint, list[str](), None
        for host in sorted(checkpoint.hosts, key=lambda host: (host != request.destination, host == task.host)):
            try:
                await self._locator.call_host(host, commands.Ping(), user, 2.0)
                begun = await self._locator.call_host(host, request, user)
            except SojournError as error:
                if not error.is_unanswered:
                    raise
                problems.append(str(error))
                continue
            earlier, move = move, await self._follow(user, begun)
            if earlier and move.outcome is not MoveOutcome.UNKNOWN:
                move = replace(move, reasons=earlier.reasons + move.reasons)
            if move.outcome is not MoveOutcome.REFUSED or move.reasons[-1].code not in BAD_CHECKPOINT_CODES:
                break
        if move is None:
            problem = f"No copy of checkpoint {checkpoint.number} of {task.task} can be had."
            remedies = [f"Or try --checkpoint {one.number}." for one in task.checkpoints if one != checkpoint]
            raise SojournError(" ".join([problem, *problems, *remedies]), ErrorKind.UNREACHABLE)
        return move

    async def _follow(self, user: User, move: MoveInfo) -> MoveInfo:
        """Wait for a move's outcome. Return the move without one if it stays in doubt or its source falls silent."""
        follow = task_requests.FollowMove(move.task, move.move, move.source)
        with suppress(SojournError):
            while not (progress := await self._locator.call_host(move.source, follow, user)).over:
                if progress.doubt_seconds > _DOUBT_SECONDS:
                    break
            return progress.info
        return move
