"""A host with many idle tasks stops measuring them, misses nothing that they do, and is drained evenly."""

import os
import time
from pathlib import Path

import pytest

from sojourn.system.procfs import read
from tests.cluster.lab import until

SLEEPERS = 18  # With so many, heartbeats leave the resting tasks out.
GROWER = "import sys, time; open(sys.argv[1]).read(); x = b'x' * (40 << 20); time.sleep(600)"


@pytest.fixture(scope="module")
def sleepers(lab):
    return lab.start("sleep", "600", user="user1", options=("-n", str(SLEEPERS)))


def wake_ups(pid):
    return int(read(f"/proc/{pid}/status").partition("\nvoluntary_ctxt_switches:")[2].split()[0])


def await_rest(lab, task):
    """Wait until the task's keeper has slept for longer than any of its periods."""
    keeper = lab.keeper_pid("h1", f"{task}-")

    def has_slept():
        before = wake_ups(keeper)
        time.sleep(2.2)
        return wake_ups(keeper) == before

    until(has_slept, "the keeper to rest")
    return keeper


def test_a_resting_task_is_measured_again_once_it_runs(lab, sleepers):
    os.mkfifo(gate := lab.shared / "gate")
    gate.chmod(0o666)
    task = lab.start("python3", "-c", GROWER, "gate", user="user1") + ".0"
    await_rest(lab, task)
    Path(gate).write_text("")
    until(lambda: lab.show(task)["memory_bytes"] > 40 << 20, "its memory to be shown", 8)
    lab.sh("h1", "sojourn", "cancel", "--now", task)


def test_most_heartbeats_leave_the_resting_tasks_out(lab, sleepers):
    def was_left_out():
        before = lab.ask("h1", "sojourn", "ps")[0]["run_seconds"]
        time.sleep(2.2)
        return lab.ask("h1", "sojourn", "ps")[0]["run_seconds"] == before

    until(was_left_out, "two heartbeats without the task")


def test_a_resting_tasks_run_time_goes_on_until_it_is_suspended(lab, sleepers):
    await_rest(lab, task := f"{sleepers}.0")
    lab.sh("h1", "sojourn", "suspend", task)
    until(lambda: lab.show(task)["state"] == "suspended", "the suspension to be shown")
    until(lambda: (shown := lab.show(task))["run_seconds"] > time.time() - shown["began_at"] - 3, "its run time", 3)
    lab.sh("h1", "sojourn", "resume", task)


def test_a_keeper_measures_for_itself_once_the_migrator_has_died(lab, sleepers):
    keeper = await_rest(lab, f"{sleepers}.1")
    before = wake_ups(keeper)
    lab.daemon("h1", "migrator", "kill")
    try:
        until(lambda: wake_ups(keeper) > before + 4, "the keeper to measure", 15)
    finally:
        lab.daemon("h1", "migrator", "start")


def test_a_drain_spreads_the_tasks_evenly_and_moves_several_at_once(lab, sleepers):
    lab.sh("h1", "sojourn", "drain", "h1")
    assert [len(lab.pods(host)) for host in ("h2", "h3")] == [SLEEPERS // 2] * 2
    moves = lab.ask("h1", "sojourn", "moves")
    assert [move for move in moves if move["outcome"] != "moved"] == []
    spans = [(move["started_at"], move["started_at"] + move["total_seconds"]) for move in moves]
    assert 2 < max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) <= 8
