"""What the balancer learns from moves and from samples."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state.observations import HostTracker
from sojourn.model.moves import RESTORE_MODE, MoveInfo, MoveOutcome
from sojourn.policy.learning import learn
from sojourn.policy.snapshot import MoveTiming
from sojourn.text import GIB, MIB


def move(size_bytes, seconds, destination="h2", outcome=MoveOutcome.MOVED, mode="stop"):
    return MoveInfo("0" * 12, "a1.0", "h1", destination, outcome, 0.0, 1, "", (), mode, None, seconds, size_bytes)


def test_estimates_come_to_match_the_moves():
    timing = learn(MoveTiming(), [move(MIB, 2.1), move(1000 * MIB, 102.0)] * 30)
    assert timing.seconds(500 * MIB, "h1", "h2") == pytest.approx(52, rel=0.01)


def test_each_link_has_its_own_rate_and_an_untried_one_lies_between():
    timing = learn(MoveTiming(), [move(GIB, 100.0, "far"), move(GIB, 2.0, "near")] * 5)
    far, untried, near = (timing.seconds(GIB, "h1", host) for host in ("far", "untried", "near"))
    assert (far, near) == pytest.approx((100, 2))
    assert near < untried < far


def test_one_stalled_move_changes_the_estimate_little():
    assert (
        MoveTiming().move_seconds < learn(MoveTiming(), [move(MIB, 600.0)]).move_seconds < 2 * MoveTiming().move_seconds
    )


def test_only_successful_timed_moves_count():
    moves = [move(GIB, 90.0, outcome=MoveOutcome.ROLLED_BACK), move(GIB, 90.0, mode=RESTORE_MODE), move(GIB, None)]
    assert learn(MoveTiming(), moves) == MoveTiming()


def activity(loads, own_load=None):
    notes = HostTracker()
    for load in loads:
        notes.record_owner_load(load, amid_own_work=load == own_load)
    return notes.view("h1", (), 0, True, 0.0).owner_activity


def test_short_commands_count_as_activity_until_they_have_stopped_for_a_while():
    assert activity([0.0, 0.2] * 30) > 0.9
    assert activity([0.0, 0.2] * 30 + [0.0] * 90) == 0


@pytest.mark.parametrize("loads", [[0.01, 0.02], [0.3, 0.3], [0.9, 1.1]], ids=["daemons", "light", "heavy"])
def test_a_steady_load_is_no_activity(loads):
    assert activity(loads * 30) < 0.01


def test_the_work_of_starting_tasks_is_no_activity():
    assert activity([0.0, 0.0, 0.2] * 30, own_load=0.2) == 0


def test_the_small_moves_of_a_drain_teach_nothing():
    together = [replace(move(MIB, 2.0), move=str(number) * 12) for number in range(3)]
    assert learn(MoveTiming(), together) == learn(MoveTiming(), together[:1], under_way=2) == MoveTiming()
    in_turn = [replace(one, started_at=2.0 * number) for number, one in enumerate(together)]
    assert learn(MoveTiming(), in_turn).move_seconds > 1.0
