"""Tasks and their homes: hosts that cannot mount home files, tasks that mostly do I/O, and those that cannot move."""

import pytest
from msgspec.structs import replace

from sojourn.model.hosts import HostState
from sojourn.policy import FileUse, NewTask, StartRequest, explain, plan
from sojourn.text import MIB
from tests.sojourn.policy.scenes import GUEST, SIGNAL_AT, actions, group_host, host, job, scene, task

MOSTLY_IO = FileUse(waiting=0.9, cpu=0.1, requests_per_second=1200, bytes_per_second=3 * MIB, waited_seconds=20)
CANNOT_MOVE = [{"waits_for_home": True}, {"wrote_on_host": True}]


def busy(name, load, **facts):
    return replace(host(name, 8, **facts), owner_load=load)


def copier(on, load=0.1, **facts):
    return replace(task("a", on, cpu_seconds=2, home="h1", file_use=MOSTLY_IO, **facts), load=load)


def test_a_host_that_cannot_mount_starts_and_restores_only_tasks_whose_home_it_is():
    hosts = busy("h1", 9), host("h2", 8, mounts_homes=False)
    for is_restore in (False, True):
        for home, chosen in (("h1", "h1"), ("h2", "h2"), (None, "h2")):
            request = StartRequest("j", (NewTask("j", home=home),), is_restore=is_restore)
            assert actions(*hosts, request) == {"j": f"starts on {chosen}"}


def test_a_job_that_waits_for_its_home_does_not_hold_back_one_with_another_home():
    hosts = host("h1", state=HostState.CLOSED), host("h2", 8, mounts_homes=False)
    first, second = (StartRequest(name, (NewTask(name, home=home),)) for name, home in (("i", "h1"), ("j", "h2")))
    assert actions(*hosts, first, second) == {"j": "starts on h2"}
    rows = explain.of_request(scene(*hosts, first), first, "i")[1]
    assert {row.host: row.obstacle for row in rows}["h2"] == "it cannot mount the files of the task's home, h1"


def test_balancing_finds_a_host_that_mounts_behind_many_that_do_not():
    others = [host(f"old{number}", 8, mounts_homes=False) for number in range(20)]
    tasks = task("a", "h1", home="h1", cpu_seconds=900), task("b", "h1", home="old7", cpu_seconds=800)
    done = actions(busy("h1", 12), busy("h2", 1), *others, *tasks, automatic=True)
    assert done["a"] == "moves to h2"
    assert actions(busy("h1", 12), *others[:8], *tasks, automatic=True) == {"b": "moves to old7"}


def test_eviction_preemption_and_a_move_by_hand_never_choose_a_host_that_cannot_mount():
    old, guest = host("h2", 8, mounts_homes=False), task("a", "h1", home="h1")
    assert actions(host("h1", state=HostState.DRAINING), old, guest) == {"a": "saved"}
    assert actions(group_host("h1"), old, guest, job("p", 1, on="h1")) == {"a": "saved"}
    assert explain.best_destination(scene(host("h1"), old, guest), guest) is None
    assert explain.best_destination(scene(host("h1"), old, host("h3"), guest), guest) == "h3"


def test_no_guest_is_evicted_for_a_priority_job_that_could_not_get_its_files():
    waiting = job("p", 1)
    waiting = replace(waiting, tasks=(replace(waiting.tasks[0], home="h9"),))
    assert actions(group_host("h1", mounts_homes=False), task("a", "h1", home="h1"), waiting) == {}


@pytest.mark.parametrize("load", [0.0, 0.1, 0.4])
def test_a_task_that_mostly_waits_for_files_goes_home_even_if_every_core_there_is_in_use(load):
    snapshot = scene(busy("h1", 4), host("h2", 8), host("h3", 8), copier("h2", load), automatic=True)
    (move,) = plan(snapshot).moves
    assert move.host == "h1"
    assert "it waits for its home's files 90% of the time" in move.sentence


