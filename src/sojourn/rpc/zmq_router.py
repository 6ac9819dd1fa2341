"""Serves a ROUTER socket directly from the event loop, because zmq.asyncio's futures cost more than most handlers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq

_MESSAGES_PER_POLL = 32  # The most messages that are received before other callbacks get a turn.
_BATCHING_SECONDS = 0.02
# These are plain integers, because arithmetic on pyzmq's flag enums is slow.
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class RouterSocket:
    """Receives requests on a ROUTER socket, and sends each reply to the connection that its request came from."""

    def __init__(self, router: zmq.Socket[Any], on_message: Callable[[bytes, zmq.Frame], None]) -> None:
        """`on_message` gets the connection's routing id and the message. Multipart messages are dropped."""
        self._router, self._socket, self._on_message = router, zmq.Socket[bytes].shadow(router), on_message
        self._loop, self._fd = asyncio.get_running_loop(), self._socket.fileno()
        self._poll_is_due = self._batching = False
        self._replies: list[tuple[bytes, bytes]] = []
        self._loop.add_reader(self._fd, self._on_readable)
        self._poll_if_needed()

    def reply(self, connection: bytes, data: bytes) -> None:
        self._replies.append((connection, data))
        if not self._batching:
            self._send()
        elif len(self._replies) == 1:  # Replies that are sent together wake ZeroMQ's I/O thread only once.
            self._loop.call_soon(self._send)

    def set_batching(self, enabled: bool) -> None:
        """Turn batching on or off. With batching, the socket is polled on a timer, and messages wait a moment.

        At a thousand messages a second, waking up for each message is most of the cost.
        """
        if enabled and not self._batching:
            self._loop.remove_reader(self._fd)
        elif self._batching and not enabled:
            self._loop.add_reader(self._fd, self._on_readable)
        self._batching = enabled
        self._poll_if_needed()

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        self._router.close()

    def _send(self) -> None:
        replies, self._replies = self._replies, []
        for connection, data in () if self._router.closed else replies:
            # If the caller has gone or does not read, its own deadline will tell it of the failure.
            with suppress(zmq.ZMQError):
                self._socket.send(connection, _MORE)
                self._socket.send(data, _LAST)
        self._poll_if_needed()

    def _has_message(self) -> bool:
        return not self._router.closed and bool(int(self._socket.get(_EVENTS)) & _READABLE)

    def _poll_if_needed(self) -> None:
        """Schedule a poll if a message is waiting, or if batching is on.

        ZeroMQ's descriptor is edge-triggered, and any use of the socket may consume the edge.
        """
        if self._poll_is_due or self._router.closed:
            return
        if self._has_message():
            self._poll_is_due = True
            self._loop.call_soon(self._poll)
        elif self._batching:
            self._poll_is_due = True
            self._loop.call_later(_BATCHING_SECONDS, self._poll)

    def _on_readable(self) -> None:
        # Otherwise each wake-up would schedule its own poll, and a backlog would starve all other work.
        if not self._poll_is_due:
            self._poll()

    def _poll(self) -> None:
        self._poll_is_due = True  # No other poll is scheduled while this poll runs.
        try:
            for _ in range(0 if self._router.closed else _MESSAGES_PER_POLL):
                try:
                    connection = self._socket.recv(_LAST)
                except zmq.Again:
                    break
                part = message = self._socket.recv(_LAST, copy=False)
                while part.more:
                    part = self._socket.recv(_LAST, copy=False)
                if part is message:
                    self._on_message(connection, message)
        finally:
            self._poll_is_due = False
            self._poll_if_needed()
