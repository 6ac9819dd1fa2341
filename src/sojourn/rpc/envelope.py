"""Typed requests and replies in versioned envelopes, whatever carries them. No I/O.

A request's type argument is the type of its reply.
"""

import struct
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

import msgspec
from msgspec import Raw, Struct

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere, UnhandledRequest, explain
from sojourn.model.record import User
from sojourn.rpc import versions
from sojourn.text import MIB

MAX_MESSAGE_BYTES = 16 * MIB
LENGTH = struct.Struct("!I")  # before each message on a stream socket
NOTHING = Raw(b"\xc0")

R = TypeVar("R")
Who = TypeVar("Who")


class Call(Struct, Generic[R], frozen=True):
    """The base class of requests. A request is sent under its `wire_name`, which by default is its class's name."""

    wire_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.wire_name = vars(cls).get("wire_name", cls.__name__)


A = TypeVar("A", bound=Call[Any])


class Request(Struct, frozen=True):
    version: int
    id: int
    kind: str
    body: Raw
    user: User | None = None  # on whose behalf a migrator asks
    # The deadline, by the receiver's own clock, since no two hosts agree on the time.
    clock_id: str = ""
    expires: float = 0.0


class Response(Struct, frozen=True):
    version: int  # the newest that the answering end speaks; the transport fills it in
    id: int
    body: Raw = NOTHING
    error: str | None = None
    error_kind: str = ErrorKind.FAILED
    clock_id: str = ""
    clock: float = 0.0
    resend: bool = False  # nothing was done: the deadline was by another clock
    next_host: str | None = None  # where to ask for a task that is elsewhere
    handled: bool = False  # the error is not an `UnhandledRequest`


def encode(message: object) -> bytes:
    try:
        data = msgspec.msgpack.encode(message)
    except UnicodeEncodeError as error:
        raise SojournError(f"{error.object[:80]!a} is not valid UTF-8.", ErrorKind.USAGE) from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise SojournError(f"A message would exceed the limit of {MAX_MESSAGE_BYTES // MIB} MiB.", ErrorKind.REFUSED)
    return data


def frame(message: Request | Response) -> bytes:
    data = encode(message)
    return LENGTH.pack(len(data)) + data


def decode(data: bytes | memoryview | Raw, into: type[R]) -> R:
    try:
        return msgspec.msgpack.decode(data, type=into)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SojournError(f"A message is malformed: {explain(error)}.") from None


def request(request_id: int, ask: Call[Any], user: User | None = None, version: int = versions.FIRST) -> Request:
    return Request(version, request_id, ask.wire_name, Raw(encode(ask)), user)


def failure(request_id: int, error: SojournError) -> Response:
    next_host = error.host if isinstance(error, TaskElsewhere) else None
    handled = not isinstance(error, UnhandledRequest)
    return Response(versions.FIRST, request_id, NOTHING, str(error), error.kind, next_host=next_host, handled=handled)


def result(ask: Call[R], response: Response) -> R:
    if response.error is not None:
        kind = next((kind for kind in ErrorKind if kind == response.error_kind), ErrorKind.FAILED)
        if response.next_host:
            raise TaskElsewhere(response.next_host)
        if kind is ErrorKind.REFUSED and not response.handled:
            raise UnhandledRequest(response.error)
        raise SojournError(response.error, kind)
    return cast(R, decode(response.body, _reply_type(type(ask))))


@cache
def _reply_type(kind: Any) -> Any:
    return get_args(kind.__orig_bases__[0])[0]


class Router(Generic[Who]):
    """Hands each request to its handler, and turns whatever comes of it into a response."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[type, Callable[[Who, Any], Awaitable[object]]]] = {}

    def add(self, kind: type[A], handler: Callable[[Who, A], Awaitable[object]]) -> None:
        self._handlers[kind.wire_name] = (kind, handler)

    @property
    def kinds(self) -> set[str]:
        return set(self._handlers)

    async def answer(self, who: Who, asked: Request) -> Response:
        try:
            if asked.kind not in self._handlers:
                raise UnhandledRequest(f"A {asked.kind[:40]!r} request is not taken from this caller.")
            kind, handler = self._handlers[asked.kind]
            return Response(asked.version, asked.id, Raw(encode(await handler(who, decode(asked.body, kind)))))
        except SojournError as error:
            return failure(asked.id, error)
        except OSError as error:
            return failure(asked.id, SojournError(f"{explain(error)}."))
        except Exception as error:
            import logging  # here, because commands load this module and must start quickly

            logging.getLogger(__name__).exception("A %s request met a bug.", asked.kind)
            return failure(asked.id, SojournError(f"Sojourn met a bug ({error!r}); the daemon's log has the details."))
