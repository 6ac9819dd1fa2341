"""The main program's sockets for its workers."""

import os
import selectors
import socket
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from sojourn.packets import frames
from sojourn.packets.worker_connection import WorkerConnection

SILENCE_SECONDS = 5.0  # After this much silence, a worker's packets go to other workers.
MOVE_SECONDS = 120.0  # the same limit for a worker that is moving or has just arrived
MAX_UNAUTHENTICATED = 128  # At this many unauthenticated connections, the oldest is closed.
TICK_SECONDS = 0.5
_HANDSHAKE_SECONDS = 10.0
JOINED, LOST = object(), object()
Ready = list[tuple[selectors.SelectorKey, int]]  # the sockets that are ready, each with its events
_servers: "weakref.WeakSet[WorkerServer]" = weakref.WeakSet()


class WorkerServer:
    """Authenticates workers, carries their messages, and detects silent workers.

    Any thread may call `wait` and `wake`. Only one thread at a time may call the other methods.
    """

    def __init__(self, setup: frames.Setup) -> None:
        self.secret = os.urandom(32).hex().encode()
        self.workers: dict[str, WorkerConnection] = {}
        self._setup = setup
        self._pending: list[WorkerConnection] = []  # connections that have not authenticated yet
        self._listeners: list[socket.socket] = []
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        self._is_woken = False
        self._checked_at = 0.0
        _servers.add(self)

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._selector.register(listener, selectors.EVENT_READ)

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            with suppress(OSError):  # The server has been closed.
                self._wakeup_writer.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def wait(self) -> Ready:
        return self._selector.select(TICK_SECONDS)

    def receive(self, ready: Ready, now: float) -> Iterator[tuple[WorkerConnection, Any]]:
        """Yield the workers' messages, with JOINED before each worker's first message and LOST after its last."""
        for key, _ in ready:
            if key.fileobj is self._wakeup_reader:
                self._wakeup_reader.recv(1 << 10)
                self._is_woken = False
            elif isinstance(key.fileobj, socket.socket) and key.data is None:
                self._accept(key.fileobj, now)
            elif key.data.channel.socket.fileno() >= 0:
                yield from self._read(key.data, now)

    def flush(self, worker: WorkerConnection) -> None:
        try:
            worker.channel.flush()
        except OSError:  # The next read fails too, after it has returned whatever the worker had sent.
            worker.channel.unsent.clear()
        if worker.blocked != bool(worker.channel.unsent):
            worker.blocked = not worker.blocked
            events = selectors.EVENT_READ | worker.blocked * selectors.EVENT_WRITE
            self._selector.modify(worker.channel.socket, events, worker)

    def find_silent(self, moving: Collection[str], now: float) -> list[WorkerConnection]:
        """Return the workers that have just become silent, and close connections whose handshake has timed out."""
        if (gap := now - self._checked_at) < TICK_SECONDS:
            return []
        self._checked_at = now
        # This program was itself suspended, so the gap does not count as the workers' silence.
        if gap > 4 * TICK_SECONDS:
            for worker in (*self.workers.values(), *self._pending):
                worker.received_at = min(worker.received_at + gap, now)
        for worker in [worker for worker in self._pending if now - worker.received_at > _HANDSHAKE_SECONDS]:
            self.disconnect(worker)
        silent = []
        for worker in self.workers.values():
            worker.moving_at = now if worker.task in moving else worker.moving_at
            timeout = MOVE_SECONDS if now - worker.moving_at < SILENCE_SECONDS else SILENCE_SECONDS
            if not worker.silent and now - worker.received_at > timeout:
                silent.append(worker)
        return silent

    def disconnect(self, worker: WorkerConnection) -> None:
        self._selector.unregister(worker.channel.socket)
        worker.channel.socket.close()
        if worker.task:
            del self.workers[worker.task]
        else:
            self._pending.remove(worker)

    def close(self) -> None:
        sockets = (worker.channel.socket for worker in (*self.workers.values(), *self._pending))
        for sock in (*sockets, *self._listeners, self._wakeup_reader, self._wakeup_writer):
            sock.close()
        self._selector.close()
        self.workers.clear()

    def _accept(self, listener: socket.socket, now: float) -> None:
        try:
            worker = WorkerConnection(listener.accept()[0], now)
        except (BlockingIOError, ConnectionError):
            return
        if len(self._pending) >= MAX_UNAUTHENTICATED:
            self.disconnect(self._pending[0])
        self._pending.append(worker)
        self._selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
        self.flush(worker)

    def _read(self, worker: WorkerConnection, now: float) -> Iterator[tuple[WorkerConnection, Any]]:
        try:
            if worker.blocked:
                self.flush(worker)
            if worker.channel.fill() and worker.task:
                worker.received_at = now
            while message := worker.channel.take():
                if not worker.task:
                    if (task := worker.authenticate(message, self.secret, self._setup)) in self.workers:
                        raise ConnectionAbortedError
                    self._pending.remove(worker)
                    worker.task, worker.received_at, self.workers[task], message = task, now, worker, JOINED
                yield worker, message
        except OSError:
            self.disconnect(worker)
            if worker.task:
                yield worker, LOST


def _close_inherited() -> None:
    """Close the sockets in a forked child of the main program, which would otherwise keep the workers alive."""
    for server in _servers:
        server.close()


os.register_at_fork(after_in_child=_close_inherited)
