"""The ZeroMQ feed. Its socket is an XPUB, which hears of each subscription, and so can answer one with a snapshot."""

import asyncio
from collections.abc import Collection

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from sojourn.background import spawn
from sojourn.feeds.event_log import EventLog
from sojourn.feeds.records import SNAPSHOT
from sojourn.membership.members import Identity

_QUEUED_MESSAGES = 64  # for each reader, who then misses some. All readers' queues share one copy of a message
_SUBSCRIPTION_BYTES = 1024
_SNAPSHOT_PAUSE_SECONDS = 0.05
_SUBSCRIBES = b"\x01"


class Publisher:
    def __init__(self, gazette: EventLog, identity: Identity, keys: Collection[str]) -> None:
        """With `keys`, it lets in only those."""
        self._gazette, self._keys = gazette, keys
        self._context = zmq.asyncio.Context()  # with a thread of its own, so that no reader delays a host
        self._socket = socket = self._context.socket(zmq.XPUB)
        socket.linger, socket.sndhwm, socket.maxmsgsize = 0, _QUEUED_MESSAGES, _SUBSCRIPTION_BYTES
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
        socket.xpub_verbose = True
        if keys:
            self._authenticator = AsyncioAuthenticator(self._context)
            self._authenticator.configure_curve_callback(credentials_provider=self)
            self._authenticator.start()
            socket.curve_publickey, socket.curve_secretkey = identity.public.encode(), identity.secret.encode()
            socket.curve_server = True

    def callback(self, _domain: str, key: bytes) -> bool:
        """The authenticator's question, at each handshake."""
        return key.decode() in self._keys

    async def listen(self, address: str, port: int) -> int:
        """Returns the port, which the kernel picks if it is 0."""
        self._socket.ipv6 = ":" in address
        try:
            self._socket.bind(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        spawn(self._publish())
        spawn(self._greet())
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def close(self) -> None:
        self._context.destroy()

    async def _publish(self) -> None:
        position = self._gazette.position
        while True:
            position, dispatches = await self._gazette.after(position, 60)
            for topic, data in dispatches:
                await self._socket.send_multipart([topic.encode(), data], copy=False)

    async def _greet(self) -> None:
        """A reader that adds some word of its own to the topic is sent the snapshot alone."""
        while True:
            if (wish := await self._socket.recv()) == _SUBSCRIBES or wish.startswith(_SUBSCRIBES + SNAPSHOT.encode()):
                topic = wish[1:] or SNAPSHOT.encode()
                await self._socket.send_multipart([topic, self._gazette.snapshot().data], copy=False)
                await asyncio.sleep(_SNAPSHOT_PAUSE_SECONDS)
            await asyncio.sleep(0)  # a receive that finds a message waiting does not yield
