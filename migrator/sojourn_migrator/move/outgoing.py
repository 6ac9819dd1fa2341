"""The source of a move: carries out `sojourn.protocol.source`, which journals, hands the task over and cleans up."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from sojourn.background import best_effort, spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import task_requests
from sojourn.model.moves import MoveInfo, MoveOptions, MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.model.selectors import check_host
from sojourn.protocol import Verdict, source
from sojourn.protocol.source import Do, Phase
from sojourn.rpc import envelope
from sojourn_migrator import failpoints
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.move.live_transfer import LiveTransfer
from sojourn_migrator.move.move_stats import MoveStats
from sojourn_migrator.move.transfer import ANSWER_SECONDS, Transfer
from sojourn_migrator.refusal import Refusal, bounded
from sojourn_migrator.storage.journal import Journal, JournalEntry
from sojourn_migrator.tasks.manager import ENDED
from sojourn_migrator.tasks.operation import Aborted, Operation
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
R = TypeVar("R")
MAX_OUTGOING_MOVES = 16
_FAILPOINTS = {  # Each failpoint is reached just before its instruction.
    (Phase.CHECKING, Do.CHECK): "begun",
    (Phase.RESTORING, Do.ASK_RESTORE): "sent",
    (Phase.COMMITTING, Do.COMMIT): "ready",
    (Phase.HANDED_OVER, Do.JOURNAL): "sealed",
    (Phase.HANDED_OVER, Do.SEND_GO): "handed-over",
    (Phase.OVER, Do.KILL_COPY): "moved",
    (Phase.OVER, Do.FINISH): "cleaned",
}


class OutgoingMoveRecord(Record, frozen=True):
    """An outgoing move's entry in the journal."""

    info: MoveInfo
    pod: str  # This is empty for a restore from a checkpoint.
    state: source.State


@dataclass
class OutgoingMoves:
    """The table of the moves and restores that have this host as their source."""

    context: MoveContext
    journal: Journal[OutgoingMoveRecord]
    under_way: dict[str, "OutgoingMove"] = field(default_factory=dict)
    stats: MoveStats = field(default_factory=MoveStats)

    def recover(self, by_pod: dict[str, Task]) -> set[str]:
        """Continue the moves in the journal, and return the pods that those moves will keep or discard."""
        records = self.journal.recover()
        for entry, record in records:
            move = OutgoingMove(self, entry, record, by_pod.get(record.pod))
            spawn(move.run(source.step(record.state, source.Restarted())))
        return {record.pod for _, record in records}

    def begin(
        self, task: Task, destination: str, why: str, check_only: bool, move_locks: bool, options: MoveOptions
    ) -> MoveInfo:
        """Begin to move a running task, and return at once. The move goes on in the background."""
        host = self.context.tasks.host
        check_host(destination, self.context.transport.members.hosts())
        if destination == host:
            raise SojournError(f"{task.id} is already on {host}.", ErrorKind.USAGE)
        if hindrance := task.hindrance:
            raise SojournError(f"{task.id} {hindrance}, so it cannot move.", ErrorKind.REFUSED)
        info = self.new_move(task.id, task.spec.user.uid, task.state.epoch, destination, why)
        info = replace(info, pid=task.state.plain_process.pid if task.state.plain_process else None)
        transfer = LiveTransfer(info, task, self.context, self.stats, options, move_locks)
        return self.launch(info, transfer, task, check_only)

    def finishing(self) -> list[str]:
        """Return the tasks whose moves have an outcome, and are still cleaning up."""
        every = (move.progress() for move in self.under_way.values())
        return [progress.info.task for progress in every if progress.step == Phase.OVER]

    def destinations(self) -> dict[str, str]:
        """Return the destination of each running task that is leaving this host, or has just left it."""
        return {move.progress().info.task: move.destination for move in self.under_way.values() if not move.is_restore}

    def unknown_to_destination(self) -> tuple[str, ...]:
        """Return the tasks in doubt whose destination has answered that it has no record of the move."""
        return tuple(move.task.id for move in self.under_way.values() if move.task and move.is_unknown_there)

    def new_move(self, task: str, uid: int, epoch: int, destination: str, why: str) -> MoveInfo:
        host = self.context.tasks.host
        if len(self.under_way) >= MAX_OUTGOING_MOVES:
            problem = f"{MAX_OUTGOING_MOVES} tasks are leaving {host} already."
            raise SojournError(f"{problem} Try again soon.", ErrorKind.REFUSED)
        return MoveInfo(
            secrets.token_hex(6), task, host, destination, MoveOutcome.UNKNOWN, time.time(), epoch, why[:500], uid=uid
        )

    def launch(self, info: MoveInfo, transfer: Transfer, task: Task | None, check_only: bool) -> MoveInfo:
        first = source.begin(info.epoch, check_only)
        record = OutgoingMoveRecord(info, task.handle.name if task else "", first[0])
        spawn(OutgoingMove(self, self.journal.entry(info.move), record, task, transfer).run(first))
        return info


