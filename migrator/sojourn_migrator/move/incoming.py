"""The destination of a move: carries out `sojourn.protocol.destination`, from the reservation to the resume."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict, contact, destination
from sojourn.protocol.destination import Do, Phase
from sojourn.rpc.zmq_transport import Origin
from sojourn_migrator import failpoints
from sojourn_migrator.criu.rpc import LOG_FILE, SHRINK_ABOVE_BYTES
from sojourn_migrator.home import control, lock_checks, served_files
from sojourn_migrator.host.admission import Admission
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.run_figures import RunFigures
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.preflight.file_checks import DestinationFiles
from sojourn_migrator.refusal import REMEDY_END, Refusal, bounded
from sojourn_migrator.storage.journal import Journal, JournalEntry
from sojourn_migrator.stream.checksum_sink import ChecksumSink
from sojourn_migrator.stream.tcp_connection import StreamReceiver
from sojourn_migrator.stream.unpacker import Unpacker
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks import gpus
from sojourn_migrator.tasks.handle import new_pod_name
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
MAX_INCOMING_MOVES = 16
SOURCE_SILENCE_SECONDS = 20.0  # An undecided move is given up once its source has been silent for this long.
_INQUIRY_SECONDS = 2.0
_DISCARD_SECONDS = 2.0  # For how long the report of a failure waits for the copy's removal.


class IncomingMoveRecord(Record, frozen=True):
    """An incoming move's entry in the journal."""

    move: str
    source: str
    pod: str | None  # This is None if the move is only a check.
    state: destination.State


def _supersedes(new: migration.Offer, old: migration.Offer) -> bool:
    """Return whether a new offer of the same task shows that the old offer was given up."""
    are_rivals = new.is_restore and old.epoch == new.epoch  # The balancer decides between two restores of one epoch.
    return old.spec.task == new.spec.task and old.epoch <= new.epoch and not are_rivals


