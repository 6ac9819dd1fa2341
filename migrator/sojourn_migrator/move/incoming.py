"""The destination's shell around `sojourn.protocol.destination`: reserve, receive, restore, and take the baton."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict, destination
from sojourn.protocol.destination import Do, Phase
from sojourn.rpc.zmq_transport import Origin
from sojourn_migrator import failpoints
from sojourn_migrator.criu.rpc import LOG_FILE, SHRINK_ABOVE_BYTES
from sojourn_migrator.host.admission import Admission
from sojourn_migrator.inspection import open_files
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.preflight.file_checks import DestinationFiles
from sojourn_migrator.refusal import bounded
from sojourn_migrator.storage.journal import Journal, JournalEntry
from sojourn_migrator.stream.checksum_sink import ChecksumSink
from sojourn_migrator.stream.tcp_connection import StreamReceiver
from sojourn_migrator.stream.unpacker import Unpacker
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks import gpus
from sojourn_migrator.tasks.handle import new_name
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
MAX_ARRIVALS = 16
PATIENCE_SECONDS = 20.0  # with a silent source, while nothing has been promised
_INQUIRY_SECONDS = 2.0


class IncomingMoveRecord(Record, frozen=True):
    move: str
    source: str
    pod: str | None  # none for a check
    state: destination.State


@dataclass
class IncomingMoves:
    context: MoveContext
    admission: Admission
    journal: Journal[IncomingMoveRecord]
    under_way: dict[str, "IncomingMove"] = field(default_factory=dict)

    def recover(self, by_pod: dict[str, Task]) -> set[str]:
        """Returns the pods whose fate is a move's to decide."""
        records = self.journal.recover()
        for entry, record in records:
            arrival = IncomingMove(self, entry, record, by_pod.get(record.pod or ""))
            spawn(arrival.feed(destination.Restarted()))
            spawn(arrival.watch_source())
        return {record.pod for _, record in records if record.pod}

    def is_on(self, origin: Origin, move: str) -> bool:
        arrival = self.under_way.get(move)
        return arrival is not None and arrival.source == origin.member.host and arrival.state.undecided

    async def offer(self, origin: Origin, request: migration.Offer) -> migration.Reasons:
        objection = await self.context.checks.criu_objection(request)
        if request.move in self.under_way:
            raise SojournError("That move has been offered before.")
        active = [arrival for arrival in self.under_way.values() if arrival.state.undecided]
        for stale in active:  # a newer offer of the same task shows that the older one was given up
            # The balancer decides between two restores of one epoch.
            rival = request.is_restore and stale.offer and stale.offer.epoch == request.epoch
            if (
                stale.offer
                and stale.offer.spec.task == request.spec.task
                and stale.offer.epoch <= request.epoch
                and not rival
            ):
                await stale.feed(destination.Failed((Reason(ReasonCode.INTERRUPTED, "A newer move took its place."),)))
        offers = [arrival.offer for arrival in active if arrival.offer and arrival.state.undecided]
        reserved = sum(o.memory_bytes for o in offers), sum(o.disk_bytes for o in offers)
        reasons = [*self.admission.refusals(request.spec), *self.context.checks.refusals(request, *reserved, objection)]
        if self.context.tasks.knows(request.spec.task):
            reasons.append(
                Reason(ReasonCode.BUSY, f"{self.context.tasks.host} is still settling its last move. Try again soon.")
            )
        if len(offers) >= MAX_ARRIVALS:
            return (
                Reason(
                    ReasonCode.BUSY,
                    f"{MAX_ARRIVALS} tasks are arriving at {self.context.tasks.host} already. Try again soon.",
                ),
            )
        if not reasons or request.check_only:
            record = IncomingMoveRecord(request.move, origin.member.host, None, destination.begin(request.epoch)[0])
            reasons += await IncomingMove(self, self.journal.entry(request.move), record, None).prepare(request)
        return bounded(reasons)

    async def compare(self, origin: Origin, request: migration.CompareFiles) -> migration.FileComparison:
        return await self._receiving(origin, request.move).files.compare(request)

    async def seek(self, origin: Origin, request: migration.FindProbes) -> tuple[bool, ...]:
        return await self._receiving(origin, request.move).files.find_probes(request)

    def admit_stream(self, move: str, connection: socket.socket, proof: bytes) -> bool:
        return move in self.under_way and self.under_way[move].admit_stream(connection, proof)

    async def restore(self, origin: Origin, request: migration.RestoreCopy) -> migration.Reasons:
        return await self._receiving(origin, request.move).restore(request)

    async def go(self, origin: Origin, request: migration.Go) -> migration.GoReply:
        arrival = self.under_way.get(request.move)
        if arrival is None or arrival.source != origin.member.host:
            # Never "it never ran": only a wiped journal forgets a move that its source is not finished with.
            reason = Reason(ReasonCode.IN_DOUBT, f"{self.context.tasks.host} has no record of the move.")
            return migration.GoReply(Verdict.UNDECIDED, (reason,))
        return await arrival.go(request.epoch)

    async def close(self, origin: Origin, request: migration.CloseMove) -> None:
        if (arrival := self.under_way.get(request.move)) and arrival.source == origin.member.host:
            await arrival.feed(destination.SourceFinished())

    def _receiving(self, origin: Origin, move: str) -> "IncomingMove":
        if not self.is_on(origin, move) or self.under_way[move].state.phase is not Phase.RECEIVING:
            raise SojournError(f"The migrator on {self.context.tasks.host} gave the move up.", ErrorKind.UNANSWERED)
        return self.under_way[move]


