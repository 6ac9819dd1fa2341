"""Properties that hold for every plan. SOJOURN_EXAMPLES=20 tries twenty times as many scenarios."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, pairwise
from math import inf

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sojourn.config.schema import ACCESS_MARGIN_SECONDS
from sojourn.model.hosts import HostState
from sojourn.policy.eviction import START_SECONDS
from sojourn.policy.queueing import STARVATION_SECONDS
from sojourn.text import GIB
from tests.sojourn.policy.worlds import GROUPS, PRICES, ROBOTS, VISION, Job, Machine, Restriction, Scenario, World

AMPLE_SECONDS = 45  # enough for any host's guests to try every eviction method, and for the host to be far from closing
LAB_PROPERTIES = []
MEMBERS, GUESTS = (1, 1, 2, 3), (4, 4, 5, 6, 3, 1)


def for_all(strategy, examples):
    count = int(examples * float(os.environ.get("SOJOURN_EXAMPLES", "1")))
    rules = settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: rules(given(scenario=strategy)(test))


def drawn(make):
    """Build scenarios from a random generator. Hypothesis's own draws favour small values, leaving most hosts empty."""
    return st.randoms(use_true_random=True).map(make)


def some_job(rng, names, **facts):
    count = rng.choice([1, 1, 1, 2])
    usual = {
        "seconds": rng.choice([inf, inf, inf, rng.randint(5, 100)]),
        "size_gib": rng.randint(1, 4),
        "gpus": rng.choice([0, 0, 0, 1, 1, 2]),
        "count": count,
        "claims": rng.random() < 0.8,
        "linked": count > 1 and rng.random() < 0.5,
        "hosts": frozenset(rng.sample(names, 1)) if rng.random() < 0.2 else None,
        "pinned": rng.random() < 0.1,
        "restart": rng.random() < 0.5,
        "moves": rng.random() < 0.6,
        "saves": rng.random() < 0.6,
        "exits_on_signal": rng.random() < 0.3,
        "slowness": rng.randint(1, 3),
        "vacated_at": rng.randint(0, 80) if rng.random() < 0.05 else inf,
    }
    return Job(**usual | facts)


def lab(rng):
    """Return a scenario with hosts full of guests, jobs of the priority groups, and more guests queued behind them."""
    names, vacate = [f"h{n}" for n in range(rng.randint(1, 4))], rng.choice([3, 10, 25])
    restrictions, slacks = rng.choice([0, 0.2, 0.7]), rng.choice([[0], [0, 10, 50], [50]])
    machines = []
    for name in names:
        state = rng.choice([HostState.OWNED, HostState.OWNED, HostState.CLOSED, HostState.DRAINING])
        memory_gib = rng.choice([0, 0, 3]) * (state is HostState.OWNED)
        restriction = Restriction(rng.randint(1, 80), rng.randint(5, 90), state, rng.choice([1, 4, 4, 9]), memory_gib)
        machines.append(
            Machine(
                name,
                rng.choice([1, 2, 4]),
                rng.choice([6, 8, 12]),
                rng.choice([0, 2, 3]),
                gid=VISION if name == "h0" else rng.choice([None, None, VISION, ROBOTS]),
                access_seconds=vacate + ACCESS_MARGIN_SECONDS + rng.choice(slacks),
                restriction=restriction if rng.random() < restrictions else None,
            )
        )
    jobs = [
        some_job(rng, names, uid=rng.choice(GUESTS), found_on=name, hosts=None)
        for name in names
        for _ in range(rng.randint(3, 5) if name == "h0" else rng.randint(0, 4))
    ]
    jobs += [
        some_job(rng, names, uid=rng.choice(MEMBERS), at=rng.randint(0, 25), size_gib=rng.randint(1, 6))
        for _ in range(rng.randint(1, 3))
    ]
    jobs += [
        some_job(rng, names, uid=rng.choice(GUESTS), at=rng.randint(0, 70), joins_job=rng.random() < 0.3)
        for _ in range(rng.randint(0, 4))
    ]
    # Moving or checkpointing more than 4 GiB slowly could outlast the margin of the shortest guarantee.
    jobs = [replace(job, slowness=1) if job.size_gib > 4 else job for job in jobs]
    return Scenario(tuple(machines), tuple(jobs), 120, 1, vacate, rng.randint(1, 3), rng.randint(1, 2))


