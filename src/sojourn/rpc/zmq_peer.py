"""One daemon's connection to another: its requests, their deadlines, and finding the other again after a silence."""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import zmq
import zmq.asyncio
from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Member, Members, Role
from sojourn.model.record import User
from sojourn.rpc import envelope, pending_calls
from sojourn.rpc.versions import WIRE

log = logging.getLogger(__name__)
R = TypeVar("R")
CONNECT_SECONDS = 3.0
STALLED_SECONDS = 2.0
_RECONNECT_MS = 100
_IDLE_SECONDS, _KNOCK_SECONDS = 0.5, 0.05
_BUSY_IDLE_SECONDS = 1.5  # towards the balancer of a large pool, so that a report needs no knock
_SEEN_SECONDS, _REDIAL_SECONDS = 6.0, 1.0


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # unlike the monotonic clock, it runs while the host sleeps


class Sighting(NamedTuple):
    """Where a host's last request came from."""

    address: str
    at: float


class Peer:
    def __init__(
        self,
        member: Member,
        port: int,
        members: Members,
        new_socket: Callable[[], zmq.asyncio.Socket],
        sightings: dict[str, Sighting],
    ) -> None:
        self._member, self._port, self._members = member, port, members
        self._new_socket, self._sightings = new_socket, sightings
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[envelope.Response]] = {}
        self._clock_id, self._clock_offset = "", 0.0
        self._version = WIRE.oldest  # learned with the peer's clock, before the peer carries out any request
        self.used_at = self.answered_at = now()
        self._connect(self._known_address)

    @property
    def _known_address(self) -> str:
        return self._member.address or self._member.host

    def close(self) -> None:
        self._hang_up()
        pending_calls.ended(str(self._member))

    async def call(self, member: Member, ask: envelope.Call[R], timeout_seconds: float, user: User | None) -> R:
        """`member` has the address that is known now."""
        if member != self._member:
            self._member = member
            if self._address != self._known_address:
                self._hang_up()
                self._connect(self._known_address)
        if self._source and now() - self._heard_at > _IDLE_SECONDS and source_for(self._resolved) != self._source:
            self._hang_up()  # this host has a new address, and TCP would go on trying from the old one
            self._connect(self._address)
        self._try_again_if_unconnected()
        request = envelope.request(next(self._ids), ask, user)
        started, sent = now(), False
        busy = member.role is Role.BALANCER and self._members.are_many()
        self.used_at = max(self.used_at, started + timeout_seconds)
        try:
            with pending_calls.on(str(member), request.kind):
                async with asyncio.timeout(timeout_seconds):
                    if timeout_seconds > 1 and now() - self._heard_at > (_BUSY_IDLE_SECONDS if busy else _IDLE_SECONDS):
                        await self._knock()
                    while True:
                        self._waiting[request.id] = reply = asyncio.get_running_loop().create_future()
                        await self._send(request, started + timeout_seconds)
                        sent = bool(self._clock_id)
                        response = await reply
                        if not response.resend:
                            return envelope.result(ask, response)
                        sent = False
        except TimeoutError:
            raise self._no_answer(request.kind, now() - started, sent) from None
        finally:
            self._waiting.pop(request.id, None)

    def _connect(self, address: str) -> None:
        self._address = self._resolved = address
        self._source: str | None = None
        self._socket = self._new_socket()
        self._socket.curve_serverkey = self._member.key.encode()
        self._socket.immediate = True  # queue nothing for a peer that is not connected
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = _RECONNECT_MS, 5 * _RECONNECT_MS
        self._socket.connect_timeout = 1500  # or TCP's own back-off outlasts a cut by minutes
        self._heard_at = self._dialled_at = now()
        self._was_seen = self._seen_at() is not None
        self._reader = spawn(self._read(self._socket))

    def _try_again_if_unconnected(self) -> None:
        """ZeroMQ gives up for good on a peer that has turned its key away, though that may know the key by now."""
        heard_at, is_idle = self._heard_at, now() - max(self._heard_at, self._dialled_at) > _REDIAL_SECONDS
        if is_idle and not self._waiting and not int(self._socket.get(zmq.EVENTS)) & zmq.POLLOUT:
            self._hang_up()
            self._connect(self._address)
            self._heard_at = heard_at

    def _hang_up(self) -> None:
        self._reader.cancel()
        self._socket.close()

    def _seen_at(self) -> str | None:
        sighting = self._sightings.get(self._member.host)
        return sighting.address if sighting and now() - sighting.at < _SEEN_SECONDS else None

    def _next_address(self) -> str:
        """Another is tried only if the host was alive all through this try. Only its key can answer there."""
        seen, listed = self._seen_at(), self._members.listed_address(self._member)
        if seen and self._was_seen and seen != self._resolved:
            return seen
        return (
            listed
            if self._address == self._known_address and self._member.host != self._members.home
            else self._known_address
        )

    async def _knock(self) -> None:
        """If the peer has rebooted, the first message only finds that out. These have no deadline, so do nothing."""
        async with asyncio.timeout(CONNECT_SECONDS):
            while now() - self._heard_at > _IDLE_SECONDS:
                knock = envelope.Request(self._version, next(self._ids), "", envelope.NOTHING)
                self._waiting[knock.id] = reply = asyncio.get_running_loop().create_future()
                try:
                    with suppress(zmq.Again):
                        await self._socket.send(envelope.encode(knock), flags=zmq.DONTWAIT)
                    if (await asyncio.wait([reply], timeout=_KNOCK_SECONDS))[0]:
                        return
                finally:
                    del self._waiting[knock.id]

    async def _send(self, request: envelope.Request, deadline: float) -> None:
        pause_seconds = 0.005
        async with asyncio.timeout(CONNECT_SECONDS):
            while True:
                # The offset was taken when a reply arrived, a little late, so the deadline errs on the early side.
                expires = deadline + self._clock_offset
                stamped = replace(request, version=self._version, clock_id=self._clock_id, expires=expires)
                with suppress(zmq.Again):
                    await self._socket.send(envelope.encode(stamped), flags=zmq.DONTWAIT)
                    return
                await asyncio.sleep(pause_seconds := min(1.2 * pause_seconds, _KNOCK_SECONDS))

    def _no_answer(self, kind: str, waited_seconds: float, sent: bool) -> SojournError:
        pending_calls.in_vain(str(self._member), kind, waited_seconds)
        if now() - self._heard_at > STALLED_SECONDS and (len(self._waiting) <= 1 or waited_seconds > STALLED_SECONDS):
            # A new connection discards what is queued, and escapes the old one's retransmission back-off.
            self._hang_up()
            self._connect(self._next_address())
        message = f"The {self._member.role} on {self._member.host} does not answer."
        return SojournError(message, ErrorKind.UNANSWERED if sent else ErrorKind.UNREACHABLE)

    async def _read(self, dealer: zmq.asyncio.Socket) -> None:
        self._resolved = await _resolve(self._address)
        self._source = source_for(self._resolved)
        dealer.connect(f"tcp://{self._resolved}:{self._port}")
        while True:
            frames = await dealer.recv_multipart()
            try:
                response = envelope.decode(frames[0], envelope.Response)
            except SojournError as error:
                log.warning("Dropped a reply from %s. %s", self._member, error)
                continue
            self._heard_at = self.answered_at = now()
            self._clock_id, self._clock_offset = response.clock_id, response.clock - self._heard_at
            self._version = WIRE.common(response.version)
            if (seconds := pending_calls.ended(str(self._member))) is not None:
                log.info("The %s on %s answers again, after %.0f s.", self._member.role, self._member.host, seconds)
            if self._address != self._known_address:
                self._members.learn_address(self._member, self._address)
            if (reply := self._waiting.get(response.id)) and not reply.done():
                reply.set_result(response)


def source_for(address: str) -> str | None:
    """This host's address, as that one would see it. Nothing is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
    return None


_lookups: dict[str, asyncio.Future[str]] = {}


async def _resolve(name: str) -> str:
    """ZeroMQ would do it in its one I/O thread, where a name server that hangs stalls every peer."""
    with suppress(OSError):
        socket.inet_pton(socket.AF_INET, name)
        return name
    while True:
        if name not in _lookups:  # a slow one outlives the try that began it, and serves the next
            _lookups[name] = asyncio.get_running_loop().run_in_executor(None, socket.gethostbyname, name)
        await asyncio.wait([lookup := _lookups[name]])
        _lookups.pop(name, None)
        with suppress(OSError, UnicodeError):
            return lookup.result()
        await asyncio.sleep(5 * _RECONNECT_MS / 1000)
