"""The freeze and the CPU time of a move, beside those of the last release on two other hosts of the testbed."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, a_testbed
from benchmarks.ways import STOPWATCH, by_sojourn, pause_of
from tests.cluster.lab import Lab
from tests.cluster.release import build_release, found_cluster, upgrade

RUNS = {16: 41, 1024: 15}  # by MiB
RELEASED, PRESENT = ("h3", "h4"), ("h1", "h2")
_SETTLE_SECONDS = 1.0


@contextmanager
def both_versions() -> Iterator[Lab]:
    with a_testbed(hosts=4, bare=True) as lab, tempfile.TemporaryDirectory() as scratch:
        build_release(Path(scratch), lab.shared / "release")
        found_cluster(lab, (*PRESENT, *RELEASED))
        for host in PRESENT:
            upgrade(lab, host)
        yield lab


def _cpu_seconds_of_move(lab: Lab, route: tuple[str, str]) -> float:
    """Return all that both hosts spend on moving a sleeper, including the command and the clean-up."""
    job = lab.sh(route[0], "sojourn", "run", "--detach", "--on", route[0], "--", "sleep", "inf").stdout.strip()

    def settled_seconds() -> float:
        time.sleep(_SETTLE_SECONDS)
        return sum(lab.cgroup(host, "").cpu_seconds() for host in route)

    first, second = settled_seconds(), settled_seconds()
    lab.sh(route[0], "migrate", job, route[1])
    seconds = settled_seconds() - second - (second - first)  # The daemons' idle work is not the move's.
    lab.sh(route[0], "sojourn", "cancel", "--now", job)
    return seconds


def cpu_time(lab: Lab, runs: int = 9) -> Result:
    rounds = [[_cpu_seconds_of_move(lab, route) for route in (PRESENT, RELEASED)] for _ in range(runs)]
    present, released = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{present:.3f} s against {released:.3f} s, medians of {runs}"
    return Result("CPU time of a small move, beside the last release", present / released, 0.33, "x", detail)


def run() -> Iterator[Result]:
    with both_versions() as lab:
        lab.compile(STOPWATCH)
        ways = {route: partial(by_sojourn, route=route) for route in (RELEASED, PRESENT)}
        for way in ways.values():  # CRIU's first run on a host probes the kernel
            pause_of(way, lab, 16)
        yield cpu_time(lab)
        for mib, runs in RUNS.items():
            pauses = {route: list[float]() for route in ways}
            for number in range(runs):
                for route in sorted(ways, reverse=number % 2 == 1):
                    pauses[route].append(pause_of(ways[route], lab, mib)[0])
            present, released = (statistics.median(pauses[route]) for route in (PRESENT, RELEASED))
            detail = f"{present * 1000:.1f} ms against {released * 1000:.1f} ms, medians of {runs}"
            yield Result(f"freeze at {mib} MiB, beside the last release", present / released, 1.1, "x", detail)
