"""The freeze beside that of the last release, which runs on two other hosts of the same testbed."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, a_testbed
from benchmarks.ways import STOPWATCH, by_sojourn, pause_of
from tests.cluster.release import build_release, found_cluster, upgrade

RUNS = {16: 41, 1024: 15}  # by MiB
RELEASED, PRESENT = ("h3", "h4"), ("h1", "h2")


def run() -> Iterator[Result]:
    with a_testbed(hosts=4, bare=True) as lab, tempfile.TemporaryDirectory() as scratch:
        build_release(Path(scratch), lab.shared / "release")
        found_cluster(lab, (*PRESENT, *RELEASED))
        for host in PRESENT:
            upgrade(lab, host)
        lab.compile(STOPWATCH)
        ways = {route: partial(by_sojourn, route=route) for route in (RELEASED, PRESENT)}
        for way in ways.values():  # CRIU's first run on a host probes the kernel
            pause_of(way, lab, 16)
        for mib, runs in RUNS.items():
            pauses = {route: list[float]() for route in ways}
            for number in range(runs):
                for route in sorted(ways, reverse=number % 2 == 1):
                    pauses[route].append(pause_of(ways[route], lab, mib)[0])
            present, released = (statistics.median(pauses[route]) for route in (PRESENT, RELEASED))
            detail = f"{present * 1000:.1f} ms against {released * 1000:.1f} ms, medians of {runs}"
            yield Result(f"freeze at {mib} MiB, beside the last release", present / released, 1.1, "x", detail)
