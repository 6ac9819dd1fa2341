"""Writes the checkpoint of one task, on the host that holds it."""

import asyncio
import logging
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from sojourn.background import happens, spawn
from sojourn.errors import ErrorKind, SojournError, TaskElsewhere, explain
from sojourn.model import move_estimate
from sojourn.model.limits import POLL_SECONDS
from sojourn.model.moves import MoveMode
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import Checkpoint
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.checkpoint.file_store import CheckpointStore
from sojourn_migrator.cluster.heartbeat import HeartbeatSender
from sojourn_migrator.dump import measure, patch_file_images
from sojourn_migrator.dump.dumper import Dumper
from sojourn_migrator.dump.file_copies import MAX_CARRIED_BYTES, FileCopier
from sojourn_migrator.dump.precopy import PreCopy
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages import checkpoints, keeper, user_helper
from sojourn_migrator.messages.files import Access
from sojourn_migrator.messages.migration import RequiredFile
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.refusal import Refusal, bounded, shown
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.tasks.manager import ENDED, TaskManager
from sojourn_migrator.tasks.operation import Aborted
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
T = TypeVar("T")
KEPT = 2  # so that a job has a whole set, even if some of its tasks missed the last
_STALE_SECONDS = 0.5
_FAILED = ReasonCode.CHECKPOINT_FAILED
PATIENCE_SECONDS = 10.0  # with whoever asked, while the task waits frozen
_GIVEN_UP = Reason(ReasonCode.INTERRUPTED, "Whoever asked for it gave it up, or fell silent.")


class CheckpointWriters:
    def __init__(self, tasks: TaskManager, vault: CheckpointStore, reporter: HeartbeatSender) -> None:
        self._tasks, self._vault, self._reporter = tasks, vault, reporter
        self.under_way: dict[tuple[str, int], _Saving] = {}

    async def save(self, user: User, ask: checkpoints.SaveCheckpoint) -> bool:
        if not ask.again and (ask.task, ask.token) not in self.under_way:
            await happens(self._tasks.own(ask.task, user).idle, POLL_SECONDS)
            task = self._tasks.own(ask.task, user)
            if not task.idle.is_set():
                raise TaskElsewhere(self._tasks.host)
            if hindrance := task.hindrance:
                raise SojournError(f"{task.id} {hindrance}, so it cannot be checkpointed.", ErrorKind.REFUSED)
            self.under_way[ask.task, ask.token] = _Saving(self._tasks, self._vault, task, ask.number, ask.unasked)
            spawn(self._see_through(ask))
        saving = self._asked(user, ask.task, ask.token)
        saving.may_freeze |= not ask.precopy_only
        saving.may_write |= ask.write
        reached = await happens(
            saving.written if ask.write else saving.ready if ask.precopy_only else saving.frozen, POLL_SECONDS
        )
        if saving.failure:
            raise saving.failure
        return reached

    async def conclude(self, user: User, ask: checkpoints.FinishCheckpoint) -> Checkpoint | None:
        saving = self._asked(user, ask.task, ask.token)
        saving.verdict = saving.verdict or ask
        if not saving.verdict.keep:
            saving.transit.abort(_GIVEN_UP)
        if await happens(saving.over, POLL_SECONDS):
            await self._reporter.flush()
            if saving.failure and ask.keep:
                raise saving.failure
        return saving.checkpoint if saving.over.is_set() else None

    def _asked(self, user: User, task: str, token: int) -> "_Saving":
        if (saving := self.under_way.get((task, token))) is None or not user.may_control(saving.uid):
            problem = f"The migrator on {self._tasks.host} restarted during the checkpoint of {task}."
            raise SojournError(f"{problem} `sojourn show` says whether it was kept.")
        saving.asked_at = time.monotonic()
        return saving

    async def _see_through(self, ask: checkpoints.SaveCheckpoint) -> None:
        await self.under_way[ask.task, ask.token].run()
        await asyncio.sleep(3 * PATIENCE_SECONDS)
        del self.under_way[ask.task, ask.token]


