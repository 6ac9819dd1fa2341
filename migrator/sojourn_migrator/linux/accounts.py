"""Names of users and ids of groups, for a migrator whose directory server may hang.

A look-up cannot be interrupted. So they have a few threads of their own, and those that the journal needs stay free.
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
_MOST_WAITING = 256
_names: dict[int, str] = {}
_waiting: dict[object, tuple[asyncio.Future[Any], float]] = {}  # each with its deadline


async def name_of(uid: int) -> str | None:
    if uid not in _names and (entry := await _look_up(pwd.getpwuid, uid)):
        _names[uid] = entry.pw_name
    return _names.get(uid)


async def gid_of(name: str) -> int | None:
    if name.isdecimal():
        return int(name)
    return group.gr_gid if (group := await _look_up(grp.getgrnam, name)) else None


async def _look_up(how: Callable[[Any], R], key: str | int) -> R | None:
    """One that is overdue is not begun again, and nobody waits for it any longer."""

    def work() -> R | None:
        try:
            return how(key)
        except KeyError:
            return None

    loop = asyncio.get_running_loop()
    if key not in _waiting:
        if len(_waiting) >= _MOST_WAITING:
            return None
        _waiting[key] = loop.run_in_executor(_THREADS, work), loop.time() + LOOKUP_SECONDS
        _waiting[key][0].add_done_callback(lambda _: _waiting.pop(key))
    answer, deadline = _waiting[key]
    await asyncio.wait([answer], timeout=max(0.0, deadline - loop.time()))
    found: R | None = answer.result() if answer.done() else None
    return found
