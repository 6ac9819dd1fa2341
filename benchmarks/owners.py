"""Jobs of an hour, a day and a week among simulated owners, beside what other pools and a clairvoyant one would do."""

import random
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from benchmarks.harness import Result
from benchmarks.replay import RESAMPLES, Estimate
from sojourn.simulator.costs import Costs
from sojourn.simulator.owners import comparison
from sojourn.simulator.owners.office import HOUR, MINUTE
from sojourn.simulator.owners.pool import Outcome, Story
from sojourn.text import MIB

HELD_OUT = range(100, 110)  # Changes to the policy are tried on the seeds below 100.
OTHER_LOADS, OTHER_SEEDS = (0.5, 1.5), HELD_OUT[:4]
MOST_RATIO = 1.05
SOJOURNS, IDEALS = ("sojourn-run", "sojourn-submit"), ("even-share", "clairvoyant")
LENGTHS = {
    "all jobs": (0.0, float("inf")),
    **{f"jobs of one {name}": span for name, span in comparison.LENGTHS.items()},
}
GIGABIT_COSTS = replace(Costs(), source=replace(Costs().source, per_mib_seconds=8 * MIB / 1e9))
Runs = list[list[Outcome]]  # for each seed


def _stories(seeds: Iterable[int], load_factor: float = 1.0) -> list[Story]:
    return [comparison.story_of(seed, comparison.drawn_jobs(seed, load_factor=load_factor)) for seed in seeds]


def _simulate(stories: Sequence[Story], policy: str, label: str = "", **changes: object) -> Runs:
    runs = [comparison.simulate(replace(story, **changes), policy) for story in stories]
    cells = (
        f"{one.mean_response_seconds / HOUR:8.2f} h, {one.mean_lost_seconds:9.0f} s lost, {one.mean_moves:5.1f} moves, "
        f"{one.unfinished:3} of {one.jobs} left"
        for one in comparison.scores(policy, [outcome for run in runs for outcome in run])
    )
    print(f"  {policy + label:26}", *cells, sep=" | ", flush=True)
    return runs


def _ratio(ours: Runs, theirs: Runs, above: float, most: float) -> Estimate:
    """Return the ratio of the mean times to finish. Whole seeds are resampled, the same for both policies."""

    def total(run: list[Outcome]) -> float:
        return sum(one.response_seconds for one in run if above < one.cpu_seconds <= most)

    def ratio(pairs: list[tuple[float, float]]) -> float:
        return fmean(pair[0] for pair in pairs) / fmean(pair[1] for pair in pairs)

    pairs, draw = list(zip(map(total, ours), map(total, theirs), strict=True)), random.Random(0)
    ratios = sorted(ratio(draw.choices(pairs, k=len(pairs))) for _ in range(RESAMPLES))
    return Estimate(ratio(pairs), ratios[RESAMPLES // 40], ratios[-RESAMPLES // 40 - 1])


def _compared(runs: dict[str, Runs], where: str, most: float | None) -> Iterator[Result]:
    for policy in (policy for policy in SOJOURNS if policy in runs):
        for words, span in LENGTHS.items():
            even, best = (_ratio(runs[policy], runs[ideal], *span) for ideal in IDEALS)
            detail = f"{best}; beside an even share, {even}"
            yield Result(f"{policy}, {words}{where}, beside a clairvoyant pool", best.value, most, "x", detail)


def run() -> Iterator[Result]:
    stories = _stories(HELD_OUT)
    print(f"Mean time to finish for jobs of an hour, a day and a week, in {len(stories)} seeds:", flush=True)
    runs = {policy: _simulate(stories, policy) for policy in comparison.POLICIES}
    _simulate(stories, "checkpoint", " every 10 min", checkpoint_seconds=10 * MINUTE)
    yield from _compared(runs, "", MOST_RATIO)
    slow = {"sojourn-run": _simulate(stories, "sojourn-run", " at 1 Gbit/s", costs=GIGABIT_COSTS)}
    yield from _compared({ideal: runs[ideal] for ideal in IDEALS} | slow, " at 1 Gbit/s", None)
    for factor in OTHER_LOADS:
        print(f"With {factor:g} times the load, in {len(OTHER_SEEDS)} seeds:", flush=True)
        stories = _stories(OTHER_SEEDS, factor)
        # The batch queue takes too long to simulate in a pool that is often full.
        runs = {policy: _simulate(stories, policy) for policy in comparison.POLICIES if policy != "sojourn-submit"}
        yield from _compared(runs, f" at {factor:g} times the load", None)
