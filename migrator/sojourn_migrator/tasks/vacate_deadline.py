"""Ends moves and checkpoints that would still keep a guest busy when a guarantee needs it to get its kill signal."""

import time
from math import inf

from sojourn.errors import SojournError

_NOTICE_SECONDS = 1.0  # they look about this often


class VacateDeadline:
    def __init__(self) -> None:
        self._at = inf

    def learn(self, in_seconds: float | None) -> None:
        """The balancer stops naming it once it has come, and then it stands."""
        now = time.monotonic()
        if in_seconds is not None or self._at > now + 2 * _NOTICE_SECONDS:
            self._at = inf if in_seconds is None else now + in_seconds - _NOTICE_SECONDS

    def check(self, began_at: float) -> None:
        if began_at < self._at <= time.monotonic():
            raise SojournError("It was too slow for a job of the host's priority group.")
