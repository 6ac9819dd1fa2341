"""How long a move and its freeze will take, and when copying ahead has stopped helping. Pure."""

from math import inf

from sojourn.model.moves import MoveMode
from sojourn.model.record import Record
from sojourn.text import GIB, MIB

MOST_ROUNDS = 12
GOAL_SECONDS = 0.3  # with no budget, a task is slowed only if its last round would take longer
_TRIFLE_SECONDS, _PROGRESS = 0.005, 0.75
_HASHED_BYTES_PER_SECOND = 4 * GIB
_WATCHING_SECONDS = 0.05
_WORTH_IT = 0.9  # of the freeze without


class TaskProfile(Record, frozen=True):
    """Of a task, as far as they bear on moving it."""

    ahead_bytes: float  # that can be sent while it runs
    late_bytes: float = 0.0  # that cannot
    hashed_bytes: float = 0.0  # that are read again in the freeze, to find what has changed
    # In `hot_seconds` it writes to `hot_bytes`, and from then on reaches more at this rate.
    hot_bytes: float = 0.0
    hot_seconds: float = 0.05
    spread_bytes_per_second: float = 0.0

    def written_bytes(self, seconds: float) -> float:
        later = self.spread_bytes_per_second * max(0.0, seconds - self.hot_seconds)
        return min(self.ahead_bytes, self.hot_bytes * min(1.0, seconds / self.hot_seconds) + later)


class MoveParameters(Record, frozen=True):
    bytes_per_second: float = 100 * MIB
    base_freeze_seconds: float = 0.06  # with nothing to send
    base_seconds: float = 0.5  # likewise, of the whole move
    least_speed: float = 0.25
    budget_seconds: float = inf


class Estimate(Record, frozen=True):
    mode: MoveMode
    freeze_seconds: float
    total_seconds: float
    sent_bytes: float


def next_speed(terms: MoveParameters, number: int, sent_bytes: float, left_bytes: float, speed: float) -> float | None:
    """The task's, during another round after round `number`; or None, if it is time to freeze."""
    left_seconds = left_bytes / terms.bytes_per_second
    if number >= MOST_ROUNDS or left_seconds <= _TRIFLE_SECONDS:
        return None
    if left_bytes <= _PROGRESS * sent_bytes:
        return speed
    goal_seconds = GOAL_SECONDS if terms.budget_seconds == inf else terms.budget_seconds - terms.base_freeze_seconds
    return max(terms.least_speed, speed / 2) if left_seconds > goal_seconds and speed > terms.least_speed else None


def freeze_seconds(terms: MoveParameters, left_bytes: float, hashed_bytes: float) -> float:
    return terms.base_freeze_seconds + left_bytes / terms.bytes_per_second + hashed_bytes / _HASHED_BYTES_PER_SECOND


def predict(task: TaskProfile, terms: MoveParameters, mode: MoveMode = MoveMode.AUTO) -> Estimate:
    """It plays the rounds that a move would make."""
    if mode is MoveMode.AUTO:
        stop, ahead = predict(task, terms, MoveMode.STOP), predict(task, terms, MoveMode.PRE_COPY)
        helps = ahead.freeze_seconds < _WORTH_IT * stop.freeze_seconds
        return ahead if helps or ahead.freeze_seconds <= terms.budget_seconds < stop.freeze_seconds else stop
    left, rounds_seconds, hashed = task.ahead_bytes, 0.0, task.hashed_bytes * (mode is MoveMode.PRE_COPY)
    speed, number, all_sent = 1.0 if mode is MoveMode.PRE_COPY else None, 0, task.ahead_bytes + task.late_bytes
    while speed is not None:
        seconds = left / terms.bytes_per_second + hashed / _HASHED_BYTES_PER_SECOND
        rounds_seconds, number = rounds_seconds + seconds + _WATCHING_SECONDS * (number == 0), number + 1
        sent, left = left, task.written_bytes(seconds * speed)
        speed, all_sent = next_speed(terms, number, sent, left, speed), all_sent + left
    freeze = freeze_seconds(terms, left + task.late_bytes, hashed)
    return Estimate(mode, freeze, terms.base_seconds - terms.base_freeze_seconds + rounds_seconds + freeze, all_sent)
