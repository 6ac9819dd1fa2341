"""The packet scheduler beside Dask's `distributed` and GNU parallel; its efficiency, its barrier and its memory."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Result, a_testbed
from benchmarks.packets_main import PACKET_SECONDS
from sojourn.system import cgroups
from sojourn.text import MIB
from tests.cluster.lab import PYTHON, Lab

WORKERS = 2
RUNS, EMPTY_PACKETS, COMMANDS = 3, 3000, 3000
SLEEPERS = 24
SHARE, BARRIER_COUNTS = 0.5, (22, 25, 28, 31)


def _figures(lab: Lab, *arguments: object, python: str = PYTHON) -> Any:
    shutil.copyfile(Path(__file__).with_name("packets_main.py"), program := lab.shared / "packets_main.py")
    program.chmod(0o644)
    return json.loads(lab.sh("h1", python, program.name, *map(str, arguments), user="user1", timeout=900).stdout)


def _rates(values: list[float]) -> str:
    return f"{median(values):,.0f} a second ({min(values):,.0f} to {max(values):,.0f})"


def _empty(lab: Lab) -> Iterator[Result]:
    theirs, ours = [], []
    for _ in range(RUNS):
        theirs.append(_figures(lab, "dask", WORKERS, EMPTY_PACKETS, python="/usr/bin/python3"))
        ours.append(_figures(lab, "empty", WORKERS, EMPTY_PACKETS))
    for way in ("map", "submit"):
        rates = [run[way] for run in ours]
        detail = f"{_rates(rates)}; Dask's map {_rates(theirs)}"
        yield Result(
            f"empty packets by {way}, to Dask's", median(rates) / median(theirs), 2, "x", detail, at_least=True
        )


def _commands(lab: Lab) -> Result:
    def rate(*command: str) -> float:
        began = time.monotonic()
        lab.sh("h1", *command, f"-j{WORKERS}", "true", input="line\n" * COMMANDS, user="user1", timeout=900)
        return COMMANDS / (time.monotonic() - began)

    ours, theirs = zip(*((rate("sojourn", "map"), rate("parallel")) for _ in range(RUNS)), strict=True)
    detail = f"{_rates([*ours])}; GNU parallel {_rates([*theirs])}"
    return Result("runs of `true`, to GNU parallel's", median(ours) / median(theirs), 2, "x", detail, at_least=True)


def _efficiency(lab: Lab) -> Iterator[Result]:
    for workers, verb in ((WORKERS, "compute"), (SLEEPERS, "sleep")):
        found = _figures(lab, "efficiency", workers, 100, int(verb == "sleep"))
        what, detail = (
            f"efficiency of {workers} workers on packets that {verb} for 100 ms",
            "They took {:.1f} s to start",
        )
        yield Result(what, 100 * found["share"], 95, "%", detail.format(found["start_seconds"]), at_least=True)


def _memory(lab: Lab) -> Result:
    found = _figures(lab, "memory", WORKERS, 1_000_000)
    detail = f"{found['late'] / MIB:.1f} MiB against {found['early'] / MIB:.1f}; they took {found['seconds']:.0f} s"
    return Result("peak memory after a million packets, to 100,000", found["late"] / found["early"], 1.05, "x", detail)


def _barrier() -> Result:
    with a_testbed(cpus=SHARE) as lab:
        # The kernel's least quota is 1 ms, so a tenth of the share needs a longer period.
        load, period = lab.cgroup("h3", "load"), round(1000 / (SHARE / 10))
        if "cpu" in cgroups.mounts():
            load.write("cpu.cfs_quota_us", 1000, "cpu")
            load.write("cpu.cfs_period_us", period, "cpu")
        else:
            load.write("cpu.max", f"1000 {period}")
        found = _figures(lab, "barrier", *BARRIER_COUNTS)
    ideals = [count * PACKET_SECONDS / (2.1 * SHARE) for count in BARRIER_COUNTS]
    hurried, plain = (
        [one / ideal for one, ideal in zip(found[way], ideals, strict=True)] for way in ("hurried", "plain")
    )
    detail = f"At best {min(hurried):.2f}x; with no barrier {min(plain):.2f}x to {max(plain):.2f}x"
    detail += f"; the host was {found['slowness']:.1f} times slower"
    return Result("a barrier with one slow host, to the ideal, at worst", max(hurried), 1.2, "x", detail)


def run() -> Iterator[Result]:
    with a_testbed() as lab:
        yield from _empty(lab)
        yield _commands(lab)
        yield from _efficiency(lab)
        yield _memory(lab)
    yield _barrier()
