"""What the next heartbeat must tell the balancer, and a way to wait until it has."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import msgspec

from sojourn.background import wait_event
from sojourn.model.hosts import Contact
from sojourn.model.moves import MoveInfo
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.tasks.manager import TaskManager

REPLY_SECONDS = 2.0
# This file outlasts the migrator, but not a reboot. A file on disk could be out of date after a power cut.
_CONTACT_FILE = Path("/run/sojourn/contact.json")
_FLUSH_SECONDS = 0.5
_RECENT_MOVES = 1000


class HeartbeatQueue:
    """Keeps the outcomes of moves until the balancer has them. `HeartbeatSender` empties it."""

    def __init__(self, tasks: TaskManager, outcomes: Journal[MoveInfo]) -> None:
        self._tasks, self._outcomes = tasks, outcomes
        self.unreported = {move.move: (entry, move) for entry, move in outcomes.recover()}
        self.recent = OrderedDict((move.move, move) for _, move in self.unreported.values())
        self.next_sent = asyncio.Event()  # This is set once the next heartbeat has been answered, or has failed.
        self.balancer_silent = self.last_was_answered = False
        self.contact: Contact | None = None  # When the balancer last answered.
        with suppress(OSError, msgspec.DecodeError):
            self.contact = msgspec.json.decode(_CONTACT_FILE.read_bytes(), type=Contact)

    def record_contact(self, contact: Contact) -> None:
        self.contact = contact
        with suppress(OSError):  # If /run is full, the file is left empty, which counts as no contact.
            _CONTACT_FILE.write_bytes(msgspec.json.encode(contact))

    async def record(self, move: MoveInfo, *, for_history: bool) -> None:
        """Keep a move's outcome for `FollowMove`, and with `for_history` also for the balancer's history."""
        self.recent[move.move] = move
        if len(self.recent) > _RECENT_MOVES:
            self.recent.popitem(last=False)
        if for_history:
            entry = self._outcomes.entry(move.move)
            with suppress(OSError):  # If the disk is full, the outcome is still reported from memory.
                await entry.write(move)
            self.unreported[move.move] = entry, move

    async def flush(self) -> None:
        """Send a heartbeat now and wait briefly for it, so that the next `ps` shows what a command was just told."""
        self._tasks.changed.set()
        if not self.balancer_silent:
            await wait_event(self.next_sent, _FLUSH_SECONDS)

    async def deliver(self) -> bool:
        """Send a heartbeat now, and return whether the balancer has answered it."""
        self._tasks.changed.set()
        sent = self.next_sent
        await wait_event(sent, 2 * REPLY_SECONDS)  # An earlier heartbeat may still be waiting for its answer.
        return sent.is_set() and self.last_was_answered
