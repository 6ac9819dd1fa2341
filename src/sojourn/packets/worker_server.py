"""The sockets of a main program: it lets its own workers in, carries their messages, and notices their silence."""

import os
import selectors
import socket
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from sojourn.packets import frames
from sojourn.packets.worker_connection import WorkerConnection

SILENCE_SECONDS = 5.0  # after which a worker's packets go to others
MOVE_SECONDS = 120.0  # the same, of one that is moving, or has only just arrived
MAX_STRANGERS = 128  # connections that have not proved themselves; the oldest makes way
TICK_SECONDS = 0.5
_GREETING_SECONDS = 10.0
JOINED, LOST = object(), object()
_boards: "weakref.WeakSet[WorkerServer]" = weakref.WeakSet()


class WorkerServer:
    """`wait` and `wake` are for any thread, and the rest for one at a time."""

    def __init__(self, setup: frames.Setup) -> None:
        self.secret = os.urandom(32).hex().encode()
        self.links: dict[str, WorkerConnection] = {}
        self._setup = setup
        self._strangers: list[WorkerConnection] = []
        self._listeners: list[socket.socket] = []
        self._selector = selectors.DefaultSelector()
        self._bell, self._rope = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._rung = False
        self._checked_at = 0.0
        _boards.add(self)

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._selector.register(listener, selectors.EVENT_READ)

    def wake(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(OSError):  # it has been closed
                self._rope.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def wait(self) -> list[tuple[selectors.SelectorKey, int]]:
        return self._selector.select(TICK_SECONDS)

    def hear(
        self, ready: list[tuple[selectors.SelectorKey, int]], now: float
    ) -> Iterator[tuple[WorkerConnection, Any]]:
        """Workers' messages, with JOINED before each one's first and LOST after its last."""
        for key, _ in ready:
            if key.fileobj is self._bell:
                self._bell.recv(1 << 10)
                self._rung = False
            elif isinstance(key.fileobj, socket.socket) and key.data is None:
                self._accept(key.fileobj, now)
            elif key.data.channel.socket.fileno() >= 0:
                yield from self._read(key.data, now)

    def flush(self, link: WorkerConnection) -> None:
        try:
            link.channel.flush()
        except OSError:  # the next read will fail too, after whatever the worker had still said
            link.channel.unsent.clear()
        if link.blocked != bool(link.channel.unsent):
            link.blocked = not link.blocked
            self._selector.modify(
                link.channel.socket, selectors.EVENT_READ | link.blocked * selectors.EVENT_WRITE, link
            )

    def fallen_silent(self, moving: Collection[str], now: float) -> list[WorkerConnection]:
        if (gap := now - self._checked_at) < TICK_SECONDS:
            return []
        self._checked_at = now
        if gap > 4 * TICK_SECONDS:  # it is this program that has stood still
            for link in (*self.links.values(), *self._strangers):
                link.heard_at = min(link.heard_at + gap, now)
        for link in [link for link in self._strangers if now - link.heard_at > _GREETING_SECONDS]:
            self.hang_up(link)
        silent = []
        for link in self.links.values():
            link.moving_at = now if link.task in moving else link.moving_at
            patience = MOVE_SECONDS if now - link.moving_at < SILENCE_SECONDS else SILENCE_SECONDS
            if not link.absent and now - link.heard_at > patience:
                silent.append(link)
        return silent

    def hang_up(self, link: WorkerConnection) -> None:
        self._selector.unregister(link.channel.socket)
        link.channel.socket.close()
        if link.task:
            del self.links[link.task]
        else:
            self._strangers.remove(link)

    def close(self) -> None:
        links = (link.channel.socket for link in (*self.links.values(), *self._strangers))
        for one in (*links, *self._listeners, self._bell, self._rope):
            one.close()
        self._selector.close()
        self.links.clear()

    def _accept(self, listener: socket.socket, now: float) -> None:
        try:
            link = WorkerConnection(listener.accept()[0], now)
        except (BlockingIOError, ConnectionError):
            return
        if len(self._strangers) >= MAX_STRANGERS:
            self.hang_up(self._strangers[0])
        self._strangers.append(link)
        self._selector.register(link.channel.socket, selectors.EVENT_READ, link)
        self.flush(link)

    def _read(self, link: WorkerConnection, now: float) -> Iterator[tuple[WorkerConnection, Any]]:
        try:
            if link.blocked:
                self.flush(link)
            if link.channel.fill() and link.task:
                link.heard_at = now
            while message := link.channel.take():
                if not link.task:
                    if (task := link.admit(message, self.secret, self._setup)) in self.links:
                        raise ConnectionAbortedError
                    self._strangers.remove(link)
                    link.task, link.heard_at, self.links[task], message = task, now, link, JOINED
                yield link, message
        except OSError:
            self.hang_up(link)
            if link.task:
                yield link, LOST


def _close_inherited() -> None:
    """Or a child of the main program would keep its workers alive."""
    for board in _boards:
        board.close()


os.register_at_fork(after_in_child=_close_inherited)
