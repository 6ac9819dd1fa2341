"""Tests the simulator and each policy against cases that were worked out by hand."""

import random

import pytest

from sojourn import policy
from sojourn.balancer import service
from sojourn.simulator.balancer import ROUND_SECONDS, SAMPLE_SECONDS, SimulatedBalancer
from sojourn.simulator.comparison import POLICIES, simulate
from sojourn.simulator.costs import FREE, Costs, LinearCost
from sojourn.simulator.pool import SimulatedPool, SimulationSettings, Strategy
from sojourn.simulator.workload import Job, Machine
from sojourn.text import MIB
from sojourn_monitor import main as monitor

ONE, TWO = (Machine(),), (Machine(), Machine())


def responses(jobs, machines, name, costs=FREE):
    slowdowns = simulate(jobs, SimulationSettings(machines, costs), name).slowdowns
    return pytest.approx([slowdown * job.cpu_seconds for slowdown, job in zip(slowdowns, jobs, strict=True)])


def test_threads_share_a_core_equally():
    assert responses([Job(0, 10), Job(2, 3)], ONE, "none") == [13, 6]


def test_a_thread_uses_one_core_at_most():
    assert responses([Job(0, 4), Job(0, 4), Job(0, 10)], (Machine(cores=2),), "none") == [6, 6, 12]


def test_lengths_are_those_on_the_fastest_host():
    assert responses([Job(0, 4, 0), Job(0, 4, 1)], (Machine(speed=200), Machine(speed=50)), "none") == [4, 16]


def test_a_host_is_ten_times_slower_while_it_is_out_of_memory():
    jobs = [Job(0, 5, memory_bytes=6 * MIB), Job(1, 1, memory_bytes=6 * MIB)]
    assert responses(jobs, (Machine(memory_bytes=10 * MIB),), "none") == [24, 20]


def test_a_job_ends_with_its_last_task():
    assert responses([Job(0, 5, tasks=3)], TWO, "round-robin") == [10]


def test_a_start_takes_cpu_time_from_the_home_and_the_host():
    costs = Costs(submit_seconds=1, start_seconds=2)
    # The first job runs on h1 from 3 s on. Submitting the second shares h1 from 10 to 12 s, and it begins on h2 at 14
    # s.
    assert responses([Job(0, 20), Job(10, 5)], TWO, "round-robin", costs) == [24, 9]
    assert responses([Job(0, 20)], TWO, "none", costs) == [20]


@pytest.mark.parametrize("name", POLICIES)
def test_a_short_job_runs_at_home_for_nothing_under_every_policy(name):
    assert responses([Job(0, 0.5), Job(0, 0.5)], TWO, name, Costs()) == [1, 1]


class MovesTheFirstAtTen(Strategy):
    def place(self, job):
        self.pool.start(job, 0, job.home)
        if job.number == 0:
            (task,) = job.home.tasks.values()
            self.pool.clock.at(10, lambda: self.pool.move(task, self.pool.hosts[1]))


MOVES = Costs(0, 0, source=LinearCost(1), destination=LinearCost(1, per_mib_seconds=0.1), freeze=LinearCost(0.5))


def test_a_move_takes_cpu_time_from_both_hosts_and_freezes_the_task():
    jobs = [Job(0, 20, 0, memory_bytes=26 * MIB), Job(0, 12.5, 1)]
    outcome = SimulatedPool(jobs, SimulationSettings(TWO, MOVES), MovesTheFirstAtTen).run()
    # h2 does 2 s of work for the move beside its own task, which takes until 14 s. The moving task has then used 13 s,
    # and resumes at 14.5 s, just as h2's own task ends.
    assert outcome.slowdowns == pytest.approx([21.5 / 20, 14.5 / 12.5])
    assert outcome.moves == 1


def test_a_task_that_ends_during_its_move_has_still_paid_for_it():
    pool = SimulatedPool([Job(0, 10.25)], SimulationSettings(TWO, MOVES), MovesTheFirstAtTen)
    assert pool.run().slowdowns == pytest.approx([10.5 / 10.25])
    assert [(host.load, host.planned_bytes, host.used_bytes) for host in pool.hosts] == [(0, 0, 0)] * 2


