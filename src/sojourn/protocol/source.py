"""The source's side of a move."""

from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from sojourn.model.moves import MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict


class Phase(StrEnum):
    """The named states of a move on its source. The values are stored in the journal and shown to users."""

    CHECKING = "checking"
    COPYING = "copying"
    FREEZING = "freezing"
    RESTORING = "restoring"
    COMMITTING = "sealing"
    HANDED_OVER = "handed-over"
    OVER = "over"


class State(Record, frozen=True):
    """All that the source must remember of a move through a crash."""

    epoch: int  # The task's epoch. The handover raises it, and a rollback after the handover raises it again.
    check_only: bool = False
    phase: Phase = Phase.CHECKING
    outcome: MoveOutcome = MoveOutcome.UNKNOWN
    reasons: tuple[Reason, ...] = ()

    @property
    def undecided(self) -> bool:
        """Whether the source has promised nothing yet, and so may still abort the move."""
        return self.phase not in (Phase.HANDED_OVER, Phase.OVER)


class Do(Enum):
    """The instructions that `OutgoingMove` carries out. The last one of each step brings about the next event."""

    JOURNAL = auto()
    CHECK = auto()
    PRECOPY = auto()
    FREEZE = auto()
    ASK_RESTORE = auto()
    COMMIT = auto()  # Until the commit, the keeper resumes the task by itself if the migrator falls silent.
    SEND_GO = auto()
    PAUSE = auto()  # Wait a moment before *go* is sent again.
    RESUME = auto()
    KILL_COPY = auto()
    FINISH = auto()  # Report the outcome, drop the journal entry, and only then tell the destination.


class Done(Record, frozen=True):
    """The instructions of this phase have been carried out."""

    phase: Phase


class Failed(Record, frozen=True):
    """An instruction has failed."""

    reasons: tuple[Reason, ...]
    foreseen: bool = False  # A check found the problem, so the move counts as refused and not as rolled back.


class Aborted(Record, frozen=True):
    """The task's user has aborted the move. The instruction under way may have been carried out only in part."""

    reason: Reason


class Answered(Record, frozen=True):
    """The destination has answered *go*. If it gave no answer, the verdict is UNDECIDED."""

    verdict: Verdict
    reasons: tuple[Reason, ...] = ()


class Restarted(Record, frozen=True):
    """A new migrator has read this state from the journal."""


Event = Done | Failed | Aborted | Answered | Restarted
Step = tuple[State, tuple[Do, ...]]

_NEXT = {
    Phase.CHECKING: (Phase.COPYING, Do.PRECOPY),
    Phase.COPYING: (Phase.FREEZING, Do.FREEZE),
    Phase.FREEZING: (Phase.RESTORING, Do.ASK_RESTORE),
    Phase.RESTORING: (Phase.COMMITTING, Do.COMMIT),
}
_RESTART = Reason(ReasonCode.INTERRUPTED, "The source's migrator restarted during the move.")


def begin(epoch: int, check_only: bool = False) -> Step:
    return State(epoch, check_only), (Do.JOURNAL, Do.CHECK)


def step(state: State, event: Event) -> Step:
    if state.phase is Phase.OVER:
        return (state, _clean_up(state)) if isinstance(event, Restarted) else (state, ())
    if state.phase is Phase.HANDED_OVER:
        return _in_doubt(state, event)
    match event:
        case Done(Phase.CHECKING) if state.phase is Phase.CHECKING and state.check_only:
            return _end(state, MoveOutcome.MOVABLE)
        case Done(Phase.COMMITTING) if state.phase is Phase.COMMITTING:
            return replace(state, phase=Phase.HANDED_OVER, epoch=state.epoch + 1), (Do.JOURNAL, Do.SEND_GO)
        case Done(phase) if phase is state.phase:
            following, instruction = _NEXT[phase]
            return replace(state, phase=following), (instruction,)
        case Failed(reasons, foreseen):
            return _end(state, MoveOutcome.REFUSED if foreseen else MoveOutcome.ROLLED_BACK, reasons)
        case Aborted(reason):
            return _end(state, MoveOutcome.ROLLED_BACK, (reason,))
        case Restarted():
            return _end(state, MoveOutcome.ROLLED_BACK, (_RESTART,))
    return state, ()


def _in_doubt(state: State, event: Event) -> Step:
    """Take a step after the handover. Only the destination's verdict, and never silence, lets the source resume."""
    match event:
        case Answered(Verdict.RUNNING):
            return _end(state, MoveOutcome.MOVED)
        case Answered(Verdict.NEVER_RAN, reasons):
            return _end(replace(state, epoch=state.epoch + 1), MoveOutcome.ROLLED_BACK, reasons)
        case Restarted():
            return state, (Do.SEND_GO,)
    return state, (Do.PAUSE, Do.SEND_GO)


def _end(state: State, outcome: MoveOutcome, reasons: tuple[Reason, ...] = ()) -> Step:
    state = replace(state, phase=Phase.OVER, outcome=outcome, reasons=reasons)
    return state, (Do.JOURNAL, *_clean_up(state))


def _clean_up(state: State) -> tuple[Do, ...]:
    return Do.KILL_COPY if state.outcome is MoveOutcome.MOVED else Do.RESUME, Do.FINISH