@pytest.mark.parametrize(
    ("home", "facts", "cause"),
    [
        ([busy("h1", 40)], {}, "it is no better"),
        ([host("h1", 8, state=HostState.OWNED)], {}, "it is owned"),
        ([host("h1")], {}, "of memory to spare"),
        ([], {}, "it does not answer"),
        ([host("h1", 8)], {"since_move_seconds": 3}, "the task rests after its last move"),
        ([host("h1", 8)], {"hosts": frozenset(["h2", "h3"])}, "the job is limited to other hosts"),
    ],
)
def test_it_stays_away_if_its_home_is_not_open_or_no_gain(home, facts, cause):
    snapshot = scene(*home, host("h2", 8), host("h3", 8), copier("h2", **facts), automatic=True)
    assert plan(snapshot).moves == []
    sentence = explain.of_task(snapshot, "a")[0]
    assert "it mostly waits for files" in sentence
    assert cause in sentence


def test_it_does_not_go_home_if_it_is_pinned_or_balancing_is_off():
    assert actions(host("h1", 8), host("h2", 8), copier("h2", pinned=True), automatic=True) == {}
    assert actions(host("h1", 8), host("h2", 8), copier("h2")) == {}


def test_at_home_it_stays_while_a_task_that_computes_leaves():
    at_home = replace(copier("h1", 1.0), cpu_seconds=9000)
    lab = busy("h1", 40), host("h2", 8), host("h3", 8), at_home, task("b", "h1", home="h1", cpu_seconds=900)
    assert actions(*lab, automatic=True) == {"b": "moves to h2"}
    sentence, rows = explain.of_task(scene(*lab, automatic=True), "a")
    assert sentence == "It stays on h1: it mostly does I/O, and its files are there."
    assert [row.terms["files"] for row in rows] == [0, 9, 9]


def test_why_gives_the_traffic_with_its_units():
    figures = "90% of the time, for 1,200 requests and 3.0 MiB a second."
    assert explain.of_file_use(copier("h2")) == f"It waits for the files of its home, h1, {figures}"
    assert explain.of_file_use(copier("h1")) == f"Away from its home, it waited for files {figures}"
    assert explain.of_file_use(task("b", "h1")) is None


def test_owners_and_guarantees_still_move_it_off_its_home():
    assert actions(host("h1", state=HostState.OWNED), host("h2", 8), copier("h1")) == {"a": "moves to h2"}
    assert actions(group_host("h1"), host("h2", 8), copier("h1"), job("p", 1, on="h1")) == {"a": "moves to h2"}


def test_when_evicted_it_prefers_its_home_to_many_idle_hosts():
    idle = [host(f"idle{number}", 8) for number in range(20)]
    assert actions(busy("h1", 4), host("h2", state=HostState.OWNED), *idle, copier("h2")) == {"a": "moves to h1"}


@pytest.mark.parametrize("facts", CANNOT_MOVE)
def test_a_task_that_waits_for_its_home_or_wrote_on_its_host_is_not_moved(facts):
    stayer, free = task("a", "h2", home="h1", cpu_seconds=900, **facts), host("h3", 8)
    snapshot = scene(busy("h2", 12), free, stayer, automatic=True)
    assert plan(snapshot).moves == []
    assert explain.of_task(snapshot, "a")[0] == f"It stays on h2: {stayer.why_fixed}."
    assert actions(host("h2", state=HostState.OWNED), free, stayer) == {"a": "held"}


def test_a_task_that_waits_for_its_home_outlasts_a_drain_but_not_a_guarantee():
    waiter, free = task("a", "h2", uid=GUEST, home="h1", waits_for_home=True), host("h3", 8)
    made = plan(scene(host("h2", state=HostState.DRAINING), free, waiter))
    assert (made.stranded, made.checkpoints) == ({"a"}, [])
    assert "waits for its silent home, h1" in made.evictions["a"]
    for waited, done in ((0, {}), (SIGNAL_AT, {"a": "signalled"})):
        assert actions(group_host("h2"), free, waiter, job("p", 1, waited=waited, on="h2")) == done
