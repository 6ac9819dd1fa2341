"""The chart in `sojourn top`."""

from sojourn.cli.top_chart import OWNER_COLOUR, TASKS_COLOUR, load_chart
from sojourn.feeds.history import Loads, Series
from sojourn.feeds.records import FeedMove
from sojourn.model.moves import MoveOutcome
from tests.sojourn.feeds.pools import move

POOL = Series(cpus=[3, 3, None, 3], owner_load=[0, 1, None, 0], load=[0.5, 3, None, 1])
LOADS = Loads(1, [100.0, 102.0, 104.0, 106.0], POOL, {})


def test_each_column_shows_its_load_and_marks_successful_moves():
    moves = move(10, "a", "b"), move(102, "a", "b"), move(104, "a", "b", MoveOutcome.REFUSED), move(109, "b", "a")
    lines = load_chart(LOADS, map(FeedMove.of, moves), width=12)
    assert [line.plain for line in lines[2:]] == ["     3   █  ", "         █  ", "     0  ▄█ █", "       ──▲─▲"]
    assert [[span.style for span in line.spans if span.start == 9] for line in lines[3:5]] == [
        [TASKS_COLOUR],
        [OWNER_COLOUR],
    ]


def test_there_is_no_chart_without_history_or_enough_width():
    assert load_chart(Loads(1, [], Series([], [], []), {}), (), 80) == load_chart(LOADS, (), 5) == []