def holds_in_every_lab(check):
    LAB_PROPERTIES.append(check)
    return check


def starts(plan):
    return list(chain.from_iterable(plan.starts.values()))


def is_calm(world, names, uid, start, end):
    restrictions = filter(None, (world.machines[name].restriction for name in names))
    return all(
        not restriction.overlaps(start, end + AMPLE_SECONDS)
        or (restriction.state, restriction.uid, restriction.memory_gib) == (HostState.OWNED, uid, 0)
        for restriction in restrictions
    )


def is_open(host):
    return host.state is HostState.UP and host.closes_in_seconds == inf


def reservations_on(moment, name):
    return {
        request: reservation for request, reservation in moment.plan.reservations.items() if name in reservation.hosts
    }


def reserved_tasks(moment, name):
    return [
        task
        for request, reservation in reservations_on(moment, name).items()
        for task, host in zip(moment.requests[request].tasks, reservation.hosts, strict=True)
        if host == name
    ]


@holds_in_every_lab
def memory_and_gpus_are_never_overcommitted(scenario, world):
    for moment in world.rounds:
        assert min(moment.free_gpus.values()) >= 0, moment
        for decision in starts(moment.plan) + moment.plan.moves:
            assert moment.free_bytes[decision.host] >= 0, moment


@holds_in_every_lab
def no_guarantee_is_missed(scenario, world):
    """A guarantee is owed if the host stays open, and could hold all its group's running and waiting tasks at once."""
    for pod in (pod for pod in world.pods.values() if pod.started_at >= 0):
        job = pod.job
        own = [machine for machine in scenario.machines if machine.gid in GROUPS[job.uid]]
        for machine in (machine for machine in own if machine.name in (job.hosts or world.machines)):
            due, rivals = job.at + machine.access_seconds, {}
            for moment in world.rounds[job.at : int(due)]:
                for task in moment.tasks.values():
                    if machine.gid in task.groups and machine.name in (task.host, task.destination):
                        rivals[task.id] = max(1, task.size_bytes), task.gpus
                for request in (request for request in moment.requests.values() if machine.gid in request.groups):
                    rivals |= {one.id: (max(1, one.requested_bytes), one.gpus) for one in request.tasks}
            size_bytes, gpus = map(sum, zip(*rivals.values(), strict=True)) if rivals else (0, 0)
            fits = size_bytes <= machine.memory_gib * GIB and gpus <= machine.gpus
            if fits and due < scenario.seconds and is_calm(world, [one.name for one in own], job.uid, job.at, due):
                assert pod.started_at <= due, (pod, machine)


@holds_in_every_lab
def a_reservation_made_at_submission_is_kept(scenario, world):
    for moment in world.rounds:
        for request, reservation in moment.plan.reservations.items():
            pod, due = world.pods[request], moment.now + reservation.due_in_seconds
            own = [machine.name for machine in scenario.machines if machine.gid in GROUPS[pod.job.uid]]
            if (
                moment.now == pod.job.at
                and due < scenario.seconds
                and is_calm(world, own, pod.job.uid, moment.now, due)
            ):
                assert pod.started_at <= due, (pod, reservation)


@holds_in_every_lab
def nothing_is_done_to_a_task_in_its_vacate_time_or_on_its_way(scenario, world):
    for moment in world.rounds:
        plan, tasks = moment.plan, moment.tasks
        affected = [
            tasks[decision.task] for decision in plan.signals + plan.moves + plan.checkpoints + plan.suspensions
        ]
        assert not [task for task in affected if task.leaving or task.destination], moment
        assert len({task.id for task in affected}) == len(affected), moment
        for stop in (tasks[decision.task] for decision in plan.signals + plan.checkpoints):
            assert [task for task in affected if (task.unit or task.id) == (stop.unit or stop.id)] == [stop], moment


