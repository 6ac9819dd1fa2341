"""Pools of this version or of the last release, idle tasks for them, and the CPU time of their daemons."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import a_testbed
from tests.cluster.lab import Lab
from tests.cluster.release import build_release, found_cluster

DAEMONS = ("monitor", "migrator", "balancer")
SLEEP = ("sleep", "86400")
_AT_ONCE, _SETTLE_SECONDS = 10, 15.0


@contextmanager
def a_pool(hosts: int, *, is_release: bool = False) -> Iterator[Lab]:
    """Yield a pool with the default settings."""
    with a_testbed(hosts, config="", bare=is_release) as lab:
        if is_release:
            with tempfile.TemporaryDirectory() as scratch:
                build_release(Path(scratch), lab.shared / "release")
            found_cluster(lab, [f"h{number + 1}" for number in range(hosts)])
        yield lab
        assert not lab.complaints()


def fill(lab: Lab, count: int) -> None:
    """Start sleeping tasks on h1 until it has so many, and wait until that work is over."""
    while (missing := count - len(lab.pods("h1"))) > 0:
        lab.start(*SLEEP, user="user1", options=("-n", str(min(missing, _AT_ONCE))))
    time.sleep(_SETTLE_SECONDS)


def cores_used(lab: Lab, seconds: float) -> dict[str, float]:
    """Return the cores that each of h1's daemons, and all its keepers, use in the next seconds."""
    groups = {part: lab.cgroup("h1", part) for part in (*DAEMONS, "keepers")}
    before, began = {part: group.cpu_seconds() for part, group in groups.items()}, time.monotonic()
    time.sleep(seconds)
    return {part: (group.cpu_seconds() - before[part]) / (time.monotonic() - began) for part, group in groups.items()}
