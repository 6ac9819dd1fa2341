"""The tasks that this host holds, on which it is the authority: their life from start to end."""

import asyncio
import logging
import signal
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from sojourn.background import happens, spawn
from sojourn.errors import ACCESS_DENIED, ErrorKind, SojournError, TaskElsewhere, explain
from sojourn.messages import orders
from sojourn.model import limits
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.selectors import check_owner
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo, TaskSpec, TaskState
from sojourn.protocol.signals import allowed_during_precopy, kills_all
from sojourn.rpc import envelope
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.tasks import gpus
from sojourn_migrator.tasks.pod import KEEPER_SECONDS, Pod, Yard, new_name
from sojourn_migrator.tasks.task import Task, TaskRecord

log = logging.getLogger(__name__)
_REMEMBERED = 1024
_GET_STATUS = keeper.GetStatus()
ENDED = Reason(ReasonCode.ENDED, "The task ended before it could move.")
_ABANDONED = Reason(ReasonCode.NEVER_BEGAN, "Its `sojourn run` went away before the command could begin.")


class TaskManager:
    def __init__(self, yard: Yard, journal: Journal[TaskRecord]) -> None:
        self.yard, self._journal, self.host = yard, journal, yard.config.local.name
        self.held: dict[str, Task] = {}
        self.reserved: dict[str, Task] = {}  # by pod
        self.location_hints: OrderedDict[str, str] = OrderedDict()  # of tasks elsewhere; only ever a hint
        self.changed = asyncio.Event()
        self.admission: Callable[[User], Awaitable[Reason | None]] = lambda _: asyncio.sleep(0)  # gives the refusal
        self._gpu_users: list[Task] = []
        yard.claimed_bytes = self.claimed_bytes

    async def recover(self) -> dict[str, Task]:
        """Finds every pod again, and returns the tasks by pod. `resume` follows once moves have claimed theirs."""
        found = {}
        for entry, record in self._journal.recover():
            found[record.pod] = task = Task(entry, record, Pod(self.yard, record.pod, record.stray))
            self._gpu_users += [task] if record.gpus and task.pod.cgroup.populated() else []
            if not task.is_inactive:
                await task.pod.attach()
            if record.displaced and not record.stopped:  # its checkpoint was never finished
                await task.amend(displaced=False)
            if record.admitted:
                self._hold(task)
            else:
                self.reserved[record.pod] = task
        self.yard.folder.mkdir(0o700, exist_ok=True)
        for folder in self.yard.folder.iterdir():
            if folder.name not in found:
                spawn(Pod(self.yard, folder.name).destroy())
        return found

    def resume(self, in_moves: set[str]) -> None:
        for task in self.held.values():
            spawn(task.pod.stop() if task.is_inactive else self._watch(task, roll_back=task.idle.is_set()))
        for pod, task in self.reserved.items():
            if pod not in in_moves:
                spawn(self.let_go(task) if task.record.stray else self._settle_start(task))

    async def reserve(self, spec: TaskSpec, epoch: int, **fields: Any) -> Task:
        record = TaskRecord(spec, new_name(spec.task), epoch, **fields)
        pod = Pod(self.yard, record.pod, record.stray)
        self.reserved[record.pod] = task = Task(self._journal.entry(record.pod), record, pod)
        self._gpu_users += [task] if record.gpus else []
        if spec.lease_seconds:  # so that it has one by the time that its pod is built
            self.changed.set()
        try:
            await task.entry.write(record)
        except OSError:
            del self.reserved[record.pod]
            task.over.set()
            raise
        return task

    def segments(self) -> set[int]:
        return {task.spec.segment for task in (*self.held.values(), *self.reserved.values()) if not task.is_inactive}

    def _gpus_in_use(self) -> set[int]:
        """A process that is stuck in the driver can outlast its task by far."""
        self._gpu_users = [
            task
            for task in self._gpu_users
            if not (task.is_inactive or task.over.is_set()) or task.pod.cgroup.populated()
        ]
        return {number for task in self._gpu_users for number in task.record.gpus}

    def lingering_gpus(self) -> int:
        live = (task for task in (*self.held.values(), *self.reserved.values()) if not task.is_inactive)
        return len(self._gpus_in_use() - {number for task in live for number in task.record.gpus})

    def claimed_bytes(self) -> int:
        tasks = (task for task in (*self.held.values(), *self.reserved.values()) if not task.is_inactive)
        claims = ((task.spec.memory_limit_bytes, task.pod.cgroup) for task in tasks)
        return sum(max(0, limit - cgroup.memory_bytes()) for limit, cgroup in claims if limit)

    def knows(self, task_id: str) -> bool:
        """A dormant one makes way for a copy that has been restored."""
        held = self.held.get(task_id)
        return (held is not None and not held.is_inactive) or any(task.id == task_id for task in self.reserved.values())

    async def admit(self, task: Task) -> None:
        if task.pod.name in self.reserved and not task.record.admitted:
            await task.amend(admitted=True)
            await self.refresh(task)
            self._hold(self.reserved.pop(task.pod.name))
            self.location_hints.pop(task.id, None)
            self.changed.set()
            spawn(self._watch(task))

    def _hold(self, task: Task) -> None:
        both = {task, self.held.get(task.id, task)}  # the other is of an earlier epoch, or an old job's of the same id
        *stale, self.held[task.id] = sorted(both, key=lambda one: (one.spec.started_at, one.record.epoch))
        for older in stale:
            spawn(self.discard(older))

    def own(self, task_id: str, user: User) -> Task:
        """For a request of that user's."""
        if (task := self.held.get(task_id)) is None:
            raise TaskElsewhere(self.location_hints.get(task_id))
        check_owner(user, task.id, task.spec.user.uid, task.spec.user.name)
        return task

    def supersede(self, task_id: str, epoch: int) -> None:
        """It has been restored elsewhere."""
        if (task := self.held.get(task_id)) and task.is_inactive and task.record.epoch < epoch:
            del self.held[task_id]
            spawn(self.discard(task))

    async def discard(self, task: Task) -> None:
        """The copy dies before its record goes, so a crash between the two cannot leave a copy that nobody knows."""
        if self.held.get(task.id) is task:
            del self.held[task.id]
        self.reserved.pop(task.pod.name, None)
        task.over.set()
        await task.pod.stop()
        await task.entry.drop()
        await task.pod.destroy()

    async def let_go(self, task: Task) -> None:
        """Of a plain process that stays one."""
        await task.pod.release_stray()
        await self.discard(task)

    async def refresh(self, task: Task, ask: envelope.Call[keeper.KeeperStatus] = _GET_STATUS) -> None:
        with suppress(SojournError):  # it has ended
            task.status = await task.pod.call(ask, keeper.CRIU_SECONDS if ask is not _GET_STATUS else KEEPER_SECONDS)
            self.changed.set()

    def remember(self, task_id: str, host: str) -> None:
        self.location_hints[task_id] = host
        self.location_hints.move_to_end(task_id)
        if len(self.location_hints) > _REMEMBERED:
            self.location_hints.popitem(last=False)

    async def start(self, order: orders.StartTask) -> TaskInfo:
        """ELSEWHERE means that the plan was out of date."""
        spec, wrapper = order.spec, self.yard.config.jobs.wrapper
        if self.knows(spec.task):
            raise SojournError(f"{self.host} already has a task {spec.task}.", ErrorKind.ELSEWHERE)
        for reason in self.yard.refusals(spec):
            raise SojournError(reason.message, ErrorKind.ELSEWHERE)
        if len(given := tuple(sorted(set(range(self.yard.gpus)) - self._gpus_in_use())[: spec.gpus])) < spec.gpus:
            raise SojournError(f"{self.host} has only {len(given)} GPUs free.", ErrorKind.ELSEWHERE)
        task = await self.reserve(spec, order.epoch, staged=order.staged, gpus=given, rewind=order.rewind)
        launch = gpus.announced(order.launch, given) if self.yard.gpus else order.launch
        vetting = asyncio.ensure_future(self.admission(spec.user))  # beside the build, which takes longer
        try:
            if order.names:
                self.yard.directory.learn(order.names)
            await task.pod.build(spec, first=True, given_gpus=given)
            if refusal := await vetting:
                raise SojournError(refusal.message, ErrorKind(refusal.code))
            await task.pod.call(keeper.Start(launch, order.probe, order.at_home, order.staged, wrapper))
        except (SojournError, OSError) as failure:
            error = failure if isinstance(failure, SojournError) else SojournError(explain(failure))
            if not (
                error.is_unanswered and task.pod.ending()
            ):  # or it has run, and was over before the keeper could say so
                await self.discard(task)
                raise self._start_failure(error) from None
        await self.admit(task)
        log.info("Started %s for %s.", task.id, task.spec.user.name)
        return self.info(task)

    async def begin(self, task: Task, arguments: tuple[bytes, ...] = ()) -> None:
        try:
            await task.pod.call(keeper.Begin(arguments))
        except SojournError as error:
            if not (error.is_unanswered and task.pod.ending()):
                raise self._start_failure(error) from None
        await task.amend(staged=False)
        self.changed.set()

    def _start_failure(self, error: SojournError) -> SojournError:
        if error.kind in ACCESS_DENIED:  # it names the host already
            return error
        return SojournError(
            f"{str(error).rstrip('.')} (on {self.host}).", ErrorKind.FAILED if error.is_unanswered else error.kind
        )

    async def tell(self, task: Task, notices: tuple[SignalRequest, ...]) -> bool:
        """False if the task is busy, and has had none of them."""
        if task.operation and task.ended_at is None:
            return await self._tell_in_transit(task, notices)
        jobs, record, notices = self.yard.config.jobs, task.record, self._completed(task, notices)
        cancels = [notice for notice in notices if notice.action is SignalAction.CANCEL]
        final = [notice.signal for notice in cancels if not notice.preemption_reason]
        if task.ended_at is not None:
            return True
        if record.stopped or record.staged:  # it has no process
            if final or (cancels and task.spec.is_rsh_slot and not record.stopped):
                ending = keeper.ExitRecord(128 + cancels[0].signal, time.time(), self._cpu_seconds(task))
                task.pod.kill()  # first, or its command could begin while its end is being journalled
                await task.amend(ending=ending, requeued=False, displaced=False)
                await self._ended(task)
            if record.restarting and not cancels:  # they are for its next copy
                return False
            return bool(final) or record.stopped or task.spec.is_rsh_slot
        if record.kill_at is not None:  # nothing may take the use of its vacate time away
            notices = tuple(notice for notice in notices if notice.action is not SignalAction.YIELD)
        warns = bool(cancels) and not record.warned and signal.SIGKILL not in final
        if warns or final:  # `kill_at` is set before any wait, or a move could begin, and leave it behind
            kill_at = time.monotonic() + warns * (jobs.vacate_time + KEEPER_SECONDS)
            await task.amend(
                vacated=None if final else cancels[0].preemption_reason,
                kill_at=kill_at if warns or signal.SIGKILL in final else record.kill_at,
            )
            if record.kill_at is None:
                spawn(self._kill_when_due(task))
        try:
            status = await task.pod.call(keeper.DeliverSignals(notices))
        except SojournError:
            return not (task.pod.alive or task.wants_restart)
        if warns and status:  # the vacate time counts from the signal, however long that took
            await task.amend(kill_at=time.monotonic() + jobs.vacate_time, warned=True)
        task.status = status or task.status
        self.changed.set()
        return status is not None

    async def _tell_in_transit(self, task: Task, notices: tuple[SignalRequest, ...]) -> bool:
        """Only the keeper knows whether the dump has begun. If it gives no answer, the task may have moved."""
        status = None
        if allowed_during_precopy(notices) and not task.record.stale:
            with suppress(SojournError):
                status = await task.pod.call(keeper.DeliverSignals(self._completed(task, notices)))
        task.status = status or task.status
        return status is not None

    async def kill_in_transit(self, task: Task, notices: tuple[SignalRequest, ...]) -> bool:
        """Carry out a SIGKILL among the notices, if there is one, without waiting for an aborted dump to end."""
        if not (kills := [notice for notice in self._completed(task, notices) if kills_all(notice)]):
            return False
        task.killed_in_transit = True
        for cancel in [notice for notice in kills if notice.action is SignalAction.CANCEL][:1]:
            await task.amend(vacated=cancel.preemption_reason, kill_at=time.monotonic())
        task.pod.cgroup.kill()
        return True

    def _completed(self, task: Task, notices: tuple[SignalRequest, ...]) -> tuple[SignalRequest, ...]:
        """Fill in what the notices leave to the job's and this host's settings."""
        first_only = self.yard.config.jobs.signal_first_only
        return tuple(
            replace(
                notice,
                signal=notice.signal or task.spec.kill_signal,
                first_only=first_only if notice.first_only is None else notice.first_only,
            )
            for notice in notices
        )

    async def prune(self) -> None:
        before = time.time() - self.yard.config.jobs.keep_time
        for task in [task for task in self.held.values() if task.ended_at is not None and task.ended_at < before]:
            await self.discard(task)

    def info(self, task: Task) -> TaskInfo:
        record = task.record
        info = TaskInfo.of(task.spec, self.host, TaskState.RUNNING, record.epoch)
        info = replace(info, moves=record.moves, checkpoints=record.checkpoints, restores=record.rewind.count)
        vacated = (Reason(ReasonCode.VACATED, record.vacated),) if record.vacated else ()
        if ending := record.ending:
            info = replace(
                info,
                exit_code=ending.exit_code,
                cpu_seconds=round(ending.cpu_seconds, 3),
                reasons=ending.reasons + vacated,
            )
            return replace(info, state=TaskState.EXITED, ended_at=ending.ended_at, left_in=record.left_in)
        if record.lost_at is not None:
            return replace(info, state=TaskState.LOST, ended_at=record.lost_at, reasons=record.reasons)
        return replace(
            info,
            state=task.state,
            destination=task.destination,
            step=task.step if task.destination else None,
            holds=(*task.status.holds, *([keeper.MOVE_HOLD] if task.frozen else [])),
            cpu_seconds=self._cpu_seconds(task),
            memory_bytes=sum(task.pod.memory_use()),
            reasons=task.status.reasons + record.reasons + vacated + self._output_reasons(task),
            gpu_devices=() if record.stopped else record.gpus,
            in_queue=record.requeued,
            restarting=record.restarting,
            restart=task.may_want_restart,
            displaced=record.displaced and record.stopped,
            leaving=not record.stopped and (record.displaced or record.kill_at is not None),
        )

    @staticmethod
    def _cpu_seconds(task: Task) -> float:
        return round(max(0.0, task.status.cpu_offset_seconds + task.pod.cgroup.cpu_seconds()), 3)

    def _output_reasons(self, task: Task) -> tuple[Reason, ...]:
        with suppress(OSError):
            if spool.is_full(task.pod.folder / spool.FOLDER, self.yard.config.jobs.output_limit):
                return (
                    Reason(
                        ReasonCode.OUTPUT_FULL, "Its output has reached jobs.output_limit. Read it with `sojourn logs`."
                    ),
                )
        return ()

    async def _settle_start(self, task: Task) -> None:
        """The last migrator died in the middle of this start."""
        try:
            started = (await task.pod.call(keeper.GetStatus())).started
        except SojournError:
            started = task.pod.alive or task.pod.ending() is not None
        await (self.admit(task) if started else self.discard(task))

    async def _watch(self, task: Task, roll_back: bool = False) -> None:
        if roll_back and task.pod.alive:  # the last migrator may have died in a checkpoint
            with suppress(SojournError):
                await task.pod.call(keeper.RollBack(only_committed=True), keeper.CRIU_SECONDS)
        if task.record.kill_at is not None:
            spawn(self._kill_when_due(task))
        await self.refresh(task)
        if task.record.staged:
            spawn(self._expire(task))
        await task.pod.gone()
        while task.operation:  # the end of a copy that has been handed over is not the end of the task
            task.operation.abort(ENDED)
            await task.operation.ended.wait()
        if self.held.get(task.id) is not task or task.is_inactive:
            return
        ending, abandoned = (
            task.pod.ending(),
            task.record.staged and not (task.spec.is_rsh_slot or task.record.rewind.count),
        )
        if ending and task.killed_in_transit:  # CRIU dies of that, and the keeper then blames CRIU
            ending = replace(ending, lost=False, reasons=())
        gone = Reason(
            ReasonCode.POD_GONE, f"Its pod on {self.host} has gone: the host went down, or its keeper was killed."
        )
        exited = ending is not None and not ending.lost
        if task.wants_restart and (task.record.vacated or not (exited or abandoned)):
            log.info("%s has %s, and is queued again.", task.id, "made room" if exited else "lost its pod")
            task.status = replace(task.status, holds=())
            reasons = task.record.reasons if exited else ending.reasons if ending else (gone,)
            await task.amend(stopped=True, requeued=True, kill_at=None, restarting=not exited, reasons=reasons)
            self.changed.set()
            await task.pod.stop()
            await task.pod.unplug()
            await task.pod.clear_files()
            self.changed.set()
            return
        if ending and not ending.lost:
            log.info("%s exited with status %d.", task.id, ending.exit_code)
            await task.amend(ending=ending, left_in=task.pod.give_out_files(task.spec.user.uid))
        else:
            reason = ending.reasons[0] if ending else _ABANDONED if task.record.staged else gone
            log.warning("%s is lost. %s", task.id, reason.message)
            await task.amend(lost_at=time.time(), reasons=(reason,))
        await self._ended(task)

    async def _ended(self, task: Task) -> None:
        task.over.set()
        self.changed.set()
        await task.pod.stop()
        task.pod.drop_own_files()
        if task.record.gpus:  # only now are they free
            self.changed.set()

    async def _expire(self, task: Task) -> None:
        if task.status.started:  # the last migrator died just after it
            await task.amend(staged=False)
        patience = limits.STAGED_SECONDS + limits.SECONDS_PER_TASK * task.spec.batch
        while task.record.staged and not task.spec.is_rsh_slot and not await happens(task.over, 1.0):
            if task.record.staged and time.monotonic() - task.attended_at > patience:
                await task.pod.stop()

    async def _kill_when_due(self, task: Task) -> None:
        while (kill_at := task.record.kill_at) is not None and not task.over.is_set():
            if kill_at <= time.monotonic():
                log.info("Killing %s, whose vacate time is over.", task.id)
                task.pod.cgroup.kill()
                return
            await happens(task.over, min(kill_at - time.monotonic(), 0.5))
