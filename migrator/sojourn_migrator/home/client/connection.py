"""Sends the client's requests to the server, and keeps each one until it is answered, over any number of connections.

A file operation is a generator. It yields a request and gets the reply back, or an OSError with the home's error code.
This costs a tenth of the time of an asyncio task, and the task waits for every microsecond of it.
"""

import errno
import heapq
import itertools
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from select import POLLOUT
from typing import Any

import msgspec

from sojourn.model.homes import HomeTraffic
from sojourn_migrator.home import wire
from sojourn_migrator.home.channel import FileChannel
from sojourn_migrator.home.client.libfuse import KernelRequest

log = logging.getLogger(__name__)
SILENCE_SECONDS = 2.0  # A home that has not answered for this long is shown as silent.
_CLOSE_DELAY_SECONDS = 0.002  # Nobody waits for a close, so it waits this long for a request to travel with.
_DECODER, _encode = msgspec.msgpack.Decoder(wire.FileReply), msgspec.msgpack.Encoder().encode
# An operation yields a request, or a number of seconds to sleep, or a function to call in another thread.
Steps = Generator[wire.FileRequest | float | Callable[[], None], Any, Any]


@dataclass(slots=True)
class FileOperation:
    """An operation that is under way, and the kernel's request for it if there is one."""

    steps: Steps
    kernel: KernelRequest | None = None
    is_recovery: bool = False  # Its requests go ahead of all others.


@dataclass(slots=True)
class _Pending:
    """A request that has no reply yet."""

    request: wire.FileRequest
    operation: FileOperation
    id: int = 0  # This is 0 until the request is first sent to the present server.
    in_doubt: bool = False


