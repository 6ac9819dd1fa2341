"""The steps of one task's checkpoint, on the host that has the task.

The host where the checkpoint was requested coordinates the tasks of a job. Each task waits for that coordinator before
it freezes, before it writes and before it keeps the file, so that all checkpoints of the job show the same moment.
"""

from enum import Enum, StrEnum, auto

from sojourn.model.record import Record


class Phase(StrEnum):
    """The named states of a checkpoint."""

    PRECOPYING = "precopying"
    FREEZING = "freezing"
    WRITING = "writing"
    KEEPING = "keeping"
    OVER = "over"

    @property
    def undecided(self) -> bool:
        """Whether the checkpoint may still be aborted."""
        return self not in (Phase.KEEPING, Phase.OVER)


class Do(Enum):
    """The instructions that `CheckpointWriter` carries out."""

    PRECOPY = auto()  # Copy memory while the task runs, and then wait for the coordinator.
    FREEZE = auto()  # Dump the task, and then wait for the coordinator.
    WRITE = auto()  # Write the rest, and then wait for the coordinator. This brings about `Decided`.
    COMMIT = auto()  # This fails if the task woke too soon, and so changed the memory that was being read.
    RESUME = auto()  # Let the task run again, unless it has stopped. This may be repeated.
    STORE = auto()  # Sync the file, and give it its name.
    JOURNAL_STOP = auto()  # Journal that the task has stopped, before anybody can hear of it.
    RECORD = auto()  # Give the task's life cycle the event `CheckpointKept`.
    REPLICATE = auto()  # Copy the file to another host, if it was kept.


class PhaseDone(Record, frozen=True):
    """All instructions of the last step have been carried out."""


class Decided(Record, frozen=True):
    """The coordinator wants the checkpoint kept."""

    stop: bool


class Failed(Record, frozen=True):
    """An instruction has failed, or the checkpoint was aborted."""


Event = PhaseDone | Decided | Failed
Step = tuple[Phase, tuple[Do, ...]]
FIRST: Step = Phase.PRECOPYING, (Do.PRECOPY,)


def step(phase: Phase, event: Event) -> Step:
    match phase, event:
        case Phase.PRECOPYING, PhaseDone():
            return Phase.FREEZING, (Do.FREEZE,)
        case Phase.FREEZING, PhaseDone():
            return Phase.WRITING, (Do.WRITE,)
        case Phase.WRITING, Decided(stop=True):
            # Nobody may hear that the task has stopped, and restore it, while a crash could still wake this copy.
            return Phase.KEEPING, (Do.COMMIT, Do.STORE, Do.JOURNAL_STOP, Do.RECORD)
        case Phase.WRITING, Decided():
            return Phase.KEEPING, (Do.COMMIT, Do.RESUME, Do.STORE, Do.RECORD)
    return Phase.OVER, (Do.RESUME, Do.REPLICATE)
