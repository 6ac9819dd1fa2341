"""Writes to a descriptor that another program may have left non-blocking."""

import os
import select


def write(fd: int, data: bytes) -> None:
    """Write all of the data, and wait whenever the descriptor is not ready."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
