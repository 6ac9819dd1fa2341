"""Carries requests over a Unix stream socket with asyncio, between commands, the migrator, keepers and user helpers."""

import asyncio
import itertools
import socket
import struct
from collections.abc import Callable, Container
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.rpc import envelope, pending_calls
from sojourn.rpc.versions import COMMANDS, Versions

R = TypeVar("R")
Sender = TypeVar("Sender")
MAX_OPEN_REQUESTS = 64
_BROKEN = (OSError, asyncio.IncompleteReadError, SojournError)


def peer_ids(writer: asyncio.StreamWriter) -> tuple[int, int, int]:
    """Return the PID, uid and gid of the process at the other end."""
    layout = struct.Struct("iII")
    connection = writer.get_extra_info("socket")
    pid, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, uid, gid


async def _receive(reader: asyncio.StreamReader, into: type[R], on_length: Callable[[int], None] | None = None) -> R:
    (length,) = envelope.LENGTH.unpack(await reader.readexactly(envelope.LENGTH.size))
    if length > envelope.MAX_MESSAGE_BYTES:
        raise SojournError(f"A message exceeds the limit of {envelope.MAX_MESSAGE_BYTES >> 20} MiB.", ErrorKind.REFUSED)
    if on_length:
        on_length(length)
    return envelope.decode(await reader.readexactly(length), into)


async def serve(
    router: envelope.Router[Sender],
    sender: Sender,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    max_concurrent: int = MAX_OPEN_REQUESTS,
    always_answered: Container[str] = (),
    on_length: Callable[[int], None] | None = None,
    *,
    speaks: Versions = COMMANDS,
) -> None:
    """Answer requests until the other end closes the connection. A request that is under way then still finishes.

    If that request's kind is in `always_answered`, its reply is still sent, since the other end may have closed only
    its sending side. `on_length` gets each request's length before the request is read, and may raise to refuse it.
    """
    slots, unanswered = asyncio.Semaphore(max_concurrent), set[asyncio.Task[None]]()

    async def answer(request: envelope.RequestEnvelope) -> None:
        try:
            if problem := speaks.rejection(request.version):
                response = envelope.failure(request.id, SojournError(problem))
            else:
                response = await router.answer(sender, request)
            if not writer.is_closing():
                writer.write(envelope.frame(replace(response, version=speaks.newest)))
                with suppress(OSError):
                    await writer.drain()
        finally:
            slots.release()

    try:
        with suppress(*_BROKEN):
            while True:
                try:
                    request = await _receive(reader, envelope.RequestEnvelope, on_length)
                except SojournError as error:
                    writer.write(envelope.frame(envelope.failure(0, error)))
                    raise
                await slots.acquire()
                answering = spawn(answer(request))
                if request.kind in always_answered:
                    unanswered.add(answering)
                    answering.add_done_callback(unanswered.discard)
        if unanswered:
            await asyncio.wait(unanswered)
    finally:
        writer.close()


class UnixChannel:
    """The calling end of a Unix socket connection. Replies are matched by id, so a late reply is dropped."""

    def __init__(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, speaks: Versions = COMMANDS
    ) -> None:
        self.name = name
        self._speaks, self._version = speaks, speaks.newest
        self.peer_pid = peer_ids(writer)[0]
        self.closed = asyncio.Event()
        self._writer = writer
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[envelope.ResponseEnvelope | None]] = {}
        spawn(self._read(reader))

    async def call(self, call: envelope.Call[R], timeout_seconds: float) -> R:
        if self.closed.is_set():
            raise SojournError(f"{self.name} has ended.", ErrorKind.UNREACHABLE)
        request = envelope.request(next(self._ids), call, version=self._version)
        self._waiting[request.id] = reply = asyncio.get_running_loop().create_future()
        try:
            self._writer.write(envelope.frame(request))
            with pending_calls.waiting_for(self.name[:1].lower() + self.name[1:], request.kind):
                async with asyncio.timeout(timeout_seconds):
                    response = await reply
        except TimeoutError:
            message = f"{self.name} did not answer a {request.kind} request within {timeout_seconds:g} s."
            raise SojournError(message, ErrorKind.UNANSWERED) from None
        finally:
            del self._waiting[request.id]
        if response is None:
            raise SojournError(f"{self.name} has ended.", ErrorKind.UNANSWERED)
        self._version = self._speaks.common(response.version)
        # The other end is older, and has only refused the version, so the request can safely be repeated.
        if self._version < request.version:
            return await self.call(call, timeout_seconds)
        return envelope.result(call, response)

    def close(self) -> None:
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(*_BROKEN):
            while True:
                response = await _receive(reader, envelope.ResponseEnvelope)
                if (reply := self._waiting.get(response.id)) and not reply.done():
                    reply.set_result(response)
        self._writer.close()
        self.closed.set()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)
