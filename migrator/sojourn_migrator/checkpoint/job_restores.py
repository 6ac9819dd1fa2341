"""Coordinates the restores of whole jobs, from the host where the command runs or that the balancer has chosen."""

import asyncio
import secrets
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from sojourn.background import best_effort
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, orders, task_requests
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.model.reasons import BAD_CHECKPOINT_CODES, Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.selectors import check_host
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState
from sojourn.model.undo import ChangedFiles, UndoReport
from sojourn.rpc.polling import PolledOperations
from sojourn_migrator.checkpoint.job_checkpoints import BALANCER, DOUBT_SECONDS
from sojourn_migrator.cluster.task_locator import HOLDER_SECONDS, TaskLocator
from sojourn_migrator.messages import checkpoints
from sojourn_migrator.messages.checkpoints import RestoreCheckpoint

_RESTORES_AT_ONCE = 8
Plans = Sequence[tuple[TaskInfo, Checkpoint]]


class JobRestorer:
    """Restores the tasks of a job together, by sending requests to the hosts that have their checkpoints."""

    def __init__(self, locator: TaskLocator) -> None:
        self._locator, self._operations = locator, PolledOperations("The migrator on this host")

    async def restore(self, user: User, request: commands.RestoreJob) -> list[MoveInfo] | None:
        operation = request.operation
        return await self._operations.poll(
            (user.uid, operation.token), operation.is_repeat, lambda: self._restore_by_hand(user, request)
        )

    async def restore_preempted(self, order: orders.RestorePreempted) -> list[MoveInfo] | None:
        """Carry out the balancer's order. It has put the job's files back already."""

        async def work() -> list[MoveInfo]:
            tasks = await self._locator.find(order.reference, BALANCER)
            plans = newest_complete_set(tasks, None)
            is_same = {task.task for task, _ in plans if task.state is TaskState.CHECKPOINTED} == order.hosts.keys()
            if not is_same or order.mark not in (None, plans[0][1].mark):
                raise SojournError(f"{order.reference} has changed since the balancer's order.", ErrorKind.REFUSED)
            hosts = [order.hosts.get(task.task, task.host) for task, _ in plans]
            requests = [replace(one, preempted=True) for one in _requests(plans, hosts)]
            return await self._restore_all(BALANCER, tasks, requests)

        return await self._operations.poll((0, order.operation.token), order.operation.is_repeat, work)

    async def _restore_by_hand(self, user: User, request: commands.RestoreJob) -> list[MoveInfo]:
        """Restore the newest checkpoint, or else the one before it if no copy of the newest is whole."""
        locator = self._locator
        if request.on is not None:
            check_host(request.on, locator.hosts())
        await locator.require_balancer(commands.Ping(), user, "Nothing can be restored without it.")
        tasks = await locator.find(request.reference, user)
        if tasks[0].undo_mark is not None:  # The tasks of a job go back together with its files.
            tasks = await locator.find(tasks[0].job, user)
        if request.changed_files and any(task.in_queue for task in tasks) and not any(t.checkpoints for t in tasks):
            if (report := await self._put_back(user, tasks, 0, request.changed_files)).obstacles:
                raise SojournError(" ".join(reason.message for reason in report.obstacles), ErrorKind.REFUSED)
            return []
        plans = newest_complete_set(tasks, request.number)
        moves = await self._restore_set(user, request, tasks, plans)
        damage = tuple(one for move in moves if _is_damaged(move) for one in move.reasons)
        if not damage or request.number is not None:
            return moves
        tasks, number = (
            await locator.find(request.reference if len(tasks) == 1 else tasks[0].job, user),
            plans[0][1].number,
        )
        earlier = [replace(task, checkpoints=tuple(c for c in task.checkpoints if c.number < number)) for task in tasks]
        try:
            plans = newest_complete_set(earlier, None)
        except SojournError:
            return moves
        first, *others = await self._restore_set(user, request, tasks, plans)
        return [replace(first, reasons=damage + first.reasons), *others]

    async def _restore_set(
        self, user: User, request: commands.RestoreJob, tasks: Sequence[TaskInfo], plans: Plans
    ) -> list[MoveInfo]:
        restored, (first, checkpoint) = [task for task, _ in plans], plans[0]
        hosts = [request.on] * len(plans) if request.on else await self._locator.place_restores(restored, user)
        choice, notes = request.changed_files or ChangedFiles.HOLD, tuple[Reason, ...]()
        truncate = request.truncate or request.changed_files is not None
        requests = [
            replace(one, truncate=truncate, accepts_changes=choice is ChangedFiles.KEEP)
            for one in _requests(plans, hosts)
        ]
        has_run = not all(checkpoints.is_stopped_at(*plan) for plan in plans)
        if first.undo_mark is not None and (has_run or request.changed_files):
            found = await self._put_back(user, tasks, checkpoint.mark, choice, check_only=True)
            if found.changed and not (found.obstacles or truncate or any(task.restarting for task in tasks)):
                problem = f"The job has changed files since the checkpoint: {found.names}."
                advice = "--truncate puts them back, and the job makes those changes again."
                found = UndoReport(obstacles=(Reason(ReasonCode.FILE_GROWN, f"{problem} {advice}"),))
            # No file is touched for a restore that would fail anyway.
            if found.changed and not found.obstacles and (refused := await self._check(user, requests, True)):
                return refused
            done = found if found.obstacles else await self._put_back(user, tasks, checkpoint.mark, choice)
            if done.obstacles:
                return [_refusal(requests[0], done.obstacles)]
            notes = (Reason(ReasonCode.RESTORED, done.sentence),) if done.sentence else ()
        move, *others = await self._restore_all(user, tasks, requests)
        return [
            replace(
                move, reasons=(*notes, *move.reasons) if move.outcome is MoveOutcome.MOVED else (*move.reasons, *notes)
            ),
            *others,
        ]

    async def _put_back(
        self, user: User, tasks: Sequence[TaskInfo], mark: int, choice: ChangedFiles, *, check_only: bool = False
    ) -> UndoReport:
        operation, restores = commands.OperationToken(secrets.randbits(63)), max(task.restores for task in tasks)
        while True:
            request = commands.UndoJob(operation, tasks[0].job, restores, mark, choice, check_only)
            if report := await self._locator.require_balancer(request, user, "Try again.", HOLDER_SECONDS):
                return report
            operation = replace(operation, is_repeat=True)

    async def _restore_all(
        self, user: User, tasks: Sequence[TaskInfo], requests: list[RestoreCheckpoint]
    ) -> list[MoveInfo]:
        locator, restored = self._locator, [request.task for request in requests]
        ended = (task for task in restored if task.ended)
        calls = (locator.call_host(task.host, checkpoints.RemoveLink(task.task), user, 2.0) for task in ended)
        await asyncio.gather(*(best_effort(call, SojournError) for call in calls))
        if len(requests) > 1 and (refused := await self._check(user, requests, False)):
            return refused
        moves = await self._restore_each(user, requests)
        # Withdraw the tasks that the job started after the checkpoint, since it will start them again.
        last, taken_at = max(task.index for task in restored), requests[0].checkpoint.taken_at
        later = tuple(task.task for task in tasks if task.index > last and task.started_at > taken_at)
        if later and all(move.outcome is MoveOutcome.MOVED for move in moves):
            withdraw = commands.BeginStaged(later, withdraw=True)
            await best_effort(locator.require_balancer(withdraw, user, "", HOLDER_SECONDS), SojournError)
        if len(requests) > 1:
            await self._release(user, moves)
        return moves

    async def _check(self, user: User, requests: list[RestoreCheckpoint], skips_files: bool) -> list[MoveInfo]:
        """Check all tasks before any is restored, and return the refusals."""
        checks = [replace(request, check_only=True, skips_files=skips_files) for request in requests]
        return [move for move in await self._restore_each(user, checks) if move.outcome is not MoveOutcome.MOVABLE]

    async def _restore_each(self, user: User, requests: list[RestoreCheckpoint]) -> list[MoveInfo]:
        slots = asyncio.Semaphore(_RESTORES_AT_ONCE)

        async def one(request: RestoreCheckpoint) -> MoveInfo:
            async with slots:
                move = await self._restore_task(user, request)
            if move.outcome is MoveOutcome.MOVED:  # If this request is lost, the balancer tells the former host.
                supersede = checkpoints.Supersede(request.task.task, move.epoch)
                for host in filter(None, (request.task.host, request.task.copy_host)):
                    await best_effort(self._locator.call_host(host, supersede, user, 0.5), SojournError)
            return move

        return await asyncio.gather(*map(one, requests))

    async def _release(self, user: User, moves: list[MoveInfo]) -> None:
        """Let the restored tasks run if all were restored. Otherwise cancel them, so that the restore can be retried.

        They cannot run without the others, because their peers would be missing.
        """
        whole = all(move.outcome is MoveOutcome.MOVED for move in moves)
        action = SignalAction.RELEASE if whole else SignalAction.CANCEL
        if restored := tuple(move.task for move in moves if move.outcome in (MoveOutcome.MOVED, MoveOutcome.UNKNOWN)):
            request = SignalRequest(secrets.randbits(63), action, signal.SIGKILL)
            call = commands.SignalJob(restored[0].partition(".")[0], request, restored, is_automatic=True)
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
            if not _is_damaged(move):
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
                if progress.doubt_seconds > DOUBT_SECONDS:
                    break
            return progress.info
        return move


def _requests(plans: Plans, hosts: Sequence[str]) -> list[RestoreCheckpoint]:
    return [
        RestoreCheckpoint(task, checkpoint, host, check_only=False, truncate=False, held=len(plans) > 1)
        for (task, checkpoint), host in zip(plans, hosts, strict=True)
    ]


def _is_damaged(move: MoveInfo) -> bool:
    return move.outcome is MoveOutcome.REFUSED and move.reasons[-1].code in BAD_CHECKPOINT_CODES


def _refusal(request: RestoreCheckpoint, reasons: tuple[Reason, ...]) -> MoveInfo:
    """Describe a restore that was refused before any host was asked."""
    task, checkpoint = request.task, request.checkpoint
    route = secrets.token_hex(6), task.task, checkpoint.hosts[0], request.destination
    move = MoveInfo(*route, MoveOutcome.REFUSED, time.time(), task.epoch, reasons=reasons, mode=RESTORE_MODE)
    return replace(move, uid=task.uid, checkpoint=checkpoint.number)
