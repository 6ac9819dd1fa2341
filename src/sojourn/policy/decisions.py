"""The output of the policy."""

from dataclasses import dataclass, field
from math import inf

from sojourn.model.record import Record


class PlanDecision(Record, frozen=True):
    """One action on one task, with a sentence that explains it to users."""

    task: str
    host: str  # for a start or a move, the destination; for any other action, the task's present host
    sentence: str


class Reservation(Record, frozen=True):
    """The hosts on which room is being made for a priority group's job, and when the job is due to start."""

    hosts: tuple[str, ...]
    due_in_seconds: float


@dataclass
class Plan:
    """Everything that the policy has decided in one round, and its explanations for `sojourn why`."""

    starts: dict[str, list[PlanDecision]] = field(default_factory=dict)  # by request
    moves: list[PlanDecision] = field(default_factory=list)
    for_balance: set[str] = field(default_factory=set)  # the tasks whose moves only make work run faster
    suspensions: list[PlanDecision] = field(default_factory=list)
    checkpoints: list[PlanDecision] = field(default_factory=list)
    # The tasks of batch jobs that give up their cores, and those that get them back. A job's tasks are listed together.
    pauses: list[PlanDecision] = field(default_factory=list)
    unpauses: list[PlanDecision] = field(default_factory=list)
    paused: dict[str, str] = field(default_factory=dict)  # why each paused task stays paused
    giving_way: dict[str, str] = field(default_factory=dict)  # why a running task is about to be paused
    promised: tuple[str, ...] = ()  # the batch jobs for which room is being made, which go first in the next plan
    # Each batch job that has a long turn, with a user who has given it and must wait for a turn to get the cores back.
    long_turns: frozenset[tuple[str, int]] = frozenset()
    review_in_seconds: float = inf  # when time alone may next change what a batch job is entitled to
    outranked: set[str] = field(default_factory=set)  # the batch requests that wait for their turn, and not for room
    signals: list[PlanDecision] = field(default_factory=list)  # kill signals, each of which starts a vacate time
    reservations: dict[str, Reservation] = field(default_factory=dict)  # by request
    waiting: dict[str, str] = field(default_factory=dict)  # why each request is still waiting
    evictions: dict[str, str] = field(default_factory=dict)  # what will happen to each task that must leave its host
    stranded: set[str] = field(default_factory=set)  # the tasks that must leave their host, but cannot
    # By host: the seconds until its kill signals are due. Moves and checkpoints of its guests must be over by then.
    signals_due: dict[str, float] = field(default_factory=dict)
    unsatisfiable: set[str] = field(default_factory=set)  # requests that the open hosts could not hold even if empty
