"""The messages between a main program and its workers, and the buffered socket that carries them.

Packets and results are opaque bytes here, and nothing is unpickled. Until both ends have proved that they know the
pool's secret, no frame longer than a handshake message is read. Tags and the order of fields are on the wire.
"""

import hmac
import signal
import socket
import struct
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sojourn.text import MIB, format_size

VERSION = 1
MAX_BYTES = 64 * MIB  # the largest function, packet or result
HEARTBEAT_SECONDS = 1.0
SECRET_VARIABLE = "SOJOURN_PACKETS_SECRET"
HANDSHAKE_BYTES, FRAME_BYTES = 1 << 10, MAX_BYTES + MIB
_LENGTH = struct.Struct("!I")
_READ_BYTES = 1 << 17

# How a payload is run: as a Python call, as a command line with NULs between its words, or as a command's input.
Style = Literal["call", "arguments", "input"]


class WorkerMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """Serves as the base of all messages between a main program and a worker."""


class Challenge(WorkerMessage, frozen=True):
    """Opens the handshake: the main program asks the worker to prove that it knows the pool's secret."""

    version: int
    nonce: bytes


class ChallengeResponse(WorkerMessage, frozen=True, tag="Answer"):
    """Gives the worker's task and proof, and a nonce for the main program's own proof."""

    task: str
    nonce: bytes
    proof: bytes


class Welcome(WorkerMessage, frozen=True):
    """Completes the handshake with the main program's proof."""

    proof: bytes


class Setup(WorkerMessage, frozen=True):
    """Tells a worker that has just joined how to run packets."""

    style: Style
    time_limit_seconds: float | None = None
    module_path: tuple[bytes, ...] = ()


class DefineFunction(WorkerMessage, frozen=True, tag="Define"):
    """Sets the function for the packets that follow."""

    body: bytes


class RunPacket(WorkerMessage, frozen=True, tag="Run"):
    """Adds a packet to the worker's queue."""

    packet: int
    payload: bytes


class StopPackets(WorkerMessage, frozen=True, tag="Stop"):
    """Tells the worker to drop these packets, and to kill the one that is running if it is among them."""

    packets: tuple[int, ...]


class RecallPackets(WorkerMessage, frozen=True, tag="Recall"):
    """Asks the worker to give back those of these packets that it has not begun."""

    packets: tuple[int, ...]


class PacketDone(WorkerMessage, frozen=True, tag="Done"):
    """Reports a packet's result, as an encoded `PacketResult`."""

    packet: int
    seconds: float
    failed: bool
    outcome: bytes


class RunnerDied(WorkerMessage, frozen=True, tag="Died"):
    """Reports that the process that was running a packet died, and how."""

    packet: int
    how: str


class PacketsReturned(WorkerMessage, frozen=True, tag="Returned"):
    """Answers `RecallPackets` with the packets that the worker gave back."""

    packets: tuple[int, ...]


class WorkerHeartbeat(WorkerMessage, frozen=True, tag="Beat"):
    """Tells the main program that the worker is still alive."""


class PacketResult(Struct, frozen=True, array_like=True, gc=False):
    """Holds the result of a packet, in the form that the ledger stores."""

    data: bytes = b""  # standard output, or a pickled value or exception
    errors: bytes = b""  # standard error, or a traceback
    status: int = 0
    problem: str | None = None  # a sentence that says why the packet has no result of its own

    @property
    def failed(self) -> bool:
        return bool(self.status or self.problem)

    @property
    def failure_reason(self) -> str:
        """Return a sentence that says why the packet failed."""
        name = next((known.name for known in signal.Signals if known == self.status - 128), None)
        return self.problem or f"Its status was {self.status}{f', as from {name}' if name else ''}."


encode = msgspec.msgpack.Encoder().encode
decode_result = msgspec.msgpack.Decoder(PacketResult).decode
_ToWorker = Challenge | Welcome | Setup | DefineFunction | RunPacket | StopPackets | RecallPackets
_ToMain = ChallengeResponse | PacketDone | RunnerDied | PacketsReturned | WorkerHeartbeat
_decode = msgspec.msgpack.Decoder(_ToWorker | _ToMain).decode


def size_problem(what: str, size_bytes: int) -> str | None:
    """Return an error message if `size_bytes` is over the limit, and otherwise None."""
    if size_bytes <= MAX_BYTES:
        return None
    return f"{what} has {format_size(size_bytes)}, and the limit is {MAX_BYTES // MIB} MiB. Pass it in a shared file."


def proof(secret: bytes, role: Literal["main", "worker"], challenge: bytes, task: str, nonce: bytes) -> bytes:
    return hmac.digest(secret, encode((role, challenge, task, nonce)), "sha256")


class Channel:
    """Sends and receives length-prefixed messages. Socket errors and invalid data both raise OSError."""

    def __init__(self, connection: socket.socket, limit_bytes: int) -> None:
        self.socket, self.limit_bytes = connection, limit_bytes
        self.unsent = bytearray()
        self._unread = bytearray()

    def put(self, message: WorkerMessage) -> None:
        data = encode(message)
        self.unsent += _LENGTH.pack(len(data))
        self.unsent += data

    def flush(self) -> None:
        """Send the buffered data. On a non-blocking socket, send only as much as the socket accepts."""
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass

    def fill(self) -> bool:
        """Read from the socket once, and return whether any data arrived."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionResetError("the other end has closed the connection")
        self._unread += data
        return True

    def take(self) -> Any:
        """Return the next complete message from the read buffer, or None."""
        if len(self._unread) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._unread)
        if length > self.limit_bytes:
            raise ConnectionAbortedError("a message is too long")
        if len(self._unread) < (end := _LENGTH.size + length):
            return None
        try:
            message = _decode(self._unread[_LENGTH.size : end])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise ConnectionAbortedError("a message is malformed") from None
        del self._unread[:end]
        return message

    def receive(self) -> Any:
        """Wait for the next message. The socket must be blocking."""
        while (message := self.take()) is None:
            self.fill()
        return message
