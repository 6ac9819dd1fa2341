"""Requests between daemons: ZeroMQ with CURVE, a ROUTER to answer and a DEALER for each peer.

Every message is authorised by the key that it came with, against the members and tokens of that moment.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import zmq
import zmq.asyncio
from msgspec.structs import replace
from zmq.auth.asyncio import AsyncioAuthenticator

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Identity, Member, Members, Role
from sojourn.model.record import User
from sojourn.rpc import envelope
from sojourn.rpc.versions import WIRE
from sojourn.rpc.zmq_peer import STALLED_SECONDS, Peer, Sighting, now
from sojourn.rpc.zmq_router import RouterSocket

log = logging.getLogger(__name__)
R = TypeVar("R")
Who = TypeVar("Who")

BALANCER_PORT, MIGRATOR_PORT = 7422, 7423
_QUEUED_MESSAGES = 256
_MOST_SOCKETS = 16384
_UNUSED_SECONDS = 60.0
_COMPLAINT_SECONDS = 60.0


@dataclass(frozen=True)
class Origin:
    """Where a request came from."""

    member: Member
    user: User | None

    @property
    def caller(self) -> User:
        if self.user is None:
            raise SojournError("The request names no user.", ErrorKind.REFUSED)
        return self.user


@dataclass(frozen=True)
class Newcomer:
    """Not a member: it has a token."""

    address: str

    def __str__(self) -> str:
        return f"a newcomer at {self.address}"


class Reception(Protocol):
    router: envelope.Router[Newcomer]

    def expects(self, key: str) -> bool: ...


class Transport:
    """A daemon's end of all its conversations with other daemons."""

    def __init__(self, identity: Identity, members: Members) -> None:
        self.members = members
        self._identity = identity
        self._context = zmq.asyncio.Context()
        self._context.max_sockets = _MOST_SOCKETS
        self._clock_id = secrets.token_hex(8)
        self._peers: dict[tuple[str, int], Peer] = {}
        self.sightings: dict[str, Sighting] = {}  # by host
        self.leader: str | None = None  # the host of the balancer to ask first
        self.before_call: Callable[[], Awaitable[None]] | None = None
        self.reception: Reception | None = None
        self._authenticator: AsyncioAuthenticator | None = None
        self._switchboard: RouterSocket | None = None
        self._complained_at = -_COMPLAINT_SECONDS

    def listen(self, port: int, routers: Mapping[Role, envelope.Router[Origin]], interface: str = "*") -> int:
        """Once for each Wire. Returns the port, which the kernel picks if it is 0."""
        # Without a ZAP handler CURVE admits any key.
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()
        socket = self.socket(zmq.ROUTER)
        socket.curve_server = True
        socket.router_mandatory = True
        try:
            socket.bind(f"tcp://{interface}:{port or '*'}")
        except zmq.ZMQError as error:
            raise SojournError(f"Cannot listen on port {port}: {zmq.strerror(error.errno or 0)}.") from None
        self._switchboard = RouterSocket(socket, partial(self._take, routers))
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def gather(self, wanted: bool) -> None:
        """For a daemon that gets many requests: each waits a few milliseconds for others, which saves CPU time."""
        if self._switchboard:
            self._switchboard.gather(wanted)

    def callback(self, _domain: str, key: bytes) -> bool:
        """The authenticator's question, at each handshake."""
        known = self.members.by_key(key.decode()) is not None or self._reception_for(key.decode()) is not None
        if not known and now() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = now()
            log.warning("Turned away the key %s, which is not a member's, nor that of a valid token.", key.decode())
        return known

    def socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.maxmsgsize = envelope.MAX_MESSAGE_BYTES + 1024
        socket.sndhwm = socket.rcvhwm = _QUEUED_MESSAGES
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
        socket.curve_publickey = self._identity.public.encode()
        socket.curve_secretkey = self._identity.secret.encode()
        return socket

    async def call(
        self,
        member: Member,
        port: int,
        ask: envelope.Call[R],
        timeout_seconds: float,
        user: User | None = None,
    ) -> R:
        """Raises UNREACHABLE if nothing was sent, and UNANSWERED if the peer may have acted."""
        if self.before_call:
            await self.before_call()
        if (place := (member.key, port)) not in self._peers:
            self._peers[place] = Peer(member, port, self.members, lambda: self.socket(zmq.DEALER), self.sightings)
            self._expire(place)
        return await self._peers[place].call(member, ask, timeout_seconds, user)

    async def ask_balancer(self, ask: envelope.Call[R], timeout_seconds: float, user: User | None = None) -> R:
        """Finds the leader: a standby passes a request on to the next, and a silent one passes the next request on."""
        deadline = now() + timeout_seconds
        for _ in self.members.balancers():
            balancer = self.balancer()
            try:
                return await self.call(balancer, BALANCER_PORT, ask, deadline - now(), user)
            except SojournError as error:
                peer = self._peers.get((balancer.key, BALANCER_PORT))
                gone = error.is_unanswered and peer is not None and now() - peer.answered_at > STALLED_SECONDS / 2
                if (gone or error.kind is ErrorKind.STANDBY) and balancer == self.balancer():
                    hosts = [one.host for one in self.members.balancers()]
                    self.leader = hosts[(hosts.index(balancer.host) + 1) % len(hosts)]
                if error.kind is not ErrorKind.STANDBY:
                    raise
                standby = error
        raise SojournError(f"No balancer leads. {standby}", ErrorKind.UNREACHABLE)

    def balancer(self) -> Member:
        """The one that is thought to lead."""
        balancers = self.members.balancers()
        return next((one for one in balancers if one.host == self.leader), balancers[0])

    def _expire(self, place: tuple[str, int]) -> None:
        if place not in self._peers:  # the wire is closed
            return
        if now() - self._peers[place].used_at > _UNUSED_SECONDS:
            self._peers.pop(place).close()
        else:
            asyncio.get_running_loop().call_later(_UNUSED_SECONDS / 2, self._expire, place)

    async def ask_migrator(
        self, host: str, ask: envelope.Call[R], timeout_seconds: float, user: User | None = None
    ) -> R:
        return await self.call(self.members.find(host, Role.MIGRATOR), MIGRATOR_PORT, ask, timeout_seconds, user)

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()
        if self._switchboard:
            self._switchboard.close()
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()

    def _reception_for(self, key: str) -> Reception | None:
        return self.reception if self.reception and self.reception.expects(key) else None

    def _take(self, routers: Mapping[Role, envelope.Router[Origin]], connection: bytes, message: zmq.Frame) -> None:
        key = str(message.get("User-Id"))
        if member := self.members.by_key(key):
            if member.role is not Role.MONITOR and member.host != self.members.home:
                self.sightings[member.host] = Sighting(str(message.get("Peer-Address")), now())
            if request := self._request_in(message, connection, member):
                user = request.user if member.role is Role.MIGRATOR else None  # only a migrator vouches for people
                spawn(
                    self._answer(
                        routers.get(member.role) or envelope.Router(), Origin(member, user), connection, request
                    )
                )
        elif reception := self._reception_for(key):
            newcomer = Newcomer(str(message.get("Peer-Address")))
            if request := self._request_in(message, connection, newcomer):
                spawn(self._answer(reception.router, newcomer, connection, request))

    def _request_in(self, message: zmq.Frame, connection: bytes, sender: Member | Newcomer) -> envelope.Request | None:
        try:
            request = envelope.decode(message.buffer, envelope.Request)
        except SojournError as error:
            log.warning("Dropped a message from %s. %s", sender, error)
            return None
        if request.clock_id != self._clock_id:
            self._reply(connection, envelope.Response(WIRE.newest, request.id, resend=True))
            return None
        return request

    async def _answer(
        self, router: envelope.Router[Who], who: Who, connection: bytes, request: envelope.Request
    ) -> None:
        if now() > request.expires:
            response = envelope.failure(
                request.id, SojournError("The request arrived too late.", ErrorKind.UNREACHABLE)
            )
        elif objection := WIRE.objection(request.version):
            response = envelope.failure(request.id, SojournError(objection))
        else:
            response = await router.answer(who, request)
        self._reply(connection, response)

    def _reply(self, connection: bytes, response: envelope.Response) -> None:
        if self._switchboard:
            stamped = replace(response, version=WIRE.newest, clock_id=self._clock_id, clock=now())
            self._switchboard.reply(connection, envelope.encode(stamped))
