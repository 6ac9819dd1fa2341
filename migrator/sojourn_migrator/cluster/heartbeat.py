"""Tells the balancer what this host holds, every second and at each change. It doubles as the heartbeat."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from sojourn.background import happens
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import reports
from sojourn.model.moves import MoveInfo
from sojourn.model.tasks import TaskState
from sojourn.rpc import pending_calls
from sojourn.rpc.zmq_peer import now
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.owner_policy import OwnerPolicy
from sojourn_migrator.network import overlay
from sojourn_migrator.storage.journal import Entry, Journal
from sojourn_migrator.tasks.manager import TaskManager

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1.0
REPORT_SECONDS = 2.0
_FLUSH_SECONDS = 0.5
_BATCH, _WAITS = 200, 10
_RECENT_MOVES = 1000


class HeartbeatSender:
    def __init__(
        self,
        tasks: TaskManager,
        wire: Transport,
        outcomes: Journal[MoveInfo],
        door: Availability,
        courtesy: OwnerPolicy,
    ) -> None:
        self._door, self._courtesy = door, courtesy
        self._tasks, self._wire, self._outcomes = tasks, wire, outcomes
        self._unreported: dict[str, tuple[Entry[MoveInfo], MoveInfo]] = {
            move.move: (entry, move) for entry, move in outcomes.recover()
        }
        self.recent = OrderedDict((move.move, move) for _, move in self._unreported.values())
        self._ends_reported: set[str] = set()
        self._next_report = asyncio.Event()
        self._term = self._roster_version = 0  # of the last receipt
        self.wanted_leases: Callable[[], tuple[tuple[str, int], ...]] = tuple
        self.on_receipt: Callable[[reports.HeartbeatReply, float], None] = lambda *_: None
        self.balancer_silent = False
        # Between the end of its copy here and the move's outcome, a task must not seem to be missing.
        self.departing: Callable[[], Iterable[str]] = tuple

    async def record(self, move: MoveInfo, *, for_history: bool) -> None:
        self.recent[move.move] = move
        if len(self.recent) > _RECENT_MOVES:
            self.recent.popitem(last=False)
        if for_history:
            entry = self._outcomes.entry(move.move)
            with suppress(OSError):  # with a full disk, it is still reported from memory
                await entry.write(move)
            self._unreported[move.move] = entry, move

    async def flush(self) -> None:
        """So that the next `ps` shows what a command has just been told. It is not worth a long wait."""
        self._tasks.changed.set()
        if not self.balancer_silent:
            await happens(self._next_report, _FLUSH_SECONDS)

    def check_term(self, term: int) -> None:
        """Once a later balancer has been heard of, an earlier one is not listened to."""
        if term < (latest := self._wire.members.term):
            raise SojournError(f"That balancer's term is {term}, and {latest} has begun.", ErrorKind.REFUSED)
        self._wire.members.learn_term(term)

    async def run(self) -> None:
        complaint = ""
        while True:
            self._tasks.changed.clear()
            this_report, self._next_report = self._next_report, asyncio.Event()
            try:
                await self._report()
                self.balancer_silent, complaint = False, ""
            except (SojournError, OSError) as error:
                self.balancer_silent = isinstance(error, SojournError) and error.is_unanswered
                for task in self._tasks.held.values():
                    if task.record.staged:  # only the balancer can let it begin
                        task.attended_at = time.monotonic()
                if explain(error) != complaint:
                    complaint = explain(error)
                    log.warning("A report was not delivered. %s.", complaint)
            this_report.set()
            await happens(self._tasks.changed, INTERVAL_SECONDS / 5 if complaint else INTERVAL_SECONDS)

    async def _report(self) -> None:
        held, directory = self._tasks.held, self._tasks.yard.directory
        self._ends_reported &= {task.pod.name for task in held.values()}
        live = [task for task in held.values() if task.ended_at is None]
        # What has become of one whose keeper has gone is known in a moment. It is not running, nor missing.
        ending = {task for task in live if not (task.pod.alive or task.is_inactive) and task.idle.is_set()}
        live = [task for task in live if task not in ending]
        # An adoption in doubt is not held here, and must be listed all the same.
        live += [task for task in self._tasks.reserved.values() if task.state is TaskState.UNKNOWN]
        ended = [
            task for task in held.values() if task.ended_at is not None and task.pod.name not in self._ends_reported
        ]
        moves = list(islice(self._unreported.values(), _BATCH))
        report = reports.Heartbeat(
            tasks=tuple(self._tasks.info(task) for task in live + ended[:_BATCH]),
            moves=tuple(sorted((move for _, move in moves), key=lambda move: move.started_at)),
            complete=len(ended) <= _BATCH and len(self._unreported) <= _BATCH,
            reserved=(*(task.id for task in (*self._tasks.reserved.values(), *ending)), *self.departing()),
            names={segment: directory.version(segment) for segment in self._tasks.segments()},
            forwarders=overlay.docked_addresses(),
            availability=self._courtesy.standing(),
            term=self._wire.members.term,
            roster_version=self._roster_version,
            leases=self.wanted_leases(),
            waits=pending_calls.current(f"the migrator on {self._tasks.host}")[:_WAITS],
        )
        asked_at = now()
        receipt = await self._wire.ask_balancer(report, REPORT_SECONDS)
        self.check_term(receipt.term)
        if receipt.roster:
            self._wire.members.learn(receipt.roster)
        self._roster_version = receipt.roster_version
        self.on_receipt(receipt, asked_at)
        with suppress(OSError):  # with a full disk they hold all the same, until a restart
            if await self._door.learn(receipt.rules):
                self._courtesy.apply()
                self._tasks.changed.set()
        self._tasks.yard.curfew.learn(receipt.signal_in_seconds)
        for names in receipt.names:
            directory.learn(names)
        for task_id, epoch in receipt.superseded:
            self._tasks.supersede(task_id, epoch)
        if receipt.term > self._term:  # a new balancer, which may have lost its store
            self._term = receipt.term
            self._ends_reported.clear()
        self._ends_reported |= {task.pod.name for task in ended[:_BATCH]}
        for entry, move in moves:
            del self._unreported[move.move]
            await entry.drop()
