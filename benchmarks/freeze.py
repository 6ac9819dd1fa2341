"""The freeze as the task sees it, beside CRIU's own ways in the same run. It draws docs/freeze.svg."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import chart
from benchmarks.harness import Result, a_testbed
from benchmarks.ways import STOPWATCH, Move, Way, by_page_server, by_sojourn, by_tar, pause_of
from tests.cluster.churning import set_moves
from tests.cluster.lab import Lab

GIGABIT_BYTES_PER_SECOND = 1e9 / 8


class Case(NamedTuple):
    name: str
    mib: int
    runs: int
    baseline: Way
    target: float | None
    kind: tuple[str, ...] = ()
    tracker: str = "auto"
    rate: str = "off"


CASES = (
    Case("16 MiB", 16, 15, by_tar, 0.8),
    Case("16 MiB, beside the page server", 16, 3, by_page_server, None),
    Case("256 MiB", 256, 3, by_page_server, None),
    Case("1 GiB", 1024, 5, by_page_server, 0.05),
    Case("4 GiB", 4096, 3, by_page_server, 0.05),
    Case("1 GiB by hashes", 1024, 3, by_page_server, 0.2, tracker="hashes"),
    Case("1 GiB at 1 Gbit/s", 1024, 3, by_page_server, 0.03, rate="1gbit"),
    Case("1 GiB, all rewritten", 1024, 3, by_page_server, 1.0, ("all",)),
    Case("512 MiB in 32,768 ranges", 512, 3, by_page_server, None, ("scattered",)),
)


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1000:.0f} ms ({min(seconds) * 1000:.0f} to {max(seconds) * 1000:.0f})"


def _measure(lab: Lab, case: Case) -> tuple[list[float], list[float], list[Move]]:
    set_moves(lab, f'tracker = "{case.tracker}"', ["h1"])
    lab.throttle("h2", case.rate)
    ours, theirs, moves = [], [], []
    for _ in range(case.runs):
        seconds, move = pause_of(by_sojourn, lab, case.mib, *case.kind)
        ours.append(seconds)
        moves += [move | {"seen_seconds": seconds}] if move else []
        theirs.append(pause_of(case.baseline, lab, case.mib, *case.kind)[0])
    return ours, theirs, moves


def run() -> Iterator[Result]:
    every_move, lines = list[Move](), dict[str, list[tuple[float, float]]]()
    with a_testbed(hosts=2) as lab:
        lab.compile(STOPWATCH)
        for way in (by_sojourn, by_tar):  # CRIU's first run on a host probes the kernel
            pause_of(way, lab, 16)
        for case in CASES:
            ours, theirs, moves = _measure(lab, case)
            every_move += moves
            ratio, whole = statistics.median(ours) / statistics.median(theirs), [one["total_seconds"] for one in moves]
            detail = f"Sojourn {_spread(ours)}, by {moves[-1]['mode']} in {_spread(whole)}; baseline {_spread(theirs)}"
            yield Result(f"freeze at {case.name}", ratio, case.target, "x", detail)
            if case.rate != "off":
                wire_seconds = (case.mib << 20) / GIGABIT_BYTES_PER_SECOND
                yield Result("that move, beside the wire's time", statistics.median(whole) / wire_seconds, 1.3, "x")
            elif case.baseline is by_page_server and not case.kind and case.tracker == "auto":
                for name, seconds in (("Sojourn", ours), ("CRIU's page server", theirs)):
                    lines.setdefault(name, []).append((case.mib, statistics.median(seconds)))
    wrong = [one for one in every_move if not 0.5 <= one["predicted_freeze_seconds"] / one["seen_seconds"] <= 2]
    pairs = ", ".join(f"{one['predicted_freeze_seconds']:.2f} s for {one['seen_seconds']:.2f} s" for one in wrong)
    share = 100 * len(wrong) / len(every_move)
    yield Result("predictions off by more than 2x", share, 10, "%", f"{len(wrong)} of {len(every_move)}: {pairs}")
    (Path(__file__).parents[1] / "docs/freeze.svg").write_text(chart.freeze_against_size(lines))