class IncomingMove:
    def __init__(
        self,
        all_: IncomingMoves,
        entry: JournalEntry[IncomingMoveRecord],
        record: IncomingMoveRecord,
        task: Task | None,
    ) -> None:
        self._all, self._entry, self._task, self._move = all_, entry, task, record.move
        self.source, self.state = record.source, record.state
        self.offer: migration.Offer | None = None
        self._turn = asyncio.Lock()  # one step at a time, with its instructions
        self._helper: UserHelper | None = None
        self._receiver: StreamReceiver | None = None
        self._receiving: asyncio.Task[None] | None = None
        self._resumed_at: float | None = None
        all_.under_way[record.move] = self

    async def prepare(self, offer: migration.Offer) -> migration.Reasons:
        tasks, self.offer = self._all.context.tasks, offer
        self._helper = UserHelper(offer.spec.user, tasks.host)
        self.files = DestinationFiles(self._helper, tasks.host, offer.spec.user.name)
        spawn(self.watch_source())
        if refusal := await self._all.admission.access.refusal(offer.spec.user):  # before anything is done as the user
            await self.feed(destination.SourceFinished())
            return (refusal,)
        try:
            async with self._turn:
                if not self.state.undecided:
                    raise SojournError("The move was given up.")
                await self._helper.start()
                if not offer.check_only:
                    state = lifecycle.State(
                        offer.spec, new_name(offer.spec.task), self.state.epoch, rewind=offer.rewind
                    )
                    self._task = await tasks.reserve(
                        replace(state, moves=offer.moves + 1, checkpoints=offer.checkpoints)
                    )
                    await failpoints.reach("reserved")
                    await self._journal()
                    if offer.names:
                        tasks.environment.hosts_files.update(offer.names)
                    barred = gpus.barred(self._all.admission.gpu_count, ())
                    await self._task.handle.build(offer.spec, first=False, barred_devices=barred)
                    await self._task.handle.call(keeper.PrepareRestore(), 40.0)
                    await self._task.handle.features()  # now, and not in the freeze
                    await failpoints.reach("built")
                    most_bytes = max(offer.memory_bytes, self._all.context.checks.spare_memory_bytes())
                    self._unpacker = Unpacker(self._task.handle.inside, tasks.environment.criu, most_bytes)
                    if not offer.lazy_pages:
                        await asyncio.to_thread(self._unpacker.pages.reserve, offer.memory_bytes)
                self._receiver = StreamReceiver(
                    offer.stream_key, None if offer.check_only else ChecksumSink(self._unpacker)
                )
        except (SojournError, OSError) as error:
            await self.feed(destination.SourceFinished())  # it cannot get past an offer that failed
            raise SojournError(f"{tasks.host} could not prepare for the task: {explain(error)}.") from None
        return ()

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
        await self.feed(destination.Failed(reasons) if reasons else destination.Restored())
        return (
            ()
            if self.state.phase is Phase.READY
            else self.state.reasons or (self._failure(SojournError("The copy was discarded.")),)
        )

    async def _restore(self, request: migration.RestoreCopy) -> migration.Reasons:
        if self._task is None or self._receiver is None or not self._receiver.complete:
            raise SojournError("The page stream is not complete.")
        pod, ledger, image_bytes = self._task.handle, self._unpacker.pages.checksums, self._unpacker.image_bytes
        needs = features.of_images(request.runtime.supplements)
        if unmet := features.against_host(needs, await pod.features(), self._all.context.tasks.host):
            return tuple(unmet)
        await asyncio.to_thread(ledger.check)
        await pod.call(keeper.RestoreTask(request.runtime, image_bytes), keeper.CRIU_SECONDS)

        async def check_images() -> None:
            if image_bytes <= SHRINK_ABOVE_BYTES:  # or CRIU has freed them as it read them
                await asyncio.to_thread(ledger.check, missing_ok=True)  # an adopted process's clocks are taken away

        looking = asyncio.to_thread(open_files.inspect, pod.cgroup.processes(), self._task.spec, POD)
        _, restored = await asyncio.gather(check_images(), looking)
        for pid, _ in sorted(request.expected.parents.items() - restored.parents.items())[:1]:
            problem = f"Its process {pid} is in a session in which CRIU cannot give it its parent back."
            return (Reason(ReasonCode.FAMILY, f"{problem} The task can move once that process has ended."),)
        return await self.files.verify(
            restored, request.expected.kernel_files, bytes(pod.folder / keeper.IMAGES / LOG_FILE)
        )

    async def go(self, epoch: int) -> migration.GoReply:
        await self.feed(destination.Go(epoch))
        async with self._turn:  # a verdict is given only once it is on disk
            running = None if self._resumed_at is None else time.monotonic() - self._resumed_at
            return migration.GoReply(self.state.verdict, self.state.reasons, running)

    async def feed(self, event: destination.Event | None) -> None:
        async with self._turn:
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
                            pass  # `restore` goes on to it outside the turn, so that the move can end meanwhile

    async def watch_source(self) -> None:
        transport, heard_at = self._all.context.transport, time.monotonic()
        while True:
            await asyncio.sleep(_INQUIRY_SECONDS)
            if self.state.phase is Phase.FORGOTTEN:
                return
            try:
                if not await transport.ask_migrator(
                    self.source, migration.IsMoveActive(self._move, to_source=True), _INQUIRY_SECONDS
                ):
                    await self.feed(destination.SourceFinished())
                heard_at = time.monotonic()
            except SojournError:
                if time.monotonic() - heard_at > PATIENCE_SECONDS:
                    message = (
                        f"{self._all.context.tasks.host} heard nothing of {self.source} for {PATIENCE_SECONDS:g} s."
                    )
                    await self.feed(destination.Failed((Reason(ReasonCode.INTERRUPTED, message),)))

    async def _journal(self) -> None:
        if self._task:  # a check leaves no trace
            await self._entry.write(IncomingMoveRecord(self._move, self.source, self._task.handle.name, self.state))

    async def _resume(self) -> destination.Event | None:
        if self._task is None:
            return destination.Resumed()  # it was admitted, and has left since
        await failpoints.reach("accepted")
        try:
            if never := await self._task.handle.call(keeper.Resume()):
                kind = ErrorKind.FAILED
                with suppress(SojournError):
                    kind = ErrorKind(await self._task.handle.call(keeper.GetResumeErrorKind()))
                return destination.ResumeFailed(bounded([self._failure(SojournError(never, kind))]))
            self._resumed_at = time.monotonic()
        except SojournError as error:
            if self._task.handle.alive:
                log.warning("Waiting to resume %s. %s", self._task.id, error)
                return None  # the source says go again
        await failpoints.reach("resumed")
        await self._all.context.tasks.admit(self._task)
        log.info("%s has arrived from %s.", self._task.id, self.source)
        self._release()
        return destination.Resumed()

    async def _discard(self) -> None:
        self._release()
        if self._receiving:
            await asyncio.wait([self._receiving])  # or it could write into a pod that is being removed
        if self._task:
            await self._all.context.tasks.discard(self._task)

    async def _forget(self) -> None:
        if self._task and self._task.state.is_admitted and self._task.handle.alive:
            await self._all.context.tasks.refresh(self._task, keeper.RetakeLocks())
        self._release()
        await self._entry.drop()
        del self._all.under_way[self._move]

    def _release(self) -> None:
        if self._helper:
            self._helper.close()
        if self._receiver:
            self._receiver.close()
            self._receiver = None

    def _failure(self, error: Exception) -> Reason:
        text = explain(error)
        if not (isinstance(error, SojournError) and error.kind is ErrorKind.CRIU) or self._task is None:
            return Reason(ReasonCode.FAILED, f"{text} (on {self._all.context.tasks.host}).")
        path = self._task.handle.save_criu_log(self._task.spec.user.uid)
        return Reason(ReasonCode.CRIU, f"{text}. Its log is {path} on {self._all.context.tasks.host}.")
