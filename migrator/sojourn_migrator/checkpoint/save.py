"""Writes the checkpoint of one task, on the host that has the task. It carries out `lifecycle.checkpoint`."""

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
from sojourn_migrator.checkpoint.replicas import Replicas
from sojourn_migrator.checkpoint.writer import Writer
from sojourn_migrator.dump import patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.file_copies import MAX_FILE_COPY_BYTES, FileCopier
from sojourn_migrator.dump.precopy import PreCopy
from sojourn_migrator.home import served_files
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.lifecycle import checkpoint as steps
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.checkpoint import Do
from sojourn_migrator.messages import keeper, user_helper
from sojourn_migrator.messages.checkpoints import FinishCheckpoint, SaveCheckpoint
from sojourn_migrator.messages.files import Access, Sharing
from sojourn_migrator.messages.migration import RequiredFile
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.preflight import changed_files
from sojourn_migrator.refusal import Refusal, bounded, display_path
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.tasks.manager import ENDED
from sojourn_migrator.tasks.operation import Aborted
from sojourn_migrator.tasks.record import TaskRecord
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
_CATCH_UP_SECONDS = 0.5  # A task that has waited this long for the rest of its job gets another pre-copy round.
COORDINATOR_SILENCE_SECONDS = 10.0  # A frozen task waits this long for a silent coordinator.
_GIVEN_UP = Reason(ReasonCode.INTERRUPTED, "The migrator that coordinates it gave it up, or fell silent.")


class CheckpointWriters:
    """The table of this host's checkpoints that are under way. It handles the requests of their coordinators."""

    def __init__(self, context: MoveContext, store: CheckpointStore, replicas: Replicas) -> None:
        self._context, self._tasks, self._store, self._replicas = context, context.tasks, store, replicas
        self.under_way: dict[tuple[str, int], CheckpointWriter] = {}

    async def save(self, user: User, request: SaveCheckpoint) -> bool:
        """Begin a checkpoint or let it take its next step, and return whether that step is complete."""
        if not request.is_repeat and (key := (request.task, request.token)) not in self.under_way:
            task = await self._tasks.idle_task_for(request.task, user)
            if hindrance := task.hindrance:
                raise SojournError(f"{task.id} {hindrance}, so it cannot be checkpointed.", ErrorKind.REFUSED)
            self.under_way[key] = CheckpointWriter(self._context, self._store, self._replicas, task, request)
            spawn(self._run(key))
        writer = self._poll(user, request.task, request.token)
        writer.may_freeze |= not request.precopy_only
        writer.may_write |= request.write
        step_done = writer.written if request.write else writer.precopied if request.precopy_only else writer.frozen
        reached = await wait_event(step_done, POLL_SECONDS)
        if writer.failure:
            raise writer.failure
        return reached

    async def finish(self, user: User, request: FinishCheckpoint) -> Checkpoint | None:
        """Keep or abandon a checkpoint as the coordinator has decided, and return it once it is complete."""
        writer = self._poll(user, request.task, request.token)
        writer.decision = writer.decision or request
        if not writer.decision.keep:
            writer.operation.abort(_GIVEN_UP)
        if await wait_event(writer.over, POLL_SECONDS):
            await self._context.heartbeat.flush()
            if writer.failure and request.keep:
                raise writer.failure
        return writer.checkpoint if writer.over.is_set() else None

    def _poll(self, user: User, task: str, token: int) -> "CheckpointWriter":
        """Return the writer that a request is for, and note that its coordinator is still there."""
        if (writer := self.under_way.get((task, token))) is None or not user.may_control(writer.uid):
            problem = f"The migrator on {self._tasks.host} restarted during the checkpoint of {task}."
            raise SojournError(f"{problem} `sojourn show` says whether it was kept.")
        writer.polled_at = time.monotonic()
        return writer

    async def _run(self, key: tuple[str, int]) -> None:
        await self.under_way[key].run()
        await asyncio.sleep(3 * COORDINATOR_SILENCE_SECONDS)  # The coordinator may still ask for the outcome.
        del self.under_way[key]


