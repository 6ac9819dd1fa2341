"""How fast the page stream goes: its cap, its place in the link's queue, and whether it is compressed. It blocks."""

import socket
import struct
import threading
import time

import zstandard

from sojourn.text import MIB

COMPRESSION_LEVEL = 1
COMPRESSED_BYTES_PER_SECOND = 300 * MIB  # of input, until it has been timed
_TASTE_BYTES, _WEIGHT = 16 << 10, 0.25
_QUEUE_SECONDS, _LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 0.003, 32 << 10, 16 * MIB
_LOWER_EFFORT = 0x04  # the DSCP of RFC 8622
_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt


class Cap:
    """On all the streams that leave a host."""

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self._free_at, self._turn = 0.0, threading.Lock()

    def pay(self, size_bytes: int) -> None:
        if rate := self.bytes_per_second:
            with self._turn:
                self._free_at = due = max(self._free_at, time.monotonic() - _QUEUE_SECONDS) + size_bytes / rate
            time.sleep(max(0.0, due - time.monotonic()))


CAP = Cap()


def give_way(connection: socket.socket) -> None:
    """Where a queue on the way has classes."""
    connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, _LOWER_EFFORT)


def keep_queue_short(connection: socket.socket, size_bytes: int, seconds: float) -> None:
    """By the receiver, after each chunk. What is in flight beyond a round trip's worth lies ahead of other traffic."""
    facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size)
    round_trip_seconds = min(1.0, _ROUND_TRIP.unpack(facts)[0] / 1e6)
    window = size_bytes / max(seconds, 1e-6) * (_QUEUE_SECONDS + 2 * round_trip_seconds)
    window = min(max(window, _LEAST_WINDOW_BYTES), _MOST_WINDOW_BYTES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, int(window))


class Compressor:
    """Compresses while the link is slower than that. The two work at once, so it is then the faster way."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=COMPRESSION_LEVEL)
        self._link_seconds = 0.0  # for a byte, like the next
        self._own_seconds = 1 / COMPRESSED_BYTES_PER_SECOND

    def squeeze(self, payload: memoryview) -> bytes | None:
        if len(payload) < 4 * _TASTE_BYTES or self._link_seconds < self._own_seconds:
            return None
        taste = payload[len(payload) // 2 :][:_TASTE_BYTES]
        if (1 - len(self._compressor.compress(taste)) / len(taste)) < 0.1:
            return None
        began = time.thread_time()
        packed = self._compressor.compress(payload)
        self._own_seconds += _WEIGHT * ((time.thread_time() - began) / len(payload) - self._own_seconds)
        return packed if len(packed) < len(payload) else None

    def sent(self, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _TASTE_BYTES:
            self._link_seconds += _WEIGHT * (seconds / size_bytes - self._link_seconds)
