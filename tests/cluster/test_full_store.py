"""A balancer whose store has no room takes nobody's control of their jobs away."""

from contextlib import contextmanager

import pytest

from tests.cluster.faults.host import Host
from tests.cluster.lab import Witnesses, until
from tests.cluster.standbys import Standbys

FOLDER = "/var/lib/sojourn/balancer"


def shortages(lab):
    return [wait["awaited"] for wait in lab.ask("h2", "sojourn", "status")["waits"] if "full" in wait["awaited"]]


def stays_in_control(lab, witnesses):
    lab.sh("h2", "sojourn", "suspend", witnesses.name, user="user1")
    assert witnesses.stand_still()
    lab.sh("h2", "sojourn", "signal", "40", witnesses.name, user="user1")
    lab.sh("h3", "sojourn", "resume", witnesses.name, user="user1")
    witnesses.go_on()
    lab.sh("h3", "sojourn", "cancel", "--now", witnesses.name, user="user1")
    lab.sh("h1", "sojourn", "wait", witnesses.name, expect=137)
    assert witnesses.signals() == witnesses.each(40)


@contextmanager
def full_disk(lab):
    ballast = Host(lab, "h1", 0).path(f"{FOLDER}/ballast")
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(8 << 20))
    yield
    ballast.unlink()


def test_jobs_are_controlled_with_the_balancers_disk_full_and_also_if_it_starts_so(fresh):
    fresh.daemon("h1", "balancer", "kill")
    fresh.sh(
        "h1",
        "sh",
        "-ec",
        f"cp -a {FOLDER} /run/kept; mount -t tmpfs -o size=4M none {FOLDER}; cp -aT /run/kept {FOLDER}",
    )
    fresh.daemon("h1", "balancer", "start")
    until(lambda: {host["state"] for host in fresh.ask("h1", "sojourn", "hosts")} == {"up"}, "every host to report")
    first, second = Witnesses(fresh, 2).start(), Witnesses(fresh, 2).start()
    assert shortages(fresh) == []

    with full_disk(fresh):
        assert shortages(fresh) == [f"the full disk at {FOLDER}"]
        stays_in_control(fresh, first)
        assert f"the disk at {FOLDER} is full" in fresh.sh("h2", "sojourn", "run", "true", expect=125).stderr
        fresh.daemon("h1", "balancer", "kill")
        fresh.daemon("h1", "balancer", "start")
        until(lambda: shortages(fresh) == [f"the full disk at {FOLDER}"], "the new balancer to name the disk")
        stays_in_control(fresh, second)
        assert "remove" not in fresh.log_of("h1", "balancer").lower()

    until(lambda: fresh.sh("h2", "sojourn", "run", "true", expect=None).returncode == 0, "a job to start again")
    assert shortages(fresh) == []
    until(lambda: fresh.ask("h2", "sojourn", "ps") == [], "the balancer to learn that both jobs have ended")


def test_jobs_are_controlled_with_etcd_full(fresh):
    Standbys(fresh)
    witnesses = Witnesses(fresh, 2).start()
    alarm = '{"action": "ACTIVATE", "alarm": "NOSPACE"}'  # as etcd raises it at its quota
    post = "import sys, http.client as h; (c := h.HTTPConnection('10.77.0.3', 2379)).request('POST', *sys.argv[1:])"
    fresh.sh("h3", "python3", "-c", f"{post}; assert c.getresponse().status == 200", "/v3/maintenance/alarm", alarm)
    stays_in_control(fresh, witnesses)
    assert shortages(fresh) == ["the full database of etcd"]
