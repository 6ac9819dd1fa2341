"""Tests how many workers each host gets."""

import random
from collections import Counter

import pytest

from sojourn.model.hosts import HostInfo, HostState
from sojourn.packets.scaling_policy import ScalingPlan, WorkerInfo, WorkerLimits, plan, worker_slots
from sojourn.text import GIB

ME = 1000


def host(name, state=HostState.UP, cpus=2.0, **more):
    return HostInfo(name, state, cpus=cpus, memory_bytes=8 * GIB, **more)


@pytest.mark.parametrize(
    ("one", "limits", "count"),
    [
        (host("a", cpus=8), WorkerLimits(), 8),
        (host("a", cpus=0.5), WorkerLimits(), 1),
        (host("a", cpus=0.3), WorkerLimits(cpus=0.1), 3),
        (host("a", cpus=8), WorkerLimits(memory_bytes=3 * GIB), 2),
        (host("a", cpus=None), WorkerLimits(), 0),
        (host("a"), WorkerLimits(hosts=("lab-*",)), 0),
        (host("a", HostState.CLOSED), WorkerLimits(), 0),
        (host("a", HostState.DRAINING), WorkerLimits(), 0),
        (host("a", HostState.OWNED, present=(ME + 1,)), WorkerLimits(), 0),
        (host("a", HostState.OWNED, present=(ME,)), WorkerLimits(), 2),
    ],
)
def test_a_host_has_a_slot_for_each_core_while_it_is_open(one, limits, count):
    assert worker_slots(one, limits, ME) == count


def test_a_few_packets_get_as_few_workers_on_the_idlest_hosts():
    hosts = [host("a", load=2.0), host("b", load=0.0), host("c", load=0.1)]
    assert plan(hosts, [], WorkerLimits(), ME, 2, ()) == ScalingPlan({"b": 1, "c": 1}, ())


def test_a_worker_that_has_been_moved_is_not_replaced():
    workers = [WorkerInfo("w1", "a"), WorkerInfo("w2", "a")]
    assert plan([host("a", cpus=1), host("b", cpus=1)], workers, WorkerLimits(), ME, 99, ()) == ScalingPlan({}, ())


def test_the_worker_on_a_closed_host_is_the_one_to_go_and_one_on_a_silent_host_stays():
    hosts = [host("a", cpus=1), host("b", HostState.CLOSED), host("c", HostState.UNKNOWN)]
    workers = [WorkerInfo(f"on {name}", name) for name in "abc"]
    assert plan(hosts, workers, WorkerLimits(), ME, 99, ()) == ScalingPlan({}, ("on b",))


def test_any_plan_respects_the_limits_and_leaves_no_worker_for_the_next_plan_to_start():
    for seed in range(500):
        rng = random.Random(seed)
        hosts = [host(name, rng.choice([*HostState, *[HostState.UP] * 4]), rng.randint(1, 4)) for name in "abcde"]
        workers = [
            WorkerInfo(f"w{number}", rng.choice("abcde"), rng.random() < 0.8) for number in range(rng.randrange(12))
        ]
        limits, demand = WorkerLimits(rng.randint(1, 15)), rng.randrange(20)
        avoided = rng.sample("abcde", rng.randrange(2))
        changes = plan(hosts, workers, limits, ME, demand, avoided)
        assert not (changes.start and changes.retire)
        after = [worker for worker in workers if worker.task not in changes.retire]
        after += [WorkerInfo(f"new{number}", name) for number, name in enumerate(Counter(changes.start).elements())]
        assert len(after) <= min(limits.max_workers, demand)
        for one in (one for one in hosts if one.host in changes.start):
            assert one.state is HostState.UP
            assert one.host not in avoided
            assert sum(worker.host == one.host for worker in after) <= one.cpus
        room = sum(one.cpus for one in hosts if one.state is HostState.UP and one.host not in avoided)
        assert len(after) >= min(room, limits.max_workers, demand)
        assert plan(hosts, after, limits, ME, demand, avoided).start == {}
