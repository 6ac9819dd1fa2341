"""Carries the messages of home files over a TCP or Unix connection, encrypted with AES-256-GCM. Nothing here blocks.

Each connection has a key of its own, which the two migrators have exchanged over CURVE. As in the page stream, a
message's nonce consists of its direction and its number.
"""

import itertools
import select
import socket
from collections import deque
from collections.abc import Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sojourn.rpc.envelope import LENGTH
from sojourn.text import MIB

MAX_MESSAGE_BYTES = 4 * MIB
_TO_SERVER, _TO_CLIENT = b"\1", b"\2"  # The direction 0 belongs to the greeting that has opened the connection.
# The kernel ends a connection whose peer is silent for this long. A new connection then gets through as soon as the
# peer is back, whereas TCP's own retransmissions would by then be minutes apart.
_SILENCE_SECONDS = 5


class FileChannel:
    """One end of a connection. `send` and `receive` raise OSError once the connection is broken."""

    def __init__(self, connection: socket.socket, key: bytes, *, is_server: bool) -> None:
        self.connection, self._cipher = connection, AESGCM(key)
        self._outward, self._inward = (_TO_CLIENT, _TO_SERVER) if is_server else (_TO_SERVER, _TO_CLIENT)
        self._sent, self._received = itertools.count(), itertools.count()
        self._batch: list[bytes] = []
        self._unsent: deque[memoryview] = deque()
        self._buffer, self._start, self._end = memoryview(bytearray(64 << 10)), 0, 0
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, _SILENCE_SECONDS),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS),
        ) * (connection.family != socket.AF_UNIX):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    @property
    def events(self) -> int:
        """The events to poll the connection for."""
        return select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN

    def send(self, message: bytes, *, more: bool = False) -> None:
        """Send a message. With `more`, it waits for the next one or for `flush`, so that the peer wakes only once."""
        sealed = self._cipher.encrypt(self._outward + next(self._sent).to_bytes(11), message, None)
        self._batch += LENGTH.pack(len(sealed)), sealed
        if not more:
            self.flush()

    def flush(self) -> None:
        if self._batch:
            self._unsent.append(memoryview(b"".join(self._batch)))
            self._batch.clear()
            if len(self._unsent) == 1:
                self.send_backlog()

    def send_backlog(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                if (count := self.connection.send(unsent[0])) < len(unsent[0]):
                    unsent[0] = unsent[0][count:]
                    return
                unsent.popleft()
        except BlockingIOError:
            pass

    def receive(self) -> Iterator[bytes]:
        """Read once, and yield the messages that are then complete."""
        try:
            if not (count := self.connection.recv_into(self._buffer[self._end :])):
                raise ConnectionResetError
        except BlockingIOError:
            return
        self._end += count
        needed = LENGTH.size
        while self._end - self._start >= LENGTH.size:
            needed = LENGTH.size + LENGTH.unpack_from(self._buffer, self._start)[0]
            if needed > MAX_MESSAGE_BYTES:
                raise ConnectionAbortedError
            if self._end - self._start < needed:
                break
            sealed = self._buffer[self._start + LENGTH.size : self._start + needed]
            self._start, needed = self._start + needed, LENGTH.size
            try:
                yield self._cipher.decrypt(self._inward + next(self._received).to_bytes(11), sealed, None)
            except InvalidTag:
                raise ConnectionAbortedError from None
        self._make_room(needed)

    def _make_room(self, needed: int) -> None:
        """Move the incomplete message to the front of a buffer that can hold all of it."""
        if self._start or needed > len(self._buffer):
            rest = self._buffer[self._start : self._end]
            if needed > len(self._buffer):
                self._buffer = memoryview(bytearray(2 * needed))
            self._buffer[: len(rest)] = rest
            self._start, self._end = 0, len(rest)
