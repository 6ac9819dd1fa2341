"""What a move costs a task beside its freeze, and what it costs others on the link."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import Result, a_testbed
from benchmarks.pairs import TURNS, Table, decide
from sojourn_migrator.memory import layout
from tests.cluster.lab import Lab, until

MIB, WINDOW_SECONDS, LATER_SECONDS, AFTER_SECONDS = 1024, 10, 60, 10
BATCH_PAIRS, MOST_PAIRS = 8, 96
_ECHO = """if True:
    import socket
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("", 7002))
    while True:
        server.sendto(*server.recvfrom(99))
"""
_PING = """if True:
    import socket, time
    echo = socket.socket(type=socket.SOCK_DGRAM)
    echo.connect(("h2", 7002))
    echo.settimeout(1)
    for _ in range(200):
        time.sleep(0.02)
        began = time.monotonic()
        echo.send(b"."), echo.recv(9)
        print(time.monotonic() - began)
"""


def _start(lab: Lab, name: str) -> str:
    job = lab.start("./strider", str(MIB), name)
    until((lab.shared / f"{name}.ready").exists, "it to begin")
    return job


def _times(lab: Lab, name: str, job: str) -> list[float]:
    (lab.shared / f"{name}.stop").touch()
    lab.sh("h1", "sojourn", "wait", job)
    return list(map(float, lab.logs_of(job).split()))


def _step(times: Sequence[float], start: float, seconds: float) -> float:
    return statistics.median(b - a for a, b in pairwise(times) if start <= a < start + seconds)


def _huge_mib(lab: Lab, host: str, job: str) -> int:
    (pod,) = [pod for pod in lab.pods(host) if pod.name.startswith(job)]
    return sum(layout.sizes(pid, "smaps_rollup")["AnonHugePages"] for pid in pod.processes()) >> 20


def _later_speeds(lab: Lab) -> Iterator[float]:
    """Compare each moved program with a twin whose memory is as old, as a virtual machine's gets faster with age."""
    table, pairs = Table(lab, "reads", 2 * BATCH_PAIRS), []
    for pair in range(BATCH_PAIRS):
        seat, twin_seat = 2 * pair + pair % 2, 2 * pair + 1 - pair % 2
        moved = lab.start(*table.command(seat))
        table.await_ready(seat)
        lab.move(moved, "h2")
        pairs.append((moved, lab.start(*table.command(twin_seat), on="h2")))
        table.await_ready(twin_seat)
    time.sleep(LATER_SECONDS)
    table.measure(WINDOW_SECONDS)
    for jobs in pairs:
        lab.sh("h1", "sojourn", "wait", *jobs)
        yield table.ratio(*map(lab.logs_of, jobs))


def _lost_work(lab: Lab) -> Iterator[Result]:
    moved = _start(lab, "moved")
    huge_mib = _huge_mib(lab, "h1", moved)
    (move,) = lab.move(moved, "h2")
    time.sleep(AFTER_SECONDS)
    yield Result("memory in huge pages after the move", _huge_mib(lab, "h2", moved), None, " MiB", f"{huge_mib} before")
    times = _times(lab, "moved", moved)
    frozen_at = move["started_at"] + sum(phase["seconds"] for phase in move["phases"] if not phase["frozen"])
    resumed_at = frozen_at + move["freeze_seconds"]
    alone = _step(times, resumed_at + AFTER_SECONDS / 2, AFTER_SECONDS / 2)
    for when, start, end in (
        ("before", move["started_at"], frozen_at),
        ("after", resumed_at, resumed_at + AFTER_SECONDS),
    ):
        lost = end - start - sum(start <= moment < end for moment in times) * alone
        yield Result(f"work lost {when} the freeze", lost, None, " s", f"In {end - start:.1f} s")
    longest = max(b - a for a, b in pairwise(times))
    yield Result(
        "its longest step", 1000 * longest, None, " ms", f"The freeze was {1000 * move['freeze_seconds']:.0f} ms"
    )


def _round_trips(lab: Lab) -> Iterator[Result]:
    def median_and_worst() -> tuple[float, float]:
        trips = sorted(map(float, lab.sh("h1", "python3", "-c", _PING).stdout.split()))
        return 1000 * statistics.median(trips), 1000 * trips[-2]

    lab.begin("h2", "python3", "-c", _ECHO)
    lab.throttle("h2", "1gbit")
    job, idle = _start(lab, "bulk"), median_and_worst()
    moving = lab.begin("h1", "migrate", job, "h2", "--json")
    until(lambda: lab.stored_bytes("h2", job), "pages to arrive")
    busy = median_and_worst()
    if json.loads(moving.communicate()[0])["outcome"] != "moved":
        raise RuntimeError("The task did not move.")
    detail = f"99 in 100 within {busy[1]:.1f} ms; on the idle link {idle[0]:.2f} ms. Its queue holds 50 ms"
    yield Result("a round trip beside pages at 1 Gbit/s", busy[0], None, " ms", detail)


def run() -> Iterator[Result]:
    with a_testbed(hosts=2) as lab:
        lab.compile(Path(__file__).with_name("strider.c"))
        lab.compile(TURNS)
        what = "a step a minute after the move, beside a twin that has not moved"
        yield decide(what, partial(_later_speeds, lab), 1.03, MOST_PAIRS)
        yield from _lost_work(lab)
        yield from _round_trips(lab)
