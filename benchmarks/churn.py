"""What 10,000 short jobs leave behind in each daemon. `python -m benchmarks.churn JOBS` runs another number.

An ended job is kept for `jobs.keep_time`, here a minute. So each measurement waits until the last one has been dropped.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Result, a_testbed
from sojourn.text import KIB, MIB
from sojourn_testbed.base.layout import roles_of
from tests.cluster.lab import PYTHON, Lab, until

JOBS, HOSTS = 10_000, ("h1", "h2")
CONFIG = '[jobs]\nkeep_time = "1m"\n'
DRIVER = Path(__file__).with_name("churn_jobs.py")
# For each job. The record of one task takes more than 1,000 bytes, in memory or in the store.
MOST_MEMORY_BYTES, MOST_DISK_BYTES = 250, 100
_QUIET_SECONDS = 100  # a connection that nobody uses is closed within 90
_BLOCK_BYTES, _FEW_JOBS = 4096, 20


class Use(NamedTuple):
    memory_bytes: int
    descriptors: int
    disk_bytes: int


def _use(lab: Lab, host: str, role: str) -> Use:
    process = Path(f"/proc/{lab.daemon_pid(host, role)}")
    anonymous_kib = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
    folders = [f"/var/lib/sojourn/{role}"] + ["/var/lib/sojourn/left", "/run/sojourn"] * (role == "migrator")
    sizes = lab.sh(
        host, "find", *folders, "-type", "f", "-printf", r"%s\n", "-o", "-printf", r"0\n", expect=None
    ).stdout
    counts = []
    for _ in range(5):  # a sample or a report has files open for a moment
        counts.append(len(list((process / "fd").iterdir())))
        time.sleep(0.13)
    return Use(anonymous_kib * KIB, min(counts), sum(max(int(size), _BLOCK_BYTES) for size in sizes.split()))


def _run(lab: Lab, jobs: int) -> int:
    return int(lab.sh("h1", PYTHON, DRIVER.name, str(jobs), user="user1", timeout=None).stdout)


def _at_rest(lab: Lab) -> dict[str, Use]:
    time.sleep(_QUIET_SECONDS)
    until(lambda: not lab.ask("h1", "sojourn", "ps", "--all"), "the balancer to drop every job", 300)
    until(lambda: not any(map(lab.leftovers, HOSTS)), "the hosts to drop every job", 300)
    return {f"{role} on {host}": _use(lab, host, role) for host in HOSTS for role in roles_of(host)}


def _kept(lab: Lab) -> Result:
    before = sum(_use(lab, host, "migrator").disk_bytes for host in HOSTS)
    _run(lab, _FEW_JOBS)
    grown = sum(_use(lab, host, "migrator").disk_bytes for host in HOSTS) - before
    return Result(
        "disk that an ended job keeps on its host", grown / _FEW_JOBS / KIB, 128, " KiB", "Until it is dropped"
    )


def run(jobs: int = JOBS) -> Iterator[Result]:
    with a_testbed(len(HOSTS), config=CONFIG) as lab:
        (lab.shared / DRIVER.name).write_text(DRIVER.read_text())
        (lab.shared / DRIVER.name).chmod(0o644)
        yield _kept(lab)
        first, early = _FEW_JOBS + _run(lab, jobs // 5 - _FEW_JOBS), _at_rest(lab)
        more, late = _run(lab, jobs - first), _at_rest(lab)
        shares = " and ".join(f"{lab.log_of(host, 'migrator').count(' Started '):,} on {host}" for host in HOSTS)
        yield Result("jobs with the right output and status", first + more, jobs, "", shares, at_least=True)
        complaints = lab.complaints()
    for daemon, before in early.items():
        after = late[daemon]
        for what, old, new, most in (
            ("memory", before.memory_bytes, after.memory_bytes, MOST_MEMORY_BYTES),
            ("disk", before.disk_bytes, after.disk_bytes, MOST_DISK_BYTES),
        ):
            detail = f"{old / MIB:.2f} MiB after {first:,} jobs, and {new / MIB:.2f} MiB after {first + more:,}"
            yield Result(f"growth of the {daemon}, {what}", (new - old) / more, most, " B a job", detail)
        detail = f"{before.descriptors}, and then {after.descriptors}"
        yield Result(f"growth of the {daemon}, descriptors", after.descriptors - before.descriptors, 0, "", detail)
    assert not complaints


if __name__ == "__main__":
    for result in run(int(sys.argv[1])):
        print(result, flush=True)
