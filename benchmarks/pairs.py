"""Compares programs that take turns on one core, in as many pairs as it takes to decide a target."""

import secrets
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from math import comb, inf
from pathlib import Path

from benchmarks.harness import Result
from tests.cluster.lab import Lab, until

TURNS = Path(__file__).with_name("turns.c")
CONFIDENCE = 0.99  # The usual 95% would be too little, because the interval is looked at after each batch.


class Table:
    """Names copies of turns.c that take turns with each other."""

    def __init__(self, lab: Lab, work: str, seats: int) -> None:
        self._lab, self._work, self._seats, self._name = lab, work, seats, secrets.token_hex(4)
        self._window = 0.0, inf

    def command(self, seat: int) -> tuple[str, ...]:
        return "./turns", self._work, str(seat), str(self._seats), self._name

    def await_ready(self, seat: int) -> None:
        until((self._lab.shared / f"{self._name}.{seat}.ready").exists, "the program to begin")

    def measure(self, seconds: float) -> None:
        """Let the copies run for the time that counts, and then tell them to stop."""
        began = time.time_ns()
        time.sleep(seconds)
        self._window = began, time.time_ns()
        (self._lab.shared / f"{self._name}.stop").touch()

    def ratio(self, output: str, baseline_output: str) -> float:
        """Return the median ratio of two copies' times in the same lap."""
        ours, theirs = (
            dict(map(int, line.split()) for line in text.splitlines()) for text in (output, baseline_output)
        )
        laps = [lap for lap in ours.keys() & theirs.keys() if self._window[0] <= lap < self._window[1]]
        if not laps:
            raise RuntimeError("The machine is so busy that the two programs never both had their turn.")
        return statistics.median(ours[lap] / theirs[lap] for lap in laps)


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the sign test's confidence interval for the median, which assumes nothing about the distribution."""
    ordered, count, outside = sorted(values), len(values), 0
    while 2 * sum(comb(count, below) for below in range(outside + 1)) <= (1 - CONFIDENCE) * 2**count:
        outside += 1
    return (ordered[outside - 1], ordered[-outside]) if outside else (-inf, inf)


def decide(what: str, batch: Callable[[], Iterable[float]], most: float, most_pairs: int) -> Result:
    """Measure batches of ratios until their median is surely on one side of the target, or there are `most_pairs`."""
    ratios: list[float] = []
    while True:
        ratios += batch()
        low, high = median_interval(ratios)
        if high <= most or low > most or len(ratios) >= most_pairs:
            detail = f"{CONFIDENCE:.0%}: {low:.4f} to {high:.4f}, from {len(ratios)} pairs"
            return Result(what, statistics.median(ratios), most, "x", detail, is_decided=not low <= most < high)
