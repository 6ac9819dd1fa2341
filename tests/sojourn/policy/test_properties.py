"""What holds for every plan, whatever happens. SOJOURN_EXAMPLES=20 tries twenty times as many stories."""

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
from sojourn.policy.queueing import PATIENCE_SECONDS
from sojourn.text import GIB
from tests.sojourn.policy.worlds import GROUPS, PRICES, ROBOTS, VISION, Job, Machine, Spell, Story, World

AMPLE_SECONDS = 45  # for any host's guests here to try every way out, and for it to be far from closing
LAB_PROPERTIES = []
MEMBERS, GUESTS = (1, 1, 2, 3), (4, 4, 5, 6, 3, 1)


def for_all(strategy, examples):
    count = int(examples * float(os.environ.get("SOJOURN_EXAMPLES", "1")))
    rules = settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: rules(given(story=strategy)(test))


def drawn(make):
    """Left to choose each value itself, hypothesis favours the least, and most hosts would be empty."""
    return st.randoms(use_true_random=True).map(make)


def some_job(dice, names, **facts):
    count = dice.choice([1, 1, 1, 2])
    usual = {
        "seconds": dice.choice([inf, inf, inf, dice.randint(5, 100)]),
        "size_gib": dice.randint(1, 4),
        "gpus": dice.choice([0, 0, 0, 1, 1, 2]),
        "count": count,
        "claims": dice.random() < 0.8,
        "linked": count > 1 and dice.random() < 0.5,
        "hosts": frozenset(dice.sample(names, 1)) if dice.random() < 0.2 else None,
        "pinned": dice.random() < 0.1,
        "restart": dice.random() < 0.5,
        "moves": dice.random() < 0.6,
        "saves": dice.random() < 0.6,
        "heeds_signal": dice.random() < 0.3,
        "slowness": dice.randint(1, 3),
        "vacated_at": dice.randint(0, 80) if dice.random() < 0.05 else inf,
    }
    return Job(**usual | facts)


def lab(dice):
    """Hosts full of guests, jobs of the priority groups, and more guests behind those."""
    names, vacate = [f"h{n}" for n in range(dice.randint(1, 4))], dice.choice([3, 10, 25])
    spells, slacks = dice.choice([0, 0.2, 0.7]), dice.choice([[0], [0, 10, 50], [50]])
    machines = []
    for name in names:
        state = dice.choice([HostState.OWNED, HostState.OWNED, HostState.CLOSED, HostState.DRAINING])
        memory_gib = dice.choice([0, 0, 3]) * (state is HostState.OWNED)
        spell = Spell(dice.randint(1, 80), dice.randint(5, 90), state, dice.choice([1, 4, 4, 9]), memory_gib)
        machines.append(
            Machine(
                name,
                dice.choice([1, 2, 4]),
                dice.choice([6, 8, 12]),
                dice.choice([0, 2, 3]),
                gid=VISION if name == "h0" else dice.choice([None, None, VISION, ROBOTS]),
                access_seconds=vacate + ACCESS_MARGIN_SECONDS + dice.choice(slacks),
                spell=spell if dice.random() < spells else None,
            )
        )
    jobs = [
        some_job(dice, names, uid=dice.choice(GUESTS), found_on=name, hosts=None)
        for name in names
        for _ in range(dice.randint(3, 5) if name == "h0" else dice.randint(0, 4))
    ]
    jobs += [
        some_job(dice, names, uid=dice.choice(MEMBERS), at=dice.randint(0, 25), size_gib=dice.randint(1, 6))
        for _ in range(dice.randint(1, 3))
    ]
    jobs += [
        some_job(dice, names, uid=dice.choice(GUESTS), at=dice.randint(0, 70), joins=dice.random() < 0.3)
        for _ in range(dice.randint(0, 4))
    ]
    # A way out of more than 4 GiB could outlast the margin of the shortest guarantee.
    jobs = [replace(job, slowness=1) if job.size_gib > 4 else job for job in jobs]
    return Story(tuple(machines), tuple(jobs), 120, 1, vacate, dice.randint(1, 3), dice.randint(1, 2))


