"""Writes the checkpoint of one task, on the host that holds it."""

import asyncio
import logging
import stat
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from sojourn.background import best_effort, spawn, wait_event
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model import move_estimate
from sojourn.model.limits import POLL_SECONDS
from sojourn.model.moves import MoveMode
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import Checkpoint
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.checkpoint.file_store import CheckpointStore
from sojourn_migrator.dump import measure, patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.file_copies import MAX_CARRIED_BYTES, FileCopier
from sojourn_migrator.dump.precopy import PreCopy
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.lifecycle import checkpoint as steps
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.checkpoint import Do
from sojourn_migrator.messages import checkpoints, keeper, user_helper
from sojourn_migrator.messages.files import Access
from sojourn_migrator.messages.migration import RequiredFile
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.refusal import Refusal, bounded, display_path
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.tasks.manager import ENDED
from sojourn_migrator.tasks.operation import Aborted
from sojourn_migrator.tasks.record import TaskRecord
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
_STALE_SECONDS = 0.5
PATIENCE_SECONDS = 10.0  # with whoever asked, while the task waits frozen
_GIVEN_UP = Reason(ReasonCode.INTERRUPTED, "Whoever asked for it gave it up, or fell silent.")


class CheckpointWriters:
    def __init__(self, context: MoveContext, store: CheckpointStore) -> None:
        self._context, self._tasks, self._store = context, context.tasks, store
        self.under_way: dict[tuple[str, int], CheckpointWriter] = {}

    async def save(self, user: User, request: checkpoints.SaveCheckpoint) -> bool:
        if not request.is_repeat and (request.task, request.token) not in self.under_way:
            task = await self._tasks.own_when_idle(request.task, user)
            if hindrance := task.hindrance:
                raise SojournError(f"{task.id} {hindrance}, so it cannot be checkpointed.", ErrorKind.REFUSED)
            self.under_way[request.task, request.token] = CheckpointWriter(
                self._context, self._store, task, request.number, request.involuntary
            )
            spawn(self._see_through(request))
        saving = self._asked(user, request.task, request.token)
        saving.may_freeze |= not request.precopy_only
        saving.may_write |= request.write
        reached = await wait_event(
            saving.written if request.write else saving.ready if request.precopy_only else saving.frozen, POLL_SECONDS
        )
        if saving.failure:
            raise saving.failure
        return reached

    async def conclude(self, user: User, request: checkpoints.FinishCheckpoint) -> Checkpoint | None:
        saving = self._asked(user, request.task, request.token)
        saving.verdict = saving.verdict or request
        if not saving.verdict.keep:
            saving.operation.abort(_GIVEN_UP)
        if await wait_event(saving.over, POLL_SECONDS):
            await self._context.heartbeat.flush()
            if saving.failure and request.keep:
                raise saving.failure
        return saving.checkpoint if saving.over.is_set() else None

    def _asked(self, user: User, task: str, token: int) -> "CheckpointWriter":
        if (saving := self.under_way.get((task, token))) is None or not user.may_control(saving.uid):
            problem = f"The migrator on {self._tasks.host} restarted during the checkpoint of {task}."
            raise SojournError(f"{problem} `sojourn show` says whether it was kept.")
        saving.asked_at = time.monotonic()
        return saving

    async def _see_through(self, request: checkpoints.SaveCheckpoint) -> None:
        await self.under_way[request.task, request.token].run()
        await asyncio.sleep(3 * PATIENCE_SECONDS)
        del self.under_way[request.task, request.token]


