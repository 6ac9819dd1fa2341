"""What a migrator has learned of its links, and of its host, from the moves that it has made."""

from collections import defaultdict

from sojourn.model import move_estimate
from sojourn.text import GIB

_WEIGHT, _MAX_RATIO = 0.3, 3.0  # These limit how much one freeze changes `freeze_factor`.
# A refused move corrects nothing, so one drain's slow freezes must not put all later moves over their budget.
_MAX_FACTOR = 3.0
# Pages cannot be read and stored much faster than this. A measurement of the link alone does not show that limit.
_STORED_BYTES_PER_SECOND = 0.7 * GIB


class MoveStats:
    """Link speeds, freeze times and shared file systems seen in earlier moves. They are kept only in memory."""

    def __init__(self) -> None:
        self.shared_devices: dict[str, set[int]] = defaultdict(set)  # The shared file systems, by destination.
        self.freeze_factor = 1.0  # The fixed part of a freeze takes this many times as long as on a typical host.
        self._links: dict[str, float] = {}

    def bytes_per_second(self, destination: str) -> float:
        return self._links.get(destination, move_estimate.MoveParameters().bytes_per_second)

    def record_link_speed(self, destination: str, bytes_per_second: float) -> None:
        self._links[destination] = min(bytes_per_second, _STORED_BYTES_PER_SECOND)

    def record_freeze(self, expected_seconds: float, seconds: float) -> None:
        step = min(max(seconds / expected_seconds, 1 / _MAX_RATIO), _MAX_RATIO) ** _WEIGHT
        self.freeze_factor = min(self.freeze_factor * step, _MAX_FACTOR)
