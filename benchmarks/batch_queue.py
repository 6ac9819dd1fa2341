"""The batch queue beside Debian's Slurm on the same cores: short jobs, a long queue, and a second user's share."""

import os
import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.beside_slurm import a_slurm, seconds_on_host
from benchmarks.harness import Result, a_testbed
from sojourn_testbed.base.installation import SLURM_FOLDER
from tests.cluster.lab import Lab, until

EMPTY_JOBS, QUEUE_LENGTHS, CALLS = 1000, (10_000, 100_000), 11
HEAD_START_SECONDS, SHARE_AFTER_SECONDS, WINDOW_SECONDS = 30, 60, 10
CORES = len(os.sched_getaffinity(0))
# It notes the number of each unit of work that it has done. A number that does not rise shows work done again.
_WORKER = """
import itertools, os
index = os.environ.get("SOJOURN_ARRAY_INDEX") or os.environ["SLURM_ARRAY_TASK_ID"]
with open(f"work-{os.environ['USER']}-{index}", "a", buffering=1) as notes:
    for unit in itertools.count():
        sum(range(2_000_000))
        print(unit, file=notes)
"""


def empty_jobs() -> Iterator[Result]:
    sbatch = f"sbatch -J empty -a 1-{EMPTY_JOBS} -o /dev/null --wrap true"
    with a_slurm(1, CORES) as slurm:
        # `sbatch --wait` would add up to 32 s of its own.
        theirs = seconds_on_host(slurm, "sh", "-ec", f'{sbatch}; while [ "$(squeue -h)" ]; do sleep 0.25; done')
        completed = slurm.sh("h1", "sdiag").stdout.partition("Jobs completed:")[2].split()[0]
        assert int(completed) == EMPTY_JOBS
    submissions = {
        "`sojourn submit`": f"sojourn submit --name empty --array 1-{EMPTY_JOBS} --output /dev/null -- true",
        "Sojourn's `sbatch`": f"{SLURM_FOLDER}/{sbatch}",
    }
    for name, submission in submissions.items():
        with a_testbed(hosts=1, config="") as lab:
            ours = seconds_on_host(lab, "sh", "-ec", f"{submission}; sojourn wait empty")
            assert not lab.complaints()
        detail = f"{ours:.1f} s against Slurm's {theirs:.1f} s, on {CORES} cores"
        yield Result(f"an array of {EMPTY_JOBS:,} empty jobs from {name}, against Slurm", ours / theirs, 1, "x", detail)


def _queue_times(cluster: Lab, fill: str, submit: str, listing: str) -> tuple[float, float]:
    """Return the median times of a submission and of a listing, while every core is taken and the array waits."""
    cluster.sh("h1", "sh", "-c", fill, user="user1")
    until(lambda: len(list(cluster.shared.glob("began-*"))) >= CORES, "the first elements to start")
    listing_seconds = seconds_on_host(cluster, *listing.split(), calls=CALLS)
    return seconds_on_host(cluster, *submit.split(), calls=CALLS), listing_seconds


def long_queue() -> Iterator[Result]:
    ours, theirs = [], []
    for length in QUEUE_LENGTHS:
        with a_testbed(hosts=1, config="") as lab:
            fill = f"sojourn submit --array 1-{length} --output began-%a -- sleep 3600"
            ours.append(_queue_times(lab, fill, "sojourn submit -- true", "sojourn ps"))
        with a_slurm(1, CORES) as slurm:
            fill = f"sbatch -a 1-{length} -o began-%a --wrap 'sleep 3600'"
            theirs.append(_queue_times(slurm, fill, "sbatch --wrap true", "squeue"))
    for place, (command, slurms) in enumerate((("submit", "sbatch"), ("ps", "squeue"))):
        (short, long), (their_short, their_long) = ([1000 * times[place] for times in side] for side in (ours, theirs))
        what = f"`sojourn {command}` with {QUEUE_LENGTHS[1]:,} elements queued, against {QUEUE_LENGTHS[0]:,}"
        detail = (
            f"{long:.0f} ms against {short:.0f} ms; Slurm's {slurms} {their_long:.0f} ms against {their_short:.0f} ms"
        )
        yield Result(what, long / short, 2, "x", f"Medians of {CALLS}: {detail}")


def _units(cluster: Lab, user: str) -> dict[str, list[int]]:
    return {
        path.name: list(map(int, path.read_text().split("\n")[:-1])) for path in cluster.shared.glob(f"work-{user}-*")
    }


def _pace(cluster: Lab, seconds: float) -> tuple[float, float]:
    """Return the units of work that each user's jobs do in a second."""

    def done() -> list[int]:
        return [sum(map(len, _units(cluster, user).values())) for user in ("user1", "user2")]

    before = done()
    time.sleep(seconds)
    first, second = ((late - early) / seconds for early, late in zip(before, done(), strict=True))
    return first, second


def _share(cluster: Lab, cores: int, submit: str, cancel: str) -> tuple[float, float, float]:
    """Return the second user's share, the pace of work against that before, and the first user's lost CPU seconds."""
    (cluster.shared / "worker.py").write_text(_WORKER)
    cluster.sh("h1", "sh", "-c", submit, user="user1")
    until(lambda: len(_units(cluster, "user1")) == cores, "the first user to fill the pool")
    alone, _ = _pace(cluster, HEAD_START_SECONDS)
    submitted_at = time.monotonic()
    cluster.sh("h1", "sh", "-c", submit, user="user2")
    time.sleep(max(0.0, submitted_at + SHARE_AFTER_SECONDS - WINDOW_SECONDS - time.monotonic()))
    first, second = _pace(cluster, WINDOW_SECONDS)
    cluster.sh("h1", "sh", "-c", cancel, user="user2")

    # A job that was killed for good never goes on, which fails the benchmark.
    lengths = {name: len(units) for name, units in _units(cluster, "user1").items()}
    goes_on = lambda: all(len(_units(cluster, "user1")[name]) > length + 1 for name, length in lengths.items())  # noqa: E731
    until(goes_on, "each of the first user's jobs to go on", 180)
    repeated = sum(early + 1 - late for units in _units(cluster, "user1").values() for early, late in pairwise(units))
    return second / (first + second), (first + second) / alone, repeated * cores / alone


def second_user() -> Iterator[Result]:
    cores = max(2, min(CORES // 2 * 2, 8))  # With an even number, a fair share is a whole number of jobs.
    array = f"--array 1-{3 * cores} --output /dev/null"
    with a_testbed(hosts=cores, cpus=1, config="") as lab:
        share, pace, lost = _share(lab, cores, f"sojourn submit {array} -- python3 worker.py", "sojourn cancel --all")
        assert not lab.complaints()
    with a_slurm(cores, 1) as slurm:
        theirs, _, _ = _share(slurm, cores, f"sbatch {array} --wrap 'python3 worker.py'", "scancel --me")
    detail = f"{share:.1%} of the work on {cores} cores, where 50% is fair; under Slurm {theirs:.1%}"
    what = f"a second user's share after {SHARE_AFTER_SECONDS} s, off from fair by"
    yield Result(what, 100 * abs(share / 0.5 - 1), 10, "%", detail)
    yield Result("the first user's CPU time that was lost", lost, 0, " s", f"The pool works at {pace:.0%} of its pace")


def run() -> Iterator[Result]:
    yield from empty_jobs()
    yield from long_queue()
    yield from second_user()
