"""The freeze of tasks of awkward shapes, each beside a baseline in the same run, and beside its prediction."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import Result, a_testbed
from benchmarks.programs import JAVA, PROGRAMS
from benchmarks.release import PRESENT, RELEASED, both_versions
from benchmarks.ways import STOPWATCH, Way, by_sojourn, by_tar, pause_of
from sojourn.config.paths import PODS_FOLDER
from tests.cluster.lab import Lab

RUNS = 5


class Subject(NamedTuple):
    mib: int
    kind: tuple[str, ...] = ()
    way: Way = by_sojourn
    program: str = "./stopwatch"


class Shape(NamedTuple):
    name: str
    subject: Subject
    beside: str
    baseline: Subject
    target: float


def _beside_criu(name: str, *kind: str) -> Shape:
    return Shape(name, Subject(16, kind), "CRIU's own dump and restore", Subject(16, kind, by_tar), 1.2)


SHAPES = (
    Shape("AddressSanitizer", Subject(16, program="./sanitized"), "a plain program", Subject(16), 2),
    Shape("1 TiB reserved", Subject(16, ("reserved", "1")), "a plain program", Subject(16), 2),
    Shape("1 GiB in a shared mapping", Subject(1024, ("shared",)), "private memory", Subject(1024), 2),
    Shape("1 GiB in /dev/shm", Subject(1024, ("named",)), "private memory", Subject(1024), 2),
    Shape("1 GiB unlinked from /dev/shm", Subject(1024, ("unlinked",)), "private memory", Subject(1024), 2),
    _beside_criu("2,000 threads", "threads", "2000"),
    _beside_criu("500 processes", "processes", "500"),
    _beside_criu("19,000 open files", "read", "19000"),
    _beside_criu("2,000 connections", "connections", "2000"),
    Shape("5,000 written files", Subject(16, ("written", "5000")), "read-only ones", Subject(16, ("read", "5000")), 2),
)


def _results(name: str, beside: str, target: float, rounds: list[tuple[float, float, float]]) -> Iterator[Result]:
    """Each round has the freeze, its prediction and the baseline's freeze."""
    ours, predicted, theirs = map(statistics.median, zip(*rounds, strict=True))
    yield Result(
        f"freeze with {name}, beside {beside}", ours / theirs, target, "x", f"{ours:.3f} s against {theirs:.3f} s"
    )
    error = statistics.median(max(seen / foreseen, foreseen / seen) for seen, foreseen, _ in rounds)
    yield Result("  the error of its prediction", error, 2, "x", f"{predicted:.3f} s")


def prepare(lab: Lab) -> None:
    for host in ("h1", "h2"):  # A testbed's disk is too small for two copies of an unlinked file.
        lab.sh(host, "mount", "-t", "tmpfs", "-o", "size=8G,mode=700", "pods", str(PODS_FOLDER))
    lab.compile(STOPWATCH)
    subprocess.run(["cc", "-O2", "-fsanitize=address", "-o", lab.shared / "sanitized", STOPWATCH], check=True)
    for way in (by_sojourn, by_tar):  # CRIU's first run on a host probes the kernel
        pause_of(way, lab, 16)


def measure(lab: Lab, shape: Shape, runs: int = RUNS) -> Iterator[Result]:
    rounds = []
    for _ in range(runs):
        (ours, move), (theirs, _) = (
            pause_of(one.way, lab, one.mib, *one.kind, program=one.program) for one in (shape.subject, shape.baseline)
        )
        assert move is not None
        rounds.append((ours, move["predicted_freeze_seconds"], theirs))
    return _results(shape.name, shape.beside, shape.target, rounds)


def jvm_move(lab: Lab, route: tuple[str, str]) -> dict[str, float]:
    (lab.shared / "Cache.java").write_text(JAVA)
    job = lab.sh(route[0], "sojourn", "run", "--detach", "--on", route[0], "--", *PROGRAMS["a JVM"]).stdout.strip()
    lab.await_output(job, "ready", via=route[0])
    time.sleep(3)
    move: dict[str, float] = lab.ask(route[0], "migrate", job, route[1])
    lab.sh(route[0], "sojourn", "cancel", "--now", job)
    return move


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        prepare(lab)
        for shape in SHAPES:
            yield from measure(lab, shape)
    with both_versions() as lab:
        moves = [(jvm_move(lab, PRESENT), jvm_move(lab, RELEASED)) for _ in range(RUNS)]
    rounds = [(new["freeze_seconds"], new["predicted_freeze_seconds"], old["freeze_seconds"]) for new, old in moves]
    yield from _results("a JVM that churns 1 GiB", "the last release", 0.5, rounds)
