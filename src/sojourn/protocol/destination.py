"""The destination's side of a move."""

from enum import Enum, StrEnum, auto

from msgspec.structs import replace

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict


class Phase(StrEnum):
    """The named states of a move on its destination."""

    RECEIVING = "receiving"
    RESTORING = "restoring"
    READY = "ready"
    ACCEPTED = "accepted"
    RUNNING = "running"
    DECLINED = "declined"
    FORGOTTEN = "forgotten"


class State(Record, frozen=True):
    """All that the destination must remember of a move through a crash."""

    epoch: int  # The epoch that the task will have on the destination.
    phase: Phase = Phase.RECEIVING
    reasons: tuple[Reason, ...] = ()

    @property
    def undecided(self) -> bool:
        """Whether the destination has promised nothing yet, and so may still discard its copy."""
        return self.phase in (Phase.RECEIVING, Phase.RESTORING, Phase.READY)

    @property
    def verdict(self) -> Verdict:
        """The answer to *go*. It may be sent only after the instructions of the last step have been carried out."""
        return {Phase.RUNNING: Verdict.RUNNING, Phase.DECLINED: Verdict.NEVER_RAN}.get(self.phase, Verdict.UNDECIDED)


class Do(Enum):
    """The instructions that `IncomingMove` carries out."""

    JOURNAL = auto()
    RESTORE = auto()  # This brings about `Restored` or `Failed`.
    RESUME = auto()  # This brings about `Resumed` or `ResumeFailed`, and may be repeated.
    DISCARD = auto()  # End the copy and remove its pod.
    FORGET = auto()  # Drop the move from the journal.


class RestoreAsked(Record, frozen=True):
    """The source has sent the whole page stream, and asks for the restore."""


class Restored(Record, frozen=True):
    """The copy is restored and verified, and waits at CRIU's post-restore pause."""


class Go(Record, frozen=True):
    """The source hands over the right to run the task, under this epoch."""

    epoch: int


class Resumed(Record, frozen=True):
    """The copy has run, or nobody can prove that it has not. The journal now lists it among the host's tasks."""


class ResumeFailed(Record, frozen=True):
    """The keeper guarantees that the copy was destroyed before it ran a single instruction."""

    reasons: tuple[Reason, ...]


class Failed(Record, frozen=True):
    """Something has failed on the destination, or the source has been silent for too long."""

    reasons: tuple[Reason, ...]


class SourceFinished(Record, frozen=True):
    """The source has dropped the move from its journal, and so will never say *go* again."""


class Restarted(Record, frozen=True):
    """A new migrator has read this state from the journal."""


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
        # The verdict is kept until the source has it. Forgetting it sooner would leave the source in doubt for good.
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