@holds_in_every_lab
def only_a_vacate_or_a_guarantee_at_its_last_moment_signals(scenario, world):
    for moment in world.rounds:
        for decision in moment.plan.signals:
            due_in = min(
                (reservation.due_in_seconds for reservation in reservations_on(moment, decision.host).values()),
                default=inf,
            )
            assert moment.tasks[decision.task].vacated or due_in <= scenario.vacate_seconds + START_SECONDS, moment


@holds_in_every_lab
def no_guest_is_evicted_that_could_be_spared(scenario, world):
    for moment in world.rounds:
        plan, tasks = moment.plan, moment.tasks
        for decision in plan.signals + plan.checkpoints + plan.moves:
            task, moves = tasks[decision.task], decision in plan.moves
            if task.id not in plan.evictions or task.vacated or not is_open(moment.hosts[task.host]):
                continue
            # The task may have taken the room that part of a unit was to move to, so that the whole unit now stops.
            if moves and any(one.host == task.host and tasks[one.task].unit for one in plan.checkpoints):
                continue
            here = [one for one in tasks.values() if one.host == task.host]
            spared = [one for one in here if one is task or (task.unit and one.unit == task.unit and not moves)]
            gone = [
                one
                for one in here
                if one.leaving or one.destination or (one.id in plan.evictions and one not in spared)
            ]
            wanted = reserved_tasks(moment, task.host)
            free_bytes = moment.free_bytes[task.host] + sum(one.size_bytes for one in gone)
            free_gpus = moment.free_gpus[task.host] + sum(one.gpus for one in gone)
            assert wanted, moment
            assert free_bytes < sum(max(1, one.requested_bytes) for one in wanted) or free_gpus < sum(
                one.gpus for one in wanted
            ), moment


@holds_in_every_lab
def given_time_no_guest_that_can_be_checkpointed_is_signalled(scenario, world):
    for moment in world.rounds:
        for decision in moment.plan.signals:
            job, due = world.pods[decision.task].job, reservations_on(moment, decision.host).keys()
            earlier = world.rounds[max(0, moment.now - AMPLE_SECONDS) : moment.now]
            foreseen = all(due <= reservations_on(one, decision.host).keys() for one in earlier)
            if foreseen and len(earlier) == AMPLE_SECONDS and is_calm(world, [decision.host], None, 0, moment.now):
                assert job.gpus or not job.saves, moment


@holds_in_every_lab
def given_time_no_task_that_another_host_would_take_is_stopped(scenario, world):
    for moment in world.rounds:
        plan = moment.plan
        for task in (moment.tasks[decision.task] for decision in plan.checkpoints + plan.signals + plan.suspensions):
            due_in = min(
                (reservation.due_in_seconds for reservation in reservations_on(moment, task.host).values()), default=inf
            )
            if task.pinned or task.gpus or task.stuck or task.unit or due_in < scenario.vacate_seconds + AMPLE_SECONDS:
                continue
            for name in (task.hosts or moment.hosts.keys()) - task.refused_by - {task.host}:
                room_bytes = moment.free_bytes[name] - sum(
                    max(1, one.requested_bytes) for one in reserved_tasks(moment, name)
                )
                assert not is_open(moment.hosts[name]) or room_bytes < task.size_bytes + PRICES.overlap_bytes, moment


@holds_in_every_lab
def moves_under_way_stay_within_their_limits(scenario, world):
    for moment in world.rounds:
        assert max(Counter(chain(*moment.moving)).values(), default=0) <= scenario.moves_per_host, moment
        assert max(Counter(map(frozenset, moment.moving)).values(), default=0) <= scenario.moves_per_link, moment


@holds_in_every_lab
def an_owner_keeps_their_own_tasks_and_gets_no_new_guest(scenario, world):
    for moment in world.rounds:
        uids = {one.id: request.uid for request in moment.requests.values() for one in request.tasks}
        uids |= {task.id: task.uid for task in moment.tasks.values()}
        for task in (moment.tasks[task] for task in moment.plan.evictions):
            assert task.uid not in moment.hosts[task.host].present or task.vacated or task.unit, moment
        for decision in starts(moment.plan) + moment.plan.moves:
            host = moment.hosts[decision.host]
            assert host.state is HostState.UP or uids[decision.task] in host.present, moment