class CheckpointWriter:
    def __init__(self, context: MoveContext, store: CheckpointStore, task: Task, number: int, unasked: bool) -> None:
        self._context, self._store, self._task, self._number = context, store, task, number
        self._tasks = tasks = context.tasks
        # A restore takes the locks again.
        self._dumper = Dumper(task, tasks.host, context.vacate_deadline, move_locks=not unasked)
        self._helper = UserHelper(task.spec.user, tasks.host)
        self._began_at = time.monotonic()
        self._spans: list[archive.Span] = []
        self._stored: dict[bytes, archive.Stored] = {}
        self.uid, self.asked_at = task.spec.user.uid, time.monotonic()
        self.ready, self.frozen, self.written, self.over = (asyncio.Event() for _ in range(4))
        self.may_freeze = self.may_write = False
        self._precopy: PreCopy | None = None
        self._writer: archive.Writer | None = None
        self.verdict: checkpoints.FinishCheckpoint | None = None
        self.checkpoint: Checkpoint | None = None
        self.failure: SojournError | None = None
        self.operation = task.begin_operation()
        self._file_turn = threading.Lock()  # after an abort, a thread may still be writing

    async def run(self) -> None:
        actions: dict[Do, Callable[[], Awaitable[steps.Event | None]]] = {
            Do.PRECOPY: self._prepare,
            Do.FREEZE: self._freeze,
            Do.WRITE: self._write,
            Do.COMMIT: lambda: self._task.handle.call(keeper.Commit()),
            Do.RESUME: self._resume,
            Do.STORE: lambda: asyncio.to_thread(
                self._file.commit, self._store.path(self._task.id, self._kept.checkpoint)
            ),
            Do.JOURNAL_STOP: lambda: self._task.entry.write(
                TaskRecord.of(lifecycle.step(self._task.state, self._kept)[0])
            ),
            Do.RECORD: self._record,
            Do.REPLICATE: self._replicate,
        }
        phase, instructions = steps.FIRST
        try:
            while phase is not steps.Phase.OVER:
                event = None
                try:
                    if not phase.undecided:
                        self.operation.commit()
                    for action in map(actions.__getitem__, instructions):
                        event = await (self.operation.run(action) if phase.undecided else action())
                except Exception as error:
                    event = await self._fail(error)
                phase, instructions = steps.step(phase, event or steps.PhaseDone())
            for instruction in instructions:
                await actions[instruction]()
        finally:
            self._task.idle.set()
            for reached in (self.ready, self.frozen, self.written, self.over):
                reached.set()

    @property
    def _file(self) -> archive.Writer:
        self._writer = self._writer or archive.Writer(self._store.draft_path())
        return self._writer

    async def _await_word(self, has_come: Callable[[], bool]) -> None:
        while not has_come():
            if self.verdict or time.monotonic() - self.asked_at > PATIENCE_SECONDS:
                raise Aborted(_GIVEN_UP)
            await asyncio.sleep(0.002)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Do something to the checkpoint's file, once what was begun before is done."""

        def in_turn() -> T:
            with self._file_turn:
                return work()

        return await asyncio.to_thread(in_turn)

    async def _prepare(self) -> None:
        task, environment = self._task, self._tasks.environment
        found = await self._dumper.begin()
        if found.obstacles:
            raise Refusal(found.obstacles)
        self._sizes = sizes = await self._dumper.sizes(found)
        await self._helper.start()
        await self._dumper.prepare()
        packer = Packer(task.handle.inside, environment.criu)
        self._copier = FileCopier(packer, self._helper, task.spec.user)
        self._precopy = precopy = PreCopy(task, self._dumper, packer, self._add, environment.config.moves)
        await self._add(packer.before_freeze())
        await self._store_files(found, frozen=False)
        await self._copy_ahead(precopy, sum(sizes))

    async def _freeze(self) -> None:
        assert self._precopy is not None
        self._dumped = await self._precopy.dump()
        self.frozen.set()
        await self._await_word(lambda: self.may_write)

    async def _write(self) -> steps.Decided:
        assert self._precopy is not None
        task, environment, precopy, (found, runtime) = self._task, self._tasks.environment, self._precopy, self._dumped
        taken_at, images = time.time(), patch_file_images.read(task.handle.inside / keeper.IMAGES)
        patch_file_images.patch(
            images, environment.criu, {}, runtime
        )  # what it would refuse at the restore, it refuses now
        needs = await self._store_files(found, frozen=True)
        await self._add(precopy.rest(found, audit=False))
        manifest = archive.Manifest(
            task.spec,
            self._tasks.host,
            taken_at,
            task.state.moves,
            self._context.checks.properties,
            *self._sizes,
            runtime,
            needs,
            found.expected_state(),
            frozenset(found.kernel_features),
            images,
            tuple(self._spans),
            self._stored,
            self._dumper.lazy_pages,
        )
        digest = await self._in_thread(partial(self._file.finish, manifest))
        checkpoint = Checkpoint(self._number, taken_at, self._file.size_bytes, digest, (self._tasks.host,))
        self.written.set()
        await self._await_word(lambda: self.verdict is not None and self.verdict.keep)
        self._kept = lifecycle.CheckpointKept(checkpoint, self.verdict is not None and self.verdict.stop)
        return steps.Decided(self._kept.stop)

    async def _add(self, chunks: Chunks) -> None:
        self._spans.append(await self._append(chunks))

    async def _append(self, chunks: Chunks) -> archive.Span:
        def while_allowed() -> Chunks:
            for chunk in chunks:
                self.operation.check()
                self._context.vacate_deadline.check(self._began_at)
                yield chunk

        return await self._in_thread(partial(self._file.add, while_allowed()))

    async def _copy_ahead(self, precopy: PreCopy, size_bytes: int) -> None:
        """A task is not slowed for a checkpoint. One that is ready before the rest of its job runs on meanwhile."""
        mode = self._tasks.environment.config.moves.mode
        if ahead := (mode is MoveMode.PRE_COPY or (mode is MoveMode.AUTO and size_bytes > measure.SMALL_BYTES)):
            await precopy.rounds(move_estimate.MoveParameters(least_speed=1.0), lambda _: None)
        self.ready.set()
        began = time.monotonic()
        await self._await_word(lambda: self.may_freeze)
        if ahead and time.monotonic() - began > _STALE_SECONDS:
            await precopy.catch_up()

    async def _store_files(self, found: OpenResources, *, frozen: bool) -> tuple[RequiredFile, ...]:
        """All that the task only reads, smallest first: by the time of a restore any of it may have been upgraded."""
        if found.watches.read_watched:  # they are read in the freeze, since a running task would be told
            return ()
        uses = tuple(use for use in found.files if frozen or use.access is Access.READ)
        request = user_helper.StatFiles(uses, frozenset(use.path for use in uses), flush=frozen)
        needs = tuple(
            RequiredFile(use, look, process_label=found.files[use], locked=use.path in found.locked_paths)
            for use, look in zip(uses, await self._helper.call(request), strict=True)
        )
        for need in (need for need in needs if frozen and need.info.error):
            problem = (
                f"{need.process_label} has {display_path(need.file.path)} open, which its user can no longer open."
            )
            raise Refusal([Reason(ReasonCode.FILE_CLOSED, f"{problem} Open it up.")])
        written, room = {use.path for use in found.files if use.access is not Access.READ}, MAX_CARRIED_BYTES
        stored = {}
        for need in sorted(needs, key=lambda need: need.info.size):
            path, one = need.file.path, {need.file.path: need.info}
            if stat.S_ISREG(need.info.mode) and path not in written and (room := room - need.info.size) >= 0:
                span = await self._append(self._copier.pack(one))
                if copy := self._copier.copies(one).get(path):
                    stored[path] = (
                        archive.Stored(span, copy.path, copy.mode) if span[1] > span[0] else self._stored[path]
                    )
        self._stored = stored
        return needs

    async def _record(self) -> None:
        task, earlier = self._task, self._task.state.checkpoints
        if self._kept.stop:  # Its cgroup, which has counted its processor time, is about to go.
            task.status = replace(task.status, cpu_offset_seconds=task.cpu_seconds)
        self.checkpoint = self._kept.checkpoint
        await self._tasks.apply(task, self._kept)
        for old in set(earlier) - set(task.state.checkpoints):
            self._store.discard_everywhere(task.id, old)
        log.info("%s has its checkpoint %d.", task.id, self.checkpoint.number)

    async def _replicate(self) -> None:
        task, checkpoint = self._task, self.checkpoint
        if self._writer:
            await self._in_thread(self._writer.close)
        if checkpoint is None:
            self.failure = self.failure or SojournError(f"The checkpoint of {task.id} was given up.")
        elif other := await self._store.copy_out(task.id, checkpoint, frozenset(self._dumped[1].supplements)):
            self.checkpoint = replace(checkpoint, hosts=(*checkpoint.hosts, other))
            await self._tasks.apply(task, lifecycle.CheckpointReplicated(self.checkpoint))

    async def _resume(self) -> None:
        """From here the task takes every notice, however long the file takes to reach the disk and another host."""
        task = self._task
        if self.operation.ended.is_set():
            return
        self._dumper.close()
        self._helper.close()
        if self._precopy:
            self._precopy.close()
        if not task.state.is_inactive:
            await best_effort(task.handle.resume(), SojournError)
        task.end_operation()

    async def _fail(self, error: Exception) -> steps.Failed:
        task, kind = self._task, ErrorKind.FAILED
        if isinstance(error, Aborted) and error.reason is not ENDED:  # That is no failure to note on the task.
            if error.reason.code == ReasonCode.ABORTED:
                self.failure = SojournError(f"{task.id} was not checkpointed. {error}", ErrorKind.ABORTED)
            return steps.Failed()
        if isinstance(error, Refusal):
            kind, cause = ErrorKind.REFUSED, " ".join(reason.message for reason in error.reasons[:3])
        elif not task.handle.alive:
            cause = "It ended first."
        else:
            cause = f"{explain(error)} (on {self._tasks.host})."
            if not isinstance(error, SojournError | OSError):
                log.exception("The checkpoint of %s met a bug.", task.id)
        self.failure = SojournError(f"{task.id} was not checkpointed. {cause}", kind)
        log.warning("%s", self.failure)
        reason = Reason(ReasonCode.CHECKPOINT_FAILED, f"Its last checkpoint failed. {cause}")
        await self._tasks.apply(task, lifecycle.CheckpointFailed(bounded([reason])))
        return steps.Failed()
