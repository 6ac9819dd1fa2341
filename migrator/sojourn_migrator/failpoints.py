"""Failpoints are named places where root can pause a move, so that a test can inject a fault at an exact step.

While a Unix socket with a failpoint's name listens in FOLDER, code that reaches the failpoint connects to it, and
continues once the other end hangs up. Nothing in Sojourn creates that folder, and only root can.
"""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
FOLDER = "/run/sojourn/failpoints"
_MAX_WAIT_SECONDS = 60.0


async def reach(name: str) -> None:
    if os.path.exists(f"{FOLDER}/{name}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(f"{FOLDER}/{name}")
            await asyncio.wait_for(asyncio.get_running_loop().sock_recv(connection, 1), _MAX_WAIT_SECONDS)


def after_first_item(name: str, items: Iterator[T]) -> Iterator[T]:
    """Yield the items, and pause at the failpoint after the first one. This blocks, so use it in a thread."""
    for item in items:
        yield item
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_MAX_WAIT_SECONDS)
            connection.connect(f"{FOLDER}/{name}")
            connection.recv(1)
        yield from items
