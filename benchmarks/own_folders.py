"""The freeze of a task with 50,000 files in its own /tmp, beside that of one with none."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, a_testbed
from benchmarks.ways import STOPWATCH, Move, by_sojourn, pause_of
from tests.cluster.lab import Lab

FILES, RUNS = 50_000, 7  # The ended tasks' files together must fit a testbed host's disk.
# It makes the files and becomes the stopwatch. A child may go on appending to one more, fifty times a second.
_SET_UP = """
import os, sys, time
for number in range(int(sys.argv[1])):
    os.makedirs(folder := f"/tmp/{number // 500}", exist_ok=True)
    with open(f"{folder}/{number}", "wb") as file:
        file.write(os.urandom(1000))
if sys.argv[2] == "writing" and not os.fork():
    with open("/tmp/log", "ab", buffering=0) as log:
        while not os.path.exists(f"{sys.argv[5]}.stop"):
            log.write(b"line\\n")
            time.sleep(0.02)
    os._exit(0)
os.execv(sys.argv[3], sys.argv[3:])
"""


def _move(files: int, activity: str, lab: Lab, command: list[str]) -> Move:
    return by_sojourn(lab, command, prefix=("python3", "-c", _SET_UP, str(files), activity))


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        lab.compile(STOPWATCH)
        pause_of(by_sojourn, lab, 16)  # CRIU's first run on a host probes the kernel
        for activity, what in (("idle", ""), ("writing", ", while it writes there")):
            pairs = [[pause_of(partial(_move, n, activity), lab, 16)[0] for n in (FILES, 0)] for _ in range(RUNS)]
            many, none = map(statistics.median, zip(*pairs, strict=True))
            detail = f"Medians of {RUNS}: {many * 1000:.0f} ms against {none * 1000:.0f} ms"
            yield Result(f"freeze with {FILES:,} files in /tmp{what}, beside none", many / none, 2.0, "x", detail)
