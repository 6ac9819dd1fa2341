"""What a migrator has learned of its links, and of its host, from the moves that it has made."""

from collections import defaultdict

from sojourn.model import move_estimate
from sojourn.text import GIB

_WEIGHT, _LEAP = 0.3, 3.0
_STORED_BYTES_PER_SECOND = 0.7 * GIB  # about the most that is read and stored, which timing a link leaves out


class MoveStats:
    def __init__(self) -> None:
        self.shared_devices: dict[str, set[int]] = defaultdict(set)  # by destination
        self.slowness = 1.0  # of the part of a freeze that sends nothing, beside a usual host's
        self._links: dict[str, float] = {}

    def bytes_per_second(self, destination: str) -> float:
        return self._links.get(destination, move_estimate.MoveParameters().bytes_per_second)

    def timed(self, destination: str, bytes_per_second: float) -> None:
        self._links[destination] = min(bytes_per_second, _STORED_BYTES_PER_SECOND)

    def froze(self, expected_seconds: float, seconds: float) -> None:
        self.slowness *= min(max(seconds / expected_seconds, 1 / _LEAP), _LEAP) ** _WEIGHT
