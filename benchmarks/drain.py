"""How long a drain of 50 idle tasks takes beside the last release, and how evenly it spreads them."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import Result, seconds_of
from benchmarks.sleepers import a_pool, fill

TASKS = 50


class Drain(NamedTuple):
    seconds: float
    spread: list[int]
    freeze_seconds: float


def measure(*, is_release: bool) -> Drain:
    with a_pool(3, is_release=is_release) as lab:
        for host in ("h2", "h3"):  # CRIU's first run on a host probes the kernel.
            lab.move(job := lab.start("sleep", "600"), host)
            lab.sh("h1", "sojourn", "cancel", "--now", job)
        fill(lab, TASKS)
        seconds = seconds_of(lab, "sojourn", "drain", "h1")
        spread = [len(lab.pods(host)) for host in ("h2", "h3")]
        freezes = [move["freeze_seconds"] for move in lab.ask("h1", "sojourn", "moves") if move["outcome"] == "moved"]
    assert sum(spread) == TASKS, spread
    return Drain(seconds, spread, statistics.median(freezes))


def run() -> Iterator[Result]:
    present, released = measure(is_release=False), measure(is_release=True)
    detail = f"{present.seconds:.1f} s against {released.seconds:.1f} s"
    yield Result(
        f"a drain of {TASKS} tasks, beside the last release", present.seconds / released.seconds, 0.2, "x", detail
    )
    detail = f"{present.spread} against {released.spread}"
    yield Result(
        "the difference between two equal hosts", max(present.spread) - min(present.spread), 2, " tasks", detail
    )
    detail = f"{released.freeze_seconds * 1000:.0f} ms with the last release, which moves one task at a time"
    yield Result("the median freeze", present.freeze_seconds * 1000, None, " ms", detail)
