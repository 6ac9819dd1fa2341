"""Remembers when hosts were silent, in order to put two copies of something on hosts that are seldom off together."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from math import log2

_REMEMBERED, _REMEMBERED_SECONDS = 32, 30 * 86400.0  # for each host
_NEGLIGIBLE_SECONDS = 60.0
Period = tuple[float, float]


class Outages:
    """Times are by the wall clock, since the record outlasts the balancer."""

    def __init__(self, stored: Mapping[str, list[Period]]) -> None:
        self.periods = defaultdict[str, list[Period]](list, stored)
        self._silent_since: dict[str, float] = {}

    def fell_silent(self, host: str, at: float) -> None:
        self._silent_since.setdefault(host, at)

    def came_back(self, host: str, at: float) -> bool:
        """Return whether the host's record has changed."""
        if (since := self._silent_since.pop(host, None)) is not None:
            recent = [period for period in self.periods[host] if period[1] > at - _REMEMBERED_SECONDS]
            self.periods[host] = [*recent, (since, at)][-_REMEMBERED:]
        return since is not None

    def ranked(
        self, first: str, hosts: Sequence[str], holders: Collection[str], domain_of: Callable[[str], str | None]
    ) -> list[str]:
        """Return the other hosts, with the best place for a second copy of what `first` has at the front.

        A host in another failure domain is best, and then one that has seldom been silent together with `first`. Among
        equals, one of the `holders` of an earlier copy needs only the changes, and one that is seldom silent at all is
        likelier to be there. Last comes the order of the list, which spreads the copies.
        """
        at = hosts.index(first) if first in hosts else 0

        def cost(host: str) -> tuple[bool, int, bool, int]:
            ours, theirs = self.periods.get(first, ()), self.periods.get(host, ())
            overlaps = [min(one[1], other[1]) - max(one[0], other[0]) for one in ours for other in theirs]
            together = sum(max(seconds, _NEGLIGIBLE_SECONDS) for seconds in overlaps if seconds > 0)
            is_near = domain_of(host) is not None and domain_of(host) == domain_of(first)
            return is_near, _magnitude(together), host not in holders, _magnitude(sum(b - a for a, b in theirs))

        return sorted((host for host in (*hosts[at:], *hosts[:at]) if host != first), key=cost)


def _magnitude(seconds: float) -> int:
    """Return a coarse measure of a time, so that a small difference does not move a job's copies to another host."""
    return int(log2(1 + seconds / _NEGLIGIBLE_SECONDS))
