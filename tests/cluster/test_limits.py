"""One user who goes past a limit is told so, and the others are served."""

from tests.cluster.lab import PYTHON, until
from tests.cluster.sharing import await_host, configure


def test_requests_past_the_rate_size_and_buffer_limits(lab):
    greedy = lab.begin("h2", PYTHON, "exceed_limits.py", user="user2", text=True)
    rate, size, buffers = (greedy.stdout.readline() for _ in range(3))
    assert "100 requests a second" in rate
    assert "16 MiB" in size
    assert "256 MiB of requests" in buffers
    assert lab.sh("h2", "sojourn", "run", "--on", "h2", "echo", "served", user="user1").stdout == "served\n"


def test_jobs_past_the_limit_for_one_user(lab):
    configure(lab, "[jobs]\nper_user = 1\n")
    first, run = lab.start("sleep", "600", user="user1"), ("sojourn", "run", "true")
    refusal = until(lambda: lab.sh("h1", *run, user="user1", expect=None).stderr, "the limit to be read")
    assert "limit of jobs.per_user" in refusal
    lab.sh("h1", *run, user="user2")
    lab.sh("h1", "sojourn", "cancel", first)
    until(lambda: lab.sh("h1", *run, user="user1", expect=None).returncode == 0, "room for another")
    configure(lab, "")
    lab.start("sleep", "600", user="user1")
    until(lambda: lab.sh("h1", *run, user="user1", expect=None).returncode == 0, "the limit to go")


def test_tasks_past_the_limit_of_the_queue(lab):
    lab.sh("h1", "sojourn", "drain", "h3")
    await_host(lab, "h3", state="draining")
    run = ("sojourn", "run", "--detach", "--hosts", "h3", "-n", "250", "true")
    for _ in range(8):
        lab.sh("h1", *run, user="user1")
    assert "may queue 2000 tasks" in lab.sh("h1", *run, user="user1", expect=125).stderr
    lab.sh("h1", *run, user="user2")
