"""Carries requests between daemons over ZeroMQ with CURVE: one ROUTER socket to answer, and a DEALER for each peer.

Every message is authorised by the key that it came with, against the members and tokens that are valid at that moment.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final, TypeVar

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
from sojourn.rpc.zmq_peer import STALLED_SECONDS, LastSeen, Peer, now
from sojourn.rpc.zmq_router import RouterSocket

log = logging.getLogger(__name__)
R = TypeVar("R")
Sender = TypeVar("Sender")

BALANCER_PORT, MIGRATOR_PORT = 7422, 7423
_QUEUED_MESSAGES = 256
_MAX_SOCKETS = 16384
_UNUSED_SECONDS = 60.0
_WARNING_SECONDS = 60.0


@dataclass(frozen=True)
class Origin:
    """Tells a handler which member sent a request, and for which user if that member is a migrator."""

    member: Member
    user: User | None

    @property
    def caller(self) -> User:
        if self.user is None:
            raise SojournError("The request names no user.", ErrorKind.REFUSED)
        return self.user


@dataclass(frozen=True)
class JoiningHost:
    """Tells a handler that a request came from a host that has a valid token, and is not a member yet."""

    address: str

    def __str__(self) -> str:
        return f"a joining host at {self.address}"


Routers = Mapping[Role, envelope.Router[Origin]]
# Returns the router for a joining host's key, or None unless the key belongs to a token that is still valid.
JoinRouterFor = Callable[[str], envelope.Router[JoiningHost] | None]


def _deny_joining(_key: str) -> None:
    return None


class Transport:
    """Sends a daemon's requests to other daemons, and passes their requests to this daemon's handlers."""

    def __init__(
        self, identity: Identity, members: Members, before_call: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """`before_call` is awaited before each outgoing request. With etcd, a balancer waits there for its writes."""
        self.members = members
        self.before_call: Final = before_call
        self._identity = identity
        self._context = zmq.asyncio.Context()
        self._context.max_sockets = _MAX_SOCKETS
        self._clock_id = secrets.token_hex(8)
        self._peers: dict[tuple[str, int], Peer] = {}
        self.last_seen: dict[str, LastSeen] = {}  # The keys are host names.
        self.leader: str | None = None  # The host of the balancer to ask first.
        self._join_router_for: JoinRouterFor = _deny_joining
        self._authenticator: AsyncioAuthenticator | None = None
        self._router_socket: RouterSocket | None = None
        self._warned_at = -_WARNING_SECONDS

    def listen(
        self, port: int, routers: Routers, join_router_for: JoinRouterFor = _deny_joining, interface: str = "*"
    ) -> int:
        """Begin answering requests, with a router for each sender's role. Call this at most once.

        Without `join_router_for`, only members may connect. Return the port, which the kernel picks if `port` is 0.
        """
        self._join_router_for = join_router_for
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
        self._router_socket = RouterSocket(socket, partial(self._on_message, routers))
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def set_batching(self, enabled: bool) -> None:
        """Turn batching on or off. Batching delays requests by a few milliseconds, and saves a busy daemon CPU time."""
        if self._router_socket:
            self._router_socket.set_batching(enabled)

    def callback(self, _domain: str, key: bytes) -> bool:
        """Return whether a key may connect. pyzmq's authenticator calls this method, by name, at each handshake."""
        known = self.members.by_key(key.decode()) is not None or self._join_router_for(key.decode()) is not None
        if not known and now() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now()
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
        self, member: Member, port: int, call: envelope.Call[R], timeout_seconds: float, user: User | None = None
    ) -> R:
        """Send a request to a member, and return its reply.

        After a time-out, the error is UNREACHABLE if nothing was sent, and UNANSWERED if the peer may have acted.
        """
        if self.before_call:
            await self.before_call()
        if (peer_id := (member.key, port)) not in self._peers:
            self._peers[peer_id] = Peer(member, port, self.members, lambda: self.socket(zmq.DEALER), self.last_seen)
            self._expire(peer_id)
        return await self._peers[peer_id].call(member, call, timeout_seconds, user)

    async def ask_balancer(self, call: envelope.Call[R], timeout_seconds: float, user: User | None = None) -> R:
        """Send a request to the leading balancer, and return its reply.

        If a standby replies, the request goes to the next balancer. If a balancer is silent, this request fails, and
        the next request goes to the next balancer.
        """
        deadline = now() + timeout_seconds
        for _ in self.members.balancers():
            balancer = self.balancer()
            try:
                return await self.call(balancer, BALANCER_PORT, call, deadline - now(), user)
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
        """Return the balancer that is believed to lead."""
        balancers = self.members.balancers()
        return next((one for one in balancers if one.host == self.leader), balancers[0])

    def _expire(self, peer_id: tuple[str, int]) -> None:
        """Close the connection to a peer if it has long been unused, and otherwise check again later."""
        if peer_id not in self._peers:  # The transport has been closed.
            return
        if now() - self._peers[peer_id].used_at > _UNUSED_SECONDS:
            self._peers.pop(peer_id).close()
        else:
            asyncio.get_running_loop().call_later(_UNUSED_SECONDS / 2, self._expire, peer_id)

    async def ask_migrator(
        self, host: str, call: envelope.Call[R], timeout_seconds: float, user: User | None = None
    ) -> R:
        return await self.call(self.members.find(host, Role.MIGRATOR), MIGRATOR_PORT, call, timeout_seconds, user)

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()
        if self._router_socket:
            self._router_socket.close()
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()

    def _on_message(self, routers: Routers, connection: bytes, message: zmq.Frame) -> None:
        key = str(message.get("User-Id"))
        if member := self.members.by_key(key):
            if member.role is not Role.MONITOR and member.host != self.members.own_host:
                self.last_seen[member.host] = LastSeen(str(message.get("Peer-Address")), now())
            if request := self._decode_request(message, connection, member):
                # Only a migrator may vouch for a user.
                user = request.user if member.role is Role.MIGRATOR else None
                router = routers.get(member.role) or envelope.Router()
                spawn(self._answer(router, Origin(member, user), connection, request))
        elif join_router := self._join_router_for(key):
            joiner = JoiningHost(str(message.get("Peer-Address")))
            if request := self._decode_request(message, connection, joiner):
                spawn(self._answer(join_router, joiner, connection, request))

    def _decode_request(
        self, message: zmq.Frame, connection: bytes, sender: Member | JoiningHost
    ) -> envelope.RequestEnvelope | None:
        """Decode a request. Return None if it is malformed, or must be sent again with a deadline on this clock."""
        try:
            request = envelope.decode(message.buffer, envelope.RequestEnvelope)
        except SojournError as error:
            log.warning("Dropped a message from %s. %s", sender, error)
            return None
        if request.clock_id != self._clock_id:
            self._reply(connection, envelope.ResponseEnvelope(WIRE.newest, request.id, resend=True))
            return None
        return request

    async def _answer(
        self, router: envelope.Router[Sender], sender: Sender, connection: bytes, request: envelope.RequestEnvelope
    ) -> None:
        if now() > request.expires:
            too_late = SojournError("The request arrived too late.", ErrorKind.UNREACHABLE)
            response = envelope.failure(request.id, too_late)
        elif problem := WIRE.rejection(request.version):
            response = envelope.failure(request.id, SojournError(problem))
        else:
            response = await router.answer(sender, request)
        self._reply(connection, response)

    def _reply(self, connection: bytes, response: envelope.ResponseEnvelope) -> None:
        if self._router_socket:
            stamped = replace(response, version=WIRE.newest, clock_id=self._clock_id, clock=now())
            self._router_socket.reply(connection, envelope.encode(stamped))
