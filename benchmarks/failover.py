"""How soon a standby takes over from a balancer that is killed, or stopped."""

import signal
import time
from collections.abc import Iterator

from benchmarks.harness import Result, a_testbed, seconds_of
from sojourn.balancer.storage.election import LEASE_SECONDS
from tests.cluster.lab import Lab, until
from tests.cluster.standbys import Standbys, leader

RUNS = 4


def _serves(lab: Lab, host: str) -> bool:
    if leader(lab) != host:
        return False
    return [row["state"] for row in lab.ask("h3", "sojourn", "hosts") if row["cpus"]] == ["up"] * 3


def run() -> Iterator[Result]:
    with a_testbed() as lab:
        start = ("sojourn", "run", "--on", "h3", "true")
        with_sqlite = min(seconds_of(lab, *start, pause_seconds=0.3) for _ in range(5))
        standbys, taken = Standbys(lab), []
        until(lambda: _serves(lab, "h1"), "the first leader")
        with_etcd = min(seconds_of(lab, *start, pause_seconds=0.3) for _ in range(5))
        for turn in range(RUNS):
            old, new = ("h2", "h1") if turn % 2 else ("h1", "h2")
            began, stops = time.monotonic(), turn >= RUNS / 2
            if old == "h1":
                lab.daemon("h1", "balancer", "stop" if stops else "kill")
            else:
                standbys.signal_second(signal.SIGSTOP if stops else signal.SIGKILL)
            until(lambda new=new: _serves(lab, new), "the standby")
            taken.append(time.monotonic() - began)
            if old == "h1":
                lab.daemon("h1", "balancer", "cont" if stops else "start")
            else:
                standbys.signal_second(signal.SIGCONT) if stops else standbys.start_second()
            time.sleep(2)
        detail = f"Slowest of {RUNS}, until it has heard every host; {max(taken) / LEASE_SECONDS:.1f}x its etcd lease"
        yield Result("a standby takes over", max(taken), 10, " s", f"{detail}. The quickest: {min(taken):.1f} s")
        detail = f"{with_etcd:.2f} s against {with_sqlite:.2f} s"
        yield Result("`run true` with etcd, against SQLite", with_etcd / with_sqlite, None, "x", detail)
