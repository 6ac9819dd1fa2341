import pytest
from msgspec.structs import replace

from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState
from sojourn_migrator.lifecycle.home_claims import ClaimVerdict, judge

RUNNING = TaskInfo("ab.0", "ab", None, "ada", 1000, "h2", TaskState.RUNNING, (), "", 5, 0.0)
MOVING = replace(RUNNING, state=TaskState.MOVING, destination="h3")
ENDED = replace(RUNNING, state=TaskState.EXITED)
SAVED = replace(RUNNING, state=TaskState.CHECKPOINTED, checkpoints=(Checkpoint(1, 0.0, 0, "0" * 32, ("h2",)),))


@pytest.mark.parametrize(
    ("record", "host", "epoch", "verdict"),
    [
        (RUNNING, "h2", 5, ClaimVerdict.VALID),
        (RUNNING, "h2", 3, ClaimVerdict.VALID),  # A rollback has raised the epoch since the client connected.
        (RUNNING, "h3", 5, ClaimVerdict.STALE),
        (RUNNING, "h3", 6, ClaimVerdict.UNCONFIRMED),
        (MOVING, "h3", 6, ClaimVerdict.VALID),
        (MOVING, "h3", 7, ClaimVerdict.UNCONFIRMED),
        (MOVING, "h4", 6, ClaimVerdict.UNCONFIRMED),
        (ENDED, "h2", 5, ClaimVerdict.STALE),
        (ENDED, "h3", 6, ClaimVerdict.UNCONFIRMED),
        (SAVED, "h2", 5, ClaimVerdict.STALE),
        (SAVED, "h3", 6, ClaimVerdict.VALID),
    ],
)
def test_only_the_holder_and_the_next_holder_are_served(record, host, epoch, verdict):
    assert judge(record, host, epoch) is verdict
