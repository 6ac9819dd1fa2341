"""A priority group gets its host in time, and every guest gets its due."""

import time

import pytest

from tests.cluster.lab import Counter, until
from tests.cluster.sharing import Limpet, await_host, await_task, configure, shrink, why

VACATE, ACCESS = 4, 22
HOSTS = ("h1", "h2", "h3")
RULES = f"""
[jobs]
vacate_time = {VACATE}

[hosts.h2]
gpus = 3
priority_group = "user2"
access_within = {ACCESS}
"""


@pytest.fixture(scope="module", autouse=True)
def pool(lab):
    shrink(lab, "h2")
    configure(lab, RULES, HOSTS)
    await_host(lab, "h2", gpus=3)
    for host in HOSTS:
        until(lambda host=host: "read again" in (lab.logs / f"{host}-migrator.log").read_text(), "the new rules")


def had_its_vacate_time(limpet):
    (signalled,) = limpet.times("signalled")
    last = max(tick for tick in limpet.times("tick") if tick < min([*limpet.times("began")[1:], time.time()]))
    return last - signalled > VACATE - 1  # it sees both the signal and its last moment late, on a busy machine


def test_guests_with_gpus_run_as_long_as_they_may_and_then_get_their_whole_vacate_time(lab):
    def guest(*options):
        return Limpet(lab, options=("--gpus", "1", *options), stuck=False).goes_on()

    oldest = guest()
    until(lambda: lab.show(oldest.job)["cpu_seconds"] > 0, "the oldest to have something to lose")
    guests = [oldest, guest("--restart"), guest("--restart")]
    member = Limpet(lab, user="user2", options=("--gpus", "2"), stuck=False)
    submitted_at, explained = lab.show(member.job)["started_at"], lab.ask("h1", "sojourn", "why", member.job)
    assert explained["due_at"] == pytest.approx(submitted_at + ACCESS, abs=1)
    latecomer = lab.start("true", on=None, user="user1", options=("--gpus", "1"))

    member.goes_on()
    assert member.times("began")[0] < submitted_at + ACCESS
    victims = [one for one in guests if one.times("signalled")]
    assert len(victims) == 2
    for victim in victims:
        assert victim.times("signalled")[0] > submitted_at + ACCESS - VACATE - 6
        assert had_its_vacate_time(victim)
        assert max(victim.times("tick")) < member.times("began")[0]
        assert lab.show(victim.job)["state"] == ("exited" if victim is oldest else "queued")
    assert lab.show(latecomer)["state"] == "queued"

    member.finish()
    for one in guests:
        if one is not oldest or one not in victims:
            one.goes_on().finish()
            assert len(one.times("began")) == 1 + (one in victims)
    lab.sh("h1", "sojourn", "wait", latecomer)


def test_guests_leave_by_the_gentlest_way_and_only_as_many_as_must(lab):
    claim = ("--memory", "110M")
    limpet = Limpet(lab, options=claim).goes_on()
    free, pinned = (Limpet(lab, options=claim + more, stuck=False).goes_on() for more in ((), ("--pin",)))
    first = Limpet(lab, user="user2", options=claim, stuck=False).goes_on()
    await_task(lab, free.job, moves=1)
    assert [lab.show(task.job)["state"] for task in (limpet, free, pinned)] == ["running"] * 3
    second = Limpet(lab, user="user2", options=claim, stuck=False).goes_on()
    assert lab.show(pinned.job)["state"] == "checkpointed"
    assert not limpet.times("signalled")
    for member in (first, second):
        assert member.times("began")[0] < lab.show(member.job)["started_at"] + ACCESS
        member.finish()
    for guest in (limpet, free, pinned):
        guest.goes_on().finish()
        assert (len(guest.times("began")), guest.times("signalled")) == (1, [])


def test_vacate_moves_a_job_and_keeps_it_off_its_host_until_resume(lab):
    guest = Counter(lab, on="h3")
    lab.sh("h1", "sojourn", "vacate", guest.job, user="user2", expect=3)
    assert "stays off h3" in lab.sh("h1", "sojourn", "vacate", guest.job, user="user1").stdout
    assert "kept off h3" in why(lab, guest.job)
    lab.sh("h1", "sojourn", "resume", guest.job, user="user1")
    assert "kept off" not in why(lab, guest.job)
    guest.finish()


def test_vacate_checkpoints_what_cannot_move_and_it_stays_out_through_a_restart(lab):
    pinned = Limpet(lab, options=("--pin",), stuck=False).goes_on()
    assert "is checkpointed" in lab.sh("h1", "sojourn", "vacate", pinned.job, user="user1").stdout
    for action in ("kill", "start"):
        lab.daemon("h1", "balancer", action)
    await_host(lab, "h2", state="up")
    assert "stays out until `sojourn resume`" in why(lab, pinned.job)
    lab.sh("h1", "sojourn", "resume", pinned.job, user="user1")
    pinned.goes_on().finish()
    assert len(pinned.times("began")) == 1


def test_an_attached_run_outlasts_a_restart_of_its_job(lab):
    script = "echo again; test -e second && exit 6; touch once; exec sleep 600"
    run = lab.begin("h1", "sojourn", "run", "--name", "twice", "--gpus", "1", "--restart", "sh", "-c", script)
    until((lab.shared / "once").exists, "the job to begin")
    lab.sh("h1", "sojourn", "vacate", "twice")
    await_task(lab, "twice", state="queued")
    (lab.shared / "second").touch()
    lab.sh("h1", "sojourn", "resume", "twice")
    output, errors = run.communicate(timeout=60)
    assert (output, run.returncode) == (b"again\nagain\n", 6)
    assert b"gone back to its beginning" in errors


def test_a_restart_of_the_migrator_does_not_cut_the_vacate_time_short(lab):
    limpet = Limpet(lab).goes_on()
    assert "kill signal" in lab.sh("h1", "sojourn", "vacate", limpet.job, user="user1").stdout
    until(lambda: limpet.times("signalled"), "its signal")
    for action in ("kill", "start"):
        lab.daemon("h2", "migrator", action)
    assert "its user has vacated it" in lab.sh("h1", "sojourn", "wait", limpet.job, expect=137).stderr
    assert had_its_vacate_time(limpet)


def test_a_move_that_is_far_slower_than_was_expected_does_not_cost_the_guarantee(lab):
    script = "import os, time; m = os.urandom(48 << 20); print(flush=True); time.sleep(600)"
    guest = lab.start("python3", "-c", script, on="h2", user="user1", options=("--memory", "300M"))
    lab.await_output(guest, "\n")
    lab.throttle("h2", "5mbit")
    lab.begin("h1", "migrate", guest, "h3", user="user1")
    await_task(lab, guest, state="moving")
    member = Limpet(lab, user="user2", options=("--memory", "300M"), stuck=False).goes_on()
    lab.throttle("h2", "off")
    assert member.times("began")[0] < lab.show(member.job)["started_at"] + ACCESS
    assert "too slow" in lab.show(guest)["history"][0]["reasons"][0]["message"]
    member.finish()
    lab.sh("h1", "sojourn", "cancel", "--now", guest, expect=None)
