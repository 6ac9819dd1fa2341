"""The events that a dispatcher sends to the main program, in order, through one queue."""

from collections.abc import Callable
from dataclasses import dataclass

from sojourn.errors import SojournError


@dataclass(frozen=True, slots=True)
class PacketsFinished:
    """Reports that these packets' results are committed to the ledger, and can be taken."""

    packets: list[int]
    replayed: bool = False  # whether the results come from an earlier run


@dataclass(frozen=True, slots=True)
class PayloadWanted:
    """Reports that a worker is waiting for the payload that this receipt stands for."""

    packet: int
    key: bytes | None
    receipt: bytes


@dataclass(frozen=True, slots=True)
class BarrierPassed:
    """Reports that every packet before the oldest barrier has ended."""


@dataclass(frozen=True, slots=True)
class UserMessage:
    """Carries a message to show to the user."""

    text: str


@dataclass(frozen=True, slots=True)
class PoolFailed:
    """Reports that the pool has failed, so no more packets will finish."""

    error: SojournError


@dataclass(frozen=True, slots=True)
class Callback:
    """Lets another thread of the main program run a function in the event-reading thread, in order with the events."""

    function: Callable[[], object]


Event = PacketsFinished | PayloadWanted | BarrierPassed | UserMessage | PoolFailed | Callback
