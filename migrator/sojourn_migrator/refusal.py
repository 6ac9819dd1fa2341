"""Reasons against a move, in a form that fits the journal."""

from collections.abc import Iterable

from sojourn.model.reasons import Reason, ReasonCode

MAX_REASONS = 20
TRANSIENT = ReasonCode.CONNECTION_BUSY  # the code of an obstacle that should be gone in a moment
ONCE_CLOSED = "The task can move once that is closed."
ONCE_ENDED = "The task can move once that process has ended."


class Refusal(Exception):
    """A check has found these, as opposed to a failure that nothing foresaw."""

    def __init__(self, reasons: Iterable[Reason]) -> None:
        self.reasons = bounded(reasons)


def bounded(reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    """Few and short enough for the space that the journal has reserved. Each code comes before any comes again.

    A list is bounded again by each part that it passes through, so an earlier count of the rest is added to.
    """
    unique, left_out = [], 0
    for reason in dict.fromkeys(reasons):
        if reason.count:
            left_out += reason.count
        else:
            message = reason.message.encode(errors="replace")[:1000].decode(errors="ignore")
            unique.append(Reason(ReasonCode(reason.code[:40]), message))
    if len(unique) > MAX_REASONS:
        firsts = {reason.code: reason for reason in reversed(unique)}
        unique.sort(key=lambda reason: reason is not firsts[reason.code])
        left_out += len(unique) - MAX_REASONS
        del unique[MAX_REASONS:]
    if left_out:
        rest = "There is 1 more obstacle." if left_out == 1 else f"There are {left_out} more obstacles."
        unique.append(Reason(ReasonCode.MORE, rest, left_out))
    return tuple(unique)


def shown(path: bytes) -> str:
    text = path.decode(errors="replace")
    return text if len(text) <= 200 else f"{text[:100]}…{text[-100:]}"
