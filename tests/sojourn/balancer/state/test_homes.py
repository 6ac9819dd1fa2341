"""What the registry learns about homes: who can mount them, who depends on them, and who mostly does I/O."""

import pytest
from msgspec.structs import replace

from sojourn.balancer.state.file_use import FIRST_PATIENCE_SECONDS
from sojourn.balancer.state.observations import MAX_BACKOFF_SECONDS
from sojourn.balancer.state.registry import Registry
from sojourn.config.schema import Config
from sojourn.messages.reports import Heartbeat
from sojourn.model.dependants import why_cannot_leave
from sojourn.model.homes import HomeTraffic
from sojourn.model.hosts import HomeSupport, PendingWait, Sample, TaskSample
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.text import GIB, MIB

ID = "k3f9.0"
TASK = TaskInfo(ID, "k3f9", None, "ada", 1000, "h2", TaskState.RUNNING, ("tar",), "10.201.0.2", 1, 0.0, home="h1")


class Life:
    """One task, whose host sends a heartbeat and a sample every second."""

    def __init__(self):
        self.registry, self.task, self.now = Registry(Config(), []), TASK, 0

    def run(self, seconds, *, waiting=0.0, cpu=0.1, kernel_cpu=0.0, silent=False):
        for second in range(int(seconds)):
            self.now, traffic = self.now + 1, self.task.home_traffic
            if waiting:
                old = traffic or HomeTraffic()
                totals = old.requests + 500, old.transferred_bytes + MIB, old.busy_seconds + waiting
                traffic = HomeTraffic(*totals, second + 1.0 if silent else None)
            self.task = replace(self.task, cpu_seconds=self.task.cpu_seconds + cpu, home_traffic=traffic)
            self.registry.report(self.task.host, Heartbeat((self.task,)), self.now, self.now)
            sample = Sample(2.0, 0.0, GIB, GIB, tasks=(TaskSample(ID, cpu, cpu, 0, kernel_cpu),))
            self.registry.observe(self.task.host, sample, self.now)
        return self.registry.view(self.registry.tasks[ID], self.now)

    def move(self, host):
        self.task = replace(self.task, host=host, epoch=self.task.epoch + 1, home_traffic=None)


@pytest.fixture
def life():
    return Life()


def test_only_a_host_that_says_so_mounts_homes():
    registry = Registry(Config(), [])
    for host, support in (("h1", HomeSupport()), ("h2", HomeSupport("There is no /dev/fuse.")), ("h3", None)):
        registry.report(host, Heartbeat((), home_support=support), 0, 0)
    hosts = "h1", "h2", "h3", "unheard"
    assert [view.mounts_homes for view in registry.snapshot(0).hosts] == [True, False, False]
    assert [registry.host_info(host, 0).mounts_homes for host in hosts] == [True, False, False, None]
    assert [registry.homes.can_reach_home(host, "h2") for host in hosts] == [True, True, False, False]
    too_old = "Its version of Sojourn is too old. Upgrade Sojourn on h3."
    assert [registry.homes.mount_problem(host) for host in hosts] == [None, "There is no /dev/fuse.", too_old, None]


def test_a_steady_wait_for_files_is_measured_and_ends_when_the_task_computes(life):
    use = life.run(10, waiting=0.8).file_use
    assert (use.waiting, use.cpu) == pytest.approx((0.8, 0.1))
    assert (use.requests_per_second, use.bytes_per_second) == (500, MIB)
    assert life.run(6, cpu=1.0).file_use is None


def test_a_burst_a_light_use_a_silent_home_or_one_waiter_among_many_threads_is_not_mostly_io():
    for seconds, facts in (
        (2, {"waiting": 1.0}),
        (20, {"waiting": 0.2}),
        (20, {"waiting": 1.0, "silent": True}),
        (20, {"waiting": 0.9, "cpu": 4.0}),
    ):
        (life := Life()).run(9, waiting=0.01, cpu=1.0)
        assert life.run(seconds, **facts).file_use is None
        assert not any(life.run(1, waiting=0.01, cpu=1.0).file_use for _ in range(8))


