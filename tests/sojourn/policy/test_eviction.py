"""The eviction of tasks for an owner, closing hours, a drain or `sojourn vacate`."""

from collections import Counter, deque

import pytest
from msgspec.structs import replace

from sojourn.model.hosts import HostState
from sojourn.policy import TaskView, plan
from sojourn.text import GIB, MIB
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


DRAINING = host("h1", state=HostState.DRAINING)


def sleepers(count, on="h1", size_bytes=MIB):
    # A real sleeper's load is not always exactly 0.
    return [TaskView(f"{on}-{size_bytes}-{n}", on, 0.01 * (n % 3), 0.0, size_bytes) for n in range(count)]


def drain(hosts, tasks, **facts):
    """Return the number of tasks on each host after a drain in which the oldest move ends in each round."""
    tasks, under_way = {one.id: one for one in tasks}, deque()
    while True:
        for move in plan(scene(DRAINING, *hosts, *tasks.values(), **facts)).moves:
            tasks[move.task] = replace(tasks[move.task], destination=move.host)
            under_way.append(move)
        if not under_way:
            return Counter(one.host for one in tasks.values())
        move = under_way.popleft()
        tasks[move.task] = replace(tasks[move.task], host=move.host, destination=None)


def test_idle_tasks_are_spread_evenly_whatever_the_noise_in_the_hosts_loads():
    noisy = replace(host("h2", 4), owner_load=0.3, owner_activity=0.2)
    assert drain([noisy, host("h3", 4)], sleepers(50)) == {"h2": 25, "h3": 25}


def test_idle_tasks_are_spread_by_cores_and_by_the_tasks_that_are_there():
    hosts = host("h2", 4, cpus=8), host("h3", 4), host("h4", 4)
    assert drain(hosts, sleepers(30) + sleepers(10, "h4")) == {"h2": 20, "h3": 10, "h4": 10}


def test_idle_tasks_are_spread_over_more_hosts_than_are_priced():
    assert set(drain([host(f"w{n}", 4) for n in range(20)], [replace(t, load=0) for t in sleepers(40)]).values()) == {2}


@pytest.mark.parametrize(
    ("others", "size_bytes", "facts", "expected"),
    [
        (1, MIB, {}, 4),
        (3, MIB, {}, 8),
        (1, 32 * MIB, {}, 1),
        (3, 32 * MIB, {}, 2),
        (3, MIB, {"small_eviction_factor": 1}, 2),
    ],
)
def test_more_small_tasks_than_large_ones_leave_at_once(others, size_bytes, facts, expected):
    hosts = (host(f"w{n}", 4) for n in range(others))
    assert len(actions(DRAINING, *hosts, *sleepers(20, size_bytes=size_bytes), **facts)) == expected


def test_a_host_of_one_core_takes_part_in_fewer_moves():
    assert len(actions(replace(DRAINING, cpus=1), host("h2", 4), host("h3", 4), *sleepers(20))) == 4


def test_a_large_task_does_not_wait_for_all_the_small_ones():
    under_way = (replace(one, destination="h2") for one in sleepers(3))
    waiting = sleepers(5, size_bytes=2 * MIB)
    assert actions(DRAINING, host("h2", 4), *under_way, *waiting, task("large", "h1")) == {"large": "moves to h2"}


def test_only_a_move_for_balance_alone_has_the_freeze_budget():
    def planned(source, **facts):
        tasks = (task(name, "h1", cpu_seconds=1000, **facts) for name in "ab")
        made = plan(scene(source, host("h2", 8, memory_bytes=10 * GIB), *tasks, automatic=True))
        return len(made.moves), len(made.for_balance)

    crowded, short = host("h1", 4, cpus=1), host("h1", 0, memory_bytes=10 * GIB)
    assert [planned(one) for one in (crowded, short, DRAINING)] == [(1, 1), (1, 0), (1, 0)]
    assert [planned(one, freezes_too_long=True) for one in (crowded, short, DRAINING)] == [(0, 0), (1, 0), (1, 0)]
