"""Carries one move's chunks: a TCP connection of its own, sealed with AES-256-GCM.

The key is made for this move and reaches the destination over CURVE, so only two listed migrators have it. Each
message's nonce is its direction and its number, so none can be changed, dropped, repeated or reordered unnoticed.
CURVE itself is several times slower, and that time would be spent in the freeze. Buffers are reused and TCP holds
the sender back, so a daemon's memory is the same for any size of task. All but `connect` and `listen` blocks.
"""

import asyncio
import itertools
import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.membership.members import Role
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.stream import throttle
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Header, Packed, Piece

PORT = 7424
KEY_BYTES = 32
GREETING_SECONDS = 2.0
SILENCE_SECONDS = 120.0  # a backstop: both ends watch each other's migrator, and give up far sooner
_MOVE_BYTES, _TAG_BYTES = 12, 16
_GREETING_BYTES = _MOVE_BYTES + _TAG_BYTES
_MAX_STRANGERS = 64
_TRIAL_SECONDS, _TRIAL_CHUNKS, _TRIAL_BYTES = 0.04, 64, 256 << 10
_SLICE_BYTES = 64 << 10  # under a cap
_GREETING, _OUTWARD, _BACK = 0, 1, 2


def _nonce(direction: int, number: int) -> bytes:
    return bytes([direction]) + number.to_bytes(11)


