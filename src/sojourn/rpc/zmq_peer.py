"""One daemon's connection to another: sends requests with deadlines, and reconnects after a silence."""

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
from sojourn.membership import addresses
from sojourn.membership.addresses import local_address_for
from sojourn.membership.members import Member, Members, Role
from sojourn.model.record import User
from sojourn.rpc import envelope, pending_calls
from sojourn.rpc.versions import WIRE

log = logging.getLogger(__name__)
R = TypeVar("R")
CONNECT_SECONDS = 3.0
STALLED_SECONDS = 2.0  # After a time-out, a connection that has been silent for this long is replaced.
_RECONNECT_MS = 100
_IDLE_SECONDS = 0.5  # A connection that has been idle for this long is pinged before a request.
_RETRY_SECONDS = 0.05
# The same for the balancer of a large pool. It is longer than a heartbeat's interval, so heartbeats need no ping.
_BUSY_IDLE_SECONDS = 1.5
_SEEN_SECONDS, _RECONNECT_SECONDS = 6.0, 1.0


def now() -> float:
    """Return the time on CLOCK_BOOTTIME, which unlike the monotonic clock keeps running while the host sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LastSeen(NamedTuple):
    """Records the address from which a host's last request came, and when."""

    address: str
    at: float


class Peer:
    """The calling end of a connection to one other daemon, over a DEALER socket."""

    def __init__(
        self,
        member: Member,
        port: int,
        members: Members,
        new_socket: Callable[[], zmq.asyncio.Socket],
        last_seen: dict[str, LastSeen],
    ) -> None:
        self._member, self._port, self._members = member, port, members
        self._new_socket, self._last_seen = new_socket, last_seen
        self._ids = itertools.count()
        self._had_route = True
        self._waiting: dict[int, asyncio.Future[envelope.ResponseEnvelope]] = {}
        self._clock_id, self._clock_offset = "", 0.0
        # The peer's version is learned together with its clock, before the peer carries out any request.
        self._version = WIRE.oldest
        self.used_at = self.answered_at = now()
        self._connect(self._known_address)

    @property
    def _known_address(self) -> str:
        return self._member.address or self._member.host

    def close(self) -> None:
        self._disconnect()
        pending_calls.end_silence(str(self._member))

    async def call(self, member: Member, call: envelope.Call[R], timeout_seconds: float, user: User | None) -> R:
        """Send a request and return its reply. `member` has the peer's latest known address."""
        if member != self._member:
            self._member = member
            if self._address != self._known_address:
                self._disconnect()
                self._connect(self._known_address)
        is_idle = now() - self._heard_at > _IDLE_SECONDS
        if is_idle and self._local_ip and self._local_ip != local_address_for(self._peer_ip):
            self._disconnect()  # This host has a new address, and TCP would keep retrying from the old one.
            self._connect(self._address)
        self._reconnect_if_unconnected()
        request = envelope.request(next(self._ids), call, user)
        started, sent = now(), False
        busy = member.role is Role.BALANCER and self._members.is_large_pool()
        self.used_at = max(self.used_at, started + timeout_seconds)
        try:
            with pending_calls.waiting_for(str(member), request.kind):
                async with asyncio.timeout(timeout_seconds):
                    if timeout_seconds > 1 and now() - self._heard_at > (_BUSY_IDLE_SECONDS if busy else _IDLE_SECONDS):
                        await self._ping()
                    while True:
                        self._waiting[request.id] = reply = asyncio.get_running_loop().create_future()
                        await self._send(request, started + timeout_seconds)
                        sent = bool(self._clock_id)  # Without the peer's clock, the request is not carried out.
                        response = await reply
                        if not response.resend:
                            return envelope.result(call, response)
                        sent = False
        except TimeoutError:
            raise self._no_answer(request.kind, now() - started, sent) from None
        finally:
            self._waiting.pop(request.id, None)

    def _connect(self, address: str) -> None:
        self._address = self._peer_ip = address
        self._local_ip: str | None = None
        self._socket = self._new_socket()
        self._socket.curve_serverkey = self._member.key.encode()
        self._socket.immediate = True  # Queue nothing for a peer that is not connected.
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = _RECONNECT_MS, 5 * _RECONNECT_MS
        # Otherwise TCP's own back-off would outlast a network outage by minutes.
        self._socket.connect_timeout = 1500
        self._heard_at = self._connected_at = now()
        self._was_seen = self._recent_address() is not None
        self._reader = spawn(self._read(self._socket))

    def _reconnect_if_unconnected(self) -> None:
        """Reconnect an idle socket that has no connection.

        ZeroMQ never retries a peer that has rejected its key, although the peer may have learned the key since.
        """
        heard_at, is_idle = self._heard_at, now() - max(self._heard_at, self._connected_at) > _RECONNECT_SECONDS
        if is_idle and not self._waiting and not int(self._socket.get(zmq.EVENTS)) & zmq.POLLOUT:
            self._disconnect()
            self._connect(self._address)
            self._heard_at = heard_at

    def _disconnect(self) -> None:
        self._reader.cancel()
        self._socket.close()

    def _recent_address(self) -> str | None:
        """Return the address from which the peer's host has recently sent a request, if it has."""
        seen = self._last_seen.get(self._member.host)
        return seen.address if seen and now() - seen.at < _SEEN_SECONDS else None

    def _next_address(self) -> str:
        """Choose the address to try after a time-out.

        The address that the host's own requests come from is tried only if the host was alive throughout the failed
        attempt. Trying it is safe, because only the holder of the peer's key can answer. Otherwise the known address
        and the listed address take turns.
        """
        seen, listed = self._recent_address(), self._members.listed_address(self._member)
        if seen and self._was_seen and seen != self._peer_ip:
            return seen
        is_remote = self._member.host != self._members.own_host
        return listed if is_remote and self._address == self._known_address else self._known_address

    async def _ping(self) -> None:
        """Send empty requests until the peer answers. They carry no deadline, so the peer does nothing but reply.

        If the peer has rebooted, the first message on the old connection is lost, and must not be the real request.
        """
        async with asyncio.timeout(CONNECT_SECONDS):
            while now() - self._heard_at > _IDLE_SECONDS:
                ping = envelope.RequestEnvelope(self._version, next(self._ids), "", envelope.EMPTY_BODY)
                self._waiting[ping.id] = reply = asyncio.get_running_loop().create_future()
                try:
                    with suppress(zmq.Again):
                        await self._socket.send(envelope.encode(ping), flags=zmq.DONTWAIT)
                    if (await asyncio.wait([reply], timeout=_RETRY_SECONDS))[0]:
                        return
                finally:
                    del self._waiting[ping.id]

    async def _send(self, request: envelope.RequestEnvelope, deadline: float) -> None:
        pause_seconds = 0.005
        async with asyncio.timeout(CONNECT_SECONDS):
            while True:
                # The clock offset was measured when a reply arrived, a little late, so the deadline is a little early.
                expires = deadline + self._clock_offset
                stamped = replace(request, version=self._version, clock_id=self._clock_id, expires=expires)
                with suppress(zmq.Again):
                    await self._socket.send(envelope.encode(stamped), flags=zmq.DONTWAIT)
                    return
                await asyncio.sleep(pause_seconds := min(1.2 * pause_seconds, _RETRY_SECONDS))

    def _no_answer(self, kind: str, waited_seconds: float, sent: bool) -> SojournError:
        pending_calls.record_timeout(str(self._member), kind, waited_seconds)
        if now() - self._heard_at > STALLED_SECONDS and (len(self._waiting) <= 1 or waited_seconds > STALLED_SECONDS):
            # A new connection discards the queued messages, and escapes the old connection's retransmission back-off.
            self._disconnect()
            self._connect(self._next_address())
        message = f"The {self._member.role} on {self._member.host} does not answer."
        if problem := _only_ipv6.get(self._address):
            message += f" {problem}"
        return SojournError(message, ErrorKind.UNANSWERED if sent else ErrorKind.UNREACHABLE)

    async def _read(self, dealer: zmq.asyncio.Socket) -> None:
        self._peer_ip = await _resolve(self._address)
        self._local_ip = local_address_for(self._peer_ip)
        if self._local_ip is None and self._had_route:
            log.error(
                "This host has no IPv4 route to %s at %s, and %s", self._member, self._peer_ip, addresses.IPV4_ONLY
            )
        self._had_route = self._local_ip is not None
        dealer.connect(f"tcp://{self._peer_ip}:{self._port}")
        while True:
            frames = await dealer.recv_multipart()
            try:
                response = envelope.decode(frames[0], envelope.ResponseEnvelope)
            except SojournError as error:
                log.warning("Dropped a reply from %s. %s", self._member, error)
                continue
            self._heard_at = self.answered_at = now()
            self._clock_id, self._clock_offset = response.clock_id, response.clock - self._heard_at
            self._version = WIRE.common(response.version)
            if (seconds := pending_calls.end_silence(str(self._member))) is not None:
                log.info("The %s on %s answers again, after %.0f s.", self._member.role, self._member.host, seconds)
            if self._address != self._known_address:
                self._members.learn_address(self._member, self._address)
            if (reply := self._waiting.get(response.id)) and not reply.done():
                reply.set_result(response)


_lookups: dict[str, asyncio.Future[str]] = {}
_only_ipv6: dict[str, addresses.OnlyIPv6] = {}  # by name: the peers that are known only by an IPv6 address


async def _resolve(name: str) -> str:
    """Resolve a host name in a thread, and retry until that succeeds.

    ZeroMQ would resolve the name in its single I/O thread, where a name server that hangs stalls every peer.
    """
    with suppress(OSError):
        socket.inet_pton(socket.AF_INET, name)
        return name
    while True:
        if name not in _lookups:  # A slow lookup outlives the attempt that began it, and serves the next attempt.
            _lookups[name] = asyncio.get_running_loop().run_in_executor(None, addresses.resolve, name)
        await asyncio.wait([lookup := _lookups[name]])
        _lookups.pop(name, None)
        if (error := lookup.exception()) is None:
            _only_ipv6.pop(name, None)
            return lookup.result()
        if isinstance(error, addresses.OnlyIPv6) and name not in _only_ipv6:
            _only_ipv6[name] = error
            log.error("%s", error)
        await asyncio.sleep(5 * _RECONNECT_MS / 1000)
