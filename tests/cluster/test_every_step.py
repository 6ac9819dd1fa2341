"""Every kind of fault and every step of a move, at least once. `make faults` plays them all against each other."""

import json
import os
import signal
from functools import partial

import pytest

from sojourn.system.cgroups import stat_value
from tests.cluster.churning import set_moves
from tests.cluster.faults.cases import FAULTS, MODES, STEPS, Case
from tests.cluster.faults.pausing import paused_at
from tests.cluster.faults.trial import Tally, Trial
from tests.cluster.lab import until

# With what must come of the task.
CASES = {
    "stop/begun/kill-balancer": "moved",
    "stop/reserved/kill-destination-migrator": "stayed",
    "stop/built/fill-destination": "stayed",
    "stop/prepared/stop-source-monitor": "moved",
    "stop/dumping/kill-source-criu": "lost",
    "stop/dumped/corrupt-source/brief/2": "stayed",
    "stop/sending/cut-destination/long": "stayed",
    "stop/sent/corrupt-destination/brief/2": "stayed",
    "stop/restoring/kill-destination-criu": "stayed",
    "stop/ready/stop-source-migrator/long": "stayed",
    "stop/cleaned/kill-source-monitor": "moved",
    "protection/copying/deafen-destination/long": "stayed",
    "protection/dumping/interrupt-migrate": "moved",
    "protection/written/kill-source-criu": "lost",
    "protection/sent/stop-balancer": "moved",
    "protection/sealed/kill-source-migrator": "stayed",
    "protection/handed-over/crash-destination": "stayed",
    "protection/resuming/kill-destination-criu": "stayed",
    "protection/resumed/stop-destination-monitor": "moved",
    "protection/filling/crash-source": "moved",
    "protection/moved/kill-source-migrator": "moved",
    "hashes/copying/kill-destination-monitor": "moved",
    "hashes/dumped/kill-source-criu": "moved",
    "hashes/sending/fill-source": "moved",
    "hashes/restoring/corrupt-destination": "stayed",
    "hashes/handed-over/deafen-source": "moved",
    "hashes/accepted/kill-destination-migrator": "moved",
    "hashes/resumed/cut-source": "moved",
    "hashes/filling/stop-destination-migrator": "moved",
    "hashes/filling/crash-destination": "lost",
}
RESTLESS = """if True:
    import os, sys, time
    memory = bytearray(os.urandom(12 << 20))
    open(sys.argv[1], "w")
    while os.path.exists(sys.argv[1]):
        memory[::4096] = os.urandom(3072)
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def trial(lab):
    return Trial(lab)


def test_the_selection_has_every_fault_step_and_mode():
    cases = list(map(Case.named, CASES))
    assert {case.fault for case in cases} == set(FAULTS)
    assert {case.step for case in cases} == set(STEPS)
    assert {case.mode for case in cases} == set(MODES)


@pytest.mark.parametrize("name", CASES)
def test_a_fault_at_a_step(trial, name):
    assert trial.play(Case.named(name)) == CASES[name]


def test_the_task_ends_well_after_all_that(trial):
    trial.finish()


class Bystander:
    """A task of its own on h2, for a story with more to it than one fault."""

    def __init__(self, lab, trial, *options):
        self._commands, self.source, self.destination = trial.commands, trial.hosts["h2"], trial.hosts["h3"]
        self.tally = Tally(lab, trial.commands, "h2", *options)
        self.job = self.tally.job

    def caught_at(self, step):
        begin = partial(self._commands.begin, "migrate", "--json", self.job, "h3")
        return paused_at(step, {"source": self.source, "destination": self.destination}, self.job, begin)

    def moves_and_ends_well(self):
        until(self.tally.has_gone_on(), "it to go on")
        until(lambda: self._commands.begin("migrate", self.job, "h3").result()[0] == 0, "it to move")
        until(self.tally.has_gone_on(), "it to go on there")
        self.tally.finish()


def outcome(migrate):
    return json.loads(migrate.result()[1])["outcome"]


def test_a_connection_works_after_a_rollback_that_a_dead_criu_could_not_make(lab, trial):
    task = Bystander(lab, trial)
    with task.caught_at("sent") as migrate:
        task.source.kill_criu(task.job)
        task.destination.kill_criu(task.job)
    assert outcome(migrate) == "rolled-back"
    task.moves_and_ends_well()


def test_a_copy_dies_with_the_criu_that_has_not_let_it_go(lab, trial):
    """Otherwise the copy would run until its keeper noticed, and the source would be told that it never ran."""
    task = Bystander(lab, trial)
    with task.caught_at("resuming") as migrate:
        assert task.destination.tally_pid(task.job)
        task.destination.kill_criu(task.job)
        until(lambda: task.destination.tally_pid(task.job) is None, "the copy to die")
    assert outcome(migrate) == "rolled-back"
    task.moves_and_ends_well()


def test_a_move_counts_as_made_when_its_source_hears_of_the_tasks_end_from_the_balancer(lab, trial):
    task = Bystander(lab, trial)
    with task.caught_at("accepted"):
        task.source.deafen(task.destination)
    try:
        task.tally.finish()
        (move,) = until(lambda: trial.commands.ask("sojourn", "show", task.job)["history"], "the move's outcome")
    finally:
        task.source.hear()
    assert move["outcome"] == "moved"


@pytest.mark.parametrize("step", ["dumping", "written"])
def test_a_task_with_no_connection_outlives_a_criu_that_is_killed_in_the_dump(lab, trial, step):
    task = Bystander(lab, trial, "unconnected")
    with task.caught_at(step) as migrate:
        task.source.kill_criu(task.job)
        until(task.tally.has_gone_on(), "it to run on, which its copy must not do again")
    assert outcome(migrate) == "rolled-back"
    task.moves_and_ends_well()


def test_a_suspended_task_stays_so_when_criu_is_killed_in_the_dump(lab, trial):
    task = Bystander(lab, trial, "unconnected")
    trial.commands.run("sojourn", "suspend", task.job)
    with task.caught_at("dumping") as migrate:
        task.source.kill_criu(task.job)
    assert outcome(migrate) == "rolled-back"
    (pod,) = (pod for pod in lab.pods("h2") if pod.name.startswith(task.job))
    until(lambda: stat_value(pod.read("cgroup.events"), "frozen"), "it to be frozen")
    trial.commands.run("sojourn", "resume", task.job)
    task.moves_and_ends_well()


def test_a_task_that_crashes_of_crius_death_is_lost_and_has_no_status(lab, trial):
    """The signal stands for the breakpoint that CRIU leaves in a task if it dies within a call that it makes there."""
    task = Bystander(lab, trial, "unconnected")
    with task.caught_at("written"):
        task.source.kill_criu(task.job)
        os.kill(task.source.tally_pid(task.job), signal.SIGTRAP)
    trial.commands.run("sojourn", "wait", task.job, expect=125)
    shown = trial.commands.ask("sojourn", "show", task.job)
    assert (shown["state"], shown["exit_code"], shown["reasons"][0]["code"]) == ("lost", None, "criu-killed")


def test_the_budget_is_checked_again_after_the_rounds(lab, trial):
    """The link turns slow once the first estimate has passed."""
    alive = lab.shared / "restless"
    job = lab.start("python3", "-c", RESTLESS, alive.name, on="h2", user="user1")
    until(alive.exists, "it to begin")
    set_moves(lab, 'max_freeze = "2s"\nleast_speed = 1', ["h2"])
    begin = partial(trial.commands.begin, "migrate", "--json", "--mode", "pre-copy", job, "h3")
    with paused_at("prepared", {"source": trial.hosts["h2"]}, job, begin) as migrate:
        lab.throttle("h3", "40mbit")
    status, stdout, stderr = migrate.result()
    lab.throttle("h3", "off")
    move = json.loads(stdout)
    assert (status, move["freeze_seconds"], [reason["code"] for reason in move["reasons"]]) == (3, None, ["max-freeze"])
    assert move["predicted_freeze_seconds"] < 2
    assert "Even after pre-copy" in stderr
    alive.unlink()
    lab.sh("h1", "sojourn", "wait", job)
