"""Carries copies of checkpoints and of results to a second host, each over a page stream of its own."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sojourn.background import spawn
from sojourn.errors import SojournError, explain
from sojourn.messages import commands, reports
from sojourn.model.limits import COPY_HOSTS_TRIED
from sojourn.model.record import User
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.pieces import Chunks

R = TypeVar("R")
_ANSWER_SECONDS = 2.0
_ROOT = User(0, 0, (), "root")


class CopyStreams:
    """Chooses the hosts for a copy, sends it, and accepts the streams that this host has agreed to receive."""

    def __init__(self, host: str, transport: Transport, heartbeat: HeartbeatQueue) -> None:
        self._host, self._transport, self._heartbeat = host, transport, heartbeat
        self._expected: dict[str, tuple[tcp_connection.StreamReceiver, tcp_connection.ChunkSink]] = {}

    async def best_hosts(self, task: str) -> tuple[str, ...]:
        """Return the hosts to try, in order. Without the balancer, they are those that follow this one in the list."""
        if not self._heartbeat.balancer_silent:
            with suppress(SojournError):
                return await self._transport.ask_balancer(reports.ChooseCopyHosts(task), _ANSWER_SECONDS)
        hosts = self._transport.members.hosts()
        if self._host not in hosts:  # This host has just been forgotten.
            return ()
        at = hosts.index(self._host)
        return (*hosts[at + 1 :], *hosts[:at])[:COPY_HOSTS_TRIED]

    async def send(
        self,
        host: str,
        announce: Callable[[str, bytes], envelope.Call[R]],
        chunks: Callable[[R], Chunks],
        extra_seconds: float = 0.0,
    ) -> None:
        """Send the request that `announce` makes of the stream's id and key, and then the chunks for its reply."""
        transfer, key = secrets.token_hex(6), secrets.token_bytes(tcp_connection.KEY_BYTES)
        if extra_seconds > _ANSWER_SECONDS:  # A silent host must not cost that long.
            await self._transport.ask_migrator(host, commands.Ping(), _ANSWER_SECONDS, _ROOT)
        reply = await self._transport.ask_migrator(host, announce(transfer, key), _ANSWER_SECONDS + extra_seconds)
        sender = await tcp_connection.connect(self._transport, host, transfer, key)
        try:
            await asyncio.to_thread(sender.send, chunks(reply), last=True)
        except OSError as error:
            raise SojournError(f"The copy could not be sent: {explain(error)}.") from None
        finally:
            sender.close()

    def expect(self, transfer: str, key: bytes, sink: tcp_connection.ChunkSink) -> None:
        self._expected[transfer] = tcp_connection.StreamReceiver(key, sink), sink
        asyncio.get_running_loop().call_later(5 * tcp_connection.GREETING_SECONDS, self._give_up, transfer)

    def admit_stream(self, transfer: str, connection: socket.socket, proof: bytes) -> bool:
        if transfer not in self._expected or not self._expected[transfer][0].accept(connection, proof):
            return False
        spawn(asyncio.to_thread(self._expected.pop(transfer)[0].run))
        return True

    def _give_up(self, transfer: str) -> None:
        if expected := self._expected.pop(transfer, None):
            expected[1].close()
