"""The source's side of a move."""

from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from sojourn.model.moves import MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict


class Phase(StrEnum):
    CHECKING = "checking"
    COPYING = "copying"
    FREEZING = "freezing"
    RESTORING = "restoring"
    COMMITTING = "sealing"
    HANDED_OVER = "handed-over"
    OVER = "over"


class State(Record, frozen=True):
    epoch: int  # the task's, as far as this move has taken it
    check_only: bool = False
    phase: Phase = Phase.CHECKING
    outcome: MoveOutcome = MoveOutcome.UNKNOWN
    reasons: tuple[Reason, ...] = ()

    @property
    def undecided(self) -> bool:
        """Nothing has been promised, so the move may be aborted at will."""
        return self.phase not in (Phase.HANDED_OVER, Phase.OVER)


class Do(Enum):
    """The last instruction of each step brings about the next event."""

    JOURNAL = auto()
    CHECK = auto()
    PRECOPY = auto()
    FREEZE = auto()
    ASK_RESTORE = auto()
    COMMIT = auto()  # until then the keeper resumes the task by itself if the migrator falls silent
    SEND_GO = auto()
    PAUSE = auto()
    RESUME = auto()
    KILL_COPY = auto()
    FINISH = auto()  # report the outcome, drop the journal entry, and only then tell the destination


class Done(Record, frozen=True):
    phase: Phase


class Failed(Record, frozen=True):
    reasons: tuple[Reason, ...]
    foreseen: bool = False  # a check found it, which makes it a refusal


class Aborted(Record, frozen=True):
    """The task's user wants it to stay. The instruction under way may have been carried out only in part."""

    reason: Reason


class Answered(Record, frozen=True):
    verdict: Verdict
    reasons: tuple[Reason, ...] = ()


class Restarted(Record, frozen=True):
    pass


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
        return (state, _ending(state)) if isinstance(event, Restarted) else (state, ())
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
    """The baton has left. Only the destination's final word brings it back; silence never does."""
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
    return state, (Do.JOURNAL, *_ending(state))


def _ending(state: State) -> tuple[Do, ...]:
    return Do.KILL_COPY if state.outcome is MoveOutcome.MOVED else Do.RESUME, Do.FINISH
