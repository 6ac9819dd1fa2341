"""Reads the unread messages of a socket with MSG_PEEK, which leaves them in the socket.

A peek marks a datagram, and later peeks at an offset skip an empty datagram that is marked. A queue with an empty
datagram behind its first one must therefore be refilled before the task resumes, or the next dump would miss that
datagram.
"""

import socket
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from sojourn.text import MIB
from sojourn_migrator.supplements.sockets import access
from sojourn_migrator.supplements.sockets.access import SO_PEEK_OFF, Option, SocketBusy, SocketFd

MAX_BYTES, MAX_MESSAGES = 64 * MIB, 16384  # the limits for all of a task's sockets together
_PIECE_BYTES, _CONTROL_BYTES = 1 << 16, 1024
_OFFSET = socket.SOL_SOCKET, SO_PEEK_OFF


class Peeked(NamedTuple):
    """Holds one unread message, with its control messages and its sender's address."""

    data: bytes
    control: dict[Option, bytes]
    sender: Any


class Peeker:
    """Reads the queues of one dump, and counts their messages against the limits."""

    def __init__(self, marked: set[int]) -> None:
        # The inodes of the sockets in which a peek would miss a marked datagram. This set outlasts the dump.
        self.marked = marked
        self._bytes = self._messages = 0

    def peek_all(self, inode: int, place: SocketFd, handle: socket.socket, allowed: set[Option]) -> list[Peeked]:
        """Return a socket's unread messages. `allowed` has the kinds of control message that a restore can recreate.

        The caller must turn some kind of control message on, because only that tells an empty message from the end of
        file.
        """
        if inode in self.marked:
            raise SocketBusy(place, "has empty datagrams that it has not read yet")
        found: list[Peeked] = []
        with closing(_unread_messages(handle)) as messages:
            for message in messages:
                if found and not message.data:
                    self.marked.add(inode)
                found.append(message)
                if message.control.keys() - allowed:
                    raise SocketBusy(place, "has unread messages whose time stamps or other control data would change")
                self._bytes, self._messages = self._bytes + len(message.data), self._messages + 1
                if self._bytes > MAX_BYTES or self._messages > MAX_MESSAGES:
                    limit = f"{MAX_BYTES // MIB} MiB or {MAX_MESSAGES} messages"
                    raise SocketBusy(place, f"has over {limit} unread in sockets")
        return found


def discard(handle: socket.socket, count: int) -> None:
    """Remove the first `count` datagrams from a socket's queue."""
    with access.overridden(handle, {_OFFSET: -1}):
        for _ in range(count):
            handle.recv(1, socket.MSG_DONTWAIT)


def _unread_messages(handle: socket.socket) -> Generator[Peeked, None, None]:
    with suppress(BlockingIOError):
        with access.overridden(handle, {_OFFSET: -1}):  # Without an offset, even a marked datagram shows.
            first, _ = _peek(handle)
        if first and not first.data:
            yield first
        original = handle.getsockopt(*_OFFSET)
        handle.setsockopt(*_OFFSET, 0)
        try:
            while True:
                message, is_truncated = _peek(handle)
                if message is None:
                    return
                pieces = [message.data]
                while is_truncated:
                    rest, is_truncated = _peek(handle)
                    pieces.append(rest.data if rest else b"")
                yield message._replace(data=b"".join(pieces))
        finally:
            handle.setsockopt(*_OFFSET, original)


def _peek(handle: socket.socket) -> tuple[Peeked | None, bool]:
    """Return the next piece of a message, or None at the end of file, and whether more of that message follows."""
    data, control, flags, sender = handle.recvmsg(_PIECE_BYTES, _CONTROL_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    if not data and (not control or handle.type == socket.SOCK_STREAM):
        return None, False
    return Peeked(data, {(level, kind): body for level, kind, body in control}, sender), bool(flags & socket.MSG_TRUNC)
