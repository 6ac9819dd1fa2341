"""A ROUTER socket, served straight from the event loop. zmq.asyncio's futures would cost more than most answers do."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq

_AT_A_TIME = 32  # messages, before anything else gets a turn
_GATHERING_SECONDS = 0.02
# As plain numbers, since arithmetic on pyzmq's flags is slow.
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class RouterSocket:
    def __init__(self, router: zmq.Socket[Any], take: Callable[[bytes, zmq.Frame], None]) -> None:
        """`take` gets the name of the connection and the message. One of several parts is dropped."""
        self._router, self._socket, self._take = router, zmq.Socket[bytes].shadow(router), take
        self._loop, self._fd = asyncio.get_running_loop(), self._socket.fileno()
        self._look_is_due = self._gathering = False
        self._replies: list[tuple[bytes, bytes]] = []
        self._loop.add_reader(self._fd, self._stirred)
        self._look_if_needed()

    def reply(self, connection: bytes, data: bytes) -> None:
        self._replies.append((connection, data))
        if not self._gathering:
            self._send()
        elif len(self._replies) == 1:  # together they wake ZeroMQ's thread only once
            self._loop.call_soon(self._send)

    def gather(self, wanted: bool) -> None:
        """Lets messages wait a moment for each other. At a thousand a second, waking for each is most of the cost."""
        if wanted and not self._gathering:
            self._loop.remove_reader(self._fd)
        elif self._gathering and not wanted:
            self._loop.add_reader(self._fd, self._stirred)
        self._gathering = wanted
        self._look_if_needed()

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        self._router.close()

    def _send(self) -> None:
        replies, self._replies = self._replies, []
        for connection, data in () if self._router.closed else replies:
            with suppress(zmq.ZMQError):  # the asker has gone, or does not read: its own deadline tells it
                self._socket.send(connection, _MORE)
                self._socket.send(data, _LAST)
        self._look_if_needed()

    def _has_message(self) -> bool:
        return not self._router.closed and bool(int(self._socket.get(_EVENTS)) & _READABLE)

    def _look_if_needed(self) -> None:
        """The descriptor signals only a change, and any use of the socket may swallow that."""
        if self._look_is_due or self._router.closed:
            return
        if self._has_message():
            self._look_is_due = True
            self._loop.call_soon(self._look)
        elif self._gathering:
            self._look_is_due = True
            self._loop.call_later(_GATHERING_SECONDS, self._look)

    def _stirred(self) -> None:
        if not self._look_is_due:  # or each would plan a look of its own, and a backlog would crowd out all else
            self._look()

    def _look(self) -> None:
        self._look_is_due = True  # for as long as this one lasts
        try:
            for _ in range(0 if self._router.closed else _AT_A_TIME):
                try:
                    connection = self._socket.recv(_LAST)
                except zmq.Again:
                    break
                part = message = self._socket.recv(_LAST, copy=False)
                while part.more:
                    part = self._socket.recv(_LAST, copy=False)
                if part is message:
                    self._take(connection, message)
        finally:
            self._look_is_due = False
            self._look_if_needed()
