"""What the policy answers."""

from dataclasses import dataclass, field

from sojourn.model.record import Record


class Decision(Record, frozen=True):
    task: str
    host: str  # where it starts or goes; of any other deed, where it is
    sentence: str


class Promise(Record, frozen=True):
    """Room is being made for a job of a priority group."""

    hosts: tuple[str, ...]
    due_in_seconds: float


@dataclass
class Plan:
    starts: dict[str, list[Decision]] = field(default_factory=dict)  # by request
    moves: list[Decision] = field(default_factory=list)
    suspensions: list[Decision] = field(default_factory=list)
    checkpoints: list[Decision] = field(default_factory=list)
    signals: list[Decision] = field(default_factory=list)  # each begins a vacate time
    promises: dict[str, Promise] = field(default_factory=dict)  # by request
    waiting: dict[str, str] = field(default_factory=dict)  # why, by request
    ousted: dict[str, str] = field(default_factory=dict)  # what becomes of each task that has to leave
    stranded: set[str] = field(default_factory=set)  # those of them that have no way out
    signals_due: dict[str, float] = field(default_factory=dict)  # seconds until a host's guests must have left alive
    out_of_reach: set[str] = field(default_factory=set)  # requests that the open hosts could not hold even if empty
