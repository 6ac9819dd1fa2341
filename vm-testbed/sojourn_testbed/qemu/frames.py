"""The protocol between `exec` and a guest's agent. Both ends come from the installation that ran `up`."""

import os
import select
import socket
import struct
import threading
from enum import IntEnum
from typing import TypedDict

VERSION = 1
CHUNK_BYTES = 65536
_HEADER = struct.Struct("!BI")


class ExecRequest(TypedDict):
    """Describes the command to run.

    It is encoded with `json`, because msgspec cannot carry arguments that are not UTF-8.
    """

    version: int
    host: str
    user: str | None
    command: list[str]
    environment: dict[str, str]
    umask: int
    terminals: list[int]
    size: str  # the window size of the first of those terminals, in hex


class FrameType(IntEnum):
    """Identifies what a frame carries. The first three values are the file descriptors of the standard streams."""

    # An empty INPUT frame ends the input. Each INPUT frame waits for the previous one's INPUT_ACK, so that no signal
    # queues behind unread input.
    INPUT = 0
    OUTPUT = 1
    ERRORS = 2
    REQUEST = 3
    INPUT_ACK = 4
    SIGNAL = 5
    RESIZE = 6
    EXIT = 7


class AgentConnection:
    """Sends and receives frames over the TCP connection between `exec` and an agent. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader, self._sending = connection, connection.makefile("rb"), threading.Lock()

    def send(self, frame: FrameType, data: bytes = b"") -> None:
        with self._sending:
            self._connection.sendall(_HEADER.pack(frame, len(data)) + data)

    def receive(self) -> tuple[FrameType, bytes]:
        frame, size = _HEADER.unpack(self._read(_HEADER.size))
        return FrameType(frame), self._read(size)

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionResetError("the other end has gone")
        return data


def read_some(fd: int) -> bytes:
    """Read one chunk, or return b"" at the end of the stream, which a terminal reports as an error."""
    while True:
        try:
            return os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            select.select([fd], [], [])
        except OSError:
            return b""
