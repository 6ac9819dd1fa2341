"""Tells the balancer what this host holds, every second and at each change. It doubles as the heartbeat."""

import asyncio
import logging
import time
from contextlib import suppress
from itertools import islice

from sojourn.background import wait_event
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.membership.members import Members
from sojourn.messages import reports
from sojourn.model.tasks import TaskState
from sojourn.rpc import pending_calls
from sojourn.rpc.zmq_peer import now
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.owner_policy import OwnerPolicy
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.network import overlay
from sojourn_migrator.service.fencing import Fencing

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1.0
REPORT_SECONDS = 2.0
_BATCH, _WAITS = 200, 10


def check_term(members: Members, term: int) -> None:
    """Refuse a balancer whose successor has been heard of."""
    if term < members.term:
        raise SojournError(f"That balancer's term is {term}, and {members.term} has begun.", ErrorKind.REFUSED)
    members.learn_term(term)


class HeartbeatSender:
    """Sends this host's heartbeats, and passes each part of the balancer's reply to whoever acts on it."""

    def __init__(
        self, outgoing: OutgoingMoves, availability: Availability, owner_policy: OwnerPolicy, fencing: Fencing
    ) -> None:
        self._outgoing, self._availability, self._owner_policy, self._fencing = (
            outgoing,
            availability,
            owner_policy,
            fencing,
        )
        self._tasks, self._transport, self._queue = (
            (context := outgoing.context).tasks,
            context.transport,
            context.heartbeat,
        )
        self._ends_reported: set[str] = set()
        self._term = self._roster_version = 0  # These come from the last reply.

    async def run(self) -> None:
        complaint = ""
        while True:
            self._tasks.changed.clear()
            this_report, self._queue.next_sent = self._queue.next_sent, asyncio.Event()
            try:
                await self._report()
                self._queue.balancer_silent, complaint = False, ""
            except (SojournError, OSError) as error:
                self._queue.balancer_silent = isinstance(error, SojournError) and error.is_unanswered
                for task in self._tasks.held.values():
                    if task.state.command_pending:  # only the balancer can let it begin
                        task.attended_at = time.monotonic()
                if explain(error) != complaint:
                    complaint = explain(error)
                    log.warning("A report was not delivered. %s.", complaint)
            this_report.set()
            await wait_event(self._tasks.changed, INTERVAL_SECONDS / 5 if complaint else INTERVAL_SECONDS)

    async def _report(self) -> None:
        held, directory = self._tasks.held, self._tasks.environment.hosts_files
        self._ends_reported &= {task.handle.name for task in held.values()}
        live = [task for task in held.values() if task.state.ended_at is None]
        # What has become of one whose keeper has gone is known in a moment. It is not running, nor missing.
        ending = {task for task in live if not (task.handle.alive or task.state.is_inactive) and task.idle.is_set()}
        live = [task for task in live if task not in ending]
        # An adoption in doubt is not held here, and must be listed all the same.
        live += [task for task in self._tasks.reserved.values() if task.shown_as is TaskState.UNKNOWN]
        ended = [
            task
            for task in held.values()
            if task.state.ended_at is not None and task.handle.name not in self._ends_reported
        ]
        moves = list(islice(self._queue.unreported.values(), _BATCH))
        report = reports.Heartbeat(
            tasks=tuple(self._tasks.info(task) for task in live + ended[:_BATCH]),
            moves=tuple(sorted((move for _, move in moves), key=lambda move: move.started_at)),
            complete=len(ended) <= _BATCH and len(self._queue.unreported) <= _BATCH,
            # Between the end of its copy here and its move's outcome, a task must not seem to be missing.
            reserved=(*(task.id for task in (*self._tasks.reserved.values(), *ending)), *self._outgoing.finishing()),
            names={segment: directory.version(segment) for segment in self._tasks.segments()},
            forwarders=overlay.forwarder_addresses(),
            availability=self._owner_policy.standing(),
            term=self._transport.members.term,
            roster_version=self._roster_version,
            leases=self._fencing.wanted_leases(),
            waits=pending_calls.current(f"the migrator on {self._tasks.host}")[:_WAITS],
        )
        asked_at = now()
        receipt = await self._transport.ask_balancer(report, REPORT_SECONDS)
        check_term(self._transport.members, receipt.term)
        if receipt.roster:
            self._transport.members.learn_roster(receipt.roster)
        self._roster_version = receipt.roster_version
        self._fencing.learn(receipt, asked_at)
        with suppress(OSError):  # with a full disk they hold all the same, until a restart
            if await self._availability.update_settings(receipt.settings):
                self._owner_policy.apply()
                self._tasks.changed.set()
        self._outgoing.context.vacate_deadline.learn(receipt.signal_in_seconds)
        for names in receipt.names:
            directory.update(names)
        for task_id, epoch in receipt.superseded:
            self._tasks.supersede(task_id, epoch)
        if receipt.term > self._term:  # a new balancer, which may have lost its store
            self._term = receipt.term
            self._ends_reported.clear()
        self._ends_reported |= {task.handle.name for task in ended[:_BATCH]}
        for entry, move in moves:
            del self._queue.unreported[move.move]
            await entry.drop()