@dataclass
class IncomingMoves:
    """The table of the moves that have this host as their destination. It handles their sources' requests."""

    context: MoveContext
    admission: Admission
    journal: Journal[IncomingMoveRecord]
    under_way: dict[str, "IncomingMove"] = field(default_factory=dict)

    def recover(self, by_pod: dict[str, Task]) -> set[str]:
        """Continue the moves in the journal, and return the pods that those moves will keep or discard."""
        records = self.journal.recover()
        for entry, record in records:
            move = IncomingMove(self, entry, record, by_pod.get(record.pod or ""))
            spawn(move.feed(destination.Restarted()))
            spawn(move.watch_source())
        return {record.pod for _, record in records if record.pod}

    def is_active(self, origin: Origin, move_id: str) -> bool:
        move = self._move_from(origin, move_id)
        return move is not None and (move.state.undecided or move.is_failing)

    async def offer(self, origin: Origin, request: migration.Offer) -> migration.Reasons:
        """Return the reasons against a move. If there are none, reserve room for the task and build its pod."""
        tasks, checks = self.context.tasks, self.context.checks
        cpu_problem = await checks.cpu_incompatibility(request)
        if request.move in self.under_way:
            raise SojournError("That move has been offered before.")
        active = [move for move in self.under_way.values() if move.state.undecided]
        for move in active:
            if move.offer and _supersedes(request, move.offer):
                await move.feed(destination.Failed((Reason(ReasonCode.INTERRUPTED, "A newer move took its place."),)))
        offers = [move.offer for move in active if move.offer and move.state.undecided]
        reserved = sum(one.memory_bytes for one in offers), sum(one.disk_bytes for one in offers)
        reasons = [*self.admission.refusals(request.spec), *checks.refusals(request, *reserved, cpu_problem)]
        if tasks.has_copy(request.spec.task):
            reasons.append(Reason(ReasonCode.BUSY, f"{tasks.host} is still settling its last move. Try again soon."))
        if len(offers) >= MAX_INCOMING_MOVES:
            problem = f"{MAX_INCOMING_MOVES} tasks are arriving at {tasks.host} already."
            return (Reason(ReasonCode.BUSY, f"{problem} Try again soon."),)
        if not reasons or request.check_only:
            record = IncomingMoveRecord(request.move, origin.member.host, None, destination.begin(request.epoch)[0])
            reasons += await IncomingMove(self, self.journal.entry(request.move), record, None).prepare(request)
        return bounded(reasons)

    async def is_traceable(self, _: Origin, request: migration.IsMoveTraceable) -> bool:
        heartbeat = self.context.heartbeat
        return contact.are_together(request.contact, heartbeat.contact) or await heartbeat.deliver()

    async def compare_files(self, origin: Origin, request: migration.CompareFiles) -> migration.FileComparison:
        return await self._receiving(origin, request.move).compare_files(request)

    async def find_view(self, _: Origin, request: migration.FindView) -> FileView:
        denial = partial(self.admission.access.refusal, request.spec.user)
        if (view := await self.context.homes.view_for(request.spec, denial, (0, 0))) is None:
            raise SojournError("The task has no home.")
        return view

    async def find_probes(self, origin: Origin, request: migration.FindProbes) -> tuple[bool, ...]:
        return await self._receiving(origin, request.move).files.find_probes(request)

    async def keeps_own_device(self, origin: Origin, request: migration.KeepsOwnDevice) -> bool:
        return await self._receiving(origin, request.move).keeps_own_device()

    async def expect_shared_memory(self, origin: Origin, request: migration.ExpectSharedMemory) -> None:
        await self._receiving(origin, request.move).expect_shared_memory(request.names)

    def admit_stream(self, move: str, connection: socket.socket, proof: bytes) -> bool:
        return move in self.under_way and self.under_way[move].admit_stream(connection, proof)

    async def restore(self, origin: Origin, request: migration.RestoreCopy) -> migration.Reasons:
        return await self._receiving(origin, request.move).restore(request)

    async def go(self, origin: Origin, request: migration.Go) -> migration.GoReply:
        if (move := self._move_from(origin, request.move)) is None:
            # The verdict must not be NEVER_RAN. The copy may have run before this host was forgotten, or wiped.
            reason = Reason(ReasonCode.IN_DOUBT, f"{self.context.tasks.host} has no record of the move.")
            return migration.GoReply(Verdict.UNDECIDED, (reason,), is_unknown=True)
        return await move.go(request.epoch)

    async def close(self, origin: Origin, request: migration.CloseMove) -> None:
        if move := self._move_from(origin, request.move):
            await move.feed(destination.SourceFinished())

    def _move_from(self, origin: Origin, move_id: str) -> "IncomingMove | None":
        move = self.under_way.get(move_id)
        return move if move and move.source == origin.member.host else None

    def _receiving(self, origin: Origin, move_id: str) -> "IncomingMove":
        if (move := self._move_from(origin, move_id)) is None or move.state.phase is not Phase.RECEIVING:
            raise SojournError(f"The migrator on {self.context.tasks.host} gave the move up.", ErrorKind.UNANSWERED)
        return move


