"""Moves of a program that is nearly always inside the vDSO. real_cluster.py makes them between two real kernels."""

import re

import pytest

from tests.cluster.lab import PROGRAMS, until

# CRIU's own switch for testing makes it treat every restore as one on a kernel with another vDSO.
FORCE_PROXY = "import sojourn_migrator.linux.child_processes as c; c.TOOL_ENVIRONMENT['CRIU_FAULT'] = '127'"


@pytest.fixture
def lab(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2)
    for host in ("h1", "h2"):
        script = 'cd /opt/sojourn-testbed/lib/*/site-packages; echo "$0" >vdso.pth'
        lab.sh(host, "sh", "-ec", script, FORCE_PROXY)
    return lab


def test_a_signal_handler_that_has_interrupted_the_vdso_delays_a_move_until_it_has_returned(lab):
    job = lab.start(lab.compile(PROGRAMS / "vdso_handler.c"), "begin", "end", "stop", user="user1")
    lab.await_output(job, "reading")
    lab.sh("h1", "migrate", job, "h2")
    (lab.shared / "begin").touch()
    lab.await_output(job, "inside")
    assert "is inside the vDSO" in lab.sh("h1", "migrate", job, "h1", expect=3).stderr
    (lab.shared / "end").touch()
    lab.await_output(job, "outside")
    lab.sh("h1", "migrate", job, "h1")
    (lab.shared / "stop").touch()
    lab.sh("h1", "sojourn", "wait", job)


def test_a_thread_inside_the_vdso_survives_moves_between_unlike_kernels(lab):
    job = lab.start(lab.compile(PROGRAMS / "clock_reader.c"), "vdso.stop", user="user1")
    until(lambda: lab.logs_of(job), "it to read the clocks")
    moves = lab.move(job, *("h2", "h1") * 2)
    assert [move["outcome"] for move in moves] == ["moved"] * 4
    maps = lab.sh("h1", "sh", "-c", "cat /proc/$(pgrep -x clock_reader)/maps").stdout
    assert re.search(r" r-xp \S+ 00:00 0 *$", maps, re.MULTILINE), "the task has no proxy"
    lab.sh("h1", "sojourn", "checkpoint", "--stop", job)
    lab.sh("h1", "sojourn", "restore", job)
    (lab.shared / "vdso.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    assert lab.logs_of(job) == "reading\nright\n"
