"""Checkpoints and restores whole jobs, from the host where the command was typed or the timer runs."""

import asyncio
import logging
import secrets
import signal
import time
from collections.abc import Callable, Coroutine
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
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
R = TypeVar("R")
_REMEMBERED_SECONDS = 60.0
_DOUBT_SECONDS = 10.0
_RESTORES_AT_ONCE = 8
_STOW_TRIES = 3
BALANCER = User(0, 0, (), "The balancer")


class JobCheckpointer:
    def __init__(self, tasks: TaskManager, locator: TaskLocator) -> None:
        self._tasks, self._locator = tasks, locator
        self._running: dict[tuple[int, int], asyncio.Task[Any]] = {}
        self._stowing: set[str] = set()
        self._timed: dict[str, asyncio.Task[None]] = {}

    async def checkpoint(self, user: User, request: commands.CheckpointJob) -> dict[str, Checkpoint] | None:
        return await self._see_through(
            user, request.operation, lambda: self._checkpoint(user, request.reference, request.stop)
        )

    async def restore(self, user: User, request: commands.RestoreJob) -> list[MoveInfo] | None:
        return await self._see_through(user, request.operation, lambda: self._restore(user, request))

    async def displace(self, order: orders.Preempt, task: Callable[[], Task]) -> bool:
        async def work() -> bool:
            await self.stow(task(), order.why)
            return True

        return bool(await self._see_through(BALANCER, order.operation, work))

    async def recall(self, order: orders.RestorePreempted) -> list[MoveInfo] | None:
        request = commands.RestoreJob(order.operation, order.reference)
        return await self._see_through(BALANCER, order.operation, lambda: self._restore(BALANCER, request, order.hosts))

    async def stow(self, task: Task, why: str) -> None:
        """Checkpoints and stops it, marked so that it goes on by itself once there is room."""
        job = await self._locator.find(task.spec.job, BALANCER)
        if (reference := task.spec.job if must_stop_together(job) else task.id) in self._stowing:
            raise SojournError(f"{reference} is being checkpointed already.", ErrorKind.ELSEWHERE)
        self._stowing.add(reference)
        try:
            await self._tasks.apply(task, lifecycle.PreemptionBegan())
            log.info("%s is to be checkpointed and stopped. %s", reference, why)
            for tries_left in reversed(range(_STOW_TRIES)):
                try:
                    await self._checkpoint(BALANCER, reference, stop=True, unasked=True)
                    break
                except SojournError as error:  # a job that is suspended meanwhile must not lose its checkpoint by that
                    if error.kind is not ErrorKind.ABORTED or not tries_left:
                        raise
        finally:
            self._stowing.discard(reference)
            await wait_event(task.idle, _DOUBT_SECONDS)
            await self._tasks.apply(task, lifecycle.PreemptionEnded())
            self._tasks.changed.set()

    async def shelve(self, task: Task) -> None:
        """Of a copy that may be stale. Only with `restart` does it go on unasked."""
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
            for task in self._tasks.held.values():
                if task.spec.checkpoint_seconds and not task.state.is_inactive and task.id not in self._timed:
                    self._timed[task.id] = spawn(self._timer(task, task.spec.checkpoint_seconds))

    async def _timer(self, task: Task, seconds: float) -> None:
        """Of the job's tasks that have one, the first that lives acts."""
        try:
            last = max([task.spec.started_at, *(checkpoint.taken_at for checkpoint in task.state.checkpoints)])
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    task.over.wait(), max(last + seconds, task.timed_checkpoint_at + seconds) - time.time()
                )
            if self._tasks.held.get(task.id) is task and task.shown_as is TaskState.RUNNING and not task.hindrance:
                task.timed_checkpoint_at = time.time()
                tasks = await self._locator.find(task.spec.job, task.spec.user)
                if next((one.task for one in tasks if one.checkpoint_seconds and not one.is_inactive), None) == task.id:
                    await self._checkpoint(task.spec.user, task.spec.job, stop=False)
        except SojournError as error:
            log.warning("The timed checkpoint of %s failed. %s", task.spec.job, error)
        finally:
            del self._timed[task.id]

    async def _see_through(
        self, user: User, errand: commands.OperationToken, work: Callable[[], Coroutine[Any, Any, R]]
    ) -> R | None:
        """It goes on if the command is interrupted."""
        if (key := (user.uid, errand.token)) not in self._running:
            if errand.is_repeat:
                raise SojournError(
                    "The migrator on this host restarted. `sojourn show` has the outcome.", ErrorKind.UNKNOWN
                )
            self._running[key] = running = asyncio.ensure_future(work())
            loop = asyncio.get_running_loop()
            running.add_done_callback(lambda _: loop.call_later(_REMEMBERED_SECONDS, self._running.pop, key))
        done, _ = await asyncio.wait([self._running[key]], timeout=limits.POLL_SECONDS)
        result: R | None = done.pop().result() if done else None
        return result

    async def _checkpoint(self, user: User, reference: str, stop: bool, unasked: bool = False) -> dict[str, Checkpoint]:
        """No task goes on until all are written, so none can have heard what another has no memory of saying."""
        known = await self._locator.find(reference, user)
        if not (tasks := [task.task for task in known if not task.is_inactive]):
            raise SojournError(
                f"{known[0].task} is {known[0].state}, so there is nothing to checkpoint.", ErrorKind.REFUSED
            )
        job = known if reference == known[0].job else await self._locator.find(known[0].job, user)
        number = 1 + max((checkpoint.number for task in job for checkpoint in task.checkpoints), default=0)
        token, failures = secrets.randbits(63), list[SojournError]()
        steps = {step: set(tasks) for step in ("ahead", "freeze", "write")}  # and the tasks that have not done each

        async def one(task: str) -> Checkpoint | None:
            again = False
            try:
                for step, waiting in steps.items():
                    while waiting and not failures:
                        save = checkpoints.SaveCheckpoint(
                            task, number, token, again, step == "write", unasked, step == "ahead"
                        )
                        if await self._locator.at_holder(task, save, user):
                            waiting.discard(task)
                            await asyncio.sleep(0.002 if waiting else 0)
                        again = True
                conclude = checkpoints.FinishCheckpoint(task, token, not failures, stop)
                while (checkpoint := await self._locator.at_holder(task, conclude, user)) is None and conclude.keep:
                    pass
            except SojournError as error:
                failures.append(error)
                return None
            return checkpoint

        taken = await asyncio.gather(*map(one, tasks))
        if failures:
            raise failures[0]
        return {task: checkpoint for task, checkpoint in zip(tasks, taken, strict=True) if checkpoint}

    async def _restore(
        self, user: User, request: commands.RestoreJob, chosen: dict[str, str] | None = None
    ) -> list[MoveInfo]:
        """With `chosen` hosts, it is the balancer's restore of what was displaced."""
        if request.on is not None:
            check_host(request.on, self._locator.hosts())
        await self._locator.require_balancer(commands.Ping(), user, "Nothing can be restored without it.")
        tasks = await self._locator.find(request.reference, user)
        plans = newest_complete_set(tasks, request.number)
        if chosen is None:
            hosts = (
                [request.on] * len(plans)
                if request.on
                else await self._locator.spread([task for task, _ in plans], user)
            )
        elif {task.task for task, _ in plans if task.state is TaskState.CHECKPOINTED} == chosen.keys():
            hosts = [chosen.get(task.task, task.host) for task, _ in plans]
        else:
            raise SojournError(f"{request.reference} is no longer as the order knew it.", ErrorKind.REFUSED)
        unplugging = (
            self._locator.at(task.host, checkpoints.RemoveLink(task.task), user, 2.0) for task, _ in plans if task.ended
        )
        await asyncio.gather(*(best_effort(one, SojournError) for one in unplugging))
        slots = asyncio.Semaphore(_RESTORES_AT_ONCE)

        async def one(task: TaskInfo, checkpoint: Checkpoint, host: str, check: bool) -> MoveInfo:
            async with slots:
                move = await self._revive(
                    user,
                    checkpoints.RestoreCheckpoint(
                        task, checkpoint, host, check, request.truncate, len(plans) > 1, chosen is not None
                    ),
                )
            if move.outcome is MoveOutcome.MOVED:  # the balancer sees to it too, if this does not arrive
                await best_effort(
                    self._locator.at(task.host, checkpoints.Supersede(task.task, move.epoch), user, 0.5), SojournError
                )
            return move

        for check in (True, False) if len(plans) > 1 else (False,):
            moves = await asyncio.gather(*(one(*plan, host, check) for plan, host in zip(plans, hosts, strict=True)))
            if refused := [move for move in moves if check and move.outcome is not MoveOutcome.MOVABLE]:
                return refused
        last = max(task.index for task, _ in plans)
        later = tuple(task.task for task in tasks if task.index > last and task.started_at > plans[0][1].taken_at)
        if later and all(move.outcome is MoveOutcome.MOVED for move in moves):  # the job will start them again
            forgetting = self._locator.require_balancer(
                commands.BeginStaged(later, withdraw=True), user, "", HOLDER_SECONDS
            )
            await best_effort(forgetting, SojournError)
        if len(plans) > 1:
            await self._release(user, moves)
        return moves

    async def _release(self, user: User, moves: list[MoveInfo]) -> None:
        """All go on, or none: the others' peers would be missing. A cancel lets the restore be tried again."""
        whole = all(move.outcome is MoveOutcome.MOVED for move in moves)
        notice = SignalRequest(
            secrets.randbits(63), SignalAction.RELEASE if whole else SignalAction.CANCEL, signal.SIGKILL
        )
        if restored := tuple(move.task for move in moves if move.outcome in (MoveOutcome.MOVED, MoveOutcome.UNKNOWN)):
            request = commands.SignalJob(restored[0].partition(".")[0], notice, restored)
            await self._locator.require_balancer(
                request, user, "The job is restored, and held until `sojourn resume`.", HOLDER_SECONDS
            )

    async def _revive(self, user: User, request: checkpoints.RestoreCheckpoint) -> MoveInfo:
        """From the first host whose copy is whole. The destination's own comes first."""
        troubles, move = list[str](), None
        for host in sorted(
            request.checkpoint.hosts, key=lambda host: (host != request.destination, host == request.task.host)
        ):
            try:
                await self._locator.at(host, commands.Ping(), user, 2.0)
                begun = await self._locator.at(host, request, user, HOLDER_SECONDS)
            except SojournError as error:
                if not error.is_unanswered:
                    raise
                troubles.append(str(error))
                continue
            earlier, move = move, await self._follow(user, begun)
            if earlier and move.outcome is not MoveOutcome.UNKNOWN:
                move = replace(move, reasons=earlier.reasons + move.reasons)
            if move.outcome is not MoveOutcome.REFUSED or move.reasons[-1].code not in BAD_CHECKPOINT_CODES:
                break
        if move is None:
            troubles += [
                f"Or try --checkpoint {one.number}." for one in request.task.checkpoints if one != request.checkpoint
            ]
            problem = f"No copy of checkpoint {request.checkpoint.number} of {request.task.task} can be had."
            raise SojournError(" ".join([problem, *troubles]), ErrorKind.UNREACHABLE)
        return move

    async def _follow(self, user: User, move: MoveInfo) -> MoveInfo:
        follow = task_requests.FollowMove(move.task, move.move, move.source)
        with suppress(SojournError):
            while not (progress := await self._locator.at(move.source, follow, user, HOLDER_SECONDS)).over:
                if progress.doubt_seconds > _DOUBT_SECONDS:
                    break
            return progress.info
        return move