class OutgoingMove:
    """One move on its source. It enters itself in `moves.under_way`, and stays there until it has finished."""

    def __init__(
        self,
        moves: OutgoingMoves,
        entry: JournalEntry[OutgoingMoveRecord],
        record: OutgoingMoveRecord,
        task: Task | None,
        transfer: Transfer | None = None,
    ) -> None:
        """A restore has no task here, and a move that was recovered from the journal has no transfer."""
        self._moves, self._context, self._entry, self._transfer = moves, moves.context, entry, transfer
        self._info, self._pod_name, self._state = record.info, record.pod, record.state
        self.over = asyncio.Event()
        self._handed_over_at: float | None = None
        self._resumed_at: float | None = None
        self._override: source.Answered | None = None
        self.is_unknown_there = False
        self.task, self.destination, self.is_restore = task, record.info.destination, not record.pod
        moves.under_way[record.info.move] = self
        self.operation = task.begin_operation() if task else Operation()
        if not record.state.undecided:
            self.operation.commit()
        if task:
            task.destination = record.info.destination

    @property
    def _bytes_sent(self) -> int:
        return self._transfer.bytes_sent if self._transfer else 0

    @property
    def _offered(self) -> bool:
        return self._transfer is None or self._transfer.offered

    def override_answer(self, answer: source.Answered | None) -> None:
        """Use this answer to *go*, if there is one, in place of the destination's."""
        self._override = answer or self._override

    def progress(self) -> task_requests.MoveProgress:
        since = self._handed_over_at
        doubt = time.monotonic() - since if since is not None and self._state.phase is Phase.HANDED_OVER else 0.0
        info = replace(self._info, outcome=MoveOutcome.UNKNOWN, bytes_sent=self._bytes_sent)
        bytes_expected = self._transfer.bytes_expected if self._transfer else 0
        return task_requests.MoveProgress(info, False, self._state.phase, bytes_expected, doubt)

    async def run(self, step: source.Step) -> None:
        actions: dict[Do, Callable[[], Awaitable[source.Event | None]]] = {
            Do.JOURNAL: self._journal,
            Do.SEND_GO: self._send_go,
            Do.PAUSE: lambda: asyncio.sleep(0.2),
            Do.RESUME: self._resume,
            Do.KILL_COPY: self._kill_copy,
            Do.FINISH: self._finish,
        }
        if transfer := self._transfer:  # A recovered move has no transfer, and is never told to do these.
            actions[Do.CHECK] = partial(transfer.check, self._state.check_only)
            actions |= {Do.PRECOPY: transfer.precopy, Do.FREEZE: transfer.freeze}
            actions |= {Do.ASK_RESTORE: transfer.ask_restore, Do.COMMIT: transfer.commit}

        async def carry_out(instruction: Do) -> source.Event | None:
            if failpoint := _FAILPOINTS.get((self._state.phase, instruction)):
                await failpoints.reach(failpoint)
            return await actions[instruction]()

        while not self.over.is_set():
            self._state, instructions = step
            if not self._state.undecided:
                self.operation.commit()
            if self.task:
                self.task.step = self._state.phase
            event: source.Event | None = None
            try:
                for instruction in instructions:
                    if self._state.undecided and instruction is not Do.JOURNAL:
                        event = await self.operation.run(partial(carry_out, instruction))
                    else:
                        event = await carry_out(instruction)
            except Aborted as aborted:
                event = source.Aborted(aborted.reason)
            except Exception as error:
                event = self._failure(error)
                if self._state.phase is Phase.OVER:  # The outcome is final, so the clean-up is tried until it works.
                    log.error("Cannot finish the move of %s yet. %s", self._info.task, event.reasons[0].message)
                    await asyncio.sleep(1)
                    event = source.Restarted()
            step = source.step(self._state, event or source.Done(self._state.phase))

    def _failure(self, error: Exception) -> source.Failed:
        if isinstance(error, Refusal):
            return source.Failed(error.reasons, foreseen=self._state.phase is not Phase.RESTORING)
        if not isinstance(error, SojournError | OSError):
            log.exception("The move of %s met a bug.", self._info.task)
        reason = Reason(ReasonCode.FAILED, f"{explain(error)}.")
        if self.task and not self.task.handle.is_running():
            reason = ENDED
        elif isinstance(error, SojournError) and error.is_unanswered:
            reason = Reason(ReasonCode.INTERRUPTED if self._offered else ReasonCode.UNREACHABLE, str(error))
        elif isinstance(error, SojournError) and error.kind is ErrorKind.CRIU and self.task:
            path = self.task.handle.save_criu_log(self.task.spec.user.uid)
            reason = Reason(ReasonCode.CRIU, f"{error} Its log is {path} on {self._info.source}.")
        return source.Failed(bounded([reason]))

    async def _journal(self) -> None:
        if self._state.phase is Phase.OVER and self._info.total_seconds is None:
            total_seconds = round(max(0.0, time.time() - self._info.started_at), 4)
            self._info = replace(self._info, bytes_sent=self._bytes_sent, total_seconds=total_seconds)
            if transfer := self._transfer:
                if transfer.frozen_at and self._resumed_at:
                    self._info = replace(self._info, freeze_seconds=round(self._resumed_at - transfer.frozen_at, 4))
                    transfer.resumed(self._resumed_at)
                self._info = replace(self._info, phases=tuple(transfer.phases))
        try:
            await self._entry.write(OutgoingMoveRecord(self._info, self._pod_name, self._state))
        except OSError:  # Only an entry's first write can fail. The move then never began, and needs no record.
            if self._state.phase is not Phase.OVER:
                raise

    async def _send_go(self) -> source.Answered:
        if self._override:
            return self._override
        self._handed_over_at = self._handed_over_at or time.monotonic()
        if task := self.task:
            task.frozen, task.handed_over_at = True, self._handed_over_at
        try:
            answer = await self._call(migration.Go(self._info.move, self._state.epoch), ANSWER_SECONDS)
        except SojournError as error:
            answer = migration.GoReply(Verdict.UNDECIDED, (Reason(ReasonCode.IN_DOUBT, str(error)),))
        if answer.verdict is Verdict.UNDECIDED and answer.reasons != self._info.reasons:
            self._info = replace(self._info, reasons=bounded(answer.reasons))
            why = " ".join(reason.message for reason in answer.reasons)
            log.warning("%s is frozen until %s says whether it runs there. %s", self._info.task, self.destination, why)
        self.is_unknown_there |= answer.is_unknown
        if answer.running_seconds is not None:
            self._resumed_at = time.monotonic() - answer.running_seconds
        return source.Answered(answer.verdict, bounded(answer.reasons))

    async def _resume(self) -> None:
        if self._transfer:
            self._transfer.close()
        if (task := self.task) is None:
            return
        tasks = self._context.tasks
        await tasks.apply(task, lifecycle.MoveRolledBack(self._state.epoch, self._state.reasons))
        if not self._state.check_only:
            await task.handle.resume()
        if not task.state.is_admitted:  # A plain process that stays is no task of this host's.
            await tasks.discard(task)
        if self._transfer and (frozen_at := self._transfer.frozen_at) and self._info.freeze_seconds is None:
            self._info = replace(self._info, freeze_seconds=round(time.monotonic() - frozen_at, 4))

    async def _kill_copy(self) -> None:
        self._context.tasks.remember_location(self._info.task, self._info.destination)
        if self.task:
            await best_effort(self.task.handle.call(keeper.ReplayFrames(), 1.0), SojournError)
            self.task.handle.kill_dumped()
            await self._context.tasks.discard(self.task)
            await self._context.homes.await_release(self.task)  # The destination may be about to take the task's locks.

    async def _finish(self) -> None:
        state = self._state
        if self.task:
            self.task.end_operation()
        info = replace(self._info, outcome=state.outcome, reasons=state.reasons, epoch=state.epoch)
        if self._transfer and (estimate := self._transfer.estimate):
            freeze, total = round(estimate.freeze_seconds, 4), round(estimate.total_seconds, 4)
            info = replace(info, mode=estimate.mode, predicted_freeze_seconds=freeze, predicted_total_seconds=total)
            info = replace(info, predicted_bytes=round(estimate.sent_bytes))
        log.info("%s", info.sentence)
        if self._transfer:
            info = replace(info, reasons=info.reasons or bounded(self._transfer.notes))
            self._transfer.close()
        await self._context.heartbeat.record(info, for_history=not state.check_only)
        await self._entry.drop()
        closing = spawn(best_effort(self._call(migration.CloseMove(info.move), ANSWER_SECONDS), SojournError))
        if self._offered:  # Let the destination clean up, so that the move can be tried again at once.
            await asyncio.wait([closing], timeout=0.5)
        if task := self.task:
            task.destination = task.handed_over_at = None
            task.idle.set()
        await self._context.heartbeat.flush()
        del self._moves.under_way[info.move]
        self.over.set()

    async def _call(self, request: envelope.Call[R], timeout_seconds: float) -> R:
        return await self._context.transport.ask_migrator(self.destination, request, timeout_seconds)
