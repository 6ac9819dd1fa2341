"""Leases, and what becomes of a task and its old copy when one lapses."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.leases import STALL_SECONDS, Leases
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.reported_tasks import fenced_copies
from sojourn.config.schema import Config
from sojourn.messages.reports import Heartbeat, RestoreClaim
from sojourn.model.reasons import Reason
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState
from sojourn.protocol import epochs

ID, GONE = "k3f9.0", Reason("gone", "")
PLAIN = TaskInfo(ID, "k3f9", None, "ada", 1000, "h1", TaskState.RUNNING, ("spin",), "10.201.0.2", 5, 0.0)
TASK = replace(PLAIN, restart=True, lease_seconds=10.0)
IN_DOUBT = replace(TASK, state=TaskState.UNKNOWN, destination="h2")


def lapses(leases, start, end):
    return [second for second in range(start, end) if leases.lapsed(second)]


def test_a_lease_lapses_a_whole_term_after_its_last_grant():
    leases = Leases(Registry(Config(), [TASK]))
    assert lapses(leases, 0, 8) == []
    assert leases.grant([(ID, 5)], 7.5) == ((ID, 5),)
    assert lapses(leases, 8, 25) == [18]


def test_a_new_balancer_and_one_that_has_stalled_count_from_then():
    leases = Leases(Registry(Config(), [TASK]))
    assert lapses(leases, 100, 109) == []
    assert lapses(leases, 109 + int(STALL_SECONDS), 130) == [123]


def test_a_task_without_a_lease_never_lapses():
    assert lapses(Leases(Registry(Config(), [replace(PLAIN, restart=True)])), 0, 100) == []


def test_only_the_present_epoch_and_an_incoming_move_get_a_lease():
    registry = Registry(Config(), [TASK])
    asked = [(ID, 4), (ID, 5), (ID, 6), ("z9zz.0", 5)]
    assert Leases(registry).grant(asked, 0) == ((ID, 5), (ID, 6))
    registry.put(replace(TASK, state=TaskState.CHECKPOINTED))
    assert Leases(registry).grant(asked, 0) == ((ID, 6),)
    registry.put(lost_tasks.after_loss(TASK, GONE, 0))
    assert Leases(registry).grant(asked, 0) == ()


def test_a_restore_on_a_silent_host_lapses_too():
    stopped = replace(TASK, state=TaskState.CHECKPOINTED)
    assert lapses(Leases(Registry(Config(), [stopped])), 0, 20) == []
    assert lapses(Leases(Registry(Config(), [stopped], [RestoreClaim("0" * 12, ID, 5, "h2")])), 0, 20) == [11]


@pytest.mark.parametrize("copy", [TASK, replace(TASK, host="h3", epoch=900), IN_DOUBT])
def test_every_copy_from_before_a_restart_is_void_and_is_not_believed(copy):
    registry = Registry(Config(), [again := lost_tasks.after_loss(TASK, GONE, 0)])
    assert registry.report(copy.host, Heartbeat((copy,)), 0, 0) == []
    assert fenced_copies(registry.tasks, Heartbeat((copy,))) == (((ID, again.epoch),), ())


def test_a_task_that_was_thought_lost_is_found_again():
    registry, found = Registry(Config(), [lost_tasks.after_loss(PLAIN, GONE, 0)]), replace(PLAIN, host="h3", epoch=6)
    assert registry.tasks[ID].state is TaskState.LOST
    assert registry.report("h3", Heartbeat((found,)), 0, 0) == [found]


def test_a_copy_in_doubt_is_left_to_its_move_unless_the_task_has_gone_further():
    report = Heartbeat((IN_DOUBT,))
    for known in (IN_DOUBT, replace(TASK, host="h2", epoch=6)):
        assert fenced_copies(Registry(Config(), [known]).tasks, report) == ((), ())
    for known in (replace(TASK, host="h3", epoch=7), replace(TASK, host="h2", epoch=6, state=TaskState.EXITED)):
        assert fenced_copies(Registry(Config(), [known]).tasks, report) == (((ID, known.epoch),), ())
    assert fenced_copies(Registry(Config(), [lost_tasks.in_doubt(TASK, "h1", GONE)]).tasks, report) == (
        (),
        ((ID, epochs.STRIDE),),
    )


def test_a_task_restarts_from_a_checkpoint_only_while_a_host_has_its_file():
    saved = Checkpoint(1, 1.0, 1, "0" * 32, ("h1", "h2"))
    again = lost_tasks.after_loss(replace(TASK, checkpoints=(saved,)), GONE, 0)
    assert [task.state for task in lost_tasks.from_checkpoint([again], {"h1"})] == [TaskState.CHECKPOINTED]
    assert lost_tasks.from_checkpoint([again], {"h1", "h2"}) == []


def test_a_task_falls_back_to_an_earlier_checkpoint_only_if_the_last_is_out_of_reach():
    saved = Checkpoint(1, 1.0, 1, "0" * 32, ("h1", "h3")), Checkpoint(2, 2.0, 1, "1" * 32, ("h1",))
    unit = lost_tasks.from_checkpoint([lost_tasks.after_loss(replace(TASK, checkpoints=saved), GONE, 0)], ())
    assert [task.checkpoints for task in lost_tasks.fall_back(unit, {"h1"})] == [saved[:1]]
    for out_of_reach in (set(), {"h3"}, {"h1", "h3"}):
        assert lost_tasks.fall_back(unit, out_of_reach) == []


def test_a_restarted_job_stays_on_record_while_a_host_that_may_have_its_old_copy_is_silent():
    ended = replace(lost_tasks.after_loss(TASK, GONE, 0), state=TaskState.EXITED, ended_at=100.0)
    assert lost_tasks.may_have_old_copy(ended, silent_since=50)
    assert not lost_tasks.may_have_old_copy(ended, silent_since=150)
    assert not lost_tasks.may_have_old_copy(replace(ended, epoch=TASK.epoch), silent_since=50)
