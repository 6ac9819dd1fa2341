"""What a start and a move take from each host's processor, beside the figures that the simulator charges for them."""

import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Result, a_testbed
from benchmarks.ways import STOPWATCH
from sojourn.simulator.costs import Costs
from sojourn.text import MIB
from tests.cluster.lab import Lab, until

SMALL_MIB, LARGE_MIB = 16, 272
STARTS, MOVES = 15, 8
SETTLE_SECONDS = 1.0  # so that tidying up is counted too
MOST_RATIO = 1.5  # of a measured figure to the simulator's, or its defaults are out of date
_DAEMONS = ("balancer", "migrator", "keepers")


def _counters(lab: Lab) -> dict[str, float]:
    """Commands are typed on h2, and the balancer is on h1. CRIU runs under a keeper, and ends a restore in the pod."""
    used = {host: sum(lab.cgroup(host, part).cpu_seconds() for part in _DAEMONS) for host in ("h1", "h2", "h3")}
    pods = {f"{host} pods": lab.cgroup(host, "load").cpu_seconds() for host in ("h2", "h3")}
    return {**used, **pods, "command": lab.cgroup("h2", "probe").cpu_seconds(), "seconds": time.monotonic()}


def _used(lab: Lab, action: Callable[[], object]) -> dict[str, float]:
    before = _counters(lab)
    action()
    time.sleep(SETTLE_SECONDS)
    return {part: total - before[part] for part, total in _counters(lab).items()}


def _beyond_idling(lab: Lab, action: Callable[[], object]) -> dict[str, float]:
    used, idle = _used(lab, action), _used(lab, lambda: time.sleep(SETTLE_SECONDS))
    return {part: used[part] - idle[part] * used["seconds"] / idle["seconds"] for part in used}


def _start(lab: Lab) -> dict[str, float]:
    """Measure the cost of running a task that does nothing, less what it takes to enter a testbed's host."""
    used = _beyond_idling(lab, partial(lab.sh, "h2", "sojourn", "run", "--on", "h3", "--", "true"))
    entering = _used(lab, partial(lab.sh, "h2", "true"))["command"]
    home = used["command"] - entering + used["h1"] + used["h2"]
    return {"submit": home, "start": used["h3"] + used["h3 pods"]}


def _move(lab: Lab, mib: int) -> dict[str, float]:
    name, moves = secrets.token_hex(4), []
    job = lab.start("./stopwatch", str(mib), name, on="h2")
    until((lab.shared / f"{name}.ready").exists, "the stopwatch")
    lab.sh("h1", "sojourn", "suspend", job)  # so that all that is used in its pod is used by the move
    used = _beyond_idling(lab, lambda: moves.extend(lab.move(job, "h3", via="h2")))
    lab.sh("h1", "sojourn", "cancel", job)
    return {
        "source": used["h1"] + used["h2"] + used["h2 pods"],
        "destination": used["h3"] + used["h3 pods"],
        "freeze": moves[0]["freeze_seconds"],
    }


def _compared(what: str, seconds: list[float], charged: float) -> Result:
    median = statistics.median(seconds)
    detail = f"{median:.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), and the simulator charges {charged:.3f} s"
    return Result(what, median / charged, MOST_RATIO, "x", detail)


def run() -> Iterator[Result]:
    costs = Costs()
    with a_testbed() as lab:
        lab.compile(STOPWATCH)
        _move(lab, SMALL_MIB)  # CRIU's first run on a host probes the kernel
        starts = [_start(lab) for _ in range(STARTS)]
        for part, charged in (("submit", costs.submit_seconds), ("start", costs.start_seconds)):
            yield _compared(part, [start[part] for start in starts], charged)
        for mib in (SMALL_MIB, LARGE_MIB):
            moves = [_move(lab, mib) for _ in range(MOVES)]
            for part, price in (("source", costs.source), ("destination", costs.destination), ("freeze", costs.freeze)):
                yield _compared(
                    f"{part}, moving {mib} MiB", [move[part] for move in moves], price.seconds_for(mib * MIB)
                )