def holds_in_every_lab(check):
    LAB_PROPERTIES.append(check)
    return check


def starts(plan):
    return list(chain.from_iterable(plan.starts.values()))


def is_calm(world, names, uid, start, end):
    spells = filter(None, (world.machines[name].spell for name in names))
    return all(
        not spell.overlaps(start, end + AMPLE_SECONDS)
        or (spell.state, spell.uid, spell.memory_gib) == (HostState.OWNED, uid, 0)
        for spell in spells
    )


def is_open(host):
    return host.state is HostState.UP and host.closes_in_seconds == inf


def promises_on(moment, name):
    return {request: promise for request, promise in moment.plan.promises.items() if name in promise.hosts}


def promised(moment, name):
    return [
        newcomer
        for request, promise in promises_on(moment, name).items()
        for newcomer, host in zip(moment.requests[request].newcomers, promise.hosts, strict=True)
        if host == name
    ]


@holds_in_every_lab
def memory_and_gpus_are_never_overcommitted(story, world):
    for moment in world.rounds:
        assert min(moment.free_gpus.values()) >= 0, moment
        for decision in starts(moment.plan) + moment.plan.moves:
            assert moment.free_bytes[decision.host] >= 0, moment


@holds_in_every_lab
def no_guarantee_is_missed(story, world):
    """One is owed where the host stays open, and could hold at once all that its group has there or waiting."""
    for pod in (pod for pod in world.pods.values() if pod.started_at >= 0):
        job = pod.job
        own = [machine for machine in story.machines if machine.gid in GROUPS[job.uid]]
        for machine in (machine for machine in own if machine.name in (job.hosts or world.machines)):
            due, rivals = job.at + machine.access_seconds, {}
            for moment in world.rounds[job.at : int(due)]:
                for task in moment.tasks.values():
                    if machine.gid in task.groups and machine.name in (task.host, task.heading):
                        rivals[task.id] = max(1, task.size_bytes), task.gpus
                for request in (request for request in moment.requests.values() if machine.gid in request.groups):
                    rivals |= {one.id: (max(1, one.claim_bytes), one.gpus) for one in request.newcomers}
            size_bytes, gpus = map(sum, zip(*rivals.values(), strict=True)) if rivals else (0, 0)
            fits = size_bytes <= machine.memory_gib * GIB and gpus <= machine.gpus
            if fits and due < story.seconds and is_calm(world, [one.name for one in own], job.uid, job.at, due):
                assert pod.started_at <= due, (pod, machine)


@holds_in_every_lab
def a_promise_made_at_submission_is_kept(story, world):
    for moment in world.rounds:
        for request, promise in moment.plan.promises.items():
            pod, due = world.pods[request], moment.now + promise.due_in_seconds
            own = [machine.name for machine in story.machines if machine.gid in GROUPS[pod.job.uid]]
            if moment.now == pod.job.at and due < story.seconds and is_calm(world, own, pod.job.uid, moment.now, due):
                assert pod.started_at <= due, (pod, promise)


@holds_in_every_lab
def nothing_is_done_to_a_task_in_its_vacate_time_or_on_its_way(story, world):
    for moment in world.rounds:
        plan, tasks = moment.plan, moment.tasks
        deeds = [tasks[decision.task] for decision in plan.signals + plan.moves + plan.checkpoints + plan.suspensions]
        assert not [task for task in deeds if task.leaving or task.heading], moment
        assert len({task.id for task in deeds}) == len(deeds), moment
        for stop in (tasks[decision.task] for decision in plan.signals + plan.checkpoints):
            assert [task for task in deeds if (task.unit or task.id) == (stop.unit or stop.id)] == [stop], moment


