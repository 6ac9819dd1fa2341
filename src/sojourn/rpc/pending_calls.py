"""Tracks which peers this daemon is waiting for, for what and since when, for its log and for `sojourn status`."""

import asyncio
import logging
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sojourn.model.hosts import PendingWait

log = logging.getLogger(__name__)
LONG_WAIT_SECONDS = 3.0  # This is longer than any peer delays a reply on purpose.
MAX_LISTED_WAITS = 100
_GIVEN_UP_SECONDS = 5.0  # A silent peer that has not been called again for this long is no longer listed.


@dataclass(eq=False)
class _Wait:
    awaited: str  # The peer's name.
    kind: str  # The request's wire name.
    since: float
    logged: bool = False
    failed_at: float = 0.0


_pending: set[_Wait] = set()
_silent: dict[str, _Wait] = {}  # By peer: the first request that the peer left unanswered.


@contextmanager
def waiting_for(awaited: str, kind: str) -> Iterator[None]:
    """Track a request for as long as the caller waits for its reply."""
    _pending.add(wait := _Wait(awaited, kind, time.monotonic()))
    try:
        yield
    finally:
        _pending.discard(wait)


def record_timeout(awaited: str, kind: str, seconds: float) -> None:
    """Record that a request timed out after `seconds`. Only the first time-out of a silence is logged."""
    if awaited not in _silent:
        _silent[awaited] = _Wait(awaited, kind, time.monotonic() - seconds)
        log.warning("Waited %.1f s in vain for %s to answer a %s request.", seconds, awaited, kind)
    _silent[awaited].failed_at = time.monotonic()


def end_silence(awaited: str) -> float | None:
    """Stop tracking a peer's silence, because the peer has answered or is no longer called.

    Return how long the peer was silent, or None if it was not.
    """
    wait = _silent.pop(awaited, None)
    return time.monotonic() - wait.since if wait else None


def current(waiter: str, leave_out: Container[tuple[str, str]] = ()) -> tuple[PendingWait, ...]:
    """Return the long waits, longest first: one for each peer and kind of request that is not in `leave_out`."""
    now, found = time.monotonic(), dict[tuple[str, str], PendingWait]()
    called = {wait.awaited for wait in _pending}
    silent = (one for one in _silent.values() if one.awaited in called or now - one.failed_at < _GIVEN_UP_SECONDS)
    for wait in sorted((*silent, *_pending), key=lambda wait: wait.since):
        if now - wait.since > LONG_WAIT_SECONDS or _silent.get(wait.awaited) is wait:
            row = PendingWait(waiter, wait.awaited, f"an answer to {wait.kind}", round(now - wait.since, 1))
            found.setdefault((wait.awaited, wait.kind), row)
    return tuple(wait for key, wait in found.items() if key not in leave_out)[:MAX_LISTED_WAITS]


async def log_long_waits() -> None:
    """Run for ever, and log each wait once when it has become long."""
    while True:
        await asyncio.sleep(1)
        for wait in _pending:
            if (seconds := time.monotonic() - wait.since) > LONG_WAIT_SECONDS and not wait.logged:
                wait.logged = True
                log.info("Waiting for %s to answer a %s request, for %.0f s so far.", wait.awaited, wait.kind, seconds)
