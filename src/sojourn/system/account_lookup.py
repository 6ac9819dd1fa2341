"""Looks up users and groups without blocking a daemon when a directory server hangs.

A look-up cannot be interrupted. Look-ups therefore have a few threads of their own, so that the daemon's other threads,
such as those that write the migrator's journal, stay free.
"""

import asyncio
import grp
import pwd
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

R = TypeVar("R")
LOOKUP_SECONDS = 1.0
_THREADS = ThreadPoolExecutor(4, "accounts")
_MAX_PENDING = 256
_names: dict[int, str] = {}
_pending: dict[object, tuple[asyncio.Future[Any], float]] = {}  # Each look-up and its deadline.


async def user_name(uid: int) -> str | None:
    if uid not in _names and (entry := await _look_up(pwd.getpwuid, uid)):
        _names[uid] = entry.pw_name
    return _names.get(uid)


async def gid_of(name: str) -> int | None:
    if name.isdecimal():
        return int(name)
    return group.gr_gid if (group := await _look_up(grp.getgrnam, name)) else None


async def group_name(gid: int) -> str | None:
    return group.gr_name if (group := await _look_up(grp.getgrgid, gid)) else None


async def _look_up(function: Callable[[Any], R], key: str | int) -> R | None:
    """Return the entry for a key, or None if it is unknown or the look-up is overdue.

    A look-up that is overdue is not started again, and later callers do not wait for it.
    """

    def work() -> R | None:
        try:
            return function(key)
        except KeyError:
            return None

    loop = asyncio.get_running_loop()
    call = loop, function, key  # A future can be awaited only in the event loop that made it.
    if call not in _pending:
        if len(_pending) >= _MAX_PENDING:
            return None
        _pending[call] = loop.run_in_executor(_THREADS, work), loop.time() + LOOKUP_SECONDS
        _pending[call][0].add_done_callback(lambda _: _pending.pop(call))
    future, deadline = _pending[call]
    await asyncio.wait([future], timeout=max(0.0, deadline - loop.time()))
    found: R | None = future.result() if future.done() else None
    return found
