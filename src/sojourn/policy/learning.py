"""Learns the duration of moves from past moves, and the activity of owners from load samples."""

from collections.abc import Sequence

from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.policy.snapshot import SMALL_MOVE_BYTES, MoveTiming

_WEIGHT = 0.3  # the weight of the newest move in the running average
_MAX_RATIO = 4.0  # a move counts as at most this many times faster or slower than expected, to limit outliers
_MAX_LINKS = 10_000
_CROWD, _NEARBY = 2, 8  # A move is crowded by this many others, which are looked for among so many before and after.
_ACTIVITY_SAMPLES = 20.0  # an owner's command is remembered for about this many samples
# A change in the owner's load of up to `_JITTER` is noise, and one of `_FULL_CHANGE` more counts in full. A load that
# stays at `_STEADY` or above comes from a long program.
_JITTER, _FULL_CHANGE, _STEADY = 0.01, 0.05, 0.5
_MIN_ACTIVITY = 0.02


def learn(timing: MoveTiming, moves: Sequence[MoveInfo], under_way: int = 0) -> MoveTiming:
    """Return the timing, corrected by those of the moves that succeeded. `under_way` counts their source's other moves.

    The small moves of a drain share the hosts' cores, and so do not show how long a move takes by itself.
    """
    base, rate, links = timing.move_seconds, timing.bytes_per_second, dict(timing.links)
    for index, move in enumerate(moves):
        if move.outcome is not MoveOutcome.MOVED or move.mode == RESTORE_MODE or move.total_seconds is None:
            continue
        link = move.source, move.destination
        if move.bytes_sent < SMALL_MOVE_BYTES:
            nearby = moves[max(0, index - _NEARBY) : index + _NEARBY]
            if under_way + sum(_overlap(move, other) for other in nearby) < _CROWD:
                base = _blend(base, move.total_seconds - move.bytes_sent / links.get(link, rate))
        else:
            seen = move.bytes_sent / max(move.total_seconds - base, move.total_seconds / _MAX_RATIO, 1e-6)
            links[link] = _blend(links.pop(link), seen) if link in links else seen
            rate = _blend(rate, seen)
            if len(links) > _MAX_LINKS:
                del links[next(iter(links))]
    return MoveTiming(base, rate, links, timing.overlap_bytes)


def _overlap(one: MoveInfo, other: MoveInfo) -> bool:
    ended_at = min(move.started_at + (move.total_seconds or 0.0) for move in (one, other))
    return one.move != other.move and one.source == other.source and max(one.started_at, other.started_at) < ended_at


def owner_activity(earlier: float, last_load: float, load: float) -> float:
    """Update the owner activity: the share of recent samples in which the owner's load was light and had changed.

    That pattern indicates a shell or a build, and not a long program. Each such command is over before the load shows
    it, but is likely to be followed by another.
    """
    is_light = min(load, last_load) < _STEADY
    change = min(1.0, max(0.0, abs(load - last_load) - _JITTER) / _FULL_CHANGE) if is_light else 0.0
    later = earlier + (change - earlier) / _ACTIVITY_SAMPLES
    return later if change or later >= _MIN_ACTIVITY else 0.0


def _blend(old: float, seen: float) -> float:
    return old + _WEIGHT * (min(max(seen, old / _MAX_RATIO), old * _MAX_RATIO) - old)