class HomeConnection:
    """Runs the operations. `recover` returns the steps that give a new server the client's state."""

    def __init__(self, recover: Callable[[], Steps], in_thread: Callable[[Callable[[], None], FileOperation], None]):
        self._recover, self._in_thread = recover, in_thread
        self.channel: FileChannel | None = None
        self._sent: deque[_Pending] = deque()
        self._unsent: deque[_Pending] = deque()
        self._closes: list[_Pending] = []
        self._closes_due = 0.0
        self._is_ready = self._has_state = False  # `_has_state` says that the server has all handles and locks.
        self._ids, self.answered_id = itertools.count(1), 0
        self._sleepers: list[tuple[float, int, FileOperation]] = []
        self._requests = self._bytes = 0
        self.marks = 0, 0
        self.has_changes = False  # This is set by each request that changes something.
        self._busy_seconds = self._heard_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._sent or self._unsent)

    @property
    def has_unanswered_writes(self) -> bool:
        return any(isinstance(one.request, wire.WriteData) for one in (*self._sent, *self._unsent))

    @property
    def waited_seconds(self) -> float:
        return time.monotonic() - self._heard_at if self.is_busy else 0.0

    @property
    def traffic(self) -> HomeTraffic | None:
        silent = waited if (waited := self.waited_seconds) > SILENCE_SECONDS else None
        return HomeTraffic(self._requests, self._bytes, self._busy_seconds, silent) if self._requests else None

    @property
    def next_wake_up(self) -> float | None:
        if self._closes:
            return min(self._closes_due, self._sleepers[0][0]) if self._sleepers else self._closes_due
        return self._sleepers[0][0] if self._sleepers else None

    def waiting_requests(self) -> Iterator[KernelRequest]:
        kernels = (one.operation.kernel for one in (*self._sent, *self._unsent))
        return (kernel for kernel in kernels if kernel and not kernel.is_answered)

    def start(self, steps: Steps) -> None:
        self.advance(FileOperation(steps))

    def advance(self, operation: FileOperation, reply: wire.FileReply | None = None) -> None:
        """Run an operation up to its next wait. If it ends without a reply to the kernel, reply with its outcome."""
        outcome = 0
        try:
            failed = reply is not None and reply.errno
            step = (
                operation.steps.throw(OSError(failed, os.strerror(failed))) if failed else operation.steps.send(reply)
            )
        except StopIteration:
            pass
        except OSError as error:
            outcome = error.errno or errno.EIO
        except Exception:
            log.exception("An operation on a home file met a bug.")
            outcome = errno.EIO
        else:
            if isinstance(step, float):
                heapq.heappush(self._sleepers, (time.monotonic() + step, id(operation), operation))
            elif callable(step):
                self._in_thread(step, operation)
            elif type(step) is wire.CloseHandle:
                if not self._closes:
                    self._closes_due = time.monotonic() + _CLOSE_DELAY_SECONDS
                self._closes.append(_Pending(step, operation))
            else:
                if self._closes:
                    self._submit_closes(more=not operation.is_recovery)
                self._submit(_Pending(step, operation))
            return
        if operation.kernel:
            operation.kernel.reply("err", outcome)

    def _submit_closes(self, *, more: bool) -> None:
        closes, self._closes = self._closes, []
        for pending in closes:
            self._submit(pending, more or pending is not closes[-1])

    def wake_sleepers(self) -> None:
        if self._closes and self._closes_due <= time.monotonic():
            self._submit_closes(more=False)
        while self._sleepers and self._sleepers[0][0] <= time.monotonic():
            self.advance(heapq.heappop(self._sleepers)[2])

    def connect(self, connection: socket.socket, key: bytes) -> None:
        self._disconnect()
        self.channel = FileChannel(connection, key, is_server=False)
        self.advance(FileOperation(self._resume(), is_recovery=True))

    def _resume(self) -> Steps:
        if not (yield wire.Resumption()).number:
            self._has_state = False
        if not self._has_state:
            for pending in self._unsent:
                pending.id, pending.in_doubt = 0, pending.in_doubt or bool(pending.id)
            channel = self.channel
            yield from self._recover()
            if channel is not self.channel:
                return
        self._is_ready = self._has_state = True
        while self._is_ready and self._unsent:
            self._send(self._unsent.popleft())

    def _submit(self, pending: _Pending, more: bool = False) -> None:
        if not (self._sent or self._unsent):
            self._heard_at = time.monotonic()
        self._requests += pending.operation.kernel is not None or isinstance(pending.request, wire.WriteData)
        self.has_changes = self.has_changes or wire.changes_something(pending.request)
        if self._is_ready and not self._unsent:
            self._send(pending, more)
        elif not pending.operation.is_recovery:
            self._unsent.append(pending)
        elif self.channel:
            self._send(pending)

    def _send(self, pending: _Pending, more: bool = False) -> None:
        assert self.channel is not None
        pending.id = pending.id or next(self._ids)
        self._sent.append(pending)
        frame = wire.RequestFrame(pending.id, self.answered_id, pending.request, pending.in_doubt, self.marks)
        message = _encode(frame)
        self._bytes += len(message)
        try:
            self.channel.send(message, more=more)
        except OSError:
            self._disconnect()

    def on_events(self, mask: int) -> None:
        if (channel := self.channel) is None:
            return
        try:
            if mask & POLLOUT:
                channel.send_backlog()
            for message in channel.receive() if mask != POLLOUT else ():
                reply, now = _DECODER.decode(message), time.monotonic()
                pending = self._sent.popleft()
                if not isinstance(pending.request, wire.Resumption):  # That is sent ahead of older requests.
                    self.answered_id = pending.id
                    self._busy_seconds += now - self._heard_at
                self._heard_at, self._bytes = now, self._bytes + len(message)
                self.advance(pending.operation, reply)
                if channel is not self.channel:
                    return
        except (OSError, IndexError, msgspec.DecodeError):
            self._disconnect()

    def _disconnect(self) -> None:
        if self.channel:
            self.channel.connection.close()
        self._unsent.extendleft(one for one in reversed(self._sent) if not one.operation.is_recovery)
        self._sent.clear()
        self.channel, self._is_ready = None, False
