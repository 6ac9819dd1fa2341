"""Predicting a move, and deciding when pre-copy stops."""

import pytest

from sojourn.model.move_estimate import MAX_ROUNDS, MoveParameters, TaskProfile, next_speed, predict
from sojourn.model.moves import MoveMode
from sojourn.text import GIB, MIB

GIGABIT = MoveParameters(bytes_per_second=128 * MIB, base_freeze_seconds=0.05, base_seconds=0.5)


def test_a_large_task_freezes_for_its_hot_set_alone():
    task = TaskProfile(GIB, hot_bytes=16 * MIB)
    precopy, stop = predict(task, GIGABIT), predict(task, GIGABIT, MoveMode.STOP)
    assert (precopy.mode, precopy.freeze_seconds) == (MoveMode.PRE_COPY, pytest.approx(0.05 + 0.125 - 0.02))
    assert (stop.freeze_seconds, stop.total_seconds) == (pytest.approx(8.05), pytest.approx(8.5))
    assert precopy.total_seconds == pytest.approx(9.03)  # Two more rounds try whether slowing the task helps.


def test_a_small_task_that_rewrites_all_is_precopied_because_its_last_round_overlaps_the_dump():
    fast = MoveParameters(bytes_per_second=800 * MIB)
    estimate = predict(TaskProfile(16 * MIB, hot_bytes=16 * MIB), fast)
    assert (estimate.mode, estimate.freeze_seconds) == (MoveMode.PRE_COPY, pytest.approx(0.06))
    assert predict(TaskProfile(6 * MIB, hot_bytes=6 * MIB), fast).mode is MoveMode.STOP


@pytest.mark.parametrize(
    "task", [TaskProfile(MIB / 4), TaskProfile(0, freeze_only_bytes=GIB), TaskProfile(GIB, hot_bytes=GIB)]
)
def test_precopy_is_not_chosen_where_it_would_not_help(task):
    assert predict(task, GIGABIT).mode is MoveMode.STOP


def test_hashing_takes_time_in_the_freeze():
    assert predict(TaskProfile(GIB, hashed_bytes=GIB), GIGABIT).freeze_seconds == pytest.approx(0.3)


def test_a_task_that_writes_faster_than_the_link_converges_only_if_it_may_be_slowed():
    task, never_slowed = TaskProfile(GIB, spread_bytes_per_second=200 * MIB), MoveParameters(128 * MIB, least_speed=1.0)
    assert predict(task, GIGABIT).freeze_seconds < 0.5
    assert predict(task, never_slowed, MoveMode.PRE_COPY).freeze_seconds > 8


@pytest.mark.parametrize(
    ("number", "sent", "left", "speed", "expected"),
    [
        (1, GIB, 100 * MIB, 1.0, 1.0),
        (2, 4 * MIB, 4 * MIB, 1.0, None),
        (2, 16 * MIB, 16 * MIB, 1.0, 0.5),
        (2, GIB, GIB, 1.0, 0.5),
        (3, GIB, GIB, 0.4, 0.25),
        (4, GIB, GIB, 0.25, None),
        (1, GIB, MIB / 2, 1.0, None),
        (MAX_ROUNDS, GIB, 100 * MIB, 1.0, None),
    ],
)
def test_rounds_go_on_while_they_help(number, sent, left, speed, expected):
    assert next_speed(GIGABIT, number, sent, left, speed) == expected