def test_round_robin_ignores_load_and_placement_does_not():
    jobs = [Job(0, 100), Job(1, 2), Job(10, 2)]
    assert responses(jobs, TWO, "round-robin") == [102, 2, 4]
    for name in ("least-loaded", "opportunity-placement", "sojourn-placement"):
        assert responses(jobs, TWO, name) == [100, 2, 2]


@pytest.mark.parametrize(("submit_seconds", "moves"), [(2.9, 0), (3.1, 1)])
def test_harchol_balter_and_downey_move_a_task_older_than_its_moves_cost(submit_seconds, moves):
    settings = SimulationSettings(TWO, Costs(0, 0, LinearCost(0), LinearCost(0), freeze=LinearCost(3)))
    assert simulate([Job(0, 50), Job(submit_seconds, 50)], settings, "harchol-balter-downey").moves == moves


def test_opportunity_cost_weighs_memory_against_load():
    machines = (Machine(memory_bytes=10 * MIB), Machine(memory_bytes=100 * MIB))
    jobs = [Job(0, 10, memory_bytes=40 * MIB), Job(0, 10, memory_bytes=40 * MIB)]
    assert responses(jobs, machines, "opportunity-placement") == [20, 20]


UNEVEN = [Job(0, 100), Job(0, 10), Job(0, 100)]  # The two long jobs start on one host, and have each used 5 s at 10 s.


def test_opportunity_cost_moves_at_the_next_second():
    assert responses(UNEVEN, TWO, "opportunity-cost") == [105.5, 10, 105.5]


def test_the_balancer_moves_at_its_next_round():
    assert responses(UNEVEN, TWO, "sojourn") == [105.125, 10, 105.125]
    assert responses(UNEVEN, TWO, "sojourn-placement") == [200, 10, 200]


def test_the_balancer_queues_a_job_until_a_sample_shows_room():
    jobs = [Job(0, 2.05, memory_bytes=20 * MIB), Job(5, 1, memory_bytes=MIB)]
    assert responses(jobs, (Machine(memory_bytes=10 * MIB),), "sojourn") == [20.5, 17.25]


def test_what_the_policy_is_shown_does_not_depend_on_a_jobs_length(monkeypatch):
    def shown(length):
        snapshots, plan = [], policy.plan
        jobs = [Job(0, length), Job(0, 10), Job(3, 2 * length), Job(20, length)]
        pool = SimulatedPool(jobs, SimulationSettings(TWO), SimulatedBalancer)
        with monkeypatch.context() as patch:
            patch.setattr(policy, "plan", lambda one: snapshots.append((pool.clock.now, one)) or plan(one))
            pool.run()
        return [[round(task.cpu_seconds, 3) for task in one.tasks] + [one.hosts] for now, one in snapshots if now < 40]

    assert len(shown(64)) > 4
    assert shown(64) == shown(4096)


def test_the_intervals_match_those_of_the_daemons():
    assert (SAMPLE_SECONDS, ROUND_SECONDS) == (monitor.INTERVAL_SECONDS, service.ROUND_SECONDS)


class NeverSkipping(SimulatedBalancer):
    skips_idle_rounds = False


@pytest.mark.parametrize(("seed", "scale"), [*((seed, 1) for seed in range(12)), (12, 4), (13, 4), (14, 4)])
def test_leaving_out_rounds_and_samples_changes_nothing(seed, scale):
    rng, jobs, now = random.Random(seed), [], 0.0
    for _ in range(40):
        now += rng.expovariate(0.3)
        length, size = min(40, 0.5 * rng.paretovariate(0.5)), rng.choice((1, 1, 8, 30)) * MIB
        jobs.append(Job(now, length, rng.randrange(2), rng.choice((1, 1, 1, 3)) * scale, size))
    memory = {"memory_bytes": 100 * MIB} if seed % 2 else {}
    machines = (Machine(**memory), Machine(**memory), Machine(2, 0.7, **memory))
    settings = SimulationSettings(machines * scale, Costs() if seed % 3 else FREE)
    skipping, never_skipping = (
        SimulatedPool(jobs, settings, strategy).run() for strategy in (SimulatedBalancer, NeverSkipping)
    )
    assert skipping.moves == never_skipping.moves > 0
    assert skipping.slowdowns == pytest.approx(never_skipping.slowdowns)
