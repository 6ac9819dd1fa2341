"""The result of one of doctor's checks."""

from typing import Literal

from sojourn.model.record import Record


class Finding(Record, frozen=True):
    """The result of one check, which doctor prints as a line of text or as a JSON object."""

    check: str
    state: Literal["ok", "note", "failed"]
    message: str
