"""Wraps typed requests and replies in versioned envelopes, and routes requests to their handlers.

This module does no I/O, and serves every transport. A request's type argument is the type of its reply.
"""

import struct
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

import msgspec
from msgspec import Raw, Struct

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere, UnhandledRequest, explain
from sojourn.model.record import User
from sojourn.rpc import first_release, versions
from sojourn.text import MIB

MAX_MESSAGE_BYTES = 16 * MIB
LENGTH = struct.Struct("!I")  # On a stream socket, this prefix gives the length of each message.
EMPTY_BODY = Raw(b"\xc0")  # MessagePack's nil.

R = TypeVar("R")
Sender = TypeVar("Sender")


class Call(Struct, Generic[R], frozen=True):
    """The base class of requests. A request is sent under its `wire_name`, which by default is its class's name."""

    wire_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.wire_name = vars(cls).get("wire_name", cls.__name__)


A = TypeVar("A", bound=Call[Any])


class RequestEnvelope(Struct, frozen=True):
    """Carries one encoded request from a command or daemon to its peer, which replies with the same `id`."""

    version: int
    id: int
    kind: str  # The `wire_name` of the request in `body`.
    body: Raw
    user: User | None = None  # The user on whose behalf a migrator sends the request.
    # `expires` is the deadline on the receiver's own clock, since hosts do not agree on the time. `clock_id` names that
    # clock, and changes whenever the receiver restarts.
    clock_id: str = ""
    expires: float = 0.0


class ResponseEnvelope(Struct, frozen=True):
    """Carries the encoded reply to a request, or an error, back to the request's sender."""

    version: int  # The newest version that the replying end speaks. The transport fills this in.
    id: int
    body: Raw = EMPTY_BODY
    error: str | None = None
    error_kind: str = ErrorKind.FAILED
    # The name and the present time of the replying end's clock, from which the sender computes later deadlines.
    clock_id: str = ""
    clock: float = 0.0
    resend: bool = False  # The request's deadline was for another clock, so nothing was done. Send it again.
    next_host: str | None = None  # The host to ask next for a task that is elsewhere.
    unhandled: bool | None = None  # Whether the error is an `UnhandledRequest`. Version 0.1 sends neither field.


def encode(message: object) -> bytes:
    try:
        data = msgspec.msgpack.encode(message)
    except UnicodeEncodeError as error:
        raise SojournError(f"{error.object[:80]!a} is not valid UTF-8.", ErrorKind.USAGE) from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise SojournError(f"A message would exceed the limit of {MAX_MESSAGE_BYTES // MIB} MiB.", ErrorKind.REFUSED)
    return data


def frame(message: RequestEnvelope | ResponseEnvelope) -> bytes:
    """Encode an envelope for a stream socket, with its length in front."""
    data = encode(message)
    return LENGTH.pack(len(data)) + data


def decode(data: bytes | memoryview | Raw, into: type[R]) -> R:
    try:
        return msgspec.msgpack.decode(data, type=into)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SojournError(f"A message is malformed: {explain(error)}.") from None


def request(
    request_id: int, call: Call[Any], user: User | None = None, version: int = versions.FIRST
) -> RequestEnvelope:
    """Put a request into an envelope."""
    return RequestEnvelope(version, request_id, call.wire_name, Raw(encode(call)), user)


def failure(request_id: int, error: SojournError) -> ResponseEnvelope:
    """Return the response that reports an error to a request's sender."""
    next_host = error.host if isinstance(error, TaskElsewhere) else None
    unhandled = isinstance(error, UnhandledRequest)
    return ResponseEnvelope(
        versions.FIRST, request_id, EMPTY_BODY, str(error), error.kind, next_host=next_host, unhandled=unhandled
    )


def result(call: Call[R], response: ResponseEnvelope) -> R:
    """Return the decoded reply to `call`, or raise the error that the response reports."""
    if response.error is not None:
        kind = next((kind for kind in ErrorKind if kind == response.error_kind), ErrorKind.FAILED)
        if response.unhandled is None:
            raise first_release.typed_error(response.error, kind)
        if response.next_host:
            raise TaskElsewhere(response.next_host)
        raise UnhandledRequest(response.error) if response.unhandled else SojournError(response.error, kind)
    return cast(R, decode(response.body, _reply_type(type(call))))


@cache
def _reply_type(kind: Any) -> Any:
    return get_args(kind.__orig_bases__[0])[0]


class Router(Generic[Sender]):
    """Passes each request to its handler, and turns the handler's result or exception into a response.

    A handler gets two arguments: the sender, as the transport identifies it, and the decoded request.
    """

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[type, Callable[[Sender, Any], Awaitable[object]]]] = {}

    def add(self, kind: type[A], handler: Callable[[Sender, A], Awaitable[object]]) -> None:
        self._handlers[kind.wire_name] = (kind, handler)

    @property
    def kinds(self) -> set[str]:
        return set(self._handlers)

    async def answer(self, sender: Sender, incoming: RequestEnvelope) -> ResponseEnvelope:
        try:
            if incoming.kind not in self._handlers:
                raise UnhandledRequest(f"A {incoming.kind[:40]!r} request is not taken from this caller.")
            kind, handler = self._handlers[incoming.kind]
            reply = await handler(sender, decode(incoming.body, kind))
            return ResponseEnvelope(incoming.version, incoming.id, Raw(encode(reply)))
        except SojournError as error:
            return failure(incoming.id, error)
        except OSError as error:
            return failure(incoming.id, SojournError(f"{explain(error)}."))
        except Exception as error:
            import logging  # This is imported late, because commands load this module and must start quickly.

            logging.getLogger(__name__).exception("A %s request met a bug.", incoming.kind)
            bug = SojournError(f"Sojourn met a bug ({error!r}); the daemon's log has the details.")
            return failure(incoming.id, bug)