@holds_in_every_lab
def only_a_vacate_or_a_guarantee_at_its_last_moment_signals(story, world):
    for moment in world.rounds:
        for decision in moment.plan.signals:
            due_in = min(
                (promise.due_in_seconds for promise in promises_on(moment, decision.host).values()), default=inf
            )
            assert moment.tasks[decision.task].unwelcome or due_in <= story.vacate_seconds + START_SECONDS, moment


@holds_in_every_lab
def no_guest_is_turned_out_that_could_be_spared(story, world):
    for moment in world.rounds:
        plan, tasks = moment.plan, moment.tasks
        for decision in plan.signals + plan.checkpoints + plan.moves:
            task, moves = tasks[decision.task], decision in plan.moves
            if task.id not in plan.ousted or task.unwelcome or not is_open(moment.hosts[task.host]):
                continue
            # It may have taken the room that part of a unit was to move to, so that all of that unit now stops.
            if moves and any(one.host == task.host and tasks[one.task].unit for one in plan.checkpoints):
                continue
            here = [one for one in tasks.values() if one.host == task.host]
            spared = [one for one in here if one is task or (task.unit and one.unit == task.unit and not moves)]
            gone = [one for one in here if one.leaving or one.heading or (one.id in plan.ousted and one not in spared)]
            wanted = promised(moment, task.host)
            free_bytes = moment.free_bytes[task.host] + sum(one.size_bytes for one in gone)
            free_gpus = moment.free_gpus[task.host] + sum(one.gpus for one in gone)
            assert wanted, moment
            assert free_bytes < sum(max(1, one.claim_bytes) for one in wanted) or free_gpus < sum(
                one.gpus for one in wanted
            ), moment


@holds_in_every_lab
def given_time_no_guest_that_can_be_checkpointed_is_signalled(story, world):
    for moment in world.rounds:
        for decision in moment.plan.signals:
            job, due = world.pods[decision.task].job, promises_on(moment, decision.host).keys()
            earlier = world.rounds[max(0, moment.now - AMPLE_SECONDS) : moment.now]
            foreseen = all(due <= promises_on(one, decision.host).keys() for one in earlier)
            if foreseen and len(earlier) == AMPLE_SECONDS and is_calm(world, [decision.host], None, 0, moment.now):
                assert job.gpus or not job.saves, moment


@holds_in_every_lab
def given_time_no_task_that_another_host_would_take_is_stopped(story, world):
    for moment in world.rounds:
        plan = moment.plan
        for task in (moment.tasks[decision.task] for decision in plan.checkpoints + plan.signals + plan.suspensions):
            due_in = min((promise.due_in_seconds for promise in promises_on(moment, task.host).values()), default=inf)
            if task.pinned or task.gpus or task.stuck or task.unit or due_in < story.vacate_seconds + AMPLE_SECONDS:
                continue
            for name in (task.hosts or moment.hosts.keys()) - task.refused - {task.host}:
                room_bytes = moment.free_bytes[name] - sum(max(1, one.claim_bytes) for one in promised(moment, name))
                assert not is_open(moment.hosts[name]) or room_bytes < task.size_bytes + PRICES.overlap_bytes, moment


@holds_in_every_lab
def moves_under_way_stay_within_their_limits(story, world):
    for moment in world.rounds:
        assert max(Counter(chain(*moment.moving)).values(), default=0) <= story.moves_per_host, moment
        assert max(Counter(map(frozenset, moment.moving)).values(), default=0) <= story.moves_per_link, moment


@holds_in_every_lab
def an_owner_keeps_their_own_tasks_and_gets_no_new_guest(story, world):
    for moment in world.rounds:
        uids = {one.id: request.uid for request in moment.requests.values() for one in request.newcomers}
        uids |= {task.id: task.uid for task in moment.tasks.values()}
        for task in (moment.tasks[task] for task in moment.plan.ousted):
            assert task.uid not in moment.hosts[task.host].present or task.unwelcome or task.unit, moment
        for decision in starts(moment.plan) + moment.plan.moves:
            host = moment.hosts[decision.host]
            assert host.state is HostState.UP or uids[decision.task] in host.present, moment


