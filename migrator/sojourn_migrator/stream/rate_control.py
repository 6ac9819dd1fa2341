"""Controls the page stream's speed: its bandwidth cap, its share of the link's queue, and its compression."""

import socket
import struct
import threading
import time

import zstandard

from sojourn.text import MIB

COMPRESSION_LEVEL = 1
COMPRESSED_BYTES_PER_SECOND = 300 * MIB  # The assumed rate of input, until compression has been timed.
_SAMPLE_BYTES, _SMOOTHING = 16 << 10, 0.25
_QUEUE_SECONDS, _MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 0.003, 32 << 10, 16 * MIB
_LOWER_EFFORT = 0x04  # The lower-effort DSCP of RFC 8622.
_ROUND_TRIP = struct.Struct("148xI")  # The field tcpi_min_rtt of struct tcp_info.


class BandwidthLimit:
    """Limits the total rate of all the page streams that leave a host."""

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self._free_at, self._lock = 0.0, threading.Lock()

    def consume(self, size_bytes: int) -> None:
        """Count bytes that were just sent, and sleep for as long as the limit requires."""
        if rate := self.bytes_per_second:
            with self._lock:
                self._free_at = due = max(self._free_at, time.monotonic() - _QUEUE_SECONDS) + size_bytes / rate
            time.sleep(max(0.0, due - time.monotonic()))


BANDWIDTH_LIMIT = BandwidthLimit()


def mark_lower_effort(connection: socket.socket) -> None:
    """Mark the connection's IP packets as lower effort, so that queues with traffic classes serve others first."""
    connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, _LOWER_EFFORT)


def keep_queue_short(connection: socket.socket, size_bytes: int, seconds: float) -> None:
    """Clamp the receive window to two round trips and 3 ms of data. The receiver calls this after each chunk.

    Data in flight beyond one round trip's worth sits in a queue, where it delays other traffic.
    """
    tcp_info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size)
    round_trip_seconds = min(1.0, _ROUND_TRIP.unpack(tcp_info)[0] / 1e6)
    window = size_bytes / max(seconds, 1e-6) * (_QUEUE_SECONDS + 2 * round_trip_seconds)
    window = min(max(window, _MIN_WINDOW_BYTES), _MAX_WINDOW_BYTES)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, int(window))


class Compressor:
    """Compresses chunks while the link is slower than compression.

    Compressing and sending overlap, so on such a link compression shortens the transfer.
    """

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=COMPRESSION_LEVEL)
        self._link_seconds = 0.0  # This and the next are moving averages of the time for one byte.
        self._zstd_seconds = 1 / COMPRESSED_BYTES_PER_SECOND

    def compress(self, payload: memoryview) -> bytes | None:
        """Return the compressed payload, or None if compressing it is not worth the time."""
        if len(payload) < 4 * _SAMPLE_BYTES or self._link_seconds < self._zstd_seconds:
            return None
        sample = payload[len(payload) // 2 :][:_SAMPLE_BYTES]
        if (1 - len(self._compressor.compress(sample)) / len(sample)) < 0.1:
            return None
        began = time.thread_time()
        compressed = self._compressor.compress(payload)
        self._zstd_seconds += _SMOOTHING * ((time.thread_time() - began) / len(payload) - self._zstd_seconds)
        return compressed if len(compressed) < len(payload) else None

    def record_send(self, size_bytes: int, seconds: float) -> None:
        """Update the estimate of the link's speed with a chunk that was just sent."""
        if size_bytes >= _SAMPLE_BYTES:
            self._link_seconds += _SMOOTHING * (seconds / size_bytes - self._link_seconds)
