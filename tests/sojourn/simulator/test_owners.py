"""Tests the simulation of owners against cases that were worked out by hand, and against its sources' figures."""

from itertools import pairwise
from statistics import fmean

import pytest
from msgspec.structs import replace

from sojourn.simulator.costs import FREE, Costs, LinearCost
from sojourn.simulator.owners import balancer, comparison, office
from sojourn.simulator.owners.office import DAY, HOUR, WEEK, Change, HostUse
from sojourn.simulator.owners.pool import Story, Workstation
from sojourn.simulator.workload import Job, Machine
from sojourn_migrator.host import availability

SOJOURNS = ("sojourn-run", "sojourn-submit")


def host(cores=1, **times):
    """Return a workstation that changes at the given times, as in `owned=[10], open=[20]`."""
    return Workstation(cores, sorted(Change(at, HostUse(use)) for use, seconds in times.items() for at in seconds))


def outcomes(policy, hosts, *jobs, costs=FREE):
    return comparison.simulate(Story(hosts, jobs, 10_000, costs, checkpoint_seconds=30), policy)


# The job begins on the first host. Its owner comes at 100 s, when the second host has just opened.
HANDOVER = [host(owned=[100], open=[1000]), host(owned=[0], open=[90])]


@pytest.mark.parametrize(
    ("policy", "response", "lost"),
    [("kill", 299, 99), ("checkpoint", 209, 9), ("suspend", 1100, 0), ("even-share", 200, 0), ("clairvoyant", 200, 0)],
)
def test_each_baseline_gives_way_to_an_owner_in_its_own_manner(policy, response, lost):
    (outcome,) = outcomes(policy, HANDOVER, Job(1, 200))
    assert (outcome.response_seconds, outcome.lost_seconds) == pytest.approx((response, lost), abs=0.001)


@pytest.mark.parametrize("policy", SOJOURNS)
def test_sojourn_moves_a_guest_and_pays_for_the_move(policy):
    costs = Costs(0.0, 4.0, LinearCost(2.0), LinearCost(3.0), LinearCost(1.0))
    (outcome,) = outcomes(policy, HANDOVER, Job(1, 200), costs=costs)
    # The start and the move each wait half a second for a round.
    assert (outcome.response_seconds, outcome.lost_seconds, outcome.moves) == (0.5 + 4 + 200 + 0.5 + 3 + 1, 5, 1)


@pytest.mark.parametrize("policy", SOJOURNS)
def test_a_guest_with_nowhere_to_go_waits_for_the_first_host_that_opens(policy):
    (stays,) = outcomes(policy, [host(owned=[100], open=[300]), host(owned=[0], open=[500])], Job(1, 200))
    (leaves,) = outcomes(policy, [host(owned=[100], open=[500]), host(owned=[0], open=[300])], Job(1, 200))
    assert (stays.response_seconds, stays.moves) == (400.5, 0)
    assert (leaves.response_seconds, leaves.moves) == (401, 1)


@pytest.mark.parametrize("policy", SOJOURNS)
def test_a_guest_of_a_host_that_goes_to_sleep_continues_from_a_checkpoint(policy):
    (outcome,) = outcomes(policy, [host(owned=[100], asleep=[150]), host(owned=[0], open=[300])], Job(1, 200))
    assert (outcome.response_seconds, outcome.is_finished, outcome.moves) == (401, True, 0)


def test_jobs_that_share_a_core_spread_out_when_an_owner_leaves():
    first, second = outcomes("sojourn-run", [host(), host(owned=[0], open=[101])], Job(1, 200), Job(1, 200))
    assert (first.response_seconds, second.response_seconds) == pytest.approx((250.5, 250.5), abs=0.5)
    assert first.moves + second.moves == 1


def test_the_ideal_pools_differ_in_who_goes_first():
    jobs = Job(0, 100), Job(10, 10)
    assert [one.response_seconds for one in outcomes("clairvoyant", [host()], *jobs)] == [110, 10]
    assert [one.response_seconds for one in outcomes("even-share", [host()], *jobs)] == [110, 20]


def test_a_job_that_never_has_long_enough_counts_as_unfinished():
    hosts = [host(owned=range(100, 10_000, 200), open=range(200, 10_000, 200))]
    (score,) = comparison.scores("kill", outcomes("kill", hosts, Job(0, 150)))
    assert (score.unfinished, score.mean_response_seconds, score.mean_lost_seconds) == (1, 10_000, 5000)


