"""The CPU time that a host's daemons use for 150 idle tasks, beside the last release."""

from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.sleepers import DAEMONS, a_pool, cores_used, fill

TASKS, WATCH_SECONDS = 150, 60


def measure(*, is_release: bool) -> dict[str, float]:
    with a_pool(1, is_release=is_release) as lab:
        fill(lab, TASKS)
        return cores_used(lab, WATCH_SECONDS)


def run() -> Iterator[Result]:
    both = measure(is_release=False), measure(is_release=True)
    present, released = (sum(cores[daemon] for daemon in DAEMONS) for cores in both)
    parts = ", ".join(f"{part} {both[0][part]:.2%} against {both[1][part]:.2%}" for part in DAEMONS)
    detail = f"{present:.2%} of a core against {released:.2%}: {parts}"
    yield Result(
        f"the daemons' CPU with {TASKS} idle tasks, beside the last release", present / released, 0.25, "x", detail
    )
    yield Result("all keepers' CPU", 100 * both[0]["keepers"], None, "% of a core", f"Against {both[1]['keepers']:.2%}")