class CheckpointWriter:
    """Writes one checkpoint of one task, and waits for the coordinator between the steps."""

    def __init__(
        self, context: MoveContext, store: CheckpointStore, replicas: Replicas, task: Task, request: SaveCheckpoint
    ) -> None:
        self._context, self._store, self._replicas, self._task = context, store, replicas, task
        self._number, self._mark = request.number, request.mark
        self._tasks = tasks = context.tasks
        # A restore takes the task's locks again, but only the task's user may accept that they lapse until then.
        self._dumper = Dumper(task, tasks.host, context.vacate_deadline, move_locks=not request.involuntary)
        self._dumper.keeps_own_device = True  # A restore insists on that number if a process is walking the image.
        self._helper = UserHelper(task.spec.user, tasks.host)
        self._began_at = time.monotonic()
        self._spans: list[archive.Span] = []
        self._stored: dict[bytes, archive.StoredFile] = {}
        self.uid, self.polled_at = task.spec.user.uid, time.monotonic()
        self.precopied, self.frozen, self.written, self.over = (asyncio.Event() for _ in range(4))
        self.may_freeze = self.may_write = False
        self._precopy: PreCopy | None = None
        self._writer: Writer | None = None
        self.decision: FinishCheckpoint | None = None
        self.checkpoint: Checkpoint | None = None
        self.failure: SojournError | None = None
        self.operation = task.begin_operation()
        self._file_lock = threading.Lock()  # After an abort, a thread may still be writing.

    async def run(self) -> None:
        task, store = self._task, self._store
        actions: dict[Do, Callable[[], Awaitable[steps.Event | None]]] = {
            Do.PRECOPY: self._prepare,
            Do.FREEZE: self._freeze,
            Do.WRITE: self._write,
            Do.COMMIT: lambda: task.handle.call(keeper.Commit()),
            Do.RESUME: self._resume,
            Do.STORE: lambda: asyncio.to_thread(self._file.commit, store.path(task.id, self._kept.checkpoint)),
            Do.JOURNAL_STOP: self._journal_stop,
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
            task.idle.set()
            for reached in (self.precopied, self.frozen, self.written, self.over):
                reached.set()

    @property
    def _file(self) -> Writer:
        self._writer = self._writer or Writer(self._store.draft_path(), self._store.checker)
        return self._writer

    async def _await_coordinator(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds. Abort if the coordinator decides otherwise, or falls silent."""
        while not condition():
            if self.decision or time.monotonic() - self.polled_at > COORDINATOR_SILENCE_SECONDS:
                raise Aborted(_GIVEN_UP)
            await asyncio.sleep(0.002)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Work on the checkpoint's file in a thread, once any earlier work on it is done."""

        def locked() -> T:
            with self._file_lock:
                return work()

        return await asyncio.to_thread(locked)

    async def _prepare(self) -> None:
        task, environment = self._task, self._tasks.environment
        resources = await self._dumper.begin()
        if resources.obstacles:
            raise Refusal(resources.obstacles)
        self._sizes = sizes = await self._dumper.sizes(resources)
        await self._build_on_last()
        await self._dumper.start_helper(self._helper)
        await self._dumper.prepare()
        packer = Packer(task.handle.inner_folder, environment.criu)
        self._copier = FileCopier(packer, self._helper, task.spec.user)
        self._precopy = precopy = PreCopy(task, self._dumper, packer, self._add, environment.config.moves)
        await self._add(packer.before_freeze())
        await precopy.send_own_folders()
        await self._store_files(resources, frozen=False)
        await self._run_precopy(precopy, sum(sizes))

    async def _build_on_last(self) -> None:
        """Share pages with the task's latest checkpoint of which this host has a copy."""
        task, store = self._task, self._store
        for last in [one for one in task.state.checkpoints if store.path(task.id, one).exists()][-1:]:
            await self._in_thread(partial(self._file.build_on, store.path(task.id, last), last.digest, store.host))
            if self._file.damage:
                spawn(store.report_damage(task.id, last.digest, self._file.damage))

    async def _set_mark(self) -> None:
        """Have the task's changes so far written to disk, and those from now on logged under the checkpoint's mark."""
        task = self._task
        if not (task.spec.undo and (view := task.handle.view)):
            await self._dumper.sync_home()
            return
        if self._mark <= task.state.undo_mark:
            raise SojournError("A host that does not know of undo logs, or of its last checkpoint, has asked for it.")
        await self._tasks.apply(task, lifecycle.MarkSet(self._mark))
        await served_files.use_marks(task.handle.folder, view, task.state.marks)

    async def _freeze(self) -> None:
        assert self._precopy is not None
        self._dumped = await self._precopy.dump()
        self.frozen.set()
        await self._await_coordinator(lambda: self.may_write)

    async def _write(self) -> steps.Decided:
        assert self._precopy is not None
        task, precopy, (resources, runtime) = self._task, self._precopy, self._dumped
        taken_at, images = time.time(), patch_file_images.read(task.handle.inner_folder / keeper.IMAGES)
        # The result is not needed. This refuses now whatever the patching would refuse at the restore.
        patch_file_images.patch(images, self._tasks.environment.criu, {}, runtime, task.spec)
        files = await self._store_files(resources, frozen=True)
        if task.spec.undo and (view := task.handle.view):
            files = await changed_files.with_listings(self._helper, view, files, resources)
        await self._set_mark()
        await self._add(precopy.remaining_chunks(resources, audit=False))
        manifest = archive.Manifest(
            task.spec,
            self._tasks.host,
            taken_at,
            task.state.moves,
            self._context.checks.properties,
            *self._sizes,
            runtime,
            files,
            resources.expected_state(),
            frozenset(resources.kernel_features),
            images,
            tuple(self._spans),
            self._stored,
            self._dumper.lazy_pages,
            self._dumper.own_image(),
        )
        digest = await self._in_thread(partial(self._file.finish, manifest))
        checkpoint = Checkpoint(self._number, taken_at, self._file.size_bytes, digest, (self._tasks.host,))
        checkpoint = replace(checkpoint, new_bytes=self._file.new_bytes, mark=self._mark if task.spec.undo else 0)
        self.written.set()
        await self._await_coordinator(lambda: self.decision is not None and self.decision.keep)
        self._kept = lifecycle.CheckpointKept(checkpoint, bool(self.decision and self.decision.stop), runtime.figures)
        return steps.Decided(self._kept.stop)

    async def _add(self, chunks: Chunks) -> None:
        self._spans.append(await self._append(chunks))

    async def _append(self, chunks: Chunks, file_key: bytes | None = None) -> archive.Span:
        def while_allowed() -> Chunks:
            for chunk in chunks:
                self.operation.check()
                self._context.vacate_deadline.check(self._began_at)
                yield chunk

        return await self._in_thread(partial(self._file.add, while_allowed(), file_key))

    async def _run_precopy(self, precopy: PreCopy, size_bytes: int) -> None:
        """Pre-copy the task without throttling it, and then let it run on until the rest of its job is ready too."""
        mode = self._tasks.environment.config.moves.mode
        if in_rounds := (
            mode is MoveMode.PRE_COPY or (mode is MoveMode.AUTO and size_bytes > move_estimate.SMALL_BYTES)
        ):
            await precopy.run_rounds(move_estimate.MoveParameters(least_speed=1.0), lambda _: None)
        self.precopied.set()
        began = time.monotonic()
        await self._await_coordinator(lambda: self.may_freeze)
        if in_rounds and time.monotonic() - began > _CATCH_UP_SECONDS:
            await precopy.catch_up()

    async def _store_files(self, resources: OpenResources, *, frozen: bool) -> tuple[RequiredFile, ...]:
        """Store the files that the task only reads, and return a description of the files that were examined.

        Any of them may have been upgraded by the time of a restore. The smallest come first, as far as there is room.
        """
        if resources.watches.read_watched:  # A running task would notice the reading, so it is left for the freeze.
            return ()
        files = tuple(file for file in resources.files if frozen or file.access is Access.READ)
        # The undo log takes a served file back, so there is no need to read all of one that the task writes.
        view = self._task.handle.view if self._task.spec.undo else None
        logged = {file.path for file in files if file.access is Access.WRITE and view and view.serves(file.path)}
        digests = frozenset(file.path for file in files) - logged
        request = user_helper.StatFiles(files, digests, flush=frozen, sampled_sizes=dict.fromkeys(logged))
        required = tuple(
            RequiredFile(
                file, info, self._sharing(file.path), resources.files[file], file.path in resources.locked_paths
            )
            for file, info in zip(files, await self._helper.call(request), strict=True)
        )
        for one in (one for one in required if frozen and one.info.error):
            problem = f"{one.process_label} has {display_path(one.file.path)} open, which its user can no longer open."
            raise Refusal([Reason(ReasonCode.FILE_CLOSED, f"{problem} Allow access.")])
        written, room = {file.path for file in resources.files if file.access is not Access.READ}, MAX_FILE_COPY_BYTES
        stored = {}
        for one in sorted(required, key=lambda one: one.info.size):
            path, info = one.file.path, one.info
            if stat.S_ISREG(info.mode) and path not in written and (room := room - info.size) >= 0:
                span = await self._append(self._copier.pack({path: info}), archive.stored_key(path))
                if copy := self._copier.copies({path: info}).get(path):
                    is_new = span[1] > span[0]  # An unchanged file was stored before the freeze.
                    stored[path] = archive.StoredFile(span, copy.path, copy.mode) if is_new else self._stored[path]
        self._stored = stored
        return required

    def _sharing(self, path: bytes) -> Sharing:
        """Return SHARED for a path that names the home's file, which other hosts can share or mount."""
        return Sharing.SHARED if (view := self._task.handle.view) and view.sees_homes(path) else Sharing.UNTESTED

    async def _journal_stop(self) -> None:
        """Journal the stop, and do so again if another event has written the running task over it meanwhile."""
        task, state = self._task, None
        while state is not task.state:
            state = task.state
            await task.entry.write(TaskRecord.of(lifecycle.step(state, self._kept)[0]))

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
        elif len(self._context.transport.members.hosts()) > 1:
            try:
                self.checkpoint = checkpoint.with_hosts([await self._replicas.replicate(task.id, checkpoint)])
            except SojournError as error:
                problem = f"Its last checkpoint has no second copy, and would be lost with {self._tasks.host}. {error}"
                (reason,) = bounded([Reason(ReasonCode.CHECKPOINT_OVERDUE, problem)])
                await self._tasks.apply(task, lifecycle.ReplicationFailed(reason))
            else:
                await self._tasks.apply(task, lifecycle.CheckpointReplicated(self.checkpoint))

    async def _resume(self) -> None:
        """End the operation, so that the task accepts all signals while its file is being synced and replicated."""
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
        if isinstance(error, Aborted) and error.reason is not ENDED:  # An abort is not noted on the task.
            if error.reason.code == ReasonCode.ABORTED:
                self.failure = SojournError(f"{task.id} was not checkpointed. {error}", ErrorKind.ABORTED)
            return steps.Failed()
        if isinstance(error, Refusal):
            kind, cause = ErrorKind.REFUSED, " ".join(reason.message for reason in error.reasons[:3])
        elif not task.handle.has_keeper:
            cause = "It ended before the checkpoint was complete."
        else:
            cause = f"{explain(error)} (on {self._tasks.host})."
            if not isinstance(error, SojournError | OSError):
                log.exception("The checkpoint of %s met a bug.", task.id)
        self.failure = SojournError(f"{task.id} was not checkpointed. {cause}", kind)
        log.warning("%s", self.failure)
        reason = Reason(ReasonCode.CHECKPOINT_FAILED, f"Its last checkpoint failed. {cause}")
        await self._tasks.apply(task, lifecycle.CheckpointFailed(bounded([reason])))
        return steps.Failed()
