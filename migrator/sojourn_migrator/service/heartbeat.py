"""The heartbeat: tells the balancer what this host has, every second and after each change."""

import asyncio
import logging
import time
from contextlib import suppress
from itertools import islice

from sojourn.background import wait_event
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.membership.members import Members
from sojourn.messages import reports
from sojourn.model.dependants import Dependants
from sojourn.model.hosts import Contact, HomeSupport
from sojourn.model.tasks import TaskState
from sojourn.rpc import pending_calls
from sojourn.rpc.zmq_peer import now
from sojourn_migrator.cluster.heartbeat_queue import REPLY_SECONDS
from sojourn_migrator.home import support
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.owner_policy import OwnerPolicy
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.network import overlay
from sojourn_migrator.service.fencing import Fencing

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1.0
_MAX_ENDED, _MAX_WAITS = 200, 10
# If more tasks than this rest, heartbeats leave them out, except for one heartbeat in each of these periods.
_MAX_RESTING, _COMPLETE_SECONDS = 16, 10.0


def check_term(members: Members, term: int) -> None:
    """Record a balancer's leadership term, and refuse the balancer if this host has heard of a later term."""
    if term < members.term:
        raise SojournError(f"That balancer's term is {term}, and {members.term} has begun.", ErrorKind.REFUSED)
    members.learn_term(term)


class HeartbeatSender:
    """Sends this host's heartbeats, and passes each part of the balancer's reply to whoever acts on it."""

    def __init__(
        self, outgoing: OutgoingMoves, availability: Availability, owner_policy: OwnerPolicy, fencing: Fencing
    ) -> None:
        self._outgoing, self._availability, self._owner_policy = outgoing, availability, owner_policy
        self._fencing, context = fencing, outgoing.context
        self._tasks, self._transport, self._queue = context.tasks, context.transport, context.heartbeat
        self._term = self._roster_version = 0  # These come from the last reply.
        self._complete_due = 0.0
        self.dependants: Dependants | None = None  # So does this, and it stands while the balancer is silent.

    async def run(self) -> None:
        last_error = ""
        while True:
            self._tasks.changed.clear()
            sent, self._queue.next_sent = self._queue.next_sent, asyncio.Event()
            try:
                await self._report()
                self._queue.balancer_silent, last_error = False, ""
            except (SojournError, OSError) as error:
                self._queue.balancer_silent = isinstance(error, SojournError) and error.is_unanswered
                for task in self._tasks.unended.values():
                    if task.state.command_pending:  # Only the balancer can let it begin, so it must not expire now.
                        task.client_seen_at = time.monotonic()
                if explain(error) != last_error:
                    last_error = explain(error)
                    log.warning("A heartbeat was not delivered. %s.", last_error)
            self._queue.last_was_answered = not last_error
            sent.set()
            await wait_event(self._tasks.changed, INTERVAL_SECONDS / 5 if last_error else INTERVAL_SECONDS)

    async def _report(self) -> None:
        unreported, hosts_files = self._tasks.unreported_ends, self._tasks.environment.hosts_files
        live, complete_due = self._tasks.awake(), self._complete_due
        self._complete_due = 0.0  # It stays 0 on a failure.
        if has_all := len(self._tasks.unended) - len(live) <= _MAX_RESTING or time.monotonic() >= complete_due:
            live, complete_due = list(self._tasks.unended.values()), time.monotonic() + _COMPLETE_SECONDS
        # If a task's keeper has just gone, its outcome is known in a moment. It is neither running nor missing.
        ending = {one for one in live if not (one.handle.has_keeper or one.state.is_inactive) and one.idle.is_set()}
        live = [task for task in live if task not in ending]
        # A plain process in doubt is only reserved here, but must be listed all the same.
        live += [task for task in self._tasks.reserved.values() if task.shown_as is TaskState.UNKNOWN]
        ended = {task: task.state for task in islice(unreported.values(), _MAX_ENDED)}
        moves = list(islice(self._queue.unreported.values(), _MAX_ENDED))
        heartbeat = reports.Heartbeat(
            tasks=tuple(self._tasks.info(task) for task in (*live, *ended)),
            moves=tuple(sorted((move for _, move in moves), key=lambda move: move.started_at)),
            complete=has_all and len(unreported) <= _MAX_ENDED and len(self._queue.unreported) <= _MAX_ENDED,
            # Between the end of its copy here and its move's outcome, a task must not seem to be missing.
            reserved=(*(task.id for task in (*self._tasks.reserved.values(), *ending)), *self._outgoing.finishing()),
            names={segment: hosts_files.version(segment) for segment in self._tasks.segments()},
            forwarders=overlay.forwarder_addresses(self._tasks.environment.overlay.links),
            availability=self._owner_policy.reported_availability(),
            term=self._transport.members.term,
            roster_version=self._roster_version,
            leases=self._fencing.wanted_leases(),
            waits=pending_calls.current(f"the migrator on {self._tasks.host}")[:_MAX_WAITS],
            destinations=self._outgoing.destinations(),
            contact=self._queue.contact,
            unknown_moves=self._outgoing.unknown_to_destination(),
            home_support=HomeSupport(support.problem()),
            runs_batch_jobs=True,
        )
        requested_at = now()
        reply = await self._transport.ask_balancer(heartbeat, REPLY_SECONDS)
        check_term(self._transport.members, reply.term)
        self._queue.record_contact(Contact(reply.term, reply.answered_at))
        if reply.roster:
            self._transport.members.learn_roster(reply.roster)
        self._roster_version, self.dependants = reply.roster_version, reply.dependants
        self._fencing.apply_reply(reply, requested_at)
        with suppress(OSError):  # If the disk is full, the settings still apply until a restart.
            if await self._availability.update_settings(reply.settings):
                self._owner_policy.apply()
                self._tasks.changed.set()
        self._outgoing.context.vacate_deadline.update(reply.signal_in_seconds)
        for names in reply.names:
            hosts_files.update(names)
        for task_id, epoch in reply.superseded:
            self._tasks.supersede(task_id, epoch)
        if reply.accepts_incomplete:
            self._complete_due = complete_due
        if reply.term > self._term:  # This is a new balancer, which may have lost its store.
            self._term, self._complete_due = reply.term, 0.0
            unreported |= {one: task for one, task in self._tasks.admitted.items() if task.state.ended_at is not None}
        for task, state in ended.items():
            if task.state is state and unreported.get(task.id) is task:  # Its results may have been copied meanwhile.
                del unreported[task.id]
        for entry, move in moves:
            del self._queue.unreported[move.move]
            await entry.drop()
