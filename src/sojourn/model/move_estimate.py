"""Predicts how long a move and its freeze will take, and decides when pre-copy stops. This module does no I/O."""

from math import inf

from sojourn.model.moves import MoveMode
from sojourn.model.record import Record
from sojourn.text import GIB, MIB

MAX_ROUNDS = 12
SMALL_BYTES = 8 * MIB  # For a task of at most this size, neither its writes nor the link are worth measuring.
# Without a freeze budget, a task is throttled only if sending its remaining pages would take longer than this.
LAST_ROUND_GOAL_SECONDS = 0.05
_NEGLIGIBLE_SECONDS = 0.005  # Pages that can be sent this quickly are not worth another round.
_CONVERGING_SHARE = 0.75  # Pre-copy converges while a round leaves at most this share of what it sent.
_HASHED_BYTES_PER_SECOND = 4 * GIB
_TRACKING_SECONDS = 0.05  # The time to set up dirty tracking, in the first round.
# The last round's pages are sent while CRIU dumps the task, which shortens the freeze by up to this much. The gain is
# not counted for a task of at most `SMALL_BYTES`, because tracking its writes would cost more than it saves.
_OVERLAP_SECONDS = 0.02
_WORTHWHILE_SHARE = 0.9  # Pre-copy is chosen if it cuts the freeze to less than this share of the freeze without it.


class TaskProfile(Record, frozen=True):
    """Describes how much memory a task has and how fast it dirties that memory, for predicting a move."""

    precopy_bytes: float  # The bytes that can be sent while the task runs.
    freeze_only_bytes: float = 0.0  # The bytes that can be sent only during the freeze.
    hashed_bytes: float = 0.0  # The bytes that are hashed again during the freeze, to find the changed pages.
    # The task dirties `hot_bytes` within `hot_seconds`, and after that dirties further memory at the spread rate.
    hot_bytes: float = 0.0
    hot_seconds: float = 0.05
    spread_bytes_per_second: float = 0.0

    def written_bytes(self, seconds: float) -> float:
        """Return how many pre-copied bytes the task dirties by running for `seconds`.

        The part of the hot bytes that the spread rate does not explain may well be dirtied at once.
        """
        by_spread = self.hot_bytes + self.spread_bytes_per_second * (seconds - self.hot_seconds)
        return min(self.precopy_bytes, max(by_spread, self.hot_bytes * min(1.0, seconds / self.hot_seconds)))


class MoveParameters(Record, frozen=True):
    """The inputs of a prediction that do not depend on the task: the link's speed, fixed costs and limits."""

    bytes_per_second: float = 100 * MIB
    base_freeze_seconds: float = 0.06  # The freeze of a move that has nothing to send.
    base_seconds: float = 0.5  # The whole duration of such a move.
    least_speed: float = 0.25  # The lowest share of its normal speed to which the task may be throttled.
    budget_seconds: float = inf  # The longest acceptable freeze.


class MoveEstimate(Record, frozen=True):
    """The predicted freeze, duration and traffic of a move in one mode."""

    mode: MoveMode
    freeze_seconds: float
    total_seconds: float
    sent_bytes: float


def next_speed(params: MoveParameters, number: int, sent_bytes: float, left_bytes: float, speed: float) -> float | None:
    """Decide what follows pre-copy round `number`, which sent `sent_bytes` and left `left_bytes` dirty.

    Return the share of its normal speed at which the task runs in the next round, or None if it is time to freeze.
    """
    left_seconds = left_bytes / params.bytes_per_second
    if number >= MAX_ROUNDS or left_seconds <= _NEGLIGIBLE_SECONDS:
        return None
    if left_bytes <= _CONVERGING_SHARE * sent_bytes:
        return speed
    has_budget = params.budget_seconds != inf
    # A freeze that overruns its budget is rolled back, so half of the room in the budget is kept as a margin.
    goal_seconds = (params.budget_seconds - params.base_freeze_seconds) / 2 if has_budget else LAST_ROUND_GOAL_SECONDS
    return max(params.least_speed, speed / 2) if left_seconds > goal_seconds and speed > params.least_speed else None


def freeze_seconds(params: MoveParameters, left_bytes: float, hashed_bytes: float) -> float:
    return params.base_freeze_seconds + left_bytes / params.bytes_per_second + hashed_bytes / _HASHED_BYTES_PER_SECOND


def predict(task: TaskProfile, params: MoveParameters, mode: MoveMode = MoveMode.AUTO) -> MoveEstimate:
    """Predict a move by simulating its pre-copy rounds. In the mode `auto`, also choose whether to pre-copy."""
    if mode is MoveMode.AUTO:
        stop, precopy = predict(task, params, MoveMode.STOP), predict(task, params, MoveMode.PRE_COPY)
        helps = precopy.freeze_seconds < _WORTHWHILE_SHARE * stop.freeze_seconds
        return precopy if helps or precopy.freeze_seconds <= params.budget_seconds < stop.freeze_seconds else stop
    left, rounds_seconds, hashed = task.precopy_bytes, 0.0, task.hashed_bytes * (mode is MoveMode.PRE_COPY)
    speed, number, all_sent = 1.0 if mode is MoveMode.PRE_COPY else None, 0, task.precopy_bytes + task.freeze_only_bytes
    while speed is not None:
        seconds = left / params.bytes_per_second + hashed / _HASHED_BYTES_PER_SECOND
        rounds_seconds, number = rounds_seconds + seconds + _TRACKING_SECONDS * (number == 0), number + 1
        sent, left = left, task.written_bytes(seconds * speed)
        speed, all_sent = next_speed(params, number, sent, left, speed), all_sent + left
    if mode is MoveMode.PRE_COPY and task.precopy_bytes > SMALL_BYTES:
        left = max(0.0, left - _OVERLAP_SECONDS * params.bytes_per_second)
    freeze = freeze_seconds(params, left + task.freeze_only_bytes, hashed)
    total_seconds = params.base_seconds - params.base_freeze_seconds + rounds_seconds + freeze
    return MoveEstimate(mode, freeze, total_seconds, all_sent)
