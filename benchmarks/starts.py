"""The time of a start, and the memory that an idle task costs, beside Debian's Slurm on the same cores."""

import statistics
import time
from collections.abc import Iterable, Iterator

from benchmarks.beside_slurm import a_slurm, seconds_on_host
from benchmarks.harness import Result, a_testbed
from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn.text import KIB, MIB
from sojourn_testbed.base.installation import SLURM_FOLDER
from tests.cluster.lab import PYTHON, Lab, until

RUNS, IDLE_TASKS = 21, 50
PAUSE_SECONDS = 0.5  # This lets the last job end, and its host tidy up.
SETTLE_SECONDS = 10.0
_SBATCH = "sbatch -o /dev/null --wrap true"
# Each command, with Slurm's and the target for their ratio.
_PAIRS = (
    ("sojourn run true", "srun true", 2),
    ("sojourn run --detach true", _SBATCH, 4),
    ("sojourn submit -o /dev/null true", _SBATCH, 4),
    (f"{SLURM_FOLDER}/{_SBATCH}", _SBATCH, None),
    (f"{PYTHON} -c __import__('click');__import__('msgspec')", _SBATCH, None),
)


def _seconds(cluster: Lab, command: str) -> float:
    time.sleep(PAUSE_SECONDS)
    return seconds_on_host(cluster, *command.split())


def _times(lab: Lab, slurm: Lab) -> Iterator[Result]:
    for ours, theirs, target in _PAIRS:
        pairs = [(_seconds(lab, ours), _seconds(slurm, theirs)) for _ in range(RUNS)]
        own, other = map(statistics.median, zip(*pairs, strict=True))
        detail = f"Medians of {RUNS}: {own * 1000:.0f} ms against {other * 1000:.0f} ms"
        yield Result(f"`{ours}`, against `{theirs}`", own / other, target, "x", detail)


def _processes(group: Cgroup) -> list[int]:
    return [*group.processes(), *(pid for child in group.children() for pid in _processes(child))]


def _named(cluster: Lab, name: str) -> list[int]:
    return [pid for pid in _processes(cluster.cgroup("h1", "")) if read(f"/proc/{pid}/comm").startswith(name)]


def _proportional_bytes(pids: Iterable[int]) -> int:
    texts = (read(f"/proc/{pid}/smaps_rollup").partition("Pss:")[2] for pid in pids)
    return sum(int(text.split()[0]) * KIB for text in texts if text)


def _bytes_per_task(cluster: Lab, start: str) -> float:
    """Return what each idle task adds to all the processes of its host, apart from its own program."""

    def used() -> int:
        time.sleep(SETTLE_SECONDS)
        return _proportional_bytes(set(_processes(cluster.cgroup("h1", ""))) - set(_named(cluster, "sleep")))

    before = used()
    cluster.sh("h1", "sh", "-ec", f"for _ in $(seq {IDLE_TASKS}); do {start}; done", user="user1")
    until(lambda: len(_named(cluster, "sleep")) >= IDLE_TASKS, "the tasks to start", 180)
    return (used() - before) / IDLE_TASKS


def run() -> Iterator[Result]:
    with a_testbed(hosts=1, config="") as lab, a_slurm(1, IDLE_TASKS) as slurm:
        yield from _times(lab, slurm)
        ours = _bytes_per_task(lab, "sojourn run --detach sleep 3600")
        theirs = _bytes_per_task(slurm, "sbatch -o /dev/null --wrap 'exec sleep 3600'")
        assert not lab.complaints()
    detail = f"{ours / MIB:.1f} MiB against {theirs / MIB:.1f} MiB, with {IDLE_TASKS} tasks"
    yield Result("the memory (PSS) for an idle task, against Slurm's", ours / theirs, 2.5, "x", detail)
