"""The destination's side of a move."""

from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict


class Phase(StrEnum):
    RECEIVING = "receiving"
    RESTORING = "restoring"
    READY = "ready"
    ACCEPTED = "accepted"
    RUNNING = "running"
    DECLINED = "declined"
    FORGOTTEN = "forgotten"


class State(Record, frozen=True):
    epoch: int  # the one that the task will have here
    phase: Phase = Phase.RECEIVING
    reasons: tuple[Reason, ...] = ()

    @property
    def undecided(self) -> bool:
        """Nothing has been promised, so the copy may be discarded at will."""
        return self.phase in (Phase.RECEIVING, Phase.RESTORING, Phase.READY)

    @property
    def verdict(self) -> Verdict:
        """What *go* is answered with, once its step has been carried out."""
        return {Phase.RUNNING: Verdict.RUNNING, Phase.DECLINED: Verdict.NEVER_RAN}.get(self.phase, Verdict.UNDECIDED)


class Do(Enum):
    JOURNAL = auto()
    RESTORE = auto()  # brings about Restored or Failed
    RESUME = auto()  # brings about Resumed or Stillborn; may be repeated
    DISCARD = auto()
    FORGET = auto()


class RestoreAsked(Record, frozen=True):
    pass


class Restored(Record, frozen=True):
    pass


class Go(Record, frozen=True):
    epoch: int


class Resumed(Record, frozen=True):
    """The copy has run, or nobody can prove that it has not. It is now among the host's tasks, on disk."""


class ResumeFailed(Record, frozen=True):
    """The keeper vouches that the copy was destroyed before its first instruction."""

    reasons: tuple[Reason, ...]


class Failed(Record, frozen=True):
    """Any failure here, or the source's silence."""

    reasons: tuple[Reason, ...]


class SourceFinished(Record, frozen=True):
    """The source has dropped the move from its journal, and so will never say *go* again."""


class Restarted(Record, frozen=True):
    pass


Event = RestoreAsked | Restored | Go | Resumed | ResumeFailed | Failed | SourceFinished | Restarted
Step = tuple[State, tuple[Do, ...]]

_RESTART = Reason(ReasonCode.INTERRUPTED, "The destination's migrator restarted during the move.")
_UNEXPECTED = Reason(ReasonCode.INTERRUPTED, "The destination was not ready for this handover.")


def begin(epoch: int) -> Step:
    return State(epoch + 1), (Do.JOURNAL,)


def step(state: State, event: Event) -> Step:
    match state.phase, event:
        case Phase.RECEIVING, RestoreAsked():
            return replace(state, phase=Phase.RESTORING), (Do.RESTORE,)
        case Phase.RESTORING, Restored():
            return replace(state, phase=Phase.READY), ()
        case Phase.READY, Go(epoch) if epoch == state.epoch:
            return replace(state, phase=Phase.ACCEPTED), (Do.JOURNAL, Do.RESUME)
        # A source that is finished or forgotten never says *go* again, so the resume must not wait for that.
        case Phase.ACCEPTED, Restarted() | Go() | SourceFinished():
            return state, (Do.RESUME,)
        case Phase.ACCEPTED, Resumed():
            return replace(state, phase=Phase.RUNNING), (Do.JOURNAL,)
        case Phase.ACCEPTED, ResumeFailed(reasons):
            return _decline(state, reasons)
        case Phase.DECLINED, Restarted():
            return state, (Do.DISCARD,)
        # The verdict is kept until the source has it: forgetting sooner would leave the source in doubt for good.
        case Phase.RUNNING | Phase.DECLINED, SourceFinished():
            return replace(state, phase=Phase.FORGOTTEN), (Do.FORGET,)
    if state.undecided:
        match event:
            case Go():
                return _decline(state, (_UNEXPECTED,))
            case Failed(reasons):
                return _decline(state, reasons)
            case Restarted():
                return _decline(state, (_RESTART,))
            case SourceFinished():
                return replace(state, phase=Phase.FORGOTTEN), (Do.DISCARD, Do.FORGET)
    return state, ()


def _decline(state: State, reasons: tuple[Reason, ...]) -> Step:
    return replace(state, phase=Phase.DECLINED, reasons=reasons), (Do.JOURNAL, Do.DISCARD)
