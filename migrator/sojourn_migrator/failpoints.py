"""Named places in a move, at which root can have it wait. That is how a test strikes at the very step that it means.

While a Unix socket with a failpoint's name listens in FOLDER, whoever comes there connects, and goes on once the other
end hangs up. Nothing in Sojourn makes that folder, and only root can.
"""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
FOLDER = "/run/sojourn/failpoints"
_LONGEST_SECONDS = 60.0


async def reach(name: str) -> None:
    if os.path.exists(f"{FOLDER}/{name}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(f"{FOLDER}/{name}")
            await asyncio.wait_for(asyncio.get_running_loop().sock_recv(connection, 1), _LONGEST_SECONDS)


def amid(name: str, items: Iterator[T]) -> Iterator[T]:
    """For a thread. The failpoint comes after the first item."""
    for item in items:
        yield item
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_LONGEST_SECONDS)
            connection.connect(f"{FOLDER}/{name}")
            connection.recv(1)
        yield from items
