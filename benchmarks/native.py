"""A task that never moves, beside the same program started by hand on the same host. They take turns on one core."""

import random
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, a_testbed
from benchmarks.pairs import TURNS, Table, decide
from tests.cluster.lab import Lab

BATCH_PAIRS, MOST_PAIRS, PAIR_SECONDS = 20, 400, 0.5
WORKS = {"compute": "arithmetic over 64 MiB", "calls": "system calls"}


def _batch(lab: Lab, work: str) -> Iterator[float]:
    """Start new processes for each pair, in a random order, because their speed depends on which pages they get."""
    for _ in range(BATCH_PAIRS):
        table, copies = Table(lab, work, 2), {}
        for seat, way in enumerate(random.sample([(), ("sojourn", "run", "--")], 2)):
            copies[bool(way)] = lab.begin("h1", *way, *table.command(seat), user="user1", text=True)
            table.await_ready(seat)
        table.measure(PAIR_SECONDS)
        yield table.ratio(copies[True].communicate()[0], copies[False].communicate()[0])


def run() -> Iterator[Result]:
    with a_testbed(hosts=1) as lab:
        lab.compile(TURNS)
        for work, words in WORKS.items():
            yield decide(f"{words}, against native", partial(_batch, lab, work), 1.01, MOST_PAIRS)
