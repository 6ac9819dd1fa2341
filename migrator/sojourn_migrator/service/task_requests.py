"""What may be done to a task on the host that holds it, by its user or by order of the balancer."""

import asyncio
import logging
import math
import os
import re
import subprocess
import time
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from sojourn.background import happens
from sojourn.client import workdir
from sojourn.errors import ErrorKind, SojournError, TaskElsewhere
from sojourn.messages import commands, orders, task_requests
from sojourn.model import limits
from sojourn.model.limits import POLL_SECONDS
from sojourn.model.moves import MoveInfo, MoveOptions
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.selectors import check_owner
from sojourn.model.tasks import TaskInfo
from sojourn.protocol.signals import cause_to_abort
from sojourn_migrator.cluster.heartbeat import HeartbeatSender
from sojourn_migrator.messages import checkpoints, keeper
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.service.copy_in import CopyInWriter
from sojourn_migrator.storage import spool
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 0.2
_BUSY_SECONDS = 0.25  # that notices wait for a busy task. A later cancel waits behind them for as long
_ATTENDED_SECONDS = 60.0
_ROOT = User(0, 0, (), "root")


class TaskRequests:
    def __init__(self, tasks: TaskManager, departures: OutgoingMoves, reporter: HeartbeatSender) -> None:
        self._tasks, self._departures, self._reporter = tasks, departures, reporter
        self._stagings: WeakKeyDictionary[Task, tuple[CopyInWriter, asyncio.Lock]] = WeakKeyDictionary()

    async def list_tasks(self, _: User, ask: commands.ListTasks) -> commands.TaskList:
        held = [task for task in self._tasks.held.values() if ask.ended or task.ended_at is None]
        return commands.TaskList(tuple(map(self._tasks.info, held[-limits.MAX_LISTED :])))

    async def read(self, user: User, ask: task_requests.ReadOutput) -> task_requests.Output:
        task, stopped = self._tasks.own(ask.task, user), False
        if ask.wait and not task.over.is_set() and ask.rewinds in (None, task.record.rewind.count):
            try:
                stopped = await task.pod.call(
                    keeper.AwaitOutput(ask.cursor, POLL_SECONDS, ask.ticket), 2 * POLL_SECONDS
                )
            except SojournError as error:  # the keeper ends with the task, and with its stay here
                if not error.is_unanswered:
                    raise
                await happens(task.over, POLL_SECONDS / 2)
            task = self._tasks.own(ask.task, user)
        if ask.rewinds not in (None, (rewind := task.record.rewind).count):
            return task_requests.Output((), min(ask.cursor, rewind.cursor), ask.cursor + 1, False, None, rewind=rewind)
        return replace(await self._output(task, user, ask), stopped=stopped, rewind=rewind)

    async def _output(self, task: Task, user: User, ask: task_requests.ReadOutput) -> task_requests.Output:
        ended, folder = task.over.is_set(), task.pod.folder / spool.FOLDER
        try:
            attended = time.monotonic() - task.attended_at < _ATTENDED_SECONDS
            if task.idle.is_set() and not ended and (ask.ticket is not None or not attended):
                spool.make_room(folder, ask.cursor, self._tasks.yard.config.jobs.output_limit)
            pieces, cursor, dropped = await asyncio.to_thread(spool.read, folder, ask.cursor)
            end = spool.end(folder)
        except FileNotFoundError:  # it left, or another reader made room, just now
            self._tasks.own(ask.task, user)
            return task_requests.Output((), ask.cursor, ask.cursor + 1, False, None)
        if ended and not pieces:
            await self._reporter.flush()
            return task_requests.Output((), cursor, cursor, dropped, self._tasks.info(task))
        return task_requests.Output(tuple(pieces), cursor, end if pieces else cursor, dropped, None)

    async def attend(self, user: User, ask: task_requests.KeepAttached) -> None:
        self._tasks.own(ask.task, user).attended_at = time.monotonic()

    async def write(self, user: User, ask: task_requests.WriteInput) -> int | None:
        if (task := self._tasks.own(ask.task, user)).frozen:  # while it is copied ahead, it reads as ever
            task = await self._still(ask.task, user)
        if task.record.staged and not task.over.is_set():  # its pod may yet be withdrawn, with all that it was given
            await asyncio.sleep(_PROGRESS_SECONDS)
            return ask.offset
        try:
            return await task.pod.call(
                keeper.WriteInput(ask.offset, ask.data, POLL_SECONDS / 2, ask.ticket), POLL_SECONDS
            )
        except SojournError as error:
            if not error.is_unanswered:
                raise
            await happens(task.over, POLL_SECONDS / 2)
            return None if self._tasks.own(ask.task, user).over.is_set() else ask.offset

    async def copy_in(self, user: User, ask: task_requests.CopyIn) -> None:
        task = self._tasks.own(ask.task, user)
        staging, turn = self._staging(task)
        async with turn:
            if not task.record.staged or task.ended_at is not None:
                raise SojournError(f"{task.id} is no longer waiting for files.", ErrorKind.REFUSED)
            task.attended_at = time.monotonic()
            await asyncio.to_thread(staging.take, ask)

    async def wait(self, user: User, ask: task_requests.WaitForTask) -> TaskInfo:
        if await happens(self._tasks.own(ask.task, user).over, 0 if ask.at_once else POLL_SECONDS):
            await self._reporter.flush()
        return self._tasks.info(self._tasks.own(ask.task, user))

    async def deliver(self, user: User, ask: task_requests.DeliverSignals) -> bool:
        task, skew = self._tasks.own(ask.task, user), time.time() - ask.sent_at
        notices = tuple(replace(one, stored_at=one.stored_at and one.stored_at + skew) for one in ask.requests)
        if (transit := task.operation) is None:
            return await self._tasks.tell(task, notices)
        cause = cause_to_abort(notices)
        stays = cause is not None and transit.abort(cause)
        if await self._tasks.tell(task, notices):
            return True
        if not await happens(transit.ended, _BUSY_SECONDS):
            return stays and await self._tasks.kill_in_transit(task, notices)
        taken = await self._tasks.tell(self._tasks.own(ask.task, user), notices)
        if stays and task.record.kill_at is None:  # so that the user's next command finds it no longer moving
            await happens(task.idle, POLL_SECONDS / 2)
        return taken

    async def post(self, _: object, ask: task_requests.DeliverSignals) -> bool:
        """The balancer has checked who sent it."""
        taken = await self.deliver(_ROOT, ask)
        await self._reporter.flush()
        return taken

    async def attach(self, user: User, ask: task_requests.Attach) -> task_requests.Attachment:
        task = await self._still(ask.task, user)
        task.attended_at = time.monotonic()
        if task.record.requeued:
            return task_requests.Attachment(0, 0, 0)
        if task.record.stopped and task.ended_at is None:
            raise SojournError(f"{task.id} is checkpointed. `sojourn restore` it first.", ErrorKind.REFUSED)
        try:
            return await task.pod.call(keeper.Attach())
        except SojournError:
            if task.pod.alive:
                raise
            return task_requests.Attachment(0, ending.seen_cursor if (ending := task.pod.ending()) else 0, 0)

    async def resize(self, user: User, ask: task_requests.Resize) -> None:
        task = await self._still(ask.task, user)
        with suppress(SojournError):  # it has ended
            await task.pod.call(keeper.Resize(ask.window, ask.redraw))

    async def migrate(self, user: User, ask: task_requests.Migrate) -> MoveInfo:
        return self._departures.begin(
            self._tasks.own(ask.task, user),
            ask.destination or "",
            f"{user.name} asked.",
            ask.check,
            ask.move_locks,
            ask.options,
        )

    async def abort(self, user: User, ask: task_requests.Abort) -> MoveInfo | None:
        move = None
        for departure in self._departures.under_way.values():
            if (info := departure.progress().info).task == ask.task:
                check_owner(user, ask.task, info.uid, "another user")
                if not departure.transit.abort(Reason(ReasonCode.ABORTED, f"It was aborted by {user.name}.")):
                    log.info("%s is too late to abort the move of %s.", user.name, ask.task)
                move = info
        if move is None and not ask.only_here:
            self._tasks.own(ask.task, user)
        return move

    async def unplug(self, user: User, ask: checkpoints.RemoveLink) -> None:
        if (task := self._tasks.own(ask.task, user)).is_inactive:
            await task.pod.unplug()

    async def supersede(self, user: User, ask: checkpoints.Supersede) -> None:
        self._tasks.supersede(self._tasks.own(ask.task, user).id, ask.epoch)

    async def follow(self, _: User, ask: task_requests.FollowMove) -> task_requests.MoveProgress:
        if (departure := self._departures.under_way.get(ask.move)) and not await happens(
            departure.over, _PROGRESS_SECONDS
        ):
            return departure.progress()
        if ask.move not in self._reporter.recent:
            raise SojournError(
                f"{ask.source} restarted during the move. `sojourn moves` has its outcome.", ErrorKind.UNKNOWN
            )
        return task_requests.MoveProgress(self._reporter.recent[ask.move], over=True)

    async def start(self, _: object, order: orders.StartTask) -> TaskInfo:
        info = await self._tasks.start(order)
        await self._reporter.flush()
        return info

    async def release(self, _: object, order: orders.ReleaseStaged) -> None:
        task = self._tasks.held.get(order.task)
        if order.withdraw:
            if task and task.idle.is_set():
                await self._tasks.discard(task)
        elif task is None or (task.record.staged and task.ended_at is not None):
            raise SojournError(f"{order.task} no longer waits on {self._tasks.host}.")
        elif task.record.staged:
            await self._begin(task)
        await self._reporter.flush()

    async def occupy(self, user: User, ask: task_requests.RunInRshSlot) -> None:
        task = self._tasks.own(ask.task, user)
        if not (task.spec.is_rsh_slot and task.ended_at is None and await self._begin(task, ask.arguments)):
            raise SojournError(f"{task.id} is not free for a command.", ErrorKind.REFUSED)

    async def learn(self, _: object, order: orders.UpdateNames) -> None:
        self._tasks.yard.directory.learn(order.names)

    async def _begin(self, task: Task, arguments: tuple[bytes, ...] = ()) -> bool:
        staging, turn = self._staging(task)
        async with turn:
            if waits := task.record.staged:
                task.attended_at = time.monotonic()
                await asyncio.to_thread(staging.finish)
                await self._tasks.begin(task, arguments)
        return waits

    async def order(self, _: object, order: orders.MoveTask) -> MoveInfo:
        if (task := self.ordered(order)).spec.pinned:
            raise SojournError(f"{task.id} is pinned.", ErrorKind.REFUSED)
        manner = MoveOptions(max_freeze_seconds=math.inf if order.must_leave else None)
        return self._departures.begin(task, order.destination, order.why, manner=manner)

    def ordered(self, order: orders.MoveTask | orders.Preempt) -> Task:
        task = self._tasks.held.get(order.task)
        if task is None or task.record.epoch != order.epoch or task.record.staged or not task.idle.is_set():
            raise SojournError(
                f"{self._tasks.host} does not have {order.task} as the order knew it.", ErrorKind.ELSEWHERE
            )
        return task

    async def sweep(self, _: object, order: orders.RemoveProbe) -> None:
        """As the user, and in a process of its own, since the share may hang."""
        if not re.fullmatch(re.escape(workdir.PROBE_PREFIX) + rb"[0-9a-f]+", order.probe):
            raise SojournError("That is not a probe's name.", ErrorKind.REFUSED)
        user, path = order.user, os.path.join(b"/", order.folder, order.probe)
        remove = partial(subprocess.run, ["rm", "-f", "--", path], capture_output=True, timeout=POLL_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(remove, user=user.uid, group=user.gid, extra_groups=user.groups)

    def _staging(self, task: Task) -> tuple[CopyInWriter, asyncio.Lock]:
        return self._stagings.setdefault(task, (CopyInWriter(task, self._tasks.yard), asyncio.Lock()))

    async def _still(self, task_id: str, user: User) -> Task:
        """What reaches a copy in the middle of a move may be left behind with it, so it waits for the move's end."""
        await happens(self._tasks.own(task_id, user).idle, POLL_SECONDS)
        task = self._tasks.own(task_id, user)
        if not task.idle.is_set():
            raise TaskElsewhere(self._tasks.host)
        return task
