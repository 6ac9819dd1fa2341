"""Whom this daemon is waiting for, for what and since when: for its log, and for `sojourn status`."""

import asyncio
import logging
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sojourn.model.hosts import PendingWait

log = logging.getLogger(__name__)
LONG_SECONDS = 3.0  # longer than a peer holds back an answer on purpose
MOST_LISTED = 100
_GIVEN_UP_SECONDS = 5.0  # after which a silent peer that is not asked again is no longer awaited


@dataclass(eq=False)
class _Wait:
    awaited: str
    kind: str  # of the request
    since: float
    logged: bool = False
    failed_at: float = 0.0


_open: set[_Wait] = set()
_silent: dict[str, _Wait] = {}  # the first that each peer left unanswered


@contextmanager
def on(awaited: str, kind: str) -> Iterator[None]:
    _open.add(wait := _Wait(awaited, kind, time.monotonic()))
    try:
        yield
    finally:
        _open.discard(wait)


def in_vain(awaited: str, kind: str, seconds: float) -> None:
    if awaited not in _silent:
        _silent[awaited] = _Wait(awaited, kind, time.monotonic() - seconds)
        log.warning("Waited %.1f s in vain for %s to answer a %s request.", seconds, awaited, kind)
    _silent[awaited].failed_at = time.monotonic()


def ended(awaited: str) -> float | None:
    """It answers, or nobody asks any more. Returns for how long it was silent, if it was."""
    wait = _silent.pop(awaited, None)
    return time.monotonic() - wait.since if wait else None


def current(waiter: str, leave_out: Container[tuple[str, str]] = ()) -> tuple[PendingWait, ...]:
    """The longest first, and one for each peer and kind of request, except for the pairs in `leave_out`."""
    now, found = time.monotonic(), dict[tuple[str, str], PendingWait]()
    asked = {wait.awaited for wait in _open}
    silent = (one for one in _silent.values() if one.awaited in asked or now - one.failed_at < _GIVEN_UP_SECONDS)
    for wait in sorted((*silent, *_open), key=lambda wait: wait.since):
        if now - wait.since > LONG_SECONDS or _silent.get(wait.awaited) is wait:
            delay = PendingWait(waiter, wait.awaited, f"an answer to {wait.kind}", round(now - wait.since, 1))
            found.setdefault((wait.awaited, wait.kind), delay)
    return tuple(wait for key, wait in found.items() if key not in leave_out)[:MOST_LISTED]


async def log_long_ones() -> None:
    while True:
        await asyncio.sleep(1)
        for wait in _open:
            if (seconds := time.monotonic() - wait.since) > LONG_SECONDS and not wait.logged:
                wait.logged = True
                log.info("Waiting for %s to answer a %s request, for %.0f s so far.", wait.awaited, wait.kind, seconds)
