"""Making room for the jobs of a priority group."""

import pytest

from sojourn.model.hosts import HostState
from sojourn.policy import plan
from tests.sojourn.policy.scenes import GUEST, MEMBER, SIGNAL_AT, actions, group_host, host, job, scene, task


@pytest.mark.parametrize(
    ("room", "can_checkpoint", "waited", "expected"),
    [
        (4, True, 0, {"a": "moves to h2"}),
        (0, True, 0, {"a": "saved"}),
        (0, False, SIGNAL_AT - 1, {}),
        (0, False, SIGNAL_AT, {"a": "signalled"}),
    ],
)
def test_a_guest_leaves_by_the_gentlest_way_and_is_signalled_only_when_it_must_be(
    room, can_checkpoint, waited, expected
):
    guest = task("a", "h1", can_checkpoint=can_checkpoint)
    assert actions(group_host("h1"), host("h2", room), guest, job("p", 1, waited=waited, on="h1")) == expected


@pytest.mark.parametrize("room", [0, 8])
def test_no_move_or_checkpoint_is_begun_that_could_fail_after_the_signal_is_due(room):
    assert (
        actions(group_host("h1"), host("h2", room), task("a", "h1", 4), job("p", 4, waited=SIGNAL_AT - 4, on="h1"))
        == {}
    )


def test_a_guest_that_cannot_wait_for_its_turn_to_move_is_checkpointed():
    busy = group_host("h1"), host("h2", 8), task("a", "h1"), task("mine", "h1", 0, MEMBER, destination="h2")
    assert actions(*busy, job("p", 1, on="h1"), small_eviction_factor=1) == {}
    assert actions(*busy, job("p", 1, on="h1", waited=SIGNAL_AT - 5), small_eviction_factor=1) == {"a": "saved"}


def test_the_only_destination_goes_to_the_guest_that_cannot_be_checkpointed():
    guests = task("a", "h1"), task("b", "h1", can_checkpoint=False)
    assert actions(group_host("h1"), host("h2", 1.5), *guests, job("p", 2)) == {"a": "saved", "b": "moves to h2"}


def test_one_guest_goes_if_that_does_for_two_jobs():
    guests = task("small", "h1", gpus=1, cpu_seconds=1), task("large", "h1", gpus=2)
    jobs = (job(name, gpus=1, waited=SIGNAL_AT) for name in "pq")
    assert actions(group_host("h1", 4, gpus=3), *guests, *jobs) == {"large": "signalled"}


def test_all_that_a_unit_gives_up_is_counted():
    guests = (
        task("u.0", "h1", unit="u", pinned=True),
        task("u.1", "h1", unit="u"),
        task("a", "h1", can_checkpoint=False, pinned=True),
    )
    assert actions(group_host("h1"), host("h2", 1.5), *guests, job("p", 2)) == {"u.0": "saved"}


def test_what_joins_a_guests_job_does_not_take_the_room_that_is_being_made():
    lab = group_host("h1", 4, gpus=2), task("a", "h1", gpus=1), job("p", gpus=2)
    assert actions(*lab, job("inner", uid=GUEST, gpus=1, joins_job=True)) == {}


def test_a_guest_that_is_still_arriving_does_not_cancel_the_reservation():
    made = plan(scene(group_host("h1", 2), host("h2"), task("a", "h2", destination="h1"), job("p", 2)))
    assert made.reservations["p"].hosts == ("h1",)


def test_nobody_is_evicted_from_a_host_whose_monitor_is_silent():
    assert actions(group_host("h1", fresh=False), task("a", "h1"), job("p", 1, on="h1")) == {}


def test_nobody_is_killed_on_a_host_that_closes_before_the_job_could_start():
    lab = group_host("h1", 4, gpus=1, closes_in_seconds=25), task("a", "h1", gpus=1)
    assert actions(*lab, job("p", gpus=1, waited=SIGNAL_AT)) == {}


def test_the_tasks_of_somebody_who_is_at_the_host_are_no_guests():
    owned = group_host("h1", state=HostState.OWNED, present=frozenset({MEMBER, GUEST}))
    assert actions(owned, task("a", "h1"), job("p", 1)) == {}


def test_the_shortest_guarantee_is_the_one_that_is_kept():
    hosts = group_host("h1", access_seconds=3600), group_host("h2")
    made = plan(scene(*hosts, task("a", "h1"), task("b", "h2", can_checkpoint=False), job("p", 1)))
    assert (made.reservations["p"].hosts, made.reservations["p"].due_in_seconds) == (("h2",), 100)


@pytest.mark.parametrize(("waited", "expected"), [(5, {"b": "saved"}), (SIGNAL_AT - 5, {})])
def test_while_there_is_time_another_host_is_cleared_rather_than_a_guest_killed(waited, expected):
    lab = group_host("h1"), group_host("h2"), task("a", "h1", can_checkpoint=False), task("b", "h2")
    assert actions(*lab, job("p", 1, waited=waited, reserved_hosts=("h1",))) == expected


def test_balance_leaves_a_host_alone_while_room_is_made_there():
    lab = [group_host("h1", 4, gpus=1), host("h2", 8), task("a", "h1", gpus=1)]
    lab += [task(f"t{n}", "h1", cpu_seconds=1e4) for n in range(12)]
    assert "moves to h2" in actions(*lab, automatic=True).values()
    assert actions(*lab, job("p", gpus=1), automatic=True) == {}
