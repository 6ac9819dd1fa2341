"""Reasons for refusing a move, kept few and short enough to fit in the journal."""

from collections.abc import Iterable

from sojourn.model.reasons import Reason, ReasonCode

MAX_REASONS = 20
TRANSIENT = ReasonCode.CONNECTION_BUSY  # The code of an obstacle that should be gone in a moment.
REMEDY_CLOSE = "The task can move once that is closed."
REMEDY_END = "The task can move once that process has ended."
REMEDY_HELD = "The task is held: `sojourn resume` lets it continue anyway, and `sojourn cancel` ends it."


class Refusal(Exception):
    """A check has found reasons against a move. Unlike other errors, this is an expected outcome."""

    def __init__(self, reasons: Iterable[Reason]) -> None:
        self.reasons = bounded(reasons)


def bounded(reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    """Return the reasons without duplicates, limited in number and length to fit the journal's reserved space.

    If some must be left out, one reason of each code is kept before a second of any code, and a last reason counts the
    rest. A list may be bounded several times on its way, so an earlier count is added to the new one.
    """
    unique, left_out = [], 0
    for reason in dict.fromkeys(reasons):
        if reason.count:
            left_out += reason.count
        else:
            message = reason.message.encode(errors="replace")[:1000].decode(errors="ignore")
            unique.append(Reason(ReasonCode(reason.code[:40]), message))
    if len(unique) > MAX_REASONS:
        first_of_code = {reason.code: reason for reason in reversed(unique)}
        unique.sort(key=lambda reason: reason is not first_of_code[reason.code])
        left_out += len(unique) - MAX_REASONS
        del unique[MAX_REASONS:]
    if left_out:
        rest = "There is 1 more obstacle." if left_out == 1 else f"There are {left_out} more obstacles."
        unique.append(Reason(ReasonCode.MORE, rest, left_out))
    return tuple(unique)


def display_path(path: bytes) -> str:
    """Return a path as text for a message, without its middle if it is long."""
    text = path.decode(errors="replace")
    return text if len(text) <= 200 else f"{text[:100]}…{text[-100:]}"
