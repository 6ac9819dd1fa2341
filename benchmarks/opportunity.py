"""The model of Amir, Awerbuch, Barak, Borgstrom and Keren: six unlike hosts, scarce memory, and free moves."""

import random
from collections.abc import Iterator

from msgspec.structs import replace

from benchmarks.harness import Result
from benchmarks.replay import Replay
from sojourn.simulator.costs import FREE
from sojourn.simulator.pool import SimulationSettings
from sojourn.simulator.workload import Job, Machine
from sojourn.text import MIB

KINDS = ((3, 200, 64), (2, 133, 32), (1, 90, 24))  # hosts, MHz, MiB
SETTING = SimulationSettings(tuple(Machine(1, mhz, mib * MIB) for count, mhz, mib in KINDS for _ in range(count)), FREE)
ARRIVALS_SECONDS, GAP_SECONDS = 1000.0, 10.0
LEAST = 0.001  # of r and m
TUNING, HELD_OUT = range(100), range(1000, 1400)  # seeds


def scenario(seed: int) -> list[Job]:
    draw, jobs, now = random.Random(seed), [], 0.0
    while (now := now + draw.expovariate(1 / GAP_SECONDS)) < ARRIVALS_SECONDS:
        r, m, home = draw.uniform(LEAST, 1), draw.uniform(LEAST, 1), draw.randrange(len(SETTING.machines))
        seconds, parts = (20 / r, draw.randint(1, 20)) if draw.random() < 0.05 else (2 / r, 1)
        jobs.append(Job(now, seconds, home, parts, int(64 * MIB / m / 100)))
    return jobs


def with_memory_divided() -> Replay:
    """The other way to read the model: a job's memory is that of all its parts together."""
    runs = [[replace(job, memory_bytes=job.memory_bytes // job.tasks) for job in scenario(seed)] for seed in HELD_OUT]
    return Replay(runs, SETTING, ARRIVALS_SECONDS, ("round-robin", "sojourn"))


def run() -> Iterator[Result]:
    replay = Replay([scenario(seed) for seed in HELD_OUT], SETTING, block_seconds=ARRIVALS_SECONDS)
    print(replay.table(), flush=True)
    ratio = replay.estimate(lambda means: means["round-robin"] / means["sojourn"])
    published = replay.estimate(lambda means: means["opportunity-cost"] / means["sojourn"])
    detail = f"{ratio}; opportunity cost's over ours {published}"
    yield Result(
        "opportunity-cost model, round robin's slowdown over ours", ratio.value, 1.88, "x", detail, at_least=True
    )
    replay = with_memory_divided()
    ratio = replay.estimate(lambda means: means["round-robin"] / means["sojourn"])
    detail = f"{ratio}; {replay.means['round-robin']:.2f} over {replay.means['sojourn']:.2f}"
    yield Result(
        "the same, with a job's memory divided between its parts", ratio.value, 1.88, "x", detail, at_least=True
    )
