"""What a move takes, learned from those that were made, and which owners are at work, learned from samples."""

from collections.abc import Iterable

from sojourn.model.moves import RESTORE, MoveInfo, MoveOutcome
from sojourn.policy.snapshot import Prices
from sojourn.text import MIB

SMALL_BYTES = 32 * MIB  # a move of less shows what any move takes, and one of more shows how fast its link is
_WEIGHT = 0.3  # of the newest move
_LEAP = 4.0  # the most that one move counts as more or less than was expected, so that a stall teaches little
_LINKS = 10_000
_BUSTLE_SAMPLES = 20.0  # for about this many, a command is remembered
_JITTER, _BLIP, _STEADY = 0.01, 0.05, 0.5  # of an owner's load: a change that is none, a whole one, and no short work
_LEAST_BUSTLE = 0.02


def learn(prices: Prices, moves: Iterable[MoveInfo]) -> Prices:
    base, rate, links = prices.move_seconds, prices.bytes_per_second, dict(prices.links)
    for move in moves:
        if move.outcome is not MoveOutcome.MOVED or move.mode == RESTORE or move.total_seconds is None:
            continue
        link = move.source, move.destination
        if move.bytes_sent < SMALL_BYTES:
            base = _blend(base, move.total_seconds - move.bytes_sent / links.get(link, rate))
        else:
            seen = move.bytes_sent / max(move.total_seconds - base, move.total_seconds / _LEAP, 1e-6)
            links[link] = _blend(links.pop(link), seen) if link in links else seen
            rate = _blend(rate, seen)
            if len(links) > _LINKS:
                del links[next(iter(links))]
    return Prices(base, rate, links, prices.overlap_bytes)


def bustle(earlier: float, last_load: float, load: float) -> float:
    """The share of recent samples in which a light owner's load changed: a shell or a build, and no long program.

    Each such command is over before the load shows it, but one is likely to follow another.
    """
    blip = min(1.0, max(0.0, abs(load - last_load) - _JITTER) / _BLIP) if min(load, last_load) < _STEADY else 0.0
    later = earlier + (blip - earlier) / _BUSTLE_SAMPLES
    return later if blip or later >= _LEAST_BUSTLE else 0.0


def _blend(old: float, seen: float) -> float:
    return old + _WEIGHT * (min(max(seen, old / _LEAP), old * _LEAP) - old)
