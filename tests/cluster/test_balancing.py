"""A busy host's programs move to idle hosts by themselves, and then stay."""

import collections
import time

import pytest

from tests.cluster.homes import held_at
from tests.cluster.lab import until

pytestmark = pytest.mark.alone

SPIN = ("python3", "-c", "while True: pass")


@pytest.fixture
def pool(own_lab, tmp_path):
    return own_lab.open(tmp_path, cpus=0.5, config="")


def spread(lab):
    """Return the number of tasks on each host, going by the cgroups and not by what Sojourn says."""
    return [len(lab.pods(host)) for host in ("h1", "h2", "h3")]


def test_load_evens_out_stays_even_and_gives_way_to_an_owner(pool):
    for _ in range(6):
        pool.start(*SPIN, user="user1")
    until(lambda: spread(pool) == [2, 2, 2] and len(pool.ask("h1", "sojourn", "moves")) == 4, "the load to even out")

    watched_until = time.monotonic() + 15  # longer than a task rests after a move
    while time.monotonic() < watched_until:
        assert spread(pool) == [2, 2, 2]
        time.sleep(0.2)
    assert [move["outcome"] for move in pool.ask("h1", "sojourn", "moves")] == ["moved"] * 4
    for host in pool.ask("h1", "sojourn", "hosts"):
        assert (host["cpus"], round(host["load"]), round(host["owner_load"])) == (0.5, 2, 0)

    pool.begin("h2", "sh", "-c", "for i in 1 2 3 4; do yes >/dev/null & done; wait", as_owner=True)
    until(lambda: spread(pool) == [3, 0, 3], "tasks to leave the owner's host")
    log = (pool.logs / "h1-balancer.log").read_text()
    assert (log.count("INFO Starting "), log.count("INFO Moving ")) == (6, 6)


def test_new_tasks_are_spread_and_pinned_ones_stay(pool):
    jobs = [pool.start(*SPIN, on=None) for _ in range(3)]
    assert collections.Counter(pool.show(job)["host"] for job in jobs) == {"h1": 1, "h2": 1, "h3": 1}
    pinned = [pool.start(*SPIN, options=("--pin",)) for _ in range(3)]
    until(lambda: pool.ask("h1", "sojourn", "moves"), "the one task that may leave h1 to do so")
    until(lambda: spread(pool)[0] == 3, "h1 to hold the pinned tasks alone")
    assert [pool.show(job)["moves"] for job in pinned] == [0, 0, 0]


def test_a_move_for_balance_keeps_to_its_freeze_budget_and_a_drain_does_not(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, cpus=0.5, config='[balance]\nmax_freeze = "1ms"\n')
    job = lab.start(*SPIN, options=("-n", "2"))
    refused = until(lambda: lab.ask("h1", "sojourn", "moves"), "the balancer to try a move")[0]
    assert (refused["outcome"], refused["reasons"][0]["code"]) == ("refused", "max-freeze")
    assert "balance.max_freeze" in lab.sh("h1", "sojourn", "why", refused["task"]).stdout
    lab.sh("h1", "sojourn", "drain", "h1")
    assert [pod.name.partition(".")[0] for pod in lab.pods("h2")] == [job, job]


def test_a_move_for_balance_is_not_rolled_back_when_its_freeze_outlasts_the_estimate(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2, cpus=0.5, config='[balance]\nmax_freeze = "2s"\n')
    with held_at(lab, "h1", "dumped", "sojourn", "run", "--detach", "--on", "h1", "-n", "2", "--", *SPIN):
        time.sleep(2.5)
    move = until(lambda: lab.ask("h1", "sojourn", "moves"), "the move to end")[0]
    assert (move["outcome"], move["freeze_seconds"] > 2) == ("moved", True)