def small_story(seed, days):
    machines = (Machine(cores=2),) * 4
    jobs = [job for job in comparison.drawn_jobs(seed, machines, 2) if job.submit_seconds < days * DAY]
    return comparison.story_of(seed, jobs, machines)


@pytest.mark.parametrize("seed", range(3))
def test_every_job_ends_and_no_policy_beats_the_clairvoyant_one(seed):
    story = small_story(seed, 4)
    results = {policy: comparison.simulate(story, policy) for policy in comparison.POLICIES}
    means = {policy: fmean(one.response_seconds for one in own) for policy, own in results.items()}
    assert min(means, key=means.get) == "clairvoyant"
    assert all(one.is_finished for policy in SOJOURNS for one in results[policy])
    assert all(one.response_seconds > one.cpu_seconds - 0.001 for own in results.values() for one in own)


@pytest.mark.parametrize("pool", [balancer.SojournRun, balancer.SojournSubmit])
def test_skipping_idle_rounds_hardly_changes_the_result(pool):
    class EveryRound(pool):
        skips_idle_rounds = False

    hosts = [host(2, owned=[100, 500], open=[300, 700]), host(2, owned=[0, 305], open=[103, 560]), host(1)]
    story = Story(hosts, [Job(20 * user, 400, user) for user in range(4)], 10_000, task_bytes=1 << 28)
    skipping, polling = (fmean(one.response_seconds for one in kind(story).run()) for kind in (pool, EveryRound))
    assert skipping == pytest.approx(polling, rel=0.02)


def test_owners_have_the_habits_that_the_sources_give():
    owners = [office.owner_changes(0, number, 20 * WEEK, idle_seconds=0) for number in range(20)]
    spans = [(one, after.at_seconds) for changes in owners for one, after in pairwise(changes)]
    stays = [(one.at_seconds, end) for one, end in spans if one.use is HostUse.OWNED]
    assert all(began % WEEK < 5 * DAY and began % DAY >= 8 * HOUR and end % DAY <= 18 * HOUR for began, end in stays)
    # Only what begins in the morning is hardly ever cut short by the end of the day.
    early = [(one.use, end - one.at_seconds) for one, end in spans if one.at_seconds % DAY < 11 * HOUR]
    for use, minutes in ((HostUse.OWNED, 72.8), (HostUse.OPEN, 42.6)):
        lengths = [seconds for kind, seconds in early if kind is use and seconds < 10 * HOUR]
        assert fmean(lengths) / 60 == pytest.approx(minutes, rel=0.05)
    nights = [one.use is HostUse.ASLEEP for one, end in spans if one.at_seconds // DAY < end // DAY]
    assert fmean(nights) == pytest.approx(0.44, abs=0.03)


def test_a_host_opens_only_after_the_real_idle_time():
    assert office.IDLE_SECONDS == availability.IDLE_SECONDS
    at_once, later = (office.owner_changes(0, 0, WEEK, seconds) for seconds in (0, office.IDLE_SECONDS))
    long_breaks = [one for one, after in pairwise(at_once) if one.use is HostUse.OPEN and after[0] - one[0] > 600]
    assert [one.at_seconds for one in later[:-1] if one.use is HostUse.OPEN] == [at + 600 for at, _ in long_breaks]


def test_jobs_of_each_length_make_up_a_third_of_the_load():
    jobs = list(office.jobs(0, 40, 400, 10))
    assert all(job.submit_seconds % WEEK < 5 * DAY and 8.5 <= job.submit_seconds % DAY / HOUR <= 17.5 for job in jobs)
    for seconds in office.JOB_SECONDS:
        work = sum(job.cpu_seconds for job in jobs if job.cpu_seconds == seconds)
        assert work / (40 * WEEK * 400) == pytest.approx(office.LOAD / 3, rel=0.1)


def test_each_task_of_a_trace_becomes_a_job_from_monday_morning_on():
    job = Job(5, 60, home=3, tasks=2, memory_bytes=9)
    assert comparison.from_trace([job]) == [replace(job, submit_seconds=8.5 * HOUR + 5, tasks=1)] * 2