class _Saving:
    def __init__(self, tasks: TaskManager, vault: CheckpointStore, task: Task, number: int, unasked: bool) -> None:
        self._tasks, self._vault, self._task, self._number = tasks, vault, task, number
        # A restore takes the locks again.
        self._freezer = Dumper(task, tasks.host, tasks.yard.curfew, move_locks=not unasked)
        self._deputy = UserHelper(task.spec.user, tasks.host)
        self._began_at = time.monotonic()
        self._spans: list[archive.Span] = []
        self._stored: dict[bytes, archive.Stored] = {}
        self.uid, self.asked_at = task.spec.user.uid, time.monotonic()
        self.ready, self.frozen, self.written, self.over = (asyncio.Event() for _ in range(4))
        self.may_freeze = self.may_write = False
        self._advance: PreCopy | None = None
        self.verdict: checkpoints.FinishCheckpoint | None = None
        self.checkpoint: Checkpoint | None = None
        self.failure: SojournError | None = None
        self.transit = task.begin_operation()
        self._file_turn = threading.Lock()  # after an abort, a thread may still be writing

    async def run(self) -> None:
        task, writer = self._task, None
        try:
            self._writer = writer = archive.Writer(self._vault.draft_path())
            checkpoint = await self.transit.run(self._write)
            self.written.set()
            await self.transit.run(lambda: self._await_word(lambda: self.verdict is not None and self.verdict.keep))
            self.transit.commit()
            await self._keep(checkpoint, self.verdict is not None and self.verdict.stop)
        except Aborted as aborted:
            if aborted.reason.code == ReasonCode.ABORTED:
                self.failure = SojournError(f"{task.id} was not checkpointed. {aborted}", ErrorKind.ABORTED)
            elif aborted.reason is ENDED:
                await self._fail(aborted)
        except Exception as error:
            await self._fail(error)
        finally:
            await self._thaw()
        try:
            if writer:
                await self._in_thread(writer.close)
            if self.checkpoint:
                await self._copy_out(self.checkpoint)
            elif self.failure is None:
                self.failure = SojournError(f"The checkpoint of {task.id} was given up.")
        finally:
            task.idle.set()
            for event in (self.ready, self.frozen, self.written, self.over):
                event.set()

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

    async def _write(self) -> Checkpoint:
        task, yard, writer = self._task, self._tasks.yard, self._writer
        found = await self._freezer.begin()
        if found.obstacles:
            raise Refusal(found.obstacles)
        sizes = await self._freezer.sizes(found)
        await self._deputy.start()
        await self._freezer.prepare()
        packer = Packer(task.pod.inside, yard.criu)
        self._carriage = FileCopier(packer, self._deputy, task.spec.user)
        self._advance = advance = PreCopy(task, self._freezer, packer, self._add, yard.config.moves)
        await self._add(packer.ahead())
        await self._store_files(found, frozen=False)
        await self._copy_ahead(advance, sum(sizes))
        found, baggage = await advance.dump()
        self._features = frozenset(baggage.supplements)
        self.frozen.set()
        await self._await_word(lambda: self.may_write)
        taken_at, images = time.time(), patch_file_images.read(task.pod.inside / keeper.IMAGES)
        patch_file_images.patch(images, yard.criu, {}, baggage)  # what it would refuse at the restore, it refuses now
        needs = await self._store_files(found, frozen=True)
        await self._add(advance.rest(found, audit=False))
        manifest = archive.Manifest(
            task.spec,
            self._tasks.host,
            taken_at,
            task.record.moves,
            host_checks.traits(yard),
            *sizes,
            baggage,
            needs,
            found.expected_state(),
            frozenset(found.kernel_features),
            images,
            tuple(self._spans),
            self._stored,
            self._freezer.lazy_pages,
        )
        digest = await self._in_thread(partial(writer.finish, manifest))
        return Checkpoint(self._number, taken_at, writer.size_bytes, digest, (self._tasks.host,))

    async def _add(self, chunks: Chunks) -> None:
        self._spans.append(await self._append(chunks))

    async def _append(self, chunks: Chunks) -> archive.Span:
        def while_allowed() -> Chunks:
            for chunk in chunks:
                self.transit.check()
                self._tasks.yard.curfew.check(self._began_at)
                yield chunk

        return await self._in_thread(partial(self._writer.add, while_allowed()))

    async def _copy_ahead(self, advance: PreCopy, size_bytes: int) -> None:
        """A task is not slowed for a checkpoint. One that is ready before the rest of its job runs on meanwhile."""
        mode = self._tasks.yard.config.moves.mode
        if ahead := (mode is MoveMode.PRE_COPY or (mode is MoveMode.AUTO and size_bytes > measure.SMALL_BYTES)):
            await advance.rounds(move_estimate.MoveParameters(least_speed=1.0), lambda _: None)
        self.ready.set()
        began = time.monotonic()
        await self._await_word(lambda: self.may_freeze)
        if ahead and time.monotonic() - began > _STALE_SECONDS:
            await advance.catch_up()

    async def _store_files(self, found: OpenResources, *, frozen: bool) -> tuple[RequiredFile, ...]:
        """All that the task only reads, smallest first: by the time of a restore any of it may have been upgraded."""
        if found.watching.heard:  # they are read in the freeze, since a running task would be told
            return ()
        uses = tuple(use for use in found.uses if frozen or use.access is Access.READ)
        ask = user_helper.StatFiles(uses, frozenset(use.path for use in uses), flush=frozen)
        needs = tuple(
            RequiredFile(use, look, holder=found.uses[use], locked=use.path in found.locked)
            for use, look in zip(uses, await self._deputy.call(ask), strict=True)
        )
        for need in (need for need in needs if frozen and need.info.error):
            problem = f"{need.holder} has {shown(need.file.path)} open, which its user can no longer open."
            raise Refusal([Reason(ReasonCode.FILE_CLOSED, f"{problem} Open it up.")])
        written, room = {use.path for use in found.uses if use.access is not Access.READ}, MAX_CARRIED_BYTES
        stored = {}
        for need in sorted(needs, key=lambda need: need.info.size):
            path, one = need.file.path, {need.file.path: need.info}
            if stat.S_ISREG(need.info.mode) and path not in written and (room := room - need.info.size) >= 0:
                span = await self._append(self._carriage.pack(one))
                if copy := self._carriage.copies(one).get(path):
                    stored[path] = (
                        archive.Stored(span, copy.path, copy.mode) if span[1] > span[0] else self._stored[path]
                    )
        self._stored = stored
        return needs

    async def _keep(self, checkpoint: Checkpoint, stop: bool) -> None:
        task = self._task
        await task.pod.call(
            keeper.Commit()
        )  # which fails if the task woke too soon, and so changed what was being read
        if not stop:
            await self._thaw()
        await asyncio.to_thread(self._writer.commit, self._vault.path(task.id, checkpoint))
        every = (*task.record.checkpoints, checkpoint)
        if stop:
            task.status = replace(task.status, cpu_offset_seconds=self._tasks.info(task).cpu_seconds, holds=())
        reasons = tuple(reason for reason in task.record.reasons if reason.code != _FAILED)
        if stop:  # nobody may hear of it, and restore it, while a crash could still wake this copy
            await task.entry.write(replace(task.record, checkpoints=every[-KEPT:], stopped=True))
        await task.amend(checkpoints=every[-KEPT:], stopped=stop or task.record.stopped, reasons=reasons)
        self.checkpoint = checkpoint
        for old in every[:-KEPT]:
            self._vault.discard_everywhere(task.id, old)
        if stop:
            await task.pod.stop()
            await task.pod.unplug()
            await task.pod.clear_files()
        log.info("%s has its checkpoint %d.", task.id, checkpoint.number)

    async def _copy_out(self, checkpoint: Checkpoint) -> None:
        task = self._task
        if other := await self._vault.copy_out(task.id, checkpoint, self._features):
            self.checkpoint = copied = replace(checkpoint, hosts=(*checkpoint.hosts, other))
            await task.amend(checkpoints=tuple(copied if one == checkpoint else one for one in task.record.checkpoints))

    async def _thaw(self) -> None:
        """From here the task takes every notice, however long the file takes to reach the disk and another host."""
        task = self._task
        if self.transit.ended.is_set():
            return
        self._freezer.close()
        self._deputy.close()
        if self._advance:
            self._advance.close()
        if task.pod.alive and not task.record.stopped:
            with suppress(SojournError):
                await task.pod.call(keeper.RollBack(), keeper.CRIU_SECONDS)
        task.end_operation()

    async def _fail(self, error: Exception) -> None:
        task, kind = self._task, ErrorKind.FAILED
        if isinstance(error, Refusal):
            kind, cause = ErrorKind.REFUSED, " ".join(reason.message for reason in error.reasons[:3])
        elif not task.pod.alive:
            cause = "It ended first."
        else:
            cause = f"{explain(error)} (on {self._tasks.host})."
            if not isinstance(error, SojournError | OSError):
                log.exception("The checkpoint of %s met a bug.", task.id)
        self.failure = SojournError(f"{task.id} was not checkpointed. {cause}", kind)
        log.warning("%s", self.failure)
        await task.amend(reasons=bounded([Reason(_FAILED, f"Its last checkpoint failed. {cause}")]))
