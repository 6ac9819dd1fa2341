"""What a move and a restore from a checkpoint share on the source, up to the handover. A failure here rolls back."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import TypeVar

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.model import move_estimate
from sojourn.model.moves import MoveInfo, MovePhase
from sojourn.model.reasons import Reason
from sojourn.rpc import envelope
from sojourn.rpc.versions import PAGE_STREAM
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.inspection.user_helper import HELPER_TIMEOUT_SECONDS
from sojourn_migrator.messages import keeper, migration
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.pieces import Chunks
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

R = TypeVar("R")
ANSWER_SECONDS = 5.0
_POLL_SECONDS = 1.0


class Transfer(ABC):
    """Gets a copy of a task ready on the destination. `OutgoingMove` calls one method for each of its instructions."""

    _runtime: keeper.RuntimeState
    _expected_state: migration.ExpectedProcessState
    _capabilities: migration.Capabilities  # These are the destination's.

    def __init__(self, info: MoveInfo, transport: Transport, deadline: VacateDeadline) -> None:
        self._info, self._transport = info, transport
        self._stream_key = secrets.token_bytes(tcp_connection.KEY_BYTES)
        self._sender: tcp_connection.StreamSender | None = None
        self.offered, self.bytes_expected = False, 0
        self._deadline, self._began_at = deadline, time.monotonic()
        self.notes: tuple[Reason, ...] = ()  # Remarks for the user, which are shown if the move succeeds.
        self.estimate: move_estimate.MoveEstimate | None = None
        self.phases: list[MovePhase] = []
        self._phase_began_at, self._counted_bytes = time.monotonic(), 0

    @abstractmethod
    async def check(self, check_only: bool) -> None: ...

    @abstractmethod
    async def precopy(self) -> None: ...

    @abstractmethod
    async def freeze(self) -> None: ...

    @abstractmethod
    async def commit(self) -> None:
        """Make sure that no copy other than the destination's can resume by itself."""

    @property
    def frozen_at(self) -> float | None:
        return None

    @property
    def bytes_sent(self) -> int:
        return self._sender.bytes_sent if self._sender else 0

    def end_phase(self, phase: str, at: float | None = None) -> None:
        """Record the duration and bytes of the phase that just finished, or that finished at the time `at`."""
        now, frozen = at or time.monotonic(), self.frozen_at is not None and self.frozen_at <= self._phase_began_at
        sent = 0 if at else self.bytes_sent - self._counted_bytes
        self.phases.append(MovePhase(phase, round(max(0.0, now - self._phase_began_at), 4), sent, frozen))
        self._phase_began_at, self._counted_bytes = now, self._counted_bytes + sent

    def resumed(self, at: float) -> None:
        """Record that the task resumed on the destination at this time."""
        self.end_phase("hand over", at)

    def close(self) -> None:
        if self._sender:
            self._sender.close()

    async def ask_restore(self) -> None:
        restore = migration.RestoreCopy(self._info.move, self._runtime, self._expected_state)
        if reasons := await self._while_active(self._call(restore, keeper.CRIU_SECONDS)):
            raise Refusal(reasons)
        self.end_phase("restore")

    async def _fetch_capabilities(self) -> None:
        """Fetch the destination's capabilities. This first request also shows quickly whether that host is up."""
        reply = self._call(migration.GetCapabilities(), 2.0)
        self._capabilities = await features.query(reply, migration.Capabilities())

    def _missing_features(self, needs: features.NeededFeatures) -> list[Reason]:
        return features.check_host(needs, self._capabilities.features, self._info.destination)

    async def _offer(self, offer: migration.Offer) -> migration.Reasons:
        self.offered, self.bytes_expected = True, offer.memory_bytes + offer.disk_bytes
        offer = replace(offer, stream_version=PAGE_STREAM.common(self._capabilities.stream_version))
        return await self._while_active(self._call(offer, keeper.CRIU_SECONDS))

    async def _connect(self) -> None:
        host, move = self._info.destination, self._info.move
        self._sender = self._sender or await tcp_connection.connect(self._transport, host, move, self._stream_key)

    async def _compare_files(self, request: migration.CompareFiles) -> migration.FileComparison:
        return await self._call(request, 3 * HELPER_TIMEOUT_SECONDS + ANSWER_SECONDS)

    async def _while_active(self, work: Awaitable[R]) -> R:
        """Await work that may take long, but fail as soon as the destination dies or gives the move up."""
        working = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([working], timeout=_POLL_SECONDS))[0]:
                self._deadline.check(self._began_at)
                if not await self._call(migration.IsMoveActive(self._info.move), ANSWER_SECONDS):
                    if (await asyncio.wait([working], timeout=_POLL_SECONDS))[0]:
                        break  # The destination's reasons were already on their way.
                    problem = f"The migrator on {self._info.destination} gave the move up."
                    raise SojournError(problem, ErrorKind.UNANSWERED)
            self._deadline.check(self._began_at)
            return working.result()
        finally:
            working.cancel()

    async def _send(self, chunks: Chunks, *, last: bool) -> None:
        assert self._sender is not None
        await asyncio.to_thread(self._sender.send, chunks, last=last)

    async def _call(self, request: envelope.Call[R], timeout_seconds: float) -> R:
        return await self._transport.ask_migrator(self._info.destination, request, timeout_seconds)
