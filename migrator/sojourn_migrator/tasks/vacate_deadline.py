"""Ends the moves and checkpoints that would delay a guest's kill signal beyond what guaranteed access allows."""

import time
from math import inf

from sojourn.errors import SojournError

_CHECK_INTERVAL_SECONDS = 1.0  # Moves and checkpoints call `check` about this often.


class VacateDeadline:
    """The time by which this host's guests must be free to get their kill signal. The balancer sets it."""

    def __init__(self) -> None:
        self._at = inf

    def update(self, in_seconds: float | None) -> None:
        """Take the deadline from a heartbeat's reply. The balancer omits a deadline that is due, so that is kept."""
        now = time.monotonic()
        if in_seconds is not None or self._at > now + 2 * _CHECK_INTERVAL_SECONDS:
            self._at = inf if in_seconds is None else now + in_seconds - _CHECK_INTERVAL_SECONDS

    def check(self, began_at: float) -> None:
        """Raise an error if the deadline has come, and the move or checkpoint began before it."""
        if began_at < self._at <= time.monotonic():
            raise SojournError("It was too slow for a job of the host's priority group.")
