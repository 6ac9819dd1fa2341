"""Whatever breaks during a move, the task goes on, once."""

import json
import os
import signal
import subprocess

import pytest

from tests.cluster.lab import Counter, until


def at_step(lab, job, step, host="h1"):
    until(lambda: lab.show(job, host)["step"] == step, f"the move to be {step}")


def frozen_mid_stream(lab, source="h1"):
    """A move to h2 over a slow link, caught while its pages travel."""
    counter = Counter(lab, ballast_mib=24, on=source)
    lab.throttle("h2", "50mbit")
    migrate = lab.begin(source, "migrate", "--json", "--mode", "stop", counter.job, "h2")
    until(lambda: lab.show(counter.job, source)["holds"] == ["move"], "the freeze")
    return counter, migrate


def about_to_hand_over(lab, source="h1"):
    """The same move with h2 *ready*. The source's keeper is stopped: the handover waits for the returned function."""
    counter, migrate = frozen_mid_stream(lab, source)
    keeper = lab.keeper_pid(source, counter.job)
    os.kill(keeper, signal.SIGSTOP)
    lab.throttle("h2", "off")
    at_step(lab, counter.job, "sealing", source)
    return counter, migrate, lambda: os.kill(keeper, signal.SIGCONT)


def outcome(migrate):
    stdout, _ = migrate.communicate(timeout=120)
    return migrate.returncode, json.loads(stdout)["outcome"]


def settles_on(lab, counter, host):
    until(
        lambda: (task := lab.show(counter.job))["state"] == "running" and task["host"] == host, f"it to run on {host}"
    )
    counter.goes_on()
    for other in {"h1", "h2", "h3"} - {host}:
        until(lambda other=other: lab.leftovers(other) == [], f"{other} to be clean")
    counter.finish()


def test_a_cut_at_the_handover_holds_the_task_still_until_it_heals(fresh):
    counter, migrate, hand_over = about_to_hand_over(fresh)
    fresh.cut("h2")
    hand_over()
    count = counter.count()
    assert outcome(migrate) == (5, "unknown")
    assert fresh.show(counter.job)["state"] == "unknown"
    assert counter.count() == count
    fresh.heal("h2")
    until(lambda: fresh.show(counter.job)["state"] == "running", "the doubt to end")
    settles_on(fresh, counter, fresh.show(counter.job)["host"])  # h2 may have lost patience, and declined


def test_the_right_to_run_comes_back_from_a_destination_that_died_before_go(fresh):
    counter, _, hand_over = about_to_hand_over(fresh)
    fresh.daemon("h2", "migrator", "kill")
    hand_over()
    count = counter.count()
    until(lambda: fresh.show(counter.job)["state"] == "unknown", "the task to be in doubt")
    assert counter.count() == count
    fresh.daemon("h2", "migrator", "start")
    settles_on(fresh, counter, "h1")
    assert fresh.show(counter.job)["epoch"] == 3


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_source_that_dies_after_the_handover_completes_it(fresh, power_cut):
    counter, _, hand_over = about_to_hand_over(fresh, source="h3")
    fresh.cut("h2")
    hand_over()
    at_step(fresh, counter.job, "handed-over", "h3")
    count = counter.count()
    fresh.crash("h3") if power_cut else fresh.daemon("h3", "migrator", "kill")
    fresh.heal("h2")
    assert counter.count() == count
    fresh.boot("h3") if power_cut else fresh.daemon("h3", "migrator", "start")
    settles_on(fresh, counter, "h2")


def test_a_cancel_after_the_handover_reaches_the_task_on_its_destination(fresh):
    counter, _, hand_over = about_to_hand_over(fresh)
    fresh.daemon("h2", "migrator", "stop")
    hand_over()
    until(lambda: fresh.show(counter.job)["state"] == "unknown", "the doubt to show")
    assert "when its host returns" in fresh.sh("h3", "sojourn", "cancel", counter.job, expect=5).stderr
    fresh.daemon("h2", "migrator", "cont")
    until(lambda: fresh.show(counter.job)["host"] == "h2", "the move to be made")
    fresh.sh("h1", "sojourn", "wait", counter.job, expect=128 + signal.SIGTERM)


