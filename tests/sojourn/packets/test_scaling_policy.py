"""How many workers each host gets."""

import random
from collections import Counter

import pytest

from sojourn.model.hosts import HostInfo, HostState
from sojourn.packets.scaling_policy import Changes, WorkerInfo, WorkerLimits, places, plan
from sojourn.text import GIB

ME = 1000


def host(name, state=HostState.UP, cpus=2.0, **more):
    return HostInfo(name, state, cpus=cpus, memory_bytes=8 * GIB, **more)


@pytest.mark.parametrize(
    ("one", "terms", "count"),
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
def test_a_host_has_a_place_for_each_core_while_it_is_open(one, terms, count):
    assert places(one, terms, ME) == count


def test_a_few_packets_get_as_few_workers_on_the_idlest_hosts():
    hosts = [host("a", load=2.0), host("b", load=0.0), host("c", load=0.1)]
    assert plan(hosts, [], WorkerLimits(), ME, 2, ()) == Changes({"b": 1, "c": 1}, ())


def test_a_worker_that_has_been_moved_is_not_replaced():
    hands = [WorkerInfo("w1", "a"), WorkerInfo("w2", "a")]
    assert plan([host("a", cpus=1), host("b", cpus=1)], hands, WorkerLimits(), ME, 99, ()) == Changes({}, ())


def test_the_worker_on_a_closed_host_is_the_one_to_go_and_one_on_a_silent_host_stays():
    hosts = [host("a", cpus=1), host("b", HostState.CLOSED), host("c", HostState.UNKNOWN)]
    assert plan(hosts, [WorkerInfo(f"on {name}", name) for name in "abc"], WorkerLimits(), ME, 99, ()) == Changes(
        {}, ("on b",)
    )


def test_any_plan_keeps_to_the_terms_and_leaves_nothing_for_the_next():
    for seed in range(500):
        dice = random.Random(seed)
        hosts = [host(name, dice.choice([*HostState, *[HostState.UP] * 4]), dice.randint(1, 4)) for name in "abcde"]
        hands = [
            WorkerInfo(f"w{number}", dice.choice("abcde"), dice.random() < 0.8) for number in range(dice.randrange(12))
        ]
        terms, demand, barred = (
            WorkerLimits(dice.randint(1, 15)),
            dice.randrange(20),
            dice.sample("abcde", dice.randrange(2)),
        )
        changes = plan(hosts, hands, terms, ME, demand, barred)
        assert not (changes.hire and changes.retire)
        after = [hand for hand in hands if hand.task not in changes.retire]
        after += [WorkerInfo(f"new{number}", name) for number, name in enumerate(Counter(changes.hire).elements())]
        assert len(after) <= min(terms.max_workers, demand)
        for one in (one for one in hosts if one.host in changes.hire):
            assert one.state is HostState.UP
            assert one.host not in barred
            assert sum(hand.host == one.host for hand in after) <= one.cpus
        room = sum(one.cpus for one in hosts if one.state is HostState.UP and one.host not in barred)
        assert len(after) >= min(room, terms.max_workers, demand)
        assert plan(hosts, after, terms, ME, demand, barred).hire == {}
