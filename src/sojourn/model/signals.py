"""Signals, suspensions and cancellations as they travel to a task, and the holds that they place."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from sojourn.model.record import (
    Record,
)

OWNER_HOLD = "owner"  # its host is wanted for something else, and it has nowhere to go
SUSPEND_HOLD = "suspend"


class SignalAction(StrEnum):
    SIGNAL = "signal"
    SUSPEND = "suspend"
    RESUME = "resume"
    CANCEL = "cancel"
    RELEASE = "release"  # all of its job has been restored
    # These two are the daemons' own, for the hold of an owner or the hours.
    YIELD = "yield"
    RETURN = "return"


class SignalRequest(Record, frozen=True):
    """Something that a task must be told once. It remembers the token, so it may be sent any number of times."""

    token: Annotated[int, Meta(ge=0)]
    action: SignalAction = field(name="verb")
    signal: Annotated[int, Meta(ge=0, le=64)] = 0  # for a cancel, 0 is the job's own
    first_only: bool | None = None  # by default, as the holder is configured
    to_launchers: bool = True  # or, in a parallel job, only to the program itself
    stored_at: float | None = field(
        default=None, name="kept_since"
    )  # when the balancer took it, by the clock of whoever has it
    preemption_reason: str | None = field(
        default=None, name="vacates"
    )  # of a cancel that only makes room: why. A task with `restart` is then queued again
