"""What `exec` and a guest's agent say to each other. Both ends are the installation that ran `up`."""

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


class Request(TypedDict):
    """It travels by `json`, which unlike msgspec carries arguments that are not UTF-8."""

    version: int
    host: str
    user: str | None
    command: list[str]
    environment: dict[str, str]
    umask: int
    terminals: list[int]
    size: str  # of the first of those, in hex


class Frame(IntEnum):
    INPUT = 0  # an empty one ends it. The next waits for TAKEN, so that no signal queues behind unread input
    OUTPUT = 1
    ERRORS = 2
    REQUEST = 3
    TAKEN = 4
    SIGNAL = 5
    RESIZE = 6
    EXIT = 7


class Line:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader, self._sending = connection, connection.makefile("rb"), threading.Lock()

    def send(self, frame: Frame, data: bytes = b"") -> None:
        with self._sending:
            self._connection.sendall(_HEADER.pack(frame, len(data)) + data)

    def receive(self) -> tuple[Frame, bytes]:
        frame, size = _HEADER.unpack(self._read(_HEADER.size))
        return Frame(frame), self._read(size)

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionResetError("the other end has gone")
        return data


def read_some(fd: int) -> bytes:
    """Empty at the end, which for a terminal is an error."""
    while True:
        try:
            return os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            select.select([fd], [], [])
        except OSError:
            return b""


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
