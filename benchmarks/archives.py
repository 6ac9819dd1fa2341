"""Two traces from the Parallel Workloads Archive. The first half of each is for tuning, the second for results."""

from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.replay import Means, Replay, public_trace
from sojourn.simulator.pool import SimulationSettings
from sojourn.simulator.workload import Machine

TRACES = ("NASA-iPSC-1993-3.1-cln.swf.gz", "hpc2n.swf")
BLOCK_SECONDS = 86400


def _over_the_best(means: Means) -> float:
    return means["sojourn"] / min(mean for policy, mean in means.items() if policy != "sojourn")


def run() -> Iterator[Result]:
    for name in TRACES:
        if trace := public_trace(name):
            replay = Replay(
                [trace.jobs[len(trace.jobs) // 2 :]], SimulationSettings((Machine(),) * trace.hosts), BLOCK_SECONDS
            )
            print(replay.table(), flush=True)
            ratio = replay.estimate(_over_the_best)
            yield Result(f"{name}, slowdown over the best other policy's", ratio.value, 1, "x", str(ratio))
