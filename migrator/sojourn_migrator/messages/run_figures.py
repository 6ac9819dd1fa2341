"""What a keeper measures of its task, and the requests by which its migrator follows that and the time limit."""

from sojourn.model.record import Record
from sojourn.rpc.envelope import Call


class RunFigures(Record, frozen=True):
    """The figures of a task's life on all hosts so far. They travel with the task, and are in its checkpoints."""

    began_at: float | None = None
    run_seconds: float = 0.0  # the time for which the task has had no hold
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    warned_seconds: float | None = None  # the run time at which the time limit's warning was last due
    has_warning_to_pass_on: bool = False  # The rest of the job may not have had that warning yet.
    timed_out: bool = False


class AwaitFigures(Call[RunFigures | None], frozen=True):
    """The migrator asks for the figures. The keeper replies after `wait_seconds`, or sooner if it has signalled.

    The reply is None until the task has begun. The request also has the host's present settings for a cancellation.
    """

    wait_seconds: float
    vacate_seconds: float
    first_only: bool
    # The task uses no CPU, so the keeper need not measure it for this long. The next request says if it has run again.
    rest_seconds: float = 0.0


class ConfirmWarning(Call[None], frozen=True):
    """The migrator tells the keeper that it has passed the time limit's warning on to the rest of the job."""
