"""Carries one move's chunks over a TCP connection of its own, encrypted with AES-256-GCM.

The key is generated for this move and reaches the destination over ZeroMQ's CURVE, so only two listed migrators have
it. A message's nonce consists of its direction and its number, so no message can be changed, dropped, repeated or
reordered unnoticed. CURVE itself is several times slower, and that time would be spent in the freeze.

Buffers are reused and TCP holds the sender back, so a daemon needs the same memory for a task of any size. Everything
here blocks, except `connect` and `listen`.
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
from sojourn_migrator.stream import rate_control
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunk, ChunkHeader, Chunks, Piece

PORT = 7424
KEY_BYTES = 32
GREETING_SECONDS = 2.0
TIMEOUT_SECONDS = 120.0  # This is only a last resort. Each end watches the other's migrator, and gives up far sooner.
_ID_BYTES, _TAG_BYTES = 12, 16
_GREETING_BYTES = _ID_BYTES + _TAG_BYTES
_MAX_UNVERIFIED = 64
_TEST_SECONDS, _TEST_CHUNKS, _TEST_BYTES = 0.04, 64, 256 << 10
_SLICE_BYTES = 64 << 10  # The size of each write while a bandwidth limit applies.
_GREETING, _OUTWARD, _BACK = 0, 1, 2


def _nonce(direction: int, number: int) -> bytes:
    return bytes([direction]) + number.to_bytes(11)


class _EncryptedChannel:
    """Sends and receives encrypted messages on a TCP connection, each after its length."""

    def __init__(self, connection: socket.socket, key: bytes, send_direction: int, receive_direction: int) -> None:
        self.connection, self._cipher = connection, AESGCM(key)
        self._send_nonces = (_nonce(send_direction, number) for number in itertools.count())
        self._receive_nonces = (_nonce(receive_direction, number) for number in itertools.count())
        self._ciphertext, self._plaintext = (memoryview(bytearray(CHUNK_BYTES + 64)) for _ in range(2))
        connection.settimeout(TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data: bytes | memoryview) -> None:
        size = len(data) + _TAG_BYTES
        message = _at_least(self._ciphertext, envelope.LENGTH.size + size)
        envelope.LENGTH.pack_into(message, 0, size)
        self._cipher.encrypt_into(next(self._send_nonces), data, None, message[envelope.LENGTH.size :])
        while message:
            is_limited = rate_control.BANDWIDTH_LIMIT.bytes_per_second
            sent = self.connection.send(message[:_SLICE_BYTES] if is_limited else message)
            rate_control.BANDWIDTH_LIMIT.consume(sent)
            message = message[sent:]

    def receive(self) -> memoryview:
        """Return the next message, which is valid only until the next call."""
        (size,) = envelope.LENGTH.unpack(self._read(envelope.LENGTH.size))
        try:
            if not _TAG_BYTES <= size <= envelope.MAX_MESSAGE_BYTES + _TAG_BYTES:
                raise InvalidTag
            plain = _at_least(self._plaintext, size - _TAG_BYTES)
            self._cipher.decrypt_into(next(self._receive_nonces), self._read(size), None, plain)
        except InvalidTag:
            raise SojournError("The page stream was damaged on the way.") from None
        return plain

    def close(self) -> None:
        """Shut the connection down, from any thread.

        The descriptor is closed only with this object, once no thread can be using it.
        """
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> memoryview:
        rest = whole = _at_least(self._ciphertext, size)
        while rest:
            if not (length := self.connection.recv_into(rest)):
                raise ConnectionResetError(0, "the other end closed it")
            rest = rest[length:]
        return whole


def _at_least(buffer: memoryview, size: int) -> memoryview:
    return buffer[:size] if size <= len(buffer) else memoryview(bytearray(size))


def address_of(transport: Transport, host: str) -> tuple[str, int]:
    return transport.members.find(host, Role.MIGRATOR).address or host, PORT


def greet(host: str, address: tuple[str, int], token: str, key: bytes) -> socket.socket:
    """Connect to a migrator that expects a connection under this token, and prove that the caller has the key."""
    try:
        connection = socket.create_connection(address, GREETING_SECONDS)
        connection.sendall(token.encode() + AESGCM(key).encrypt(_nonce(_GREETING, 0), b"", None))
    except OSError as error:
        problem = f"{host} does not accept the page stream on port {address[1]}: {explain(error)}."
        raise SojournError(f"{problem} See that its firewall lets that TCP port through.") from None
    return connection


def proves(proof: bytes, key: bytes) -> bool:
    try:
        AESGCM(key).decrypt(_nonce(_GREETING, 0), proof, None)
    except InvalidTag:
        return False
    return True


class StreamSender:
    """The source's end of a page stream. It connects, proves that it has the key, and sends chunks."""

    def __init__(self, host: str, address: tuple[str, int], move: str, key: bytes) -> None:
        self._host, self.bytes_sent = host, 0
        connection = greet(host, address, move, key)
        rate_control.mark_lower_effort(connection)
        self._channel, self._compressor = _EncryptedChannel(connection, key, _OUTWARD, _BACK), rate_control.Compressor()

    def measure_link(self) -> float:
        """Measure the link's speed in bytes a second, with ever larger batches. The first only fills the buffers.

        One slow batch may be a hiccup of either host, so it takes two to end the measurement early.
        """
        noise, count, slow_rate = os.urandom(_TEST_BYTES), 1, 0.0
        while True:
            began = time.monotonic()
            self._transmit(itertools.repeat((ChunkHeader((), is_speed_test=True), noise), count), last=False)
            rate = count * len(noise) / (seconds := time.monotonic() - began)
            if count >= _TEST_CHUNKS or (seconds > _TEST_SECONDS and slow_rate):
                return max(rate, slow_rate)
            count, slow_rate = (count, rate) if seconds > _TEST_SECONDS else (4 * count, 0.0)

    def send(self, chunks: Chunks, *, last: bool) -> None:
        """Send the chunks, and return once the destination has stored them all."""
        self._transmit(map(self._compress, chunks), last=last)

    def _compress(self, chunk: Chunk) -> tuple[ChunkHeader, bytes | memoryview]:
        compressed = self._compressor.compress(chunk[1])
        return ChunkHeader(chunk[0], compressed=compressed is not None), compressed or chunk[1]

    def _transmit(self, chunks: Iterable[tuple[ChunkHeader, bytes | memoryview]], *, last: bool) -> None:
        poller = select.poll()
        poller.register(self._channel.connection, select.POLLIN)
        try:
            for header, payload in chunks:
                began = time.monotonic()
                self._channel.send(envelope.encode(header))
                self._channel.send(payload)
                self._compressor.record_send(len(payload), time.monotonic() - began)
                self.bytes_sent += 0 if header.is_speed_test else len(payload)
                if poller.poll(0):
                    break
            else:
                self._channel.send(envelope.encode(ChunkHeader((), last)))
            if failure := bytes(self._channel.receive()):
                raise SojournError(f"{self._host} could not store the task: {failure.decode(errors='replace')}.")
        except (ConnectionError, TimeoutError) as error:
            problem = f"The page stream to {self._host} broke: {explain(error)}."
            raise SojournError(problem, ErrorKind.UNANSWERED) from None

    def close(self) -> None:
        self._channel.close()