@for_all(drawn(lab), 250)
def test_each_property_holds_in_a_busy_lab(story):
    """Playing a story takes far longer than judging it, so all the properties above share one."""
    world = World(story)
    for check in LAB_PROPERTIES:
        check(story, world)


def still_life(dice):
    machines = [
        Machine(f"h{n}", dice.choice([1, 2, 4]), dice.choice([6, 12, 32]), owner_load=dice.choice([0, 0, 0.5, 3]))
        for n in range(dice.randint(2, 5))
    ]
    jobs = [
        Job(4, size_gib=dice.randint(0, 3), load=dice.choice([0.3, 1, 1, 2]), found_on=dice.choice(machines[:2]).name)
        for _ in range(dice.randint(1, 12))
    ]
    return Story(tuple(machines), tuple(jobs), seconds=500, round_seconds=5)


@for_all(drawn(still_life), 50)
def test_a_cluster_in_which_nothing_changes_comes_to_rest(story):
    rounds = World(story).rounds
    assert sum(len(moment.plan.moves) for moment in rounds) <= 2 * len(story.jobs)
    assert not [moment for moment in rounds[len(rounds) // 2 :] if moment.plan.moves]


def rush(dice):
    """One job needs a whole host, and small ones never stop coming. Its user may have one that fits nowhere."""
    gpus, large_uid, small_uids = dice.choice([0, 1]), dice.choice([2, 4]), dice.choice([[5], [5, 6], [1], [1, 5]])
    machines = [
        Machine(
            f"h{n}", 4, 4, 4 * gpus, gid=dice.choice([None, VISION]) if n or large_uid == 2 else None, access_seconds=60
        )
        for n in range(dice.randint(1, 2))
    ]
    jobs = [Job(large_uid, at=30, size_gib=4 - 3 * gpus, gpus=4 * gpus)]
    jobs += [Job(large_uid, at=10, size_gib=100)] * dice.randint(0, 1)
    jobs += [
        Job(dice.choice(small_uids), at=max(0, at), seconds=dice.randint(100, 200), gpus=gpus)
        for at in range(-150, 900, 30 // len(machines))
    ]
    return Story(tuple(machines), tuple(jobs), seconds=1200, round_seconds=20)


@for_all(drawn(rush), 25)
def test_a_large_job_is_not_starved_by_small_ones(story):
    large, longest = World(story).pods["j0.0"], max(job.seconds for job in story.jobs if job.seconds < inf)
    assert large.started_at <= large.job.at + PATIENCE_SECONDS + longest + 5 * story.round_seconds


def contest(dice):
    """Each user queues many jobs of one GPU, one user after the other."""
    machines = [Machine(f"h{n}", 4, 64, dice.randint(1, 2)) for n in range(dice.randint(1, 2))]
    uids = dice.sample([4, 5, 6, 7], dice.randint(2, 4))
    jobs = [Job(uid, at=5 * n, seconds=20, gpus=1, claims=False) for n, uid in enumerate(uids) for _ in range(12)]
    return Story(tuple(machines), tuple(jobs), seconds=300, round_seconds=5)


@for_all(drawn(contest), 25)
def test_users_take_turns(story):
    world, turns = World(story), defaultdict(set)
    for moment in world.rounds:
        served = Counter(moment.requests[request].uid for request in moment.plan.starts)
        holding = Counter(task.uid for task in moment.tasks.values()) + served
        for request in moment.plan.waiting:
            assert all(holding[uid] <= holding[moment.requests[request].uid] + 1 for uid in served), moment
    for pod in world.pods.values():
        turns[pod.job.uid] |= {pod.job.at, min(pod.started_at, story.seconds)}
    for times in turns.values():
        assert max(later - earlier for earlier, later in pairwise(sorted(times))) <= len(turns) * story.jobs[0].seconds
