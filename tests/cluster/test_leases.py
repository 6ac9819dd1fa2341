"""With `restart_after`, a task with --restart goes on elsewhere unasked, and never runs twice."""

import pytest

from tests.cluster.handover import leave_in_doubt
from tests.cluster.lab import BY_HAND, Counter, until
from tests.cluster.sharing import await_host, await_task

RESTART = ("--restart",)


def leasing(lab, folder, seconds):
    return lab.open(folder, config=f'{BY_HAND}[jobs]\nrestart_after = "{seconds}s"\n')


@pytest.mark.parametrize("trouble", ["cut off", "migrator dead"])
def test_the_keeper_holds_it_before_it_starts_elsewhere(own_lab, tmp_path, trouble):
    lab = leasing(own_lab, tmp_path, 8)
    leased, plain = Counter(lab, on="h3", options=RESTART), Counter(lab, on="h2")
    lab.move(leased.job, "h1", "h2")
    lab.sh("h1", "sojourn", "checkpoint", leased.job)
    lab.cut("h2") if trouble == "cut off" else lab.daemon("h2", "migrator", "kill")
    until(leased.restarts, "it to go on elsewhere")
    leased.goes_on()
    plain.goes_on()
    assert lab.show(plain.job)["state"] == "unknown"
    lab.heal("h2") if trouble == "cut off" else lab.daemon("h2", "migrator", "start")
    until(lambda: [pod.name.partition(".")[0] for pod in lab.pods("h2")] == [plain.job], "h2 to end the old copy")
    leased.finish()
    assert "restored" in [event["kind"] for event in lab.show(leased.job)["events"]]
    plain.finish()


def test_a_host_that_has_slept_holds_it_as_it_wakes(own_lab, tmp_path):
    """Every process of the host stands still while its clocks run on, as in a sleep."""
    lab = leasing(own_lab, tmp_path, 8)
    leased = Counter(lab, on="h2", options=RESTART)
    lab.daemon("h2", "migrator", "kill")
    parts = [lab.cgroup("h2", part) for part in ("load", "keepers")]
    for part in parts:
        part.write("cgroup.freeze", 1)
    until(leased.restarts, "it to go on elsewhere")
    leased.goes_on()
    (pod,) = lab.pods("h2")
    assert pod.read("cgroup.freeze").strip() == "0"
    parts[1].write("cgroup.freeze", 0)
    until(lambda: pod.read("cgroup.freeze").strip() == "1", "the keeper to hold it")
    parts[0].write("cgroup.freeze", 0)
    leased.finish()


def test_only_leased_tasks_pause_while_the_balancer_is_away_and_they_lose_nothing(own_lab, tmp_path):
    lab = leasing(own_lab, tmp_path, 8)
    leased, plain = Counter(lab, on="h2", options=RESTART), Counter(lab, on="h2")
    for harm, repair in (("kill", "start"), ("stop", "cont")):
        lab.daemon("h1", "balancer", harm)
        until(lambda: lab.show(leased.job, "h2")["holds"] == ["lease"], "the lease to run out")
        assert leased.stands_still()
        plain.goes_on()
        if harm == "stop":  # for longer than the whole lease
            assert "lease" in lab.sh("h2", "migrate", leased.job, "h3", expect=1).stderr
        lab.daemon("h1", "balancer", repair)
        leased.goes_on()
        await_task(lab, leased.job, state="running", host="h2")
        await_host(lab, "h3", state="up")  # Two hosts that last heard different balancers exchange no task.
    leased.finish()
    plain.finish()


def test_a_doubt_ends_with_the_lease(own_lab, tmp_path):
    lab = leasing(own_lab, tmp_path, 15)
    leased = Counter(lab, ballast_mib=24, on="h3", options=RESTART)
    leave_in_doubt(lab, leased, "h3", "h2")
    await_task(lab, leased.job, state="running", restores=1)
    lab.heal("h2")
    until(lambda: lab.leftovers("h2") == [], "h2 to discard its copy")
    leased.finish()
