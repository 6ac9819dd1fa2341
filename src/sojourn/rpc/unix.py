"""Requests over a Unix stream socket, for asyncio: between a command, the migrator, a keeper and a deputy."""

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
Who = TypeVar("Who")
MAX_OPEN_REQUESTS = 64
_BROKEN = (OSError, asyncio.IncompleteReadError, SojournError)


def peer_of(writer: asyncio.StreamWriter) -> tuple[int, int, int]:
    """PID, uid and gid of the other end."""
    layout = struct.Struct("iII")
    connection = writer.get_extra_info("socket")
    pid, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, uid, gid


async def _receive(reader: asyncio.StreamReader, into: type[R], announce: Callable[[int], None] = lambda _: None) -> R:
    (length,) = envelope.LENGTH.unpack(await reader.readexactly(envelope.LENGTH.size))
    if length > envelope.MAX_MESSAGE_BYTES:
        raise SojournError(f"A message exceeds the limit of {envelope.MAX_MESSAGE_BYTES >> 20} MiB.", ErrorKind.REFUSED)
    announce(length)
    return envelope.decode(await reader.readexactly(length), into)


async def serve(
    router: envelope.Router[Who],
    who: Who,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    at_once: int = MAX_OPEN_REQUESTS,
    owed: Container[str] = (),
    announce: Callable[[int], None] = lambda _: None,
    *,
    speaks: Versions = COMMANDS,
) -> None:
    """Answers until the other end leaves. A request under way then still runs to its end.

    If its kind is `owed` it is answered too, since the other end may only have finished sending. `announce`
    learns each request's length before it is read, and may refuse it.
    """
    slots, debts = asyncio.Semaphore(at_once), set[asyncio.Task[None]]()

    async def answer(request: envelope.Request) -> None:
        try:
            if objection := speaks.objection(request.version):
                response = envelope.failure(request.id, SojournError(objection))
            else:
                response = await router.answer(who, request)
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
                    request = await _receive(reader, envelope.Request, announce)
                except SojournError as error:
                    writer.write(envelope.frame(envelope.failure(0, error)))
                    raise
                await slots.acquire()
                answering = spawn(answer(request))
                if request.kind in owed:
                    debts.add(answering)
                    answering.add_done_callback(debts.discard)
        if debts:
            await asyncio.wait(debts)
    finally:
        writer.close()


class UnixChannel:
    """The asking end. Replies are matched by id, so a late one is dropped."""

    def __init__(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, speaks: Versions = COMMANDS
    ) -> None:
        self.name = name
        self._speaks, self._version = speaks, speaks.newest
        self.peer_pid = peer_of(writer)[0]
        self.closed = asyncio.Event()
        self._writer = writer
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[envelope.Response | None]] = {}
        spawn(self._read(reader))

    async def call(self, ask: envelope.Call[R], timeout_seconds: float) -> R:
        if self.closed.is_set():
            raise SojournError(f"{self.name} has ended.", ErrorKind.UNREACHABLE)
        request = envelope.request(next(self._ids), ask, version=self._version)
        self._waiting[request.id] = reply = asyncio.get_running_loop().create_future()
        try:
            self._writer.write(envelope.frame(request))
            with pending_calls.on(self.name[:1].lower() + self.name[1:], request.kind):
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
        if self._version < request.version:  # the other end is older, and has done nothing but refuse the version
            return await self.call(ask, timeout_seconds)
        return envelope.result(ask, response)

    def close(self) -> None:
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(*_BROKEN):
            while True:
                response = await _receive(reader, envelope.Response)
                if (reply := self._waiting.get(response.id)) and not reply.done():
                    reply.set_result(response)
        self._writer.close()
        self.closed.set()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)
