"""Fencing: what a host does with its copy of a task once the balancer has given that copy up.

This is where it is decided that a stale copy is ended, or kept as a checkpoint. `service/fencing.py` carries that out.
"""

from enum import Enum, StrEnum, auto

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.protocol import Verdict, epochs, source
from sojourn_migrator.lifecycle import task

TRUSTED_SHARE = 0.8  # A host uses only this share of a lease, since no two clocks run alike and a freeze takes time.


class Phase(StrEnum):
    """What is being done to a copy. Only one thing is done at a time, and the balancer repeats what was missed."""

    IDLE = "idle"
    ENDING = "ending"
    HOLDING = "holding"
    SAVING = "saving"


class Do(Enum):
    """The instructions that `Fencing` carries out."""

    DISCARD = auto()  # End the copy and forget it.
    KILL = auto()  # End the copy, but keep its record and its output.
    CONCEDE = auto()  # End the copy's move as if the destination had answered that the task runs there.
    HOLD = auto()  # Have the keeper hold the copy, so that the end of its move does not wake it.
    MARK_STALE = auto()  # Give the task's life cycle the event `MarkedStale`.
    SAVE = auto()  # Checkpoint and stop the copy.


class TaskCopy(Record, frozen=True):
    """The facts about one copy of a task that fencing goes by."""

    state: task.State
    handed_over: bool  # Its move has said *go*, and has no answer yet.
    idle: bool  # No move or checkpoint is under way.


class Voided(Record, frozen=True):
    """The balancer says that the task has gone on without this copy, under this epoch."""

    copy: TaskCopy
    epoch: int


class DeclaredStale(Record, frozen=True):
    """The balancer has given up the destination of this copy's move, so this copy is all that is left of the task."""

    copy: TaskCopy
    epoch: int


class Polled(Record, frozen=True):
    """The host polls each of its copies at regular intervals."""

    copy: TaskCopy


class HostForgotten(Record, frozen=True):
    """The administrator has had this host forgotten, so none of its tasks may run."""

    copy: TaskCopy


class Finished(Record, frozen=True):
    """The instructions of the last step have been carried out, or have failed."""


Event = Voided | DeclaredStale | Polled | HostForgotten | Finished
Step = tuple[Phase, tuple[Do, ...]]


def step(phase: Phase, event: Event) -> Step:
    match phase, event:
        case _, Finished():
            return Phase.IDLE, ()
        case Phase.IDLE, Voided(copy, epoch) if _is_behind(copy.state, epoch):
            # If the epoch rose though the balancer has not given this copy up, the destination took over.
            succeeded = copy.handed_over and not epochs.is_fenced(copy.state.epoch, epoch)
            return Phase.ENDING, (Do.CONCEDE if succeeded else Do.DISCARD,)
        case Phase.IDLE, DeclaredStale(copy, epoch) if _is_behind(copy.state, epoch):
            return Phase.HOLDING, (Do.HOLD, Do.MARK_STALE)
        case Phase.IDLE, Polled(copy) if copy.state.phase in task.STALE and copy.state.is_admitted and copy.idle:
            return Phase.SAVING, (Do.SAVE,)
        case _, HostForgotten(copy) if copy.handed_over or copy.state.plain_process is None:
            return Phase.ENDING, (Do.DISCARD if copy.handed_over else Do.KILL,)
    return phase, ()


def _is_behind(state: task.State, epoch: int) -> bool:
    """Return whether the copy's epoch is outdated. A copy that is still arriving is left to its own move."""
    return state.epoch < epoch and (state.is_admitted or state.plain_process is not None)


def lease_end(state: task.State, requested_at: float) -> float:
    """Return until when a copy may run under a lease. The time counts from before the host asked for the lease."""
    return requested_at + TRUSTED_SHARE * (state.spec.lease_seconds or 0)


def answer_for(state: task.State | None, destination: str, is_restore: bool, forgotten: bool) -> source.Answered | None:
    """Return an answer to *go* for a move whose destination will never give one, or whose answer no longer matters.

    `state` is that of the source's copy, or None if that has ended. `forgotten` refers to the destination, which may
    have joined again since.
    """
    if state and state.phase in task.STALE:
        problem = f"{destination} fell silent while it was taking this over, and may have run it for a while."
        kept = "It is stopped, and SIGCONT lets it go on." if state.plain_process else "So this copy may be stale."
        reason = Reason(ReasonCode.STALE, f"{problem} {kept}")
    elif is_restore and forgotten:
        return answer_when_forgotten(destination)
    elif not is_restore and state is None:
        reason = Reason(ReasonCode.OUTLIVED, "The task has gone on without this move.")
    else:
        return None
    return source.Answered(Verdict.NEVER_RAN, (reason,))


def answer_when_forgotten(host: str) -> source.Answered:
    return source.Answered(Verdict.NEVER_RAN, (Reason(ReasonCode.INTERRUPTED, f"{host} was forgotten."),))
