"""The table of this host's tasks, on which the host is the authority. It carries out `lifecycle.task`."""

import asyncio
import logging
import time
from collections import OrderedDict
from contextlib import suppress

from msgspec.structs import replace

from sojourn.background import best_effort, spawn, wait_event
from sojourn.errors import SojournError, TaskElsewhere, UnhandledRequest
from sojourn.model import limits
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.selectors import check_control
from sojourn.model.tasks import TaskInfo
from sojourn.rpc import envelope
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.task import Do, Phase, State
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.run_figures import AwaitFigures, RunFigures
from sojourn_migrator.storage import spool
from sojourn_migrator.storage.journal import Journal, JournalEntry
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import KEEPER_SECONDS
from sojourn_migrator.tasks.plain_process import PlainProcess
from sojourn_migrator.tasks.pod import Pod
from sojourn_migrator.tasks.record import TaskRecord
from sojourn_migrator.tasks.task import REST_SECONDS, Task

log = logging.getLogger(__name__)
_MAX_HINTS = 1024
_FIGURES_SECONDS = 1.0
_GET_STATUS = keeper.GetStatus()
_UNREAD = Reason(ReasonCode.OUTPUT_FULL, "It waits for its output to be read.")
_AT_LIMIT = Reason(ReasonCode.OUTPUT_FULL, "Its output has reached jobs.output_limit. It goes on once that is raised.")
_AT_RESERVE = Reason(ReasonCode.OUTPUT_FULL, "Its host's disk is down to its reserve, so its output cannot grow.")
_OUT_OF_TIME = Reason(ReasonCode.ABORTED, "The task reached its time limit meanwhile.")
ENDED = Reason(ReasonCode.ENDED, "The task ended before it could move.")


def _occupies_gpus(task: Task) -> bool:
    return not (task.state.is_inactive or task.over.is_set()) or task.handle.cgroup.populated()


def _output_wait(task: Task) -> tuple[Reason, ...]:
    with suppress(OSError):
        folder = task.handle.folder / spool.FOLDER
        if task.output_limit_bytes and spool.is_full(folder, task.output_limit_bytes):
            return (_UNREAD if task.is_attached or task.has_fixed_limit else _AT_LIMIT,)
        if spool.is_at_reserve(folder):
            return (_AT_RESERVE,)
    return ()


def _with_estimates(info: TaskInfo, state: State) -> TaskInfo:
    """Fill in what a keeper of version 0.1.0 does not measure, as if the task had run since its record was made."""
    if state.figures or state.command_pending:
        return info
    stopped_at = state.checkpoints[-1].taken_at if state.is_inactive and state.checkpoints else None
    run_seconds = max(0.0, (info.ended_at or stopped_at or time.time()) - info.started_at)
    return replace(info, began_at=info.started_at, run_seconds=round(run_seconds, 3))


