"""The demo's six programs, sized to this machine's speed. Each program's output depends on every step that it took."""

import resource
import shutil
from typing import NamedTuple

from sojourn_testbed.base import processes
from sojourn_testbed.base.layout import PATH

_TRIAL_SECONDS = 0.25

_NUMBERS = "seq 1000000000 $((1000000000 + SIZE))"
_PYTHON = """
import random, sys
dice, inside = random.Random(1), 0
for throw in range(1, int(sys.argv[1]) + 1):
    inside += dice.random() ** 2 + dice.random() ** 2 < 1
    if throw % 100_000 == 0:
        print(throw, 4 * inside / throw)
"""
_PERL = r"""
my ($state, %seen) = (1);
for my $step (1 .. $ARGV[0]) {
    $state = $state * 48271 % 2147483647;
    $seen{substr $state, -3}++;
    print "$step $state $seen{777}\n" unless $step % 100_000;
}
"""
_AWK = """BEGIN {
    for (start = 1; start <= size; start++) {
        for (n = 1000000 + start; n > 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2
        if (start % 1000 == 0) printf "%d %.0f\\n", start, steps
    }
}"""
_BASH = """
for ((step = 1, a = 0, b = 1; step <= $0; step++)); do
    ((c = (a + b) % 1000000007, a = b, b = c, step % 10000)) || echo "$step $a"
done
"""


class Program(NamedTuple):
    """Describes one of the demo's programs, and how much work it does."""

    name: str
    purpose: str
    command: tuple[str, ...]  # SIZE stands for the amount of work.
    size: int

    @property
    def arguments(self) -> list[str]:
        return [word.replace("SIZE", str(self.size)) for word in self.command]

    @property
    def output_file(self) -> str:
        return f"{self.name}.out"


# These initial sizes take only a moment on any machine.
_PROGRAMS = (
    Program("xz", "compresses numbers", ("sh", "-c", f"{_NUMBERS} | xz -2 -T1"), 200_000),
    Program("python", "estimates pi", ("python3", "-c", _PYTHON, "SIZE"), 200_000),
    Program("perl", "tallies random numbers", ("perl", "-e", _PERL, "SIZE"), 200_000),
    Program("gzip", "feeds sha256sum", ("sh", "-c", f"{_NUMBERS} | gzip -9 | sha256sum"), 100_000),
    Program("awk", "follows Collatz chains", ("awk", "-v", "size=SIZE", _AWK), 2_000),
    Program("bash", "adds Fibonacci numbers", ("bash", "-c", _BASH, "SIZE"), 10_000),
)


def missing_commands() -> list[str]:
    return [name for name in ("xz", "python3", "perl", "gzip", "awk", "bash") if not shutil.which(name, path=PATH)]


def calibrated(cpu_seconds: float) -> list[Program]:
    """Return the programs, each sized to need about `cpu_seconds` of CPU time."""
    return [_resized(program, cpu_seconds) for program in _PROGRAMS]


def _resized(program: Program, cpu_seconds: float) -> Program:
    while (taken := _cpu_seconds_of(program)) < _TRIAL_SECONDS:
        program = program._replace(size=int(program.size * 1.3 * _TRIAL_SECONDS / max(taken, 0.01)))
    return program._replace(size=int(program.size * cpu_seconds / taken))


def _cpu_seconds_of(program: Program) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    processes.check(program.arguments, f"time {program.name}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
