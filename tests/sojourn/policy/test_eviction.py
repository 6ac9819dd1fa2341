"""The eviction of tasks for an owner, closing hours, a drain or `sojourn vacate`."""

import pytest

from sojourn.model.hosts import HostState
from sojourn.policy import plan
from sojourn.text import GIB
from tests.sojourn.policy.scenes import MEMBER, SIGNAL_AT, actions, group_host, host, job, scene, task

OWNED = {"state": HostState.OWNED, "present": frozenset({MEMBER})}


@pytest.mark.parametrize(("room", "expected"), [(4, "moves to h2"), (0, "held")])
def test_a_guest_gives_way_to_an_owner_whose_own_task_stays(room, expected):
    assert actions(host("h1", 4, **OWNED), host("h2", room), task("a", "h1"), task("own", "h1", uid=MEMBER)) == {
        "a": expected
    }


@pytest.mark.parametrize(
    ("room", "facts", "expected"),
    [
        (4, {}, {"a": "moves to h2"}),
        (0, {}, {"a": "saved"}),
        (4, {"pinned": True}, {"a": "saved"}),
        (4, {"gpus": 1}, {}),
    ],
)
def test_the_guest_that_a_host_short_of_memory_has_chosen_leaves_alive_or_stays(room, facts, expected):
    chosen = task("a", "h1", must_free_memory=True, **facts)
    assert actions(host("h1"), host("h2", room), chosen, task("b", "h1")) == expected
    assert "h1 is short of memory" in plan(scene(host("h1"), host("h2", room), chosen)).evictions["a"]


def test_a_guest_that_must_free_memory_is_checkpointed_instead_of_being_suspended_for_the_owner():
    assert actions(host("h1", 4, **OWNED), task("a", "h1", must_free_memory=True)) == {"a": "saved"}


def test_suspended_guests_are_checkpointed_only_until_the_owner_has_memory():
    guests = task("a", "h1", 1, held=True), task("b", "h1", 2, held=True)
    assert actions(host("h1", 0, memory_bytes=8 * GIB, **OWNED), *guests) == {"b": "saved"}


@pytest.mark.parametrize(
    "facts", [{"state": HostState.DRAINING}, {"state": HostState.CLOSED}, {"closes_in_seconds": 5}]
)
def test_neither_a_drain_nor_the_hours_end_a_task(facts):
    lab = host("h1", gpus=1, **facts), task("a", "h1"), task("gpu", "h1", gpus=1)
    assert (actions(*lab), plan(scene(*lab)).stranded) == ({"a": "saved"}, {"gpu"})


def test_a_unit_is_checkpointed_once_and_the_room_that_it_would_have_moved_to_goes_to_another():
    tasks = task("u.0", "h1", unit="u"), task("u.1", "h1", unit="u"), task("v", "h1")
    assert actions(host("h1", state=HostState.DRAINING), host("h2", 1.5), *tasks) == {
        "u.1": "saved",
        "v": "moves to h2",
    }


def test_a_unit_is_not_checkpointed_while_part_of_it_moves_or_has_gpus():
    lab = host("h1", state=HostState.DRAINING), host("h2", gpus=1), host("h3"), task("u.0", "h1", unit="u")
    assert actions(*lab, task("u.1", "h2", unit="u")) == {"u.0": "saved"}
    assert actions(*lab, task("u.1", "h2", unit="u", destination="h3")) == {}
    assert actions(*lab, task("u.1", "h2", unit="u", gpus=1)) == {}


def test_a_vacated_task_does_not_wait_for_a_guarantee_that_wants_it_out_too():
    guest = task("a", "h1", gpus=1, vacated=True)
    assert actions(group_host("h1", 4, gpus=1), guest, job("p", gpus=1)) == {"a": "signalled"}


def test_no_other_guest_goes_if_a_vacated_one_makes_the_room():
    guests = task("a", "h1"), task("b", "h1", can_checkpoint=False, vacated=True)
    assert actions(group_host("h1"), *guests, job("p", 1)) == {"b": "signalled"}


def test_a_guest_that_awaits_its_signal_still_gives_way_to_the_owner():
    assert actions(group_host("h1", 4, gpus=1, **OWNED), task("a", "h1", gpus=1), job("p", gpus=1)) == {"a": "held"}


def test_no_guest_starts_to_move_just_before_a_signal_is_due_on_its_host():
    lab = group_host("h1", 4, gpus=1, **OWNED), host("h2", 4), task("a", "h1", gpus=1, held=True), task("b", "h1")
    assert actions(*lab, job("p", gpus=1)) == {"b": "moves to h2"}
    assert actions(*lab, job("p", gpus=1, waited=SIGNAL_AT - 1)) == {}