async def connect(transport: Transport, host: str, move: str, key: bytes) -> StreamSender:
    return await asyncio.to_thread(StreamSender, host, address_of(transport, host), move, key)


class ChunkSink(Protocol):
    """Stores the chunks that a `StreamReceiver` receives."""

    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class StreamReceiver:
    """The destination's end of a page stream. It passes the chunks to a sink, and reports failures to the source."""

    def __init__(self, key: bytes, sink: ChunkSink | None) -> None:
        """Without a sink, the stream can only measure the link's speed."""
        self._key, self._sink, self._decompressor = key, sink, zstandard.ZstdDecompressor()
        self._channel: _EncryptedChannel | None = None
        self._closed = self.complete = False

    def accept(self, connection: socket.socket, proof: bytes) -> bool:
        """Accept the first connection that proves that it has the key. Return False for every other connection."""
        if self._channel or self._closed or not proves(proof, self._key):
            return False
        self._channel = _EncryptedChannel(connection, self._key, _BACK, _OUTWARD)
        return True

    def run(self) -> None:
        channel = self._channel
        assert channel is not None
        try:
            while not self.complete:
                header = envelope.decode(channel.receive(), ChunkHeader)
                if header.pieces or header.is_speed_test:
                    self._take(channel, header)
                    continue
                if header.last and self._sink:
                    self._sink.finish()
                    self.complete = True
                channel.send(b"")
        except (SojournError, OSError, zstandard.ZstdError) as error:
            with suppress(OSError):
                channel.send(explain(error).encode(errors="replace"))
                # Closing with unread data would reset the connection, and the source would lose the error.
                while channel.connection.recv(CHUNK_BYTES):
                    pass
        finally:
            if self._sink:
                self._sink.close()

    def _take(self, channel: _EncryptedChannel, header: ChunkHeader) -> None:
        began, payload = time.monotonic(), channel.receive()
        if len(payload) >= _SLICE_BYTES:
            rate_control.keep_queue_short(channel.connection, len(payload), time.monotonic() - began)
        if header.compressed:
            if not 0 <= zstandard.frame_content_size(payload) <= CHUNK_BYTES:
                raise SojournError("A compressed chunk of the page stream is too long.")
            payload = memoryview(self._decompressor.decompress(payload))
        if self._sink and header.pieces:
            self._sink.take(header.pieces, payload)

    def close(self) -> None:
        self._closed = True
        if self._channel:
            self._channel.close()


def listen(address: tuple[str, int], admit: Callable[[str, socket.socket, bytes], bool]) -> int:
    """Listen for page streams, and return the port.

    `admit` is called with the move that each connection names, the connection and its proof of the key. The connection
    is closed unless `admit` returns True.
    """
    try:
        listener = socket.create_server(address)
    except OSError as error:
        problem = f"Cannot listen on port {address[1]}: {explain(error)}."
        raise SojournError(f"{problem} The page stream needs it; `ss -tlnp` shows what has it.") from None
    listener.setblocking(False)
    loop, unverified = asyncio.get_running_loop(), dict[socket.socket, asyncio.Task[None]]()

    async def greet(connection: socket.socket) -> None:
        greeting, admitted = b"", False
        try:
            with suppress(OSError):
                async with asyncio.timeout(GREETING_SECONDS):
                    while len(greeting) < _GREETING_BYTES:
                        if not (part := await loop.sock_recv(connection, _GREETING_BYTES - len(greeting))):
                            return
                        greeting += part
                admitted = admit(greeting[:_ID_BYTES].decode(errors="replace"), connection, greeting[_ID_BYTES:])
        finally:
            unverified.pop(connection, None)
            if not admitted:
                connection.close()

    async def accept() -> None:
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # The process has run out of descriptors for now.
                await asyncio.sleep(0.1)
                continue
            # A real source sends its greeting at once, so drop the oldest connection.
            if len(unverified) >= _MAX_UNVERIFIED:
                unverified.pop(next(iter(unverified))).cancel()
            unverified[connection] = spawn(greet(connection))
            await asyncio.sleep(0)

    spawn(accept())
    return int(listener.getsockname()[1])
