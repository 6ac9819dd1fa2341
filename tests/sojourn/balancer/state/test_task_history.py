"""A task's events are in their true order, whichever host's report arrives first."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state.task_history import MAX_EVENTS, TaskHistory
from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.model.task_events import EventKind

TASK = "abcd.0"
RESTORE = replace(
    MoveInfo("0" * 12, TASK, "h2", "h3", MoveOutcome.MOVED, 100.0, 1), mode=RESTORE_MODE, total_seconds=2.0
)


def kinds(history):
    return [event.kind for event in history.of(TASK, 200.0)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_exit_follows_the_restore_even_if_the_task_ends_before_the_restore_is_reported(order):
    history = TaskHistory()
    history.add(TASK, EventKind.EXITED, "It was cancelled.", 90.0)
    history.add(TASK, EventKind.FILES_PUT_BACK, "Files were put back.")
    history.take_changed(103.0)
    reports = (lambda: history.record_move(RESTORE), lambda: history.add(TASK, EventKind.EXITED, "It exited.", 101.0))
    for index in order:
        reports[index]()
    assert kinds(history) == ["exited", "files-put-back", "restored", "exited"]


def test_past_the_limit_the_first_and_the_latest_events_stay():
    history = TaskHistory()
    for number in range(2 * MAX_EVENTS):
        history.add(TASK, EventKind.HELD, str(number))
    events = history.of(TASK, 200.0)
    assert (len(events), events[0].message, events[-1].message) == (MAX_EVENTS, "0", str(2 * MAX_EVENTS - 1))
