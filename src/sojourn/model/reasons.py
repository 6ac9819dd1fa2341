"""Reasons: why a task cannot move, why it waits, or why it was lost."""

from sojourn.model.record import Record


class Reason(Record, frozen=True):
    code: str
    message: str
