"""Memory and GPUs are not overcommitted: what does not fit waits, and then starts as it would have."""

import signal
import subprocess

import pytest

from tests.cluster.sharing import Limpet, await_host, await_task, configure, shrink, why

BIG = ("--memory", "300M")


@pytest.fixture(scope="module", autouse=True)
def pool(lab):
    shrink(lab, "h1", "h2", "h3")
    configure(lab, "[hosts.h2]\ngpus = 2")
    lab.sh("h2", "sh", "-c", "for n in 0 1; do mknod -m 666 /dev/nvidia$n c 1 5; done")
    await_host(lab, "h2", gpus=2)


@pytest.fixture
def full(lab):
    """No host has room for another big task, until the test lets one end."""
    job = lab.start("sleep", "600", on=None, user="user2", options=("-n", "3", *BIG))
    tasks = {task["host"]: task["task"] for task in lab.show(job)["tasks"]}
    assert sorted(tasks) == ["h1", "h2", "h3"]
    yield lambda host: lab.sh("h1", "sojourn", "cancel", "--now", tasks[host])
    lab.sh("h1", "sojourn", "cancel", "--now", job)


def test_a_job_waits_through_a_restart_of_the_balancer_and_starts_with_its_environment(lab, full):
    run = (
        "env",
        "WORD=secret",
        "sojourn",
        "run",
        "-d",
        *BIG,
        "sh",
        "-c",
        "echo $WORD; exit 3",
    )
    done = lab.sh("h3", *run, user="user1")
    job = done.stdout.strip()
    assert "waits for room" in done.stderr
    assert (lab.show(job)["state"], lab.show(job)["host"], lab.logs_of(job)) == ("queued", "", "")
    assert "300.0 MiB of memory" in why(lab, job)
    assert "memory to spare" in lab.sh("h2", "sojourn", "why", job, user="user1").stdout
    lab.sh("h2", "sojourn", "why", job, user="user2", expect=3)
    assert "waits for room" in lab.sh("h1", "sojourn", "suspend", job, expect=3).stderr
    waiting = lab.begin("h2", "sojourn", "wait", job, user="user1")
    for action in ("kill", "start"):
        lab.daemon("h1", "balancer", action)
    full("h2")
    assert waiting.wait(60) == 3
    assert (lab.logs_of(job), lab.show(job)["host"]) == ("secret\n", "h2")


def test_an_attached_run_waits_with_its_input_and_what_it_copies_in(lab, full):
    script = "echo cargo >/tmp/c; echo input | sojourn run --name patient --memory 300M --copy-in /tmp/c cat /tmp/c -"
    copying = lab.begin("h1", "sh", "-c", script, user="user1")
    plain = lab.begin("h1", "sojourn", "run", *BIG, "cat", user="user1", stdin=subprocess.PIPE)
    for run in (copying, plain):
        assert b"waits for room" in run.stderr.readline()
    full("h3")
    assert plain.communicate(b"typed early", timeout=60)[0] == b"typed early"
    assert (copying.communicate(timeout=60)[0], copying.returncode) == (b"cargo\ninput\n", 0)


def test_a_cancel_or_an_interrupt_ends_a_job_in_the_queue(lab, full):
    job = lab.start("touch", "never", on=None, user="user1", options=("-n", "2", *BIG))
    run = lab.begin("h2", "sojourn", "run", *BIG, "touch", "never", user="user1")
    assert b"waits for room" in run.stderr.readline()
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    lab.sh("h3", "sojourn", "cancel", job, user="user1")
    lab.sh("h1", "sojourn", "wait", job, expect=143)
    assert not [task for task in lab.ask("h1", "sojourn", "ps") if task["state"] == "queued"]
    assert not (lab.shared / "never").exists()


def test_a_command_that_is_missing_shows_when_its_turn_comes(lab, full):
    job = lab.start("./none", on=None, user="user1", options=BIG)
    full("h1")
    assert "./none: command not found" in lab.sh("h1", "sojourn", "wait", job, expect=127).stderr


def test_a_move_by_hand_does_not_take_memory_that_is_set_aside(lab, full):
    (task,) = [task for task in lab.ask("h1", "sojourn", "ps") if task["host"] == "h1"]
    assert [one["code"] for one in lab.ask("h1", "migrate", task["task"], "h2", expect=3)["reasons"]] == ["no-memory"]


def test_each_gpu_goes_to_one_task_and_is_closed_to_the_others(lab):
    look = "echo [$CUDA_VISIBLE_DEVICES]; for d in /dev/nvidia?; do head -c1 $d >/dev/null 2>&1 && echo $d; done; true"
    first = Limpet(lab, on=None, options=("--gpus", "1"), stuck=False).goes_on()
    assert lab.sh("h1", "sojourn", "run", "--gpus", "1", "sh", "-c", look, user="user1").stdout == "[1]\n/dev/nvidia1\n"
    assert lab.sh("h1", "sojourn", "run", "--on", "h2", "sh", "-c", look, user="user1").stdout == "[]\n"
    both = lab.start("sh", "-c", look, on=None, user="user2", options=("--gpus", "2"))
    later = lab.start("true", on=None, user="user2", options=("--gpus", "1"))
    assert "Room is kept on h2" in why(lab, both)
    assert lab.show(later)["state"] == "queued"
    for command in (("migrate", first.job, "h1"), ("sojourn", "checkpoint", first.job)):
        assert "was given GPUs" in lab.sh("h1", *command, expect=3).stderr
    first.finish()
    lab.sh("h1", "sojourn", "wait", both, later)
    assert lab.logs_of(both) == "[0,1]\n/dev/nvidia0\n/dev/nvidia1\n"


def test_hosts_limits_starts_and_moves(lab):
    job = lab.start("sleep", "600", on=None, user="user1", options=("-n", "2", "--hosts", "h[2-3]"))
    assert sorted(task["host"] for task in lab.show(job)["tasks"]) == ["h2", "h3"]
    assert [one["code"] for one in lab.ask("h1", "migrate", f"{job}.0", "h1", expect=3)["reasons"]] == ["host-excluded"]
    assert lab.ask("h1", "migrate", f"{job}.0")["destination"] != "h1"
    lab.sh("h1", "sojourn", "cancel", "--now", job)
    await_task(lab, job, state="exited")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--gpus", "3"), "would not hold a task with 3 GPUs"),
        (("--gpus", "1", "-n", "3"), "would hold 2 of its 3 tasks"),
        (("--memory", "1G"), "would not hold a task with 1.0 GiB of memory"),
        (("--hosts", "lab-*"), "No host matches 'lab-*'"),
        (("--hosts", "h1,h2", "--on", "h3"), "--hosts leaves out"),
        (("--cpus", "nan"), "it must be from"),
        (("--restart", "--copy-in", "/etc/hostname"), "cannot have --restart"),
    ],
)
def test_what_could_never_start_is_refused_at_once(lab, options, words):
    assert words in lab.sh("h1", "sojourn", "run", *options, "true", expect=125).stderr