class _Sealed:
    def __init__(self, connection: socket.socket, key: bytes, sends: int, receives: int) -> None:
        self.connection, self._cipher = connection, AESGCM(key)
        self._sent = (_nonce(sends, number) for number in itertools.count())
        self._received = (_nonce(receives, number) for number in itertools.count())
        self._sealed, self._plain = (memoryview(bytearray(CHUNK_BYTES + 64)) for _ in range(2))
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data: bytes | memoryview) -> None:
        size = len(data) + _TAG_BYTES
        message = _at_least(self._sealed, envelope.LENGTH.size + size)
        envelope.LENGTH.pack_into(message, 0, size)
        self._cipher.encrypt_into(next(self._sent), data, None, message[envelope.LENGTH.size :])
        while message:
            sent = self.connection.send(message[:_SLICE_BYTES] if throttle.CAP.bytes_per_second else message)
            throttle.CAP.pay(sent)
            message = message[sent:]

    def receive(self) -> memoryview:
        """Good until the next call."""
        (size,) = envelope.LENGTH.unpack(self._read(envelope.LENGTH.size))
        try:
            if not _TAG_BYTES <= size <= envelope.MAX_MESSAGE_BYTES + _TAG_BYTES:
                raise InvalidTag
            plain = _at_least(self._plain, size - _TAG_BYTES)
            self._cipher.decrypt_into(next(self._received), self._read(size), None, plain)
        except InvalidTag:
            raise SojournError("The page stream was damaged on the way.") from None
        return plain

    def close(self) -> None:
        """From any thread. The descriptor itself goes with this object, once no thread can be using it."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> memoryview:
        rest = whole = _at_least(self._sealed, size)
        while rest:
            if not (length := self.connection.recv_into(rest)):
                raise ConnectionResetError(0, "the other end closed it")
            rest = rest[length:]
        return whole


def _at_least(buffer: memoryview, size: int) -> memoryview:
    return buffer[:size] if size <= len(buffer) else memoryview(bytearray(size))


class Sender:
    def __init__(self, host: str, address: tuple[str, int], move: str, key: bytes) -> None:
        self._host, self.bytes_sent = host, 0
        try:
            connection = socket.create_connection(address, GREETING_SECONDS)
            connection.sendall(move.encode() + AESGCM(key).encrypt(_nonce(_GREETING, 0), b"", None))
        except OSError as error:
            problem = f"{host} takes no page stream on port {address[1]}: {explain(error)}."
            raise SojournError(f"{problem} See that its firewall lets that TCP port through.") from None
        throttle.give_way(connection)
        self._sealed, self._squeezer = _Sealed(connection, key, _OUTWARD, _BACK), throttle.Compressor()

    def time_link(self) -> float:
        """Bytes a second. The first lot only fills what buffers there are."""
        noise, count = os.urandom(_TRIAL_BYTES), 1
        while True:
            began = time.monotonic()
            self._transmit(itertools.repeat((Header((), trial=True), noise), count), last=False)
            if (seconds := time.monotonic() - began) > _TRIAL_SECONDS or count >= _TRIAL_CHUNKS:
                return count * len(noise) / seconds
            count *= 4

    def send(self, chunks: Chunks, *, last: bool) -> None:
        """Returns once the destination has stored them all."""
        self._transmit(map(self._squeezed, chunks), last=last)

    def _squeezed(self, chunk: Packed) -> tuple[Header, bytes | memoryview]:
        packed = self._squeezer.squeeze(chunk[1])
        return Header(chunk[0], compressed=packed is not None), packed or chunk[1]

    def _transmit(self, chunks: Iterable[tuple[Header, bytes | memoryview]], *, last: bool) -> None:
        complaints = select.poll()
        complaints.register(self._sealed.connection, select.POLLIN)
        try:
            for header, payload in chunks:
                began = time.monotonic()
                self._sealed.send(envelope.encode(header))
                self._sealed.send(payload)
                self._squeezer.sent(len(payload), time.monotonic() - began)
                self.bytes_sent += 0 if header.trial else len(payload)
                if complaints.poll(0):
                    break
            else:
                self._sealed.send(envelope.encode(Header((), last)))
            if complaint := bytes(self._sealed.receive()):
                raise SojournError(f"{self._host} could not store the task: {complaint.decode(errors='replace')}.")
        except (ConnectionError, TimeoutError) as error:
            raise SojournError(
                f"The page stream to {self._host} broke: {explain(error)}.", ErrorKind.UNANSWERED
            ) from None

    def close(self) -> None:
        self._sealed.close()


async def connect(wire: Transport, host: str, move: str, key: bytes) -> Sender:
    peer = wire.members.find(host, Role.MIGRATOR)
    return await asyncio.to_thread(Sender, host, (peer.address or host, PORT), move, key)


class Sink(Protocol):
    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Receiver:
    def __init__(self, key: bytes, unpacker: Sink | None) -> None:
        """With no unpacker, the link can only be timed."""
        self._key, self._unpacker, self._decompressor = key, unpacker, zstandard.ZstdDecompressor()
        self._sealed: _Sealed | None = None
        self._closed = self.complete = False

    def admits(self, connection: socket.socket, proof: bytes) -> bool:
        """The first connection that proves it has the key, and no other."""
        if self._sealed or self._closed:
            return False
        try:
            AESGCM(self._key).decrypt(_nonce(_GREETING, 0), proof, None)
        except InvalidTag:
            return False
        self._sealed = _Sealed(connection, self._key, _BACK, _OUTWARD)
        return True

    def run(self) -> None:
        sealed = self._sealed
        assert sealed is not None
        try:
            while not self.complete:
                header = envelope.decode(sealed.receive(), Header)
                if header.pieces or header.trial:
                    self._take(sealed, header)
                    continue
                if header.last and self._unpacker:
                    self._unpacker.finish()
                    self.complete = True
                sealed.send(b"")
        except (SojournError, OSError, zstandard.ZstdError) as error:
            with suppress(OSError):
                sealed.send(explain(error).encode(errors="replace"))
                while sealed.connection.recv(CHUNK_BYTES):  # closing on unread data would reset, and lose the cause
                    pass
        finally:
            if self._unpacker:
                self._unpacker.close()

    def _take(self, sealed: _Sealed, header: Header) -> None:
        began, payload = time.monotonic(), sealed.receive()
        if len(payload) >= _SLICE_BYTES:
            throttle.keep_queue_short(sealed.connection, len(payload), time.monotonic() - began)
        if header.compressed:
            if not 0 <= zstandard.frame_content_size(payload) <= CHUNK_BYTES:
                raise SojournError("A compressed chunk of the page stream is too long.")
            payload = memoryview(self._decompressor.decompress(payload))
        if self._unpacker and header.pieces:
            self._unpacker.take(header.pieces, payload)

    def close(self) -> None:
        self._closed = True
        if self._sealed:
            self._sealed.close()


def listen(address: tuple[str, int], admit: Callable[[str, socket.socket, bytes], bool]) -> int:
    """Hands each connection, with the move that it names and its proof, to `admit`. Returns the port."""
    try:
        listener = socket.create_server(address)
    except OSError as error:
        problem = f"Cannot listen on port {address[1]}: {explain(error)}."
        raise SojournError(f"{problem} The page stream needs it; `ss -tlnp` shows what has it.") from None
    listener.setblocking(False)
    loop, strangers = asyncio.get_running_loop(), dict[socket.socket, asyncio.Task[None]]()

    async def greet(connection: socket.socket) -> None:
        greeting, admitted = b"", False
        try:
            with suppress(OSError):
                async with asyncio.timeout(GREETING_SECONDS):
                    while len(greeting) < _GREETING_BYTES:
                        if not (part := await loop.sock_recv(connection, _GREETING_BYTES - len(greeting))):
                            return
                        greeting += part
                admitted = admit(greeting[:_MOVE_BYTES].decode(errors="replace"), connection, greeting[_MOVE_BYTES:])
        finally:
            strangers.pop(connection, None)
            if not admitted:
                connection.close()

    async def accept() -> None:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(0.1)
                continue
            if len(strangers) >= _MAX_STRANGERS:  # a real source greets at once, so it is the oldest that goes
                strangers.pop(next(iter(strangers))).cancel()
            strangers[connection] = spawn(greet(connection))
            await asyncio.sleep(0)

    spawn(accept())
    return int(listener.getsockname()[1])