def test_at_home_the_io_is_remembered_while_the_task_is_in_the_kernel_or_sleeps(life):
    life.run(10, waiting=0.8)
    life.move("h1")
    assert life.run(10 * FIRST_PATIENCE_SECONDS, cpu=1.0, kernel_cpu=0.3).file_use
    assert life.run(10 * FIRST_PATIENCE_SECONDS, cpu=0.0).file_use
    assert life.run(FIRST_PATIENCE_SECONDS - 2, cpu=1.0).file_use
    assert life.run(5, cpu=1.0).file_use is None


def test_a_task_whose_io_does_not_show_at_home_is_kept_there_twice_as_long_each_time(life):
    for times in (1, 2, 4):
        life.move("h2")
        life.run(10, waiting=0.8)
        life.move("h1")
        assert life.run(times * FIRST_PATIENCE_SECONDS, cpu=1.0).file_use
        assert life.run(3, cpu=1.0).file_use is None


def test_a_wait_for_a_silent_home_is_in_the_policys_view_and_in_status(life):
    assert life.run(7, waiting=1.0, silent=True).waits_for_home
    assert life.registry.pending_waits(["h2"], "me", life.now) == [
        PendingWait("k3f9.0 on h2", "the home h1", "a file", 7.0)
    ]
    assert not life.run(1, waiting=0.1).waits_for_home
    assert life.registry.pending_waits(["h2"], "me", life.now) == []


def test_a_task_that_wrote_on_its_host_is_never_tried_again_from_there(life):
    life.run(1)
    reasons = (Reason(ReasonCode.WROTE_ON_HOST, "It has written /etc/motd."),)
    refused = MoveInfo("0" * 12, ID, "h2", "h3", MoveOutcome.REFUSED, 0.0, epoch=1, reasons=reasons)
    life.registry.report("h2", Heartbeat((life.task,), (refused,)), life.now, life.now)
    life.now += 2 * MAX_BACKOFF_SECONDS
    assert life.run(1).wrote_on_host
    life.move("h3")
    assert not life.run(1).wrote_on_host


def test_a_home_is_told_which_tasks_have_used_its_files_and_which_may(life):
    registry = life.registry
    life.run(1, waiting=0.1)
    life.move("h3")
    life.run(1)
    for number, facts in enumerate(
        [
            {},
            {"host": "", "state": TaskState.QUEUED, "in_queue": True},
            {"host": "h1"},
            {"state": TaskState.CHECKPOINTED},
            {"state": TaskState.EXITED},
            {"home": None},
        ],
        start=1,
    ):
        registry.put(replace(TASK, task=f"k3f9.{number}", **facts))
    assert registry.homes.dependants("h1").sentence("h1") == (
        "h1 must stay on, as it is the home of 3 tasks. k3f9.0 has used its files from elsewhere. "
        "k3f9.1 and k3f9.2 may need its files later."
    )
    assert "k3f9.3" in registry.homes.dependants("h1", with_own=True).unused.named
    assert "of k3f9.0, k3f9.1, k3f9.2, k3f9.3 and k3f9.4, which" in why_cannot_leave("h1", registry.tasks.values())
    assert (registry.homes.dependants("h2"), why_cannot_leave("h2", registry.tasks.values())) == (None, None)
    registry.put(replace(life.task, state=TaskState.EXITED))
    for task in ("k3f9.1", "k3f9.2"):
        registry.drop(task)
    assert registry.homes.dependants("h1") is None


def test_only_the_first_few_dependants_are_named():
    registry = Registry(Config(), [replace(TASK, task=f"k3f9.{number}") for number in range(100, 125)])
    assert "k3f9.108, k3f9.109 and 15 more may need" in registry.homes.dependants("h1").sentence("h1")