@for_all(drawn(lab), 250)
def test_each_property_holds_in_a_busy_lab(scenario):
    """Running a scenario takes far longer than checking it, so all the properties above share one run."""
    world = World(scenario)
    for check in LAB_PROPERTIES:
        check(scenario, world)


def static_pool(rng):
    machines = [
        Machine(f"h{n}", rng.choice([1, 2, 4]), rng.choice([6, 12, 32]), owner_load=rng.choice([0, 0, 0.5, 3]))
        for n in range(rng.randint(2, 5))
    ]
    jobs = [
        Job(4, size_gib=rng.randint(0, 3), load=rng.choice([0.3, 1, 1, 2]), found_on=rng.choice(machines[:2]).name)
        for _ in range(rng.randint(1, 12))
    ]
    return Scenario(tuple(machines), tuple(jobs), seconds=500, round_seconds=5)


@for_all(drawn(static_pool), 50)
def test_a_cluster_in_which_nothing_changes_comes_to_rest(scenario):
    rounds = World(scenario).rounds
    assert sum(len(moment.plan.moves) for moment in rounds) <= 2 * len(scenario.jobs)
    assert not [moment for moment in rounds[len(rounds) // 2 :] if moment.plan.moves]


def stream_of_small_jobs(rng):
    """Return a scenario in which one job needs a whole host, and small jobs never stop coming.

    The large job's user may also have a job that fits nowhere.
    """
    gpus, large_uid, small_uids = rng.choice([0, 1]), rng.choice([2, 4]), rng.choice([[5], [5, 6], [1], [1, 5]])
    machines = [
        Machine(
            f"h{n}", 4, 4, 4 * gpus, gid=rng.choice([None, VISION]) if n or large_uid == 2 else None, access_seconds=60
        )
        for n in range(rng.randint(1, 2))
    ]
    jobs = [Job(large_uid, at=30, size_gib=4 - 3 * gpus, gpus=4 * gpus)]
    jobs += [Job(large_uid, at=10, size_gib=100)] * rng.randint(0, 1)
    jobs += [
        Job(rng.choice(small_uids), at=max(0, at), seconds=rng.randint(100, 200), gpus=gpus)
        for at in range(-150, 900, 30 // len(machines))
    ]
    return Scenario(tuple(machines), tuple(jobs), seconds=1200, round_seconds=20)


@for_all(drawn(stream_of_small_jobs), 25)
def test_a_large_job_is_not_starved_by_small_ones(scenario):
    large, longest = World(scenario).pods["j0.0"], max(job.seconds for job in scenario.jobs if job.seconds < inf)
    assert large.started_at <= large.job.at + STARVATION_SECONDS + longest + 5 * scenario.round_seconds


def competing_users(rng):
    """Return a scenario in which users queue many jobs of one GPU, one user after the other."""
    machines = [Machine(f"h{n}", 4, 64, rng.randint(1, 2)) for n in range(rng.randint(1, 2))]
    uids = rng.sample([4, 5, 6, 7], rng.randint(2, 4))
    jobs = [Job(uid, at=5 * n, seconds=20, gpus=1, claims=False) for n, uid in enumerate(uids) for _ in range(12)]
    return Scenario(tuple(machines), tuple(jobs), seconds=300, round_seconds=5)


@for_all(drawn(competing_users), 25)
def test_users_take_turns(scenario):
    world, turns = World(scenario), defaultdict(set)
    for moment in world.rounds:
        served = Counter(moment.requests[request].uid for request in moment.plan.starts)
        holding = Counter(task.uid for task in moment.tasks.values()) + served
        for request in moment.plan.waiting:
            assert all(holding[uid] <= holding[moment.requests[request].uid] + 1 for uid in served), moment
    for pod in world.pods.values():
        turns[pod.job.uid] |= {pod.job.at, min(pod.started_at, scenario.seconds)}
    for times in turns.values():
        assert (
            max(later - earlier for earlier, later in pairwise(sorted(times))) <= len(turns) * scenario.jobs[0].seconds
        )
