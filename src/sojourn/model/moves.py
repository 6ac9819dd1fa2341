"""The records that describe a move: how it was asked for, its phases and its outcome."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from sojourn.model.reasons import Reason
from sojourn.model.record import MoveId, Record, TaskId
from sojourn.text import format_duration, format_size

RESTORE_MODE = "restore"  # The `mode` of a move whose source is a checkpoint.


class MoveOutcome(StrEnum):
    """Says how a move ended."""

    MOVED = "moved"
    MOVABLE = "movable"  # Only the pre-flight check was asked for, and it passed.
    REFUSED = "refused"
    ROLLED_BACK = "rolled-back"
    UNKNOWN = "unknown"  # The move is still under way, or is in doubt.


class MoveMode(StrEnum):
    """Says whether a move sends memory while the task still runs."""

    AUTO = "auto"  # Choose by the predicted freeze.
    STOP = "stop"  # Freeze the task for all of the copying.
    PRE_COPY = "pre-copy"


class MoveOptions(Record, frozen=True):
    """The options with which `migrate` tells the source how to make a move. None means the configured default."""

    mode: MoveMode | None = None
    max_freeze_seconds: Annotated[float, Meta(gt=0)] | None = None
    audit: bool = False  # Compare every copied page with the frozen task before the handover.
    # A longer estimated freeze refuses the move. Unlike the budget above, this never rolls a move back.
    max_estimate_seconds: Annotated[float, Meta(gt=0)] | None = None


class MovePhase(Record, frozen=True):
    """The duration and traffic of one phase of a move."""

    name: str
    seconds: float
    bytes_sent: int = 0
    frozen: bool = False  # The task was frozen during the phase.


class MoveInfo(Record, frozen=True):
    """The record of one move or restore, which its source sends to the balancer. It is a row of `sojourn moves`."""

    move: MoveId
    task: TaskId
    source: str
    destination: str
    outcome: MoveOutcome
    started_at: float
    epoch: int  # The task's epoch after the move.
    why: str = ""  # Who asked for the move, or the policy's reason for it.
    # Why the move was refused or rolled back, or warnings about a move that was made.
    reasons: tuple[Reason, ...] = ()
    mode: str = "stop"
    freeze_seconds: float | None = None
    total_seconds: float | None = None
    bytes_sent: int = 0
    uid: int = 0
    pid: int | None = None  # The PID of a plain process, which becomes the task only if it moves.
    phases: tuple[MovePhase, ...] = ()
    predicted_freeze_seconds: float | None = None
    predicted_total_seconds: float | None = None
    predicted_bytes: int | None = None  # The predicted traffic, before compression.
    checkpoint: int | None = (
        None  # For a restore, the checkpoint's number. `source` is only the host that had its file.
    )

    @property
    def origin(self) -> str:
        """Say where the task came from, for a listing."""
        return self.source if self.mode != RESTORE_MODE else f"checkpoint {self.checkpoint or ''}".strip()

    @property
    def sentence(self) -> str:
        """Describe the outcome in words. For a move that was made, the sentence ends with the freeze."""
        causes = "".join(f" {reason.message}" for reason in self.reasons)
        if self.mode == RESTORE_MODE:
            outcomes = {
                MoveOutcome.MOVED: f"goes on from {self.origin} on",
                MoveOutcome.UNKNOWN: "may have been restored on",
            }
            return f"{self.task} {outcomes.get(self.outcome, 'cannot be restored on')} {self.destination}.{causes}"
        subject = self.task if self.pid is None else f"Process {self.pid}"
        if self.pid is not None and self.outcome is MoveOutcome.MOVED:
            subject += f", now the task {self.task},"
        match self.outcome:
            case MoveOutcome.MOVED if self.freeze_seconds is not None and self.total_seconds is not None:
                return (
                    f"{subject} moved from {self.source} to {self.destination}: {format_size(self.bytes_sent)} in "
                    f"{format_duration(self.total_seconds)}, with a freeze of {format_duration(self.freeze_seconds)}."
                )
            case MoveOutcome.MOVED:
                return f"{subject} moved from {self.source} to {self.destination}; a restart hid its freeze."
            case MoveOutcome.MOVABLE if self.predicted_freeze_seconds and self.predicted_total_seconds:
                total, freeze = map(format_duration, (self.predicted_total_seconds, self.predicted_freeze_seconds))
                route = f"{subject} can move from {self.source} to {self.destination}"
                return f"{route}: by {self.mode} in about {total}, with a freeze of about {freeze}."
            case MoveOutcome.MOVABLE:
                return f"{subject} can move from {self.source} to {self.destination}."
            case MoveOutcome.REFUSED:
                return f"{subject} cannot move to {self.destination}.{causes}"
            case MoveOutcome.ROLLED_BACK:
                return f"{subject} stays on {self.source}: its move to {self.destination} was rolled back.{causes}"
        return f"Whether {self.task} has moved from {self.source} to {self.destination} is not known yet.{causes}"