def test_an_attached_run_outlives_every_daemon(fresh):
    script = "echo one; read a; echo two $a; read b; echo three $b >&2; exit 9"
    run = ("sojourn", "run", "--on", "h1", "--name", "long", "--", "sh", "-c", script)
    client = fresh.begin("h1", *run, user="user1", stdin=subprocess.PIPE, bufsize=0)
    assert client.stdout.readline() == b"one\n"
    fresh.move("long", "h2")
    daemons = [("h1", "balancer"), *((host, role) for host in ("h1", "h2") for role in ("migrator", "monitor"))]
    for host, role in daemons:
        fresh.daemon(host, role, "kill")
    client.stdin.write(b"A\n")
    for host, role in daemons:
        fresh.daemon(host, role, "start")
    assert client.stdout.readline() == b"two A\n"
    assert client.communicate(b"B\n", timeout=60) == (b"", b"three B\n")
    assert client.returncode == 9


def test_a_task_that_ends_with_no_migrator_keeps_its_output_and_status(fresh):
    job = fresh.start("sh", "-c", "until [ -e go ]; do sleep 0.05; done; seq 100000; exit 4", on="h2")
    fresh.daemon("h2", "migrator", "kill")
    (fresh.shared / "go").touch()
    until(lambda: not fresh.cgroup("h2", "keepers").populated(), "the task to end")
    fresh.daemon("h2", "migrator", "start")
    fresh.sh("h1", "sojourn", "wait", job, expect=4)
    assert fresh.logs_of(job) == "".join(f"{number + 1}\n" for number in range(100000))


def test_a_silent_hosts_task_is_unknown_and_lost_only_once_the_host_says_so(fresh):
    job = fresh.start("sleep", "600", on="h2")
    fresh.crash("h2")
    until(lambda: fresh.show(job)["state"] == "unknown", "h2's silence to show")
    assert [host["state"] for host in fresh.ask("h1", "sojourn", "hosts")] == ["up", "unknown", "up"]
    fresh.boot("h2")
    until(lambda: fresh.show(job)["state"] == "lost", "h2 to report the loss")
    assert "lost" in fresh.sh("h1", "sojourn", "wait", job, expect=125).stderr


def test_a_balancer_without_its_store_learns_everything_again(fresh):
    counter, ended = Counter(fresh, on="h2"), fresh.start("false", on="h3")
    fresh.sh("h1", "sojourn", "wait", ended, expect=1)
    fresh.daemon("h1", "balancer", "kill")
    fresh.sh("h1", "sh", "-c", "rm /var/lib/sojourn/balancer/registry.sqlite*")
    fresh.daemon("h1", "balancer", "start")

    def known():
        listing = fresh.sh("h1", "sojourn", "ps", "--all", "--json")
        return not listing.stderr and {(task["job"], task["exit_code"]) for task in json.loads(listing.stdout)}

    until(lambda: known() == {(counter.job, None), (ended, 1)}, "the hosts' reports")
    counter.finish()


@pytest.mark.parametrize(("stopped", "source", "destination"), [("h3", "h1", "h2"), ("h1", "h2", "h3")])
def test_the_others_carry_on_while_one_hosts_daemons_are_stopped(fresh, stopped, source, destination):
    """That they answer at once is measured in benchmarks/. Here they answer, rightly, while the host stays stopped."""
    counter, stranded = Counter(fresh, on=source), Counter(fresh, on=stopped)
    roles = ["migrator", "monitor", *(["balancer"] if stopped == "h1" else [])]
    for role in roles:
        fresh.daemon(stopped, role, "stop")
    waiting = fresh.begin(source, "sojourn", "wait", stranded.job)
    assert {task["job"]: task["host"] for task in fresh.ask(source, "sojourn", "ps")}[counter.job] == source
    moves = fresh.move(counter.job, destination, source, destination, via=source)
    assert [move["outcome"] for move in moves] == ["moved"] * 3

    def states():
        return {host["host"]: host["state"] for host in fresh.ask(source, "sojourn", "hosts")}

    until(lambda: states() == {stopped: "unknown", source: "up", destination: "up"}, "the silence to show")
    assert "does not answer" in fresh.sh(source, "migrate", counter.job, stopped, expect=4).stderr
    stranded.goes_on()
    counter.finish(via=source)
    for role in roles:
        fresh.daemon(stopped, role, "cont")
    stranded.finish()
    waiting.kill()


def test_the_first_start_on_a_host_that_has_rebooted(fresh):
    for _ in range(2):
        fresh.sh("h1", "sojourn", "run", "--on", "h2", "true")
        fresh.crash("h2")
        fresh.boot("h2")
