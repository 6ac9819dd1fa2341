"""One host with 1,000 idle tasks, beside the same host with 100: what each task costs, and how long commands take."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.beside_slurm import seconds_on_host
from benchmarks.harness import Result
from benchmarks.sleepers import a_pool, cores_used, fill
from sojourn.config.paths import PODS_FOLDER
from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn.text import KIB
from tests.cluster.lab import Lab

FEW, MANY, WATCH_SECONDS, RUNS = 100, 1000, 30, 9
_NOISE = 1.1


def _proportional_kib(group: Cgroup) -> int:
    texts = (read(f"/proc/{pid}/smaps_rollup").partition("Pss:")[2] for pid in group.processes())
    return sum(int(text.split()[0]) for text in texts if text) + sum(map(_proportional_kib, group.children()))


def _median_ms(lab: Lab, *command: str) -> float:
    times = []
    for _ in range(RUNS):
        time.sleep(0.5)
        times.append(seconds_on_host(lab, *command))
    return 1000 * statistics.median(times)


def measure(lab: Lab, count: int) -> dict[str, float]:
    fill(lab, count)
    return {
        "CPU time for each task, in µs a second": 1e6 * sum(cores_used(lab, WATCH_SECONDS).values()) / count,
        "memory (PSS) for each task, in MiB": _proportional_kib(lab.cgroup("h1", "")) / KIB / count,
        "`sojourn ps` for each task, in ms": _median_ms(lab, "sojourn", "ps") / count,
        "`sojourn run true`, in ms": _median_ms(lab, "sojourn", "run", "true"),
    }


def run() -> Iterator[Result]:
    with a_pool(1) as lab:
        # A testbed's disk is too small for so many tasks.
        lab.sh("h1", "mount", "-t", "tmpfs", "-o", "size=8G,mode=700", "pods", str(PODS_FOLDER))
        few, many = measure(lab, FEW), measure(lab, MANY)
        running = sum(row["state"] == "running" for row in lab.ask("h1", "sojourn", "ps"))
    yield Result("tasks that run on one host", running, MANY, "", at_least=True)
    for what, value in many.items():
        detail = f"{value:.4g} with {MANY:,} tasks, against {few[what]:.4g} with {FEW}"
        yield Result(what, value / few[what], _NOISE, "x", detail)
