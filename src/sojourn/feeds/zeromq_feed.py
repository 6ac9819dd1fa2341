"""The ZeroMQ feed. Its XPUB socket receives each subscription, and so can answer one with a snapshot."""

import asyncio
from collections.abc import Collection

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from sojourn.background import spawn
from sojourn.feeds.event_log import EventLog
from sojourn.feeds.records import SNAPSHOT
from sojourn.membership.members import Identity

# The length of each reader's queue, beyond which the reader misses messages. The queues share one copy of each.
_QUEUED_MESSAGES = 64
_SUBSCRIPTION_BYTES = 1024
_SNAPSHOT_PAUSE_SECONDS = 0.05
_SUBSCRIBES = b"\x01"


class Publisher:
    """Publishes the event log's messages on a ZeroMQ socket."""

    def __init__(self, events: EventLog, identity: Identity, keys: Collection[str]) -> None:
        """Create the socket. If `keys` is not empty, only readers with one of those CURVE keys may connect."""
        self._events, self._keys = events, keys
        # A separate context has its own I/O thread, so that no reader delays the hosts' messages.
        self._context = zmq.asyncio.Context()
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
        """Return whether a reader's key is allowed. ZeroMQ's authenticator calls this at each handshake."""
        return key.decode() in self._keys

    async def listen(self, address: str, port: int) -> int:
        """Start listening, and return the port. The kernel picks the port if `port` is 0."""
        self._socket.ipv6 = ":" in address
        try:
            self._socket.bind(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}")
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        spawn(self._publish())
        spawn(self._send_snapshots())
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def close(self) -> None:
        self._context.destroy()

    async def _publish(self) -> None:
        position = self._events.position
        while True:
            position, batch = await self._events.after(position, 60)
            for topic, data in batch:
                await self._socket.send_multipart([topic.encode(), data], copy=False)

    async def _send_snapshots(self) -> None:
        """Send a snapshot for each subscription to all topics or to `snapshot`.

        A reader that appends a word of its own to that topic gets a snapshot that is addressed to it.
        """
        while True:
            if (frame := await self._socket.recv()) == _SUBSCRIBES or frame.startswith(_SUBSCRIBES + SNAPSHOT.encode()):
                topic = frame[1:] or SNAPSHOT.encode()
                await self._socket.send_multipart([topic, self._events.snapshot().data], copy=False)
                await asyncio.sleep(_SNAPSHOT_PAUSE_SECONDS)
            await asyncio.sleep(0)  # A receive that finds a message waiting does not yield to the event loop.
