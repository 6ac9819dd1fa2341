"""A testbed for the length of one measurement, and a result beside its target."""

import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.lab import BY_HAND, Lab

_WORK = "import sys\nx = 1\nfor _ in range(int(sys.argv[1])):\n    x = (x * 48271) % 2147483647\nprint(x)"


@dataclass(frozen=True)
class Result:
    what: str
    value: float
    most: float | None  # or it is only reported
    unit: str
    detail: str = ""
    at_least: bool = False  # then `most` is the least
    is_decided: bool = True  # False if the target lies within the measurement's uncertainty

    @property
    def met(self) -> bool:
        if self.most is None:
            return True
        return self.is_decided and (self.value >= self.most if self.at_least else self.value <= self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"       {self.what}: {self.value:.3f}{self.unit}. {self.detail}"
        figures = f"{self.value:.3f}{self.unit} (at {'least' if self.at_least else 'most'} {self.most:g}{self.unit})"
        verdict = "met   " if self.met else "MISSED" if self.is_decided else "UNSURE"
        return f"{verdict} {self.what}: {figures}. {self.detail}"


@contextmanager
def a_testbed(hosts: int = 3, cpus: float | None = None, config: str = BY_HAND, *, bare: bool = False) -> Iterator[Lab]:
    lab = Lab()
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield lab.open(Path(folder), hosts, cpus, config, bare)
    finally:
        lab.close()


def fixed_work(cpu_seconds: float) -> tuple[str, ...]:
    """A command that takes about so long. Its work is fixed, so that CPU time lost to moves shows."""
    command, trial = ("/usr/bin/python3", "-c", _WORK), 20_000_000
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    subprocess.run([*command, str(trial)], check=True, capture_output=True)
    return *command, str(int(trial * cpu_seconds / (resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before)))


def seconds_of(lab: Lab, *command: str, pause_seconds: float = 0.0) -> float:
    """Time a command on h1. The pause comes first, and lets the last command's clean-up end."""
    time.sleep(pause_seconds)
    began = time.monotonic()
    lab.sh("h1", *command)
    return time.monotonic() - began