class IncomingMove:
    """One move on its destination. It enters itself in `moves.under_way`, and stays until it is forgotten."""

    def __init__(
        self,
        moves: IncomingMoves,
        entry: JournalEntry[IncomingMoveRecord],
        record: IncomingMoveRecord,
        task: Task | None,
    ) -> None:
        self._moves, self._entry, self._task, self._move = moves, entry, task, record.move
        self._tasks, self.source, self.state = moves.context.tasks, record.source, record.state
        self.offer: migration.Offer | None = None
        self.step_lock = asyncio.Lock()  # This is held for one step and all its instructions.
        self._helper: UserHelper | None = None
        self._receiver: StreamReceiver | None = None
        self._receiving: asyncio.Task[None] | None = None
        self._resumed_at: float | None = None
        self._failing: asyncio.Task[None] | None = None
        self._reached_servers: set[str] = set()
        self._locks_at_home: tuple[keeper.FileLock, ...] = ()
        moves.under_way[record.move] = self

    @property
    def is_failing(self) -> bool:
        """Whether the source is about to be told why its request has failed."""
        return self._failing is not None and not self._failing.done()

    async def _fail(self, event: destination.Event) -> None:
        """Give the move up. A slow removal of the copy neither hides the cause nor keeps the task frozen."""
        self._failing = asyncio.create_task(self.feed(event))
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._failing), _DISCARD_SECONDS)

    async def prepare(self, offer: migration.Offer) -> migration.Reasons:
        """Start the user helper, build the pod unless the offer is only a check, and expect the page stream."""
        host, user, self.offer = self._tasks.host, offer.spec.user, offer
        self._helper = UserHelper(user, host)
        spawn(self.watch_source())
        denial = spawn(self._moves.admission.access.refusal(user))
        marks = lifecycle.marks_of(offer.undo_mark, offer.checkpoints)
        self._view = await self._moves.context.homes.view_for(offer.spec, lambda: denial, marks)
        self.files = DestinationFiles(self._helper, host, offer.spec, self._view)
        if refusal := await denial:  # This precedes anything done as the user.
            await self.feed(destination.SourceFinished())
            return (refusal,)
        try:
            async with self.step_lock:
                if not self.state.undecided:
                    raise SojournError("The move was given up.")
                await self._helper.start()
                if not offer.check_only:
                    await self._build_pod(offer)
                sink = None if offer.check_only else ChecksumSink(self._unpacker)
                self._receiver = StreamReceiver(offer.stream_key, sink)
        except (SojournError, OSError) as error:
            await self._fail(destination.SourceFinished())  # The source cannot get past an offer that has failed.
            raise SojournError(f"{host} could not prepare for the task: {explain(error)}.") from None
        return ()

    async def _build_pod(self, offer: migration.Offer) -> None:
        state = lifecycle.State(offer.spec, new_pod_name(offer.spec.task), self.state.epoch, rewind=offer.rewind)
        state = replace(state, undo_mark=offer.undo_mark, lost_cpu_seconds=offer.lost_cpu_seconds)
        state = replace(state, figures=offer.figures or RunFigures())
        self._task = await self._tasks.reserve(replace(state, moves=offer.moves + 1, checkpoints=offer.checkpoints))
        handle, environment = self._task.handle, self._tasks.environment
        await failpoints.reach("reserved")
        await self._journal()
        if offer.is_restore:
            await control.end_given_up_sessions(offer.spec, self.state.epoch)
        if offer.names:
            environment.hosts_files.update(offer.names)
        blocked = gpus.blocked_devices(self._moves.admission.gpu_count, ())
        await handle.build(offer.spec, first=False, blocked_devices=blocked, own_image=offer.own_image, view=self._view)
        self._moves.context.homes.watch(self._task)
        await handle.call(keeper.PrepareRestore(), 40.0)
        await handle.features()  # The answer is cached, which saves a request during the freeze.
        await failpoints.reach("built")
        max_bytes = max(offer.memory_bytes, self._moves.context.checks.spare_memory_bytes())
        self._unpacker = Unpacker(handle.inner_folder, environment.criu, max_bytes)
        if not offer.lazy_pages:
            await asyncio.to_thread(self._unpacker.pages.reserve, offer.memory_bytes)

    async def compare_files(self, request: migration.CompareFiles) -> migration.FileComparison:
        """Compare the task's files with this host's. The servers of any served files must answer."""
        assert self.offer is not None
        view, comparison = self._view, await self.files.compare(request)
        if view is None:
            return comparison
        for server in view.servers:
            served = tuple(one for one in request.files if view.server_of(one.file.path) == server)
            try:
                comparison += await self._compare_served(view, server, replace(request, files=served))
            except (Refusal, SojournError) as error:
                if isinstance(error, SojournError) and not error.is_unanswered:
                    raise
                comparison += migration.FileComparison((served_files.silent_server(view, server),), frozenset())
        return comparison

    async def _compare_served(
        self, view: FileView, server: str, request: migration.CompareFiles
    ) -> migration.FileComparison:
        assert self.offer is not None
        assert self._helper is not None
        homes, spec = self._moves.context.homes, self.offer.spec
        if request.frozen and server in self._reached_servers:
            await homes.drop_servers_caches(view, server)
        if request.files and self._task:  # This also connects the pod's client before the freeze.
            await served_files.reach(self._task.handle.folder, view, server)
            self._reached_servers.add(server)
        if request.since is None or not request.files:
            return migration.FileComparison((), frozenset())
        request = replace(request, kernel_features=frozenset(), host_writes=())
        if server == view.host:
            return await DestinationFiles(self._helper, server, spec, view.direct).compare(request)
        return await homes.compare_at_home(spec, self.state.epoch, request)

    async def keeps_own_device(self) -> bool:
        return self._task is not None and await self._task.handle.call(keeper.HasKeptOwnDevice())

    async def expect_shared_memory(self, names: dict[int, bytes]) -> None:
        if self._task is None or self._receiving is None:
            raise SojournError("No page stream has begun.")
        handle, store = self._task.handle, self._unpacker.store
        for inode, number in (await handle.call(keeper.CreateSharedMemory(names))).items():
            with syscalls.borrowed_fd(handle.keeper_pid, number) as fd:
                store.add_shared_object(inode, fd, handle.cgroup)

    def admit_stream(self, connection: socket.socket, proof: bytes) -> bool:
        if self._receiver is None or not self._receiver.accept(connection, proof):
            return False
        self._receiving = spawn(asyncio.to_thread(self._receiver.run))
        return True

    async def restore(self, request: migration.RestoreCopy) -> migration.Reasons:
        await self.feed(destination.RestoreAsked())
        try:
            reasons = await self._restore(request)
        except (SojournError, OSError) as error:
            reasons = (self._failure(error),)
        await (self._fail(destination.Failed(reasons)) if reasons else self.feed(destination.Restored()))
        if self.state.phase is Phase.READY:
            return ()
        return self.state.reasons or reasons or (self._failure(SojournError("The copy was discarded.")),)

    async def _restore(self, request: migration.RestoreCopy) -> migration.Reasons:
        if self._task is None or self._receiver is None or not self._receiver.complete:
            raise SojournError("The page stream is not complete.")
        handle, checksums, image_bytes = self._task.handle, self._unpacker.pages.checksums, self._unpacker.image_bytes
        needs = features.needed_by(request.runtime.supplements)
        if missing := features.check_host(needs, await handle.features(), self._tasks.host):
            return tuple(missing)
        await asyncio.to_thread(checksums.check)
        if self._view and not self._view.servers:
            self._locks_at_home = request.runtime.locks
            await lock_checks.downgrade_wal_guards(self._task.spec, self._locks_at_home)
        await handle.call(keeper.RestoreTask(request.runtime, image_bytes), keeper.CRIU_SECONDS)

        async def check_images() -> None:
            if image_bytes <= SHRINK_ABOVE_BYTES:  # CRIU frees larger images while it reads them.
                await asyncio.to_thread(checksums.check, missing_ok=True)  # A plain process's clock image is removed.

        inspecting = asyncio.to_thread(
            open_files.inspect, handle.cgroup.processes(), self._task.spec, POD, is_copy=True
        )
        _, restored = await asyncio.gather(check_images(), inspecting)
        if misplaced := request.expected.parents.items() - restored.parents.items():
            problem = f"Its process {min(misplaced)[0]} is in a session in which CRIU cannot give it its parent back."
            return (Reason(ReasonCode.FAMILY, f"{problem} {REMEDY_END}"),)
        criu_log = bytes(handle.folder / keeper.IMAGES / LOG_FILE)
        return await self.files.verify(restored, request.expected.kernel_files, criu_log)

    async def go(self, epoch: int) -> migration.GoReply:
        await self.feed(destination.Go(epoch))
        async with self.step_lock:  # A verdict is given only once it is on disk.
            running = None if self._resumed_at is None else time.monotonic() - self._resumed_at
            return migration.GoReply(self.state.verdict, self.state.reasons, running)

    async def feed(self, event: destination.Event | None) -> None:
        """Give the state machine an event, and carry out its instructions and those of any event that they cause."""
        async with self.step_lock:
            while event is not None:
                self.state, instructions = destination.step(self.state, event)
                event = None
                for instruction in instructions:
                    match instruction:
                        case Do.JOURNAL:
                            await self._journal()
                        case Do.RESUME:
                            event = await self._resume()
                        case Do.DISCARD:
                            await self._discard()
                        case Do.FORGET:
                            await self._forget()
                        case Do.RESTORE:
                            pass  # `restore` does this without the lock, so that the move can end meanwhile.

    async def watch_source(self) -> None:
        """Poll the source, and end the move if the source has finished with it or stays silent."""
        transport, heard_at = self._moves.context.transport, time.monotonic()
        request = migration.IsMoveActive(self._move, to_source=True)
        while True:
            await asyncio.sleep(_INQUIRY_SECONDS)
            if self.state.phase is Phase.FORGOTTEN:
                return
            try:
                if not await transport.ask_migrator(self.source, request, _INQUIRY_SECONDS):
                    await self.feed(destination.SourceFinished())
                heard_at = time.monotonic()
            except SojournError:
                if time.monotonic() - heard_at > SOURCE_SILENCE_SECONDS:
                    message = f"{self._tasks.host} heard nothing of {self.source} for {SOURCE_SILENCE_SECONDS:g} s."
                    await self.feed(destination.Failed((Reason(ReasonCode.INTERRUPTED, message),)))

    async def _journal(self) -> None:
        if self._task:  # A move that is only a check is not journalled.
            await self._entry.write(IncomingMoveRecord(self._move, self.source, self._task.handle.name, self.state))

    async def _resume(self) -> destination.Event | None:
        if self._task is None:
            return destination.Resumed()  # The task was admitted before the restart, and has left since.
        await failpoints.reach("accepted")
        try:
            if problem := await self._task.handle.call(keeper.Resume()):
                kind = ErrorKind.FAILED
                with suppress(SojournError):
                    kind = ErrorKind(await self._task.handle.call(keeper.GetResumeErrorKind()))
                return destination.ResumeFailed(bounded([self._failure(SojournError(problem, kind))]))
            self._resumed_at = time.monotonic()
        except SojournError as error:
            if self._task.handle.has_keeper:
                log.warning("Waiting to resume %s. %s", self._task.id, error)
                return None  # The source will send *go* again.
        await failpoints.reach("resumed")
        await self._tasks.admit(self._task)
        log.info("%s has arrived from %s.", self._task.id, self.source)
        self._close_transfer()
        return destination.Resumed()

    async def _discard(self) -> None:
        self._close_transfer()
        if self._receiving:
            await asyncio.wait(
                [self._receiving]
            )  # Otherwise the receiver could write into a pod that is being removed.
        if self._task:
            await failpoints.reach("discarding")
            await self._tasks.discard(self._task)
            await lock_checks.downgrade_wal_guards(self._task.spec, self._locks_at_home, undo=True)

    async def _forget(self) -> None:
        if self._task and self._task.state.is_admitted and self._task.handle.has_keeper:
            await self._tasks.refresh(self._task, keeper.RetakeLocks())
        self._close_transfer()
        await self._entry.drop()
        del self._moves.under_way[self._move]

    def _close_transfer(self) -> None:
        if self._helper:
            self._helper.close()
        if self._receiver:
            self._receiver.close()
            self._receiver = None

    def _failure(self, error: Exception) -> Reason:
        text = explain(error)
        if not (isinstance(error, SojournError) and error.kind is ErrorKind.CRIU) or self._task is None:
            return Reason(ReasonCode.FAILED, f"{text} (on {self._tasks.host}).")
        path = self._task.handle.save_criu_log(self._task.spec.user.uid)
        return Reason(ReasonCode.CRIU, f"{text}. Its log is {path} on {self._tasks.host}.")
