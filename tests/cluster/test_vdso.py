"""Moves of a program that is nearly always inside the vDSO. real_cluster.py makes them between two real kernels."""

import re

from tests.cluster.lab import PROGRAMS, until

# CRIU's own switch for testing makes it treat every restore as one on a kernel with another vDSO.
FORCE_PROXY = "import sojourn_migrator.linux.child_processes as c; c.TOOL_ENVIRONMENT['CRIU_FAULT'] = '127'"


def test_a_thread_inside_the_vdso_survives_moves_between_unlike_kernels(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, hosts=2)
    for host in ("h1", "h2"):
        script = 'cd /opt/sojourn-testbed/lib/*/site-packages; echo "$0" >vdso.pth'
        lab.sh(host, "sh", "-ec", script, FORCE_PROXY)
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
