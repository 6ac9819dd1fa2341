"""Limits the connections, the memory and the request rate that one user's commands may take from a migrator."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sojourn.errors import ErrorKind, SojournError
from sojourn.text import MIB

MAX_CONNECTIONS = 1024
MAX_BUFFERED_BYTES = 256 * MIB  # This counts requests that are arriving, and replies that have not been read.
REQUESTS_PER_SECOND, BURST = 100, 2000


class UserLimits:
    """Counts what one user's commands take from the migrator, and refuses what exceeds the limits."""

    def __init__(self) -> None:
        self._requests: dict[asyncio.StreamWriter, int] = {}  # The length of each connection's current request.
        self._credit, self._counted_at = float(BURST), time.monotonic()

    @contextmanager
    def connection(self, writer: asyncio.StreamWriter) -> Iterator[None]:
        if len(self._requests) >= MAX_CONNECTIONS:
            limit = f"A user may have {MAX_CONNECTIONS} connections to a migrator at once."
            raise SojournError(f"{limit} End some of your commands on this host.", ErrorKind.REFUSED)
        self._requests[writer] = 0
        try:
            yield
        finally:
            del self._requests[writer]

    def reserve_buffer(self, writer: asyncio.StreamWriter, length: int) -> None:
        """Count a request of this length that is about to be read, and refuse it if the user has too much buffered."""
        self._requests[writer] = length
        unread_bytes = sum(one.transport.get_write_buffer_size() for one in self._requests)
        if unread_bytes + sum(self._requests.values()) > MAX_BUFFERED_BYTES:
            limit = f"{MAX_BUFFERED_BYTES // MIB} MiB of requests and unread replies at a migrator"
            raise SojournError(f"A user's commands may have {limit}. End some of them.", ErrorKind.REFUSED)

    def release_buffer(self, writer: asyncio.StreamWriter) -> None:
        if writer in self._requests:
            self._requests[writer] = 0

    def count_request(self) -> None:
        now = time.monotonic()
        self._credit = min(BURST, self._credit + REQUESTS_PER_SECOND * (now - self._counted_at))
        self._counted_at = now
        if self._credit < 1:
            limit = f"{REQUESTS_PER_SECOND} requests a second on one host, after a burst of {BURST}"
            raise SojournError(f"A user may make {limit}. Nothing was done.", ErrorKind.REFUSED)
        self._credit -= 1