class TaskManager:
    """Keeps the table of this host's tasks, and takes each of them through its life cycle."""

    def __init__(self, environment: PodEnvironment, journal: Journal[TaskRecord]) -> None:
        self.environment, self._journal, self.host = environment, journal, environment.config.local.name
        self.admitted: dict[str, Task] = {}  # The admitted tasks, by id.
        # Those that have not ended. A host may have very many ended tasks, so frequent work looks only at these.
        self.unended: dict[str, Task] = {}
        self.unreported_ends: dict[str, Task] = {}  # The ended ones of which the balancer lacks the latest record.
        self.reserved: dict[str, Task] = {}  # The other tasks, by the name of their pod.
        self.location_hints: OrderedDict[str, str] = OrderedDict()  # Where other hosts' tasks were last seen.
        self.changed = asyncio.Event()  # Setting this brings the next heartbeat forward.
        self.just_ended: asyncio.Queue[Task] = asyncio.Queue()  # The tasks whose results are to be copied.
        # The tasks that have a time limit's warning or end to pass on to their jobs. A task can be listed repeatedly.
        self.at_limit: asyncio.Queue[Task] = asyncio.Queue()
        self._gpu_users: list[Task] = []

    async def apply(self, task: Task, event: lifecycle.Event) -> None:
        """Take a step of the task's life cycle. The state changes before any wait, so nothing acts on the old one."""
        earlier = task.state
        task.state, instructions = lifecycle.step(earlier, event)
        if task.state is not earlier and self.admitted.get(task.id) is task:
            self._index(task.id)
        if instructions or not isinstance(event, lifecycle.FiguresReported):
            task.wake()
        for instruction in instructions:
            match instruction:
                case Do.JOURNAL:
                    await task.journal(task.state)
                case Do.REPORT:
                    self.changed.set()
                case Do.WATCH:
                    await self.refresh(task)
                    self._add_admitted(self.reserved.pop(task.handle.name))
                    self.location_hints.pop(task.id, None)
                    spawn(self._watch(task))
                case Do.START_KILL_TIMER:
                    spawn(self._kill_when_due(task))
                case Do.KILL:
                    task.handle.kill()
                case Do.KEEP_FILES:
                    await self.apply(task, lifecycle.FilesKept(task.handle.keep_tmp_files(task.spec.user.uid)))
                case Do.CLEAR_POD:
                    await task.handle.stop()
                    await task.handle.remove_link()
                    await task.handle.clear_files()
                case Do.FINISH:
                    with suppress(OSError):  # A power cut may have lost a new pod's folder, which its readers need.
                        task.handle.folder.mkdir(0o700, exist_ok=True)
                        (task.handle.folder / spool.FOLDER).mkdir(exist_ok=True)
                    task.over.set()
                    self.changed.set()
                    self.just_ended.put_nowait(task)
                    await task.handle.stop()
                    task.handle.remove_programs()
                    if task.state.gpus:  # The task's GPUs are free only now.
                        self.changed.set()
        if task.state.has_limit_to_pass_on:
            self.at_limit.put_nowait(task)

    async def recover(self) -> dict[str, Task]:
        """Find every pod again, and return the tasks by pod. `resume` follows once the moves have claimed theirs."""
        by_pod = {}
        for entry, record in self._journal.recover():
            by_pod[record.pod] = task = self._new_task(entry, record.state())
            self._gpu_users += [task] if task.state.gpus and task.handle.cgroup.populated() else []
            if not task.state.is_inactive and await task.handle.connect() and not task.state.plain_process:
                task.handle.search_feed.choose(task.spec.user, task.handle.view)
                spawn(best_effort(task.handle.search_feed.begin(), SojournError))
            await self.apply(task, lifecycle.Restarted())
            if task.state.is_admitted:
                self._add_admitted(task)
            else:
                self.reserved[record.pod] = task
        self.environment.folder.mkdir(0o700, exist_ok=True)
        for folder in self.environment.folder.iterdir():
            if folder.name not in by_pod:
                spawn(Pod(self.environment, folder.name).destroy())
        return by_pod

    def resume(self, in_moves: set[str]) -> None:
        """Watch the recovered tasks, and settle the reserved pods other than `in_moves`, which their moves settle."""
        for task in self.admitted.values():
            spawn(task.handle.stop() if task.state.is_inactive else self._watch(task, roll_back=task.idle.is_set()))
        for pod, task in self.reserved.items():
            if pod not in in_moves:
                spawn(self._settle_reservation(task))

    async def reserve(self, state: State) -> Task:
        """Enter a task that is to start or arrive, or a plain process that is to leave."""
        self.reserved[state.pod] = task = self._new_task(self._journal.entry(state.pod), state)
        self._gpu_users += [task] if state.gpus else []
        if state.spec.lease_seconds:  # The heartbeat fetches its lease while its pod is being built.
            self.changed.set()
        try:
            await task.journal(state)
        except OSError:
            del self.reserved[state.pod]
            task.over.set()
            raise
        return task

    def _new_task(self, entry: JournalEntry[TaskRecord], state: State) -> Task:
        root, environment = state.plain_process, self.environment
        return Task(entry, state, PlainProcess(environment, state.pod, root) if root else Pod(environment, state.pod))

    async def admit(self, task: Task) -> None:
        if task.handle.name in self.reserved:
            await self.apply(task, lifecycle.Admitted())

    def _add_admitted(self, task: Task) -> None:
        """Enter a task in the table. Of two copies with one id, discard that of the earlier job or the lower epoch."""
        both = {task, self.admitted.get(task.id, task)}
        *stale, self.admitted[task.id] = sorted(both, key=lambda one: (one.spec.started_at, one.state.epoch))
        self._index(task.id)
        for older in stale:
            spawn(self.discard(older))

    def _index(self, task_id: str) -> None:
        """Bring `unended` and `unreported_ends` up to date with a change to `admitted`, or to one of its tasks."""
        if (task := self.admitted.get(task_id)) is None or task.state.ended_at is not None:
            self.unended.pop(task_id, None)
        if task is None or task.state.ended_at is None:
            self.unreported_ends.pop(task_id, None)
        if task:
            (self.unended if task.state.ended_at is None else self.unreported_ends)[task_id] = task

    def supersede(self, task_id: str, epoch: int) -> None:
        """Discard an inactive task that has been restored elsewhere under this epoch."""
        if (task := self.admitted.get(task_id)) and task.state.is_inactive and task.state.epoch < epoch:
            del self.admitted[task_id]
            self._index(task_id)
            spawn(self.discard(task))

    async def discard(self, task: Task) -> None:
        """End and forget a copy. It dies before its record goes, so a crash cannot leave a copy that nobody knows."""
        if self.admitted.get(task.id) is task:
            del self.admitted[task.id]
            self._index(task.id)
        self.reserved.pop(task.handle.name, None)
        task.over.set()
        await task.handle.stop()
        await task.entry.drop()
        await task.handle.destroy()

    async def prune(self) -> None:
        before = time.time() - self.environment.config.jobs.keep_time
        for task in [task for task in self.admitted.values() if (task.state.ended_at or before) < before]:
            await self.discard(task)

    async def refresh(self, task: Task, request: envelope.Call[keeper.KeeperStatus] = _GET_STATUS) -> None:
        """Fetch the keeper's status. A keeper that does not answer has ended, which `_watch` notices."""
        with suppress(SojournError):
            seconds = KEEPER_SECONDS if request is _GET_STATUS else keeper.CRIU_SECONDS
            task.status = await task.handle.call(request, seconds)
            await self._record_figures(task, task.status.figures)
            self.changed.set()

    async def _record_figures(self, task: Task, figures: RunFigures | None) -> None:
        if figures:
            task.uncounted_since = time.monotonic() if task.is_resting and not task.status.holds else None
            if figures.timed_out and task.operation:
                task.operation.abort(_OUT_OF_TIME)
            kill_at = time.monotonic() + self.environment.config.jobs.vacate_time
            with suppress(OSError):  # If the disk is full, the keeper still ends the task.
                await self.apply(task, lifecycle.FiguresReported(figures, kill_at))

    async def _follow_figures(self, task: Task) -> None:
        """Fetch the keeper's figures every second, or let the keeper rest for as long as its task does."""
        rests = False
        while task.handle.has_keeper and self.admitted.get(task.id) is task:
            jobs, rested, rests = self.environment.config.jobs, rests, task.is_resting
            wait_seconds, rest_seconds = 0 if rests or rested else _FIGURES_SECONDS, rests * (REST_SECONDS + 2)
            try:
                figures = await task.handle.call(
                    AwaitFigures(wait_seconds, float(jobs.vacate_time), jobs.signal_first_only, rest_seconds)
                )
            except UnhandledRequest:  # A keeper of version 0.1.0 has no figures.
                return
            except SojournError:
                await wait_event(task.over, _FIGURES_SECONDS)
            else:
                if self.admitted.get(task.id) is task:
                    await self._record_figures(task, figures)
                if rests:
                    await wait_event(task.woken, REST_SECONDS)

    def active(self) -> list[Task]:
        """Return the tasks that have processes here, or are about to."""
        every = (*self.unended.values(), *self.reserved.values())
        return [task for task in every if task.is_resting or not task.state.is_inactive]

    def awake(self) -> list[Task]:
        """Return the admitted tasks that have not ended, without those that rest."""
        return [task for task in self.unended.values() if not task.is_resting]

    def has_copy(self, task_id: str) -> bool:
        """Return whether a copy of the task is here. An inactive one makes way for a restore, and does not count."""
        task = self.admitted.get(task_id)
        return bool(task and not task.state.is_inactive) or any(one.id == task_id for one in self.reserved.values())

    def in_cgroup(self, path: str | None) -> Task | None:
        return next((task for task in self.unended.values() if task.handle.cgroup.path == path), None)

    def task_for(self, task_id: str, user: User) -> Task:
        """Return the task if the user may control it. If it is not here, raise `TaskElsewhere` with a hint."""
        if (task := self.admitted.get(task_id)) is None:
            raise TaskElsewhere(self.location_hints.get(task_id))
        check_control(user, task.id, task.spec.user.uid, task.spec.user.name)
        return task

    async def idle_task_for(self, task_id: str, user: User) -> Task:
        """Like `task_for`, but wait briefly for a move or a checkpoint, which could lose the request's effect."""
        await wait_event(self.task_for(task_id, user).idle, limits.POLL_SECONDS)
        if not (task := self.task_for(task_id, user)).idle.is_set():
            raise TaskElsewhere(self.host)
        return task

    def remember_location(self, task_id: str, host: str) -> None:
        self.location_hints[task_id] = host
        self.location_hints.move_to_end(task_id)
        if len(self.location_hints) > _MAX_HINTS:
            self.location_hints.popitem(last=False)

    def segments(self) -> set[int]:
        return {task.state.spec.segment for task in self.active()}

    def gpus_in_use(self) -> set[int]:
        """Return the GPUs that are taken. A process that is stuck in the driver keeps them long after its task ends."""
        self._gpu_users = [task for task in self._gpu_users if _occupies_gpus(task)]
        return {number for task in self._gpu_users for number in task.state.gpus}

    def lingering_gpus(self) -> int:
        """Return how many GPUs are still in use by tasks that are no longer active."""
        if not (in_use := self.gpus_in_use()):
            return 0
        return len(in_use - {number for task in self.active() for number in task.state.gpus})

    def claimed_bytes(self) -> int:
        """Return the memory that tasks will need beyond what they have in RAM: their swap, and unused `--memory`."""
        claims = (
            (task.spec.memory_limit_bytes or 0, *task.measure("memory", task.handle.cgroup.memory_parts))
            for task in self.active()
        )
        return sum(max(swapped, limit - private - shared) for limit, private, shared, swapped in claims)

    def info(self, task: Task) -> TaskInfo:
        if (info := _with_estimates(task.state.info(self.host, task.shown_as, task.journalled), task.state)).ended:
            return info
        cpu_seconds, memory_bytes, output_wait = task.measure(
            "use", lambda: (task.cpu_seconds, sum(task.handle.memory_use()), _output_wait(task))
        )
        waits, since = task.home_wait + task.memory_wait, None if info.is_inactive else task.uncounted_since
        return replace(
            info,
            destination=task.destination,
            step=task.step if task.destination else None,
            holds=() if info.is_inactive else (*task.status.holds, *([keeper.MOVE_HOLD] if task.frozen else [])),
            run_seconds=round(info.run_seconds + time.monotonic() - since, 3) if since else info.run_seconds,
            cpu_seconds=round(cpu_seconds + task.state.lost_cpu_seconds, 3),
            unsaved_since=task.unsaved_since,
            memory_bytes=memory_bytes,
            peak_memory_bytes=max(info.peak_memory_bytes, memory_bytes),
            home_traffic=task.home_traffic,
            reasons=waits + task.status.reasons + task.warnings + info.reasons + output_wait,
        )

    async def _settle_reservation(self, task: Task) -> None:
        """Finish a start in which the last migrator died, or release a plain process whose move never began."""
        if task.state.plain_process:
            await task.handle.resume()
            return await self.discard(task)
        try:
            started = (await task.handle.call(_GET_STATUS)).started
        except SojournError:
            started = task.handle.has_keeper or task.handle.exit_record() is not None
        return await (self.admit(task) if started else self.discard(task))

    async def _watch(self, task: Task, roll_back: bool = False) -> None:
        """Wait for the end of a task's keeper, and give that to its life cycle."""
        if roll_back and task.handle.has_keeper:  # The last migrator may have died in a checkpoint.
            with suppress(SojournError):
                await task.handle.call(keeper.RollBack(only_committed=True), keeper.CRIU_SECONDS)
        if task.state.cancellation:
            spawn(self._kill_when_due(task))
        await self.refresh(task)
        spawn(self._follow_figures(task))
        if task.state.command_pending:
            spawn(self._expire_staged(task))
        await task.handle.await_keeper_exit()
        while task.operation:  # The end of a copy that has been handed over is not the end of the task.
            task.operation.abort(ENDED)
            await task.operation.ended.wait()
        if self.admitted.get(task.id) is not task or task.state.is_inactive:
            return
        # A SIGKILL during a dump kills CRIU too, and the keeper then wrongly blames CRIU for the task's end.
        if (exit_record := task.handle.exit_record()) and task.killed_in_operation:
            exit_record = replace(exit_record, lost=False, reasons=())
        await self.apply(task, lifecycle.PodEnded(exit_record, self.host, time.time()))
        if task.state.exit:
            log.info("%s exited with status %d.", task.id, task.state.exit.exit_code)
        elif task.state.phase is Phase.LOST:
            log.warning("%s is lost. %s", task.id, task.state.reasons[0].message)
        else:
            what = "made room" if task.state.phase is Phase.REQUEUED else "lost its pod"
            log.info("%s has %s, and is queued again.", task.id, what)

    async def _expire_staged(self, task: Task) -> None:
        """End the pod of a staged task whose `sojourn run` is no longer heard from."""
        if task.status.started:  # The last migrator died just after the command began.
            await self.apply(task, lifecycle.CommandBegan())
        seconds = limits.STAGED_SECONDS + limits.SECONDS_PER_TASK * task.spec.batch
        while task.state.command_pending and not task.spec.is_rsh_slot and not await wait_event(task.over, 1.0):
            if task.state.command_pending and time.monotonic() - task.client_seen_at > seconds:
                await task.handle.stop()

    async def _kill_when_due(self, task: Task) -> None:
        while (cancellation := task.state.cancellation) and not task.over.is_set():
            if (seconds := cancellation.kill_at - time.monotonic()) <= 0:
                log.info("Killing %s, whose vacate time is over.", task.id)
                task.handle.cgroup.kill()
                return
            await wait_event(task.over, min(seconds, 0.5))
