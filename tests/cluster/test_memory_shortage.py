"""A host of 512 MiB runs out of memory, and its guests give way before its owner's programs suffer."""

import signal
import subprocess

import pytest

from sojourn.system.procfs import read
from tests.cluster.lab import Counter, until
from tests.cluster.sharing import Limpet, await_task, configure, shrink, why

OWNERS = '[hosts."h[23]"]\nowners = ["user2"]\n'
# It takes each number of MiB that it reads at once, in place of the last.
OWNER = "import sys\nfor line in sys.stdin: memory = None; memory = b'x' * (int(line) << 20); print('has', flush=True)"


@pytest.fixture(scope="module", autouse=True)
def small_host(lab):
    configure(lab, OWNERS)
    shrink(lab, "h2")


class Owner:
    """A program of the owner of h2."""

    def __init__(self, lab):
        self._process = lab.begin(
            "h2", "python3", "-c", OWNER, user="user2", as_owner=True, stdin=subprocess.PIPE, bufsize=0
        )

    def takes(self, mib):
        self._process.stdin.write(b"%d\n" % mib)
        assert self._process.stdout.readline() == b"has\n"

    def leaves_unharmed(self):
        self._process.stdin.close()
        assert self._process.wait() == 0


@pytest.fixture
def owner(lab):
    yield (program := Owner(lab))
    program.leaves_unharmed()


def scores(lab, host, job):
    """Return the OOM score adjustments of the job's processes by name, as the kernel has them."""
    pids = [pid for pod in lab.pods(host) if pod.name.startswith(job) for pid in pod.processes()]
    return {read(f"/proc/{pid}/comm").strip(): read(f"/proc/{pid}/oom_score_adj").strip() for pid in pids}


def kinds(lab, job):
    return [event["kind"] for event in lab.show(job)["events"]]


def finish(lab, job, name):
    lab.await_output(job, "grown")
    (lab.shared / f"{name}.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "grown\nintact\n"


def test_a_guest_has_a_high_oom_score_unless_it_sets_its_own_and_only_where_it_is_a_guest(lab):
    script = "choom -n 321 -- tail -f /dev/null & exec sleep 600"
    job = lab.start("sh", "-c", script, on="h1", user="user2")
    as_guest = {"shepherd": "0", "sleep": "999", "tail": "321"}
    until(lambda: scores(lab, "h1", job) == as_guest, "the scores of a guest")
    lab.sh("h1", "sojourn", "checkpoint", job)
    assert scores(lab, "h1", job) == as_guest
    lab.sh("h3", "sojourn", "take", user="user2")
    lab.move(job, "h3")
    until(lambda: scores(lab, "h3", job) == as_guest | {"sleep": "0"}, "its own scores on its user's host")
    lab.sh("h3", "sojourn", "give-back", user="user2")
    until(lambda: scores(lab, "h3", job) == as_guest, "it to be a guest again")
    lab.sh("h1", "sojourn", "cancel", "--now", job)


def test_a_guest_that_outgrows_its_host_is_moved(lab, owner):
    owner.takes(250)
    job = lab.start("python3", "grower.py", "moved", "300", on="h2", user="user1")
    finish(lab, job, "moved")
    assert lab.show(job)["host"] != "h2"
    assert [kind for kind in kinds(lab, job) if kind in ("memory-short", "moved")] == ["memory-short", "moved"]
    assert "h2 is short of memory" in why(lab, job)


def test_page_cache_is_no_shortage(lab):
    script = "head -c 600M /dev/zero >cached; cat cached >/dev/null; rm cached; exec python3 grower.py fits 350"
    job = lab.start("sh", "-c", script, on="h2", user="user1")
    finish(lab, job, "fits")
    assert kinds(lab, job) == ["started", "exited"]


def test_without_the_balancer_the_largest_guest_is_checkpointed_and_the_other_stays(lab, owner):
    large, small = Counter(lab, 120, on="h2"), Counter(lab, on="h2")
    lab.daemon("h1", "balancer", "kill")
    owner.takes(325)
    until(lambda: [pod.name.partition(".")[0] for pod in lab.pods("h2")] == [small.job], "the large guest to go")
    small.goes_on()
    lab.daemon("h1", "balancer", "start")
    large.finish(), small.finish()
    assert (lab.show(large.job)["restores"], lab.show(small.job)["restores"]) == (1, 0)


def test_a_guest_that_cannot_leave_is_suspended_with_the_cause_until_there_is_memory(lab, owner):
    limpet = Limpet(lab).goes_on()
    owner.takes(480)
    await_task(lab, limpet.job, state="suspended", holds=["memory"])
    assert limpet.stands_still()
    until(lambda: "can neither move nor be checkpointed, though h2 is short" in why(lab, limpet.job), "the cause")
    assert "memory-short" in kinds(lab, limpet.job)
    owner.takes(0)
    limpet.goes_on()
    await_task(lab, limpet.job, state="running")
    limpet.finish()


def test_a_host_can_be_told_to_leave_its_tasks_alone(lab, owner):
    limpet = Limpet(lab).goes_on()
    owner.takes(480)
    await_task(lab, limpet.job, state="suspended", holds=["memory"])
    configure(lab, f"{OWNERS}yield_memory = false\n")
    try:
        await_task(lab, limpet.job, state="running", holds=[])
        until(lambda: "memory-short" not in str(lab.show(limpet.job)["reasons"]), "it to be allowed to stay")
        assert scores(lab, "h2", limpet.job)["python3"] == "0"
        limpet.goes_on()
        owner.takes(0)
    finally:
        configure(lab, OWNERS)
    until(lambda: scores(lab, "h2", limpet.job)["python3"] == "999", "it to be a guest again")
    limpet.finish()


def test_without_the_migrator_a_guest_is_frozen_and_then_killed_before_the_owners_larger_program(lab, owner):
    owner.takes(300)
    script = "echo ready; until [ -e grow ]; do sleep 0.1; done; exec python3 grower.py killed 300 1"
    job = lab.start("sh", "-c", script, on="h2", user="user1", options=("--home", "h2"))
    lab.await_output(job, "ready")
    lab.daemon("h2", "migrator", "kill")
    (lab.shared / "grow").touch()
    (pod,) = lab.pods("h2")
    until(lambda: "frozen 1" in pod.read("cgroup.events"), "the guest to be frozen")
    assert scores(lab, "h2", job)["python3"] == "999"  # It had lowered its score.
    owner.takes(400)
    lab.daemon("h2", "migrator", "start")
    lab.sh("h1", "sojourn", "wait", job, expect=128 + signal.SIGKILL)
    assert "killed because its host ran out of memory" in why(lab, job)
