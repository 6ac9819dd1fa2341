"""The main program's end of one worker's connection."""

import hmac
import math
import os
import socket

from sojourn.packets import frames
from sojourn.packets.frames import Channel
from sojourn.text import MIB

_MAX_QUEUED_BYTES = 16 * MIB  # how much data may be sent to a worker ahead of its results


class WorkerConnection:
    """Holds one worker's socket and state, and the packets that were assigned or sent to the worker."""

    def __init__(self, connection: socket.socket, now: float) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel = Channel(connection, frames.HANDSHAKE_BYTES)
        self.task = ""  # empty until the worker has authenticated
        self.received_at = now
        self.moving_at = -math.inf  # when the worker was last known to be moving
        self.silent = self.retiring = self.blocked = False
        self.function_id = 0  # the id of the function that the worker has
        # The packets that are assigned but not yet sent, in order, each with its payload if that was supplied for a
        # receipt.
        self.backlog: dict[int, bytes | None] = {}
        self._sent: dict[int, int] = {}  # the bytes sent for each unfinished packet
        self._sent_bytes = 0
        self._recalled: list[int] = []  # packets that the pending recall took out of the backlog
        self._nonce = os.urandom(16)
        self.channel.put(frames.Challenge(frames.VERSION, self._nonce))

    def authenticate(self, answer: object, secret: bytes, setup: frames.Setup) -> str:
        """Check the worker's proof, queue the main program's own proof and the setup, and return the worker's task."""
        if not isinstance(answer, frames.ChallengeResponse) or not answer.task:
            raise ConnectionAbortedError
        proof_inputs = self._nonce, answer.task, answer.nonce
        if not hmac.compare_digest(answer.proof, frames.proof(secret, "worker", *proof_inputs)):
            raise ConnectionAbortedError
        self.channel.limit_bytes = frames.FRAME_BYTES
        self.channel.put(frames.Welcome(frames.proof(secret, "main", *proof_inputs)))
        self.channel.put(setup)
        return answer.task

    @property
    def has_room(self) -> bool:
        return self._sent_bytes < _MAX_QUEUED_BYTES or len(self._sent) < 2

    def define(self, function: int, body: bytes, packet: int) -> None:
        self.function_id = function
        self.channel.put(frames.DefineFunction(body))
        self._count_sent(packet, len(body))

    def send(self, packet: int, payload: bytes) -> None:
        del self.backlog[packet]
        self.channel.put(frames.RunPacket(packet, payload))
        self._count_sent(packet, len(payload))

    def forget(self, packet: int) -> None:
        self.backlog.pop(packet, None)
        self._sent_bytes -= self._sent.pop(packet, 0)

    def stop(self, packets: tuple[int, ...]) -> None:
        self.channel.put(frames.StopPackets(packets))
        for packet in packets:
            self.forget(packet)

    def recall(self, packets: tuple[int, ...]) -> None:
        self.channel.put(frames.RecallPackets(packets))
        self._recalled = [packet for packet in packets if packet in self.backlog]
        for packet in self._recalled:
            self.forget(packet)

    def finish_recall(self, packets: tuple[int, ...]) -> list[int]:
        """Return all packets of the last recall: those that the worker gave back, and those that were never sent."""
        for packet in (returned := [*packets, *self._recalled]):
            self.forget(packet)
        self._recalled = []
        return returned

    def _count_sent(self, packet: int, size_bytes: int) -> None:
        self._sent[packet] = self._sent.get(packet, 0) + size_bytes
        self._sent_bytes += size_bytes
