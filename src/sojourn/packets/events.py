"""The events that a dispatcher sends to the main program, in order, through one queue."""

from collections.abc import Callable

from sojourn.errors import SojournError
from sojourn.model.record import Record


class PacketsFinished(Record, frozen=True):
    """Reports that these packets' results are committed to the ledger, and can be taken."""

    packets: list[int]
    replayed: bool = False  # whether the results come from an earlier run


class PayloadWanted(Record, frozen=True):
    """Reports that a worker is waiting for the payload that this receipt stands for."""

    packet: int
    key: bytes | None
    receipt: bytes


class BarrierPassed(Record, frozen=True):
    """Reports that every packet before the oldest barrier has ended."""


class UserMessage(Record, frozen=True):
    """Carries a message to show to the user."""

    text: str


class PoolFailed(Record, frozen=True):
    """Reports that the pool has failed, so no more packets will finish."""

    error: SojournError


class Callback(Record, frozen=True):
    """Lets another thread of the main program run a function in the event-reading thread, in order with the events."""

    function: Callable[[], object]


Event = PacketsFinished | PayloadWanted | BarrierPassed | UserMessage | PoolFailed | Callback
