"""How heartbeats and load samples change the registry."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state.observations import EVICTION_SECONDS, FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS
from sojourn.balancer.state.registry import MISSING_SECONDS, ORDER_SECONDS, SILENCE_SECONDS, Registry
from sojourn.balancer.state.reported_tasks import superseded
from sojourn.config.schema import DEFAULT_MEMORY_RESERVE_BYTES, Config
from sojourn.errors import SojournError
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.hosts import HostAvailability, HostState, Sample, TaskSample
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import Reason
from sojourn.model.signals import OWNER_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.policy.balancing import why_unmovable
from sojourn.policy.projected_state import ProjectedState
from sojourn.text import GIB

ID = "k3f9.0"
TASK = TaskInfo(ID, "k3f9", None, "ada", 1000, "h1", TaskState.RUNNING, ("spin",), "10.201.0.2", 1, 0.0)
MOVED = MoveInfo("0" * 12, ID, "h1", "h2", MoveOutcome.MOVED, 0.0, epoch=2)
OPEN = HostAvailability()


def sample(owner_load=0.0, load=1.0):
    return Sample(2.0, owner_load, 4 * GIB, GIB, tasks=(TaskSample(ID, load, load, 0),))


def report(registry, host, *tasks, now=0.0, moves=(), complete=True, availability=OPEN):
    return registry.report(host, Heartbeat(tasks, moves, complete, availability=availability), now, now)


def view(registry, now):
    return registry.view(registry.tasks[ID], now)


@pytest.fixture
def registry():
    registry = Registry(Config(), [])
    report(registry, "h1", TASK)
    registry.observe("h1", sample(), 0)
    return registry


def test_new_figures_are_taken_from_the_tasks_own_host_and_are_not_worth_storing(registry):
    grown = replace(TASK, cpu_seconds=9.0, memory_bytes=GIB)
    assert report(registry, "h1", grown) == []
    assert report(registry, "h2", replace(TASK, cpu_seconds=1.0)) == []
    assert registry.live_tasks() == [grown]


def test_the_higher_epoch_wins_and_a_late_report_does_not_undo_it(registry):
    arrived = replace(TASK, host="h2", epoch=2)
    assert report(registry, "h2", arrived) == [arrived]
    assert report(registry, "h1", TASK) == []
    assert registry.live_tasks() == [arrived]
    assert [registry.host_info(host, 0).tasks for host in ("h1", "h2")] == [0, 1]


def test_a_host_speaks_only_for_its_own_tasks_and_moves(registry):
    assert report(registry, "h3", replace(TASK, host="h2", epoch=9), moves=(MOVED,)) == []
    assert registry.tasks[ID] == TASK


@pytest.mark.parametrize("claim", [{"host": "h3"}, {"host": "h3", "epoch": 2, "uid": 1001}])
def test_a_host_takes_a_task_neither_at_anothers_epoch_nor_for_another_user(registry, claim):
    assert report(registry, "h3", replace(TASK, **claim)) == []
    assert registry.tasks[ID] == TASK


def test_hosts_that_deny_a_user_access_do_not_make_the_task_look_stuck(registry):
    registry.record_evictions([ID], 0)
    for host in ("h2", "h3", "h4"):
        refused = replace(MOVED, destination=host, outcome=MoveOutcome.REFUSED, epoch=1)
        report(registry, "h1", TASK, moves=(replace(refused, reasons=(Reason("not-admitted", ""),)),))
    registry.denied_hosts[TASK.uid, TASK.submit_host] = frozenset({"h2", "h3", "h4"})
    assert (view(registry, 0).stuck, view(registry, 0).refused_by) == (False, {"h2", "h3", "h4"})


def test_an_aborted_move_causes_no_backoff_and_starts_a_cooldown(registry):
    registry.record_evictions([ID], 0)
    registry.record_order(ID, "h2", 0)
    aborted = replace(MOVED, outcome=MoveOutcome.ROLLED_BACK, epoch=1, reasons=(Reason("aborted", ""),))
    report(registry, "h1", TASK, now=1, moves=(aborted,))
    seen = view(registry, 2)
    assert (seen.avoided_hosts, seen.refused_by, seen.destination, seen.since_move_seconds) == (set(), set(), None, 1)


def test_new_figures_alone_are_not_worth_storing(registry):
    assert report(registry, "h1", replace(TASK, cpu_seconds=5)) == []
    assert registry.tasks[ID].cpu_seconds == 5


def test_a_move_reported_twice_counts_once_and_starts_a_cooldown(registry):
    for _ in range(2):
        report(registry, "h1", moves=(MOVED,))
    task = registry.tasks[ID]
    assert (task.host, task.epoch, task.moves) == ("h2", 2, 1)
    assert (view(registry, 7).since_move_seconds, view(registry, 7).previous_host) == (7, "h1")


def test_silence_is_unknown_and_never_lost(registry):
    later = 1e6
    assert registry.host_info("h1", SILENCE_SECONDS - 1).state is HostState.UP
    report(registry, "h2", now=later)
    assert registry.host_info("h1", later).state is HostState.UNKNOWN
    assert registry.task_info(registry.tasks[ID], later).state is TaskState.UNKNOWN
    assert registry.snapshot(later).tasks == ()
    report(registry, "h1", TASK, now=later)
    assert registry.task_info(registry.tasks[ID], later).state is TaskState.RUNNING


def test_a_silent_monitor_makes_its_hosts_figures_stale_but_the_tasks_still_run(registry):
    assert [host.fresh for host in registry.snapshot(0).hosts] == [True]
    report(registry, "h1", TASK, now=100)
    snapshot = registry.snapshot(100)
    assert ([host.fresh for host in snapshot.hosts], [task.id for task in snapshot.tasks]) == ([False], [ID])
    assert registry.task_info(TASK, 100).state is TaskState.RUNNING


def test_a_task_that_its_host_keeps_leaving_out_is_lost(registry):
    assert report(registry, "h1", now=0) == report(registry, "h1", now=MISSING_SECONDS) == []
    assert report(registry, "h1", now=MISSING_SECONDS + 1, complete=False) == []
    (lost,) = report(registry, "h1", now=MISSING_SECONDS + 1)
    assert (lost.state, lost.reasons[0].code, registry.live_tasks()) == (TaskState.LOST, "not-on-host", [])


def test_being_reported_again_starts_the_count_afresh(registry):
    report(registry, "h1", now=0)
    report(registry, "h1", TASK, now=1)
    assert report(registry, "h1", now=MISSING_SECONDS + 1) == []


def test_absence_from_the_host_that_it_left_is_not_held_against_a_task(registry):
    report(registry, "h1", now=0)
    report(registry, "h1", now=100, moves=(MOVED,))
    assert report(registry, "h2", now=100) == []  # This heartbeat was built just before the task arrived.


def test_each_failure_doubles_the_backoff_up_to_a_limit(registry):
    failure, now = replace(MOVED, outcome=MoveOutcome.ROLLED_BACK, epoch=1), 0.0
    for count in range(12):
        report(registry, "h1", TASK, now=now, moves=(replace(failure, move=f"{count:012x}"),))
        now += min(FIRST_BACKOFF_SECONDS * 2**count, MAX_BACKOFF_SECONDS)
        assert (view(registry, now - 1).avoided_hosts, view(registry, now).avoided_hosts) == ({"h2"}, set())


def test_an_order_counts_as_a_move_until_it_lapses_or_fails(registry):
    registry.record_order(ID, "h2", 0)
    assert (view(registry, 1).destination, view(registry, ORDER_SECONDS).destination) == ("h2", None)
    registry.record_failed_move(ID, "h2", 1)
    assert view(registry, 1).destination is None


def test_a_host_is_not_fresh_until_it_has_reported_its_availability():
    registry, fresh = Registry(Config(), []), []
    registry.observe("h1", sample(), 0)
    for availability in (None, OPEN, None):
        report(registry, "h1", availability=availability)
        fresh += [host.fresh for host in registry.snapshot(0).hosts]
    assert fresh == [False, True, True]


def test_a_closing_draws_nearer_between_reports(registry):
    report(registry, "h1", TASK, availability=HostAvailability(closes_in_seconds=2))
    assert [registry.snapshot(now).hosts[0].closes_in_seconds for now in (0, 1, 3)] == [2, 1, 0]


def test_a_gpu_that_is_still_in_use_by_an_ended_task_is_not_offered(registry):
    report(registry, "h1", replace(TASK, gpus=1), availability=HostAvailability(gpus=3, lingering_gpus=1))
    assert (registry.snapshot(0).hosts[0].gpus, registry.host_info("h1", 0).gpus_free) == (2, 1)


def test_only_refusals_since_it_had_to_leave_count_against_an_evicted_task(registry):
    registry.record_failed_move(ID, "h2", 0)
    registry.record_evictions([ID], 1)
    assert (view(registry, 1).avoided_hosts, view(registry, 1).refused_by) == ({"h2"}, set())
    registry.record_failed_move(ID, "h3", 2)
    assert (view(registry, 2).refused_by, view(registry, 2).stuck) == ({"h3"}, False)
    registry.record_failed_move(ID, "h4", 3)
    assert view(registry, 3).stuck


def test_a_failed_checkpoint_is_tried_again_later(registry):
    registry.record_evictions([ID], 0)
    registry.record_failed_checkpoint(ID, 0)
    assert [view(registry, now).can_checkpoint for now in (1, FIRST_BACKOFF_SECONDS, EVICTION_SECONDS + 1)] == [
        False,
        True,
        True,
    ]


def test_a_pinned_or_unmeasured_task_is_not_moved_for_balance(registry):
    assert view(registry, 0).movable
    report(registry, "h1", replace(TASK, pinned=True))
    assert why_unmovable(ProjectedState(registry.snapshot(0)), view(registry, 0)) == "it is pinned"
    assert not view(Registry(Config(), [TASK]), 0).movable


def test_one_burst_of_the_owner_is_ignored_and_a_lasting_load_is_not(registry):
    loads = []
    for owner_load in (0, 8, 8):
        registry.observe("h1", sample(owner_load), 0)
        (host,) = registry.snapshot(0).hosts
        loads.append(host.owner_load)
    assert loads == [0, 0, 8]
    assert host.memory_room_bytes == GIB - DEFAULT_MEMORY_RESERVE_BYTES


def test_a_tasks_swap_is_missing_from_its_hosts_room(registry):
    swapped = TaskSample(TASK.task, 0.0, 0.0, GIB, swapped_bytes=GIB // 2)
    registry.observe("h1", replace(sample(0), tasks=(swapped,)), 0)
    assert registry.snapshot(0).hosts[0].memory_room_bytes == GIB // 2 - DEFAULT_MEMORY_RESERVE_BYTES


@pytest.mark.parametrize(("state", "holds"), [(TaskState.MOVING, ()), (TaskState.SUSPENDED, (OWNER_HOLD,))])
def test_a_task_frozen_for_a_move_or_an_owner_does_not_look_idle(registry, state, holds):
    report(registry, "h1", replace(TASK, state=state, holds=holds))
    for _ in range(3):
        registry.observe("h1", sample(load=0), 0)
    assert view(registry, 0).load == 1


FIRST, SECOND = (RestoreClaim(digit * 12, ID, 1, host) for digit, host in (("1", "h2"), ("2", "h3")))


@pytest.fixture
def claimed(registry):
    with pytest.raises(SojournError):
        registry.claims.grant(FIRST)
    report(registry, "h1", replace(TASK, state=TaskState.CHECKPOINTED))
    registry.claims.grant(FIRST)
    return registry


def is_granted(registry, claim):
    try:
        registry.claims.grant(claim)
    except SojournError:
        return False
    return True


def test_a_claim_stands_while_its_destination_has_the_incoming_move_or_is_silent(claimed):
    for now in (0, 2 * MISSING_SECONDS, 4 * MISSING_SECONDS):
        claimed.claims.settle("h2", Heartbeat((), reserved=(ID,)), now)
        claimed.claims.settle("h3", Heartbeat(()), now)
    assert (is_granted(claimed, SECOND), is_granted(claimed, FIRST)) == (False, True)


def test_heartbeats_that_leave_tasks_out_neither_end_a_claim_nor_prolong_it(claimed):
    reports = (0, True), (1, False), (MISSING_SECONDS + 1, False), (MISSING_SECONDS + 2, True)
    dropped = [claimed.claims.settle("h2", Heartbeat((), complete=complete), now) for now, complete in reports]
    assert dropped == [False, False, False, True]


def test_a_claim_ends_once_its_destination_keeps_having_no_incoming_move(claimed):
    dropped = [claimed.claims.settle("h2", Heartbeat(()), now) for now in (0, 1, MISSING_SECONDS + 1)]
    assert dropped == [False, False, True]
    assert is_granted(claimed, SECOND)


@pytest.mark.parametrize("outcome", [MoveOutcome.MOVED, MoveOutcome.ROLLED_BACK])
def test_only_after_a_failed_restore_is_another_granted(claimed, outcome):
    move = replace(MOVED, move=FIRST.move, outcome=outcome, epoch=2 if outcome is MoveOutcome.MOVED else 1)
    report(claimed, "h1", moves=(move,))
    claimed.claims.settle("h1", Heartbeat((), (move,)), 0)
    assert is_granted(claimed, SECOND) == (outcome is MoveOutcome.ROLLED_BACK)


def test_the_memory_of_a_task_that_has_gone_is_free_before_the_next_sample_shows_it(registry):
    def room():
        (host,) = registry.snapshot(0).hosts
        return host.memory_room_bytes + DEFAULT_MEMORY_RESERVE_BYTES

    holding = replace(sample(), tasks=(TaskSample(ID, 1.0, 1.0, 2 * GIB),))
    registry.observe("h1", holding, 0)
    assert room() == GIB
    report(registry, "h1", replace(TASK, state=TaskState.CHECKPOINTED))
    assert room() == 3 * GIB
    registry.observe("h1", holding, 0)
    assert room() == 3 * GIB
    registry.observe("h1", replace(holding, tasks=(), memory_free_bytes=3 * GIB), 0)
    assert room() == 3 * GIB


def test_a_move_is_priced_by_the_traffic_that_its_source_predicted(registry):
    report(registry, "h1", replace(TASK, memory_bytes=GIB))
    assert view(registry, 0).traffic_bytes == GIB
    report(registry, "h1", moves=(replace(MOVED, predicted_bytes=3 * GIB),), complete=False)
    assert view(registry, 0).traffic_bytes == 3 * GIB


@pytest.mark.parametrize(
    ("loads", "least", "most"), [((0, 3, 3), 3, 3), ((3, 0, 0), 0, 0), ((0, 0, 3), 0, 3), ((3, 3, 0), 0, 3)]
)
def test_an_owner_who_comes_or_goes_is_believed_after_two_samples(registry, loads, least, most):
    for owner_load in loads:
        registry.observe("h1", sample(owner_load), 0)
    (host,) = registry.snapshot(0).hosts
    assert (host.owner_load - host.load_dip, host.owner_load + host.load_peak) == (least, most)


def test_a_forgotten_hosts_record_of_a_lost_task_does_not_replace_the_restored_copy():
    """The forgotten host had raised the epoch unseen, by a handover that was rolled back."""
    restored, left_behind = replace(TASK, host="h2", epoch=2, restores=1), replace(TASK, state=TaskState.LOST, epoch=3)
    registry = Registry(Config(), [restored])
    assert report(registry, "h1", left_behind) == []
    assert registry.tasks[ID] == restored
    assert superseded(registry.tasks, Heartbeat((left_behind,))) == ((ID, 4),)


def test_a_forgotten_hosts_record_does_not_overtake_a_restore_under_way():
    lost = replace(TASK, state=TaskState.LOST, epoch=1)
    registry = Registry(Config(), [lost], [RestoreClaim("0" * 12, ID, 1, "h2")])
    assert report(registry, "h1", replace(lost, epoch=3)) == []
    restored = replace(TASK, host="h2", epoch=2, restores=1)
    assert report(registry, "h2", restored) == [restored]


def test_a_task_that_most_heartbeats_leave_out_is_not_lost(registry):
    for now in range(1, 3 * int(MISSING_SECONDS)):
        report(registry, "h1", now=now, complete=False) if now % 10 else report(registry, "h1", TASK, now=now)
    assert registry.live_tasks() == [TASK]


@pytest.mark.parametrize("was_ordered", [True, False])
def test_a_task_whose_ordered_move_would_freeze_it_for_too_long_stays_for_a_while(registry, was_ordered):
    if was_ordered:
        registry.record_order(ID, "h2", 0)
    refused = replace(MOVED, outcome=MoveOutcome.REFUSED, epoch=1, reasons=(Reason("max-freeze", ""),))
    report(registry, "h1", TASK, moves=(refused,))
    cause = why_unmovable(ProjectedState(registry.snapshot(1)), view(registry, 1))
    assert ("balance.max_freeze" in (cause or "")) == was_ordered
    assert not view(registry, FIRST_BACKOFF_SECONDS).freezes_too_long


def test_moves_that_exceeded_their_budget_do_not_hinder_an_eviction(registry):
    registry.record_evictions([ID], 0)
    refused = replace(MOVED, outcome=MoveOutcome.REFUSED, epoch=1, reasons=(Reason("max-freeze", ""),))
    for now in (1, 2, 3):
        registry.record_order(ID, "h2", now)
        report(registry, "h1", TASK, now=now, moves=(replace(refused, move=str(now) * 12),))
    assert (view(registry, 4).refused_by, view(registry, 4).stuck) == (frozenset(), False)
