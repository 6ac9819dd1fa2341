"""Two working days in small, with an hour in two seconds. The same story runs on the testbed and in the simulator."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Result, a_testbed
from sojourn.simulator.owners import comparison
from sojourn.simulator.owners.office import Change, HostUse
from sojourn.simulator.owners.pool import Story, Workstation
from sojourn.simulator.workload import Job
from sojourn.text import MIB
from tests.cluster.lab import Lab

SHARE, IDLE_SECONDS, LEAD_SECONDS, MOST_PERCENT = 0.3, 2, 3.0, 15
CONFIG = f'[hosts."*"]\nyield_to_owner = true\nidle_time = "{IDLE_SECONDS}s"\n'
OPEN, OWNED, ASLEEP = HostUse.OPEN, HostUse.OWNED, HostUse.ASLEEP
# All owners are present from 18 to 22 s, and h1 sleeps through the night. Each job finds just one free host.
DAYS = {
    "h1": ((8, OWNED), (24, OPEN), (28, OWNED), (34, ASLEEP), (56, OWNED), (72, OPEN)),
    "h2": ((0, OWNED), (4, OPEN), (18, OWNED), (22, OPEN), (54, OWNED), (68, OPEN)),
    "h3": ((0, OWNED), (11, OPEN), (16, OWNED), (30, OPEN), (57, OWNED), (62, OPEN)),
}
JOBS = (Job(2, 35, home=1), Job(6, 20, home=2), Job(64, 10, home=2))
STORY = Story(
    [Workstation(1, [Change(*change) for change in changes]) for changes in DAYS.values()],
    JOBS,
    end_seconds=600,
    task_bytes=16 * MIB,
)
# A pinned task is suspended for an owner, which is all that the policy `suspend` does.
WAYS = {"sojourn-run": ("run", "--detach"), "sojourn-submit": ("submit",), "suspend": ("run", "--detach", "--pin")}
_OWNER = """if True:
    import json, os, pty, sys, time
    ours, theirs = pty.openpty()
    for began, ended in json.loads(sys.argv[1]):
        time.sleep(max(0, began - time.time()))
        while time.time() < ended:
            os.write(ours, b"\\n"), os.read(theirs, 1), os.read(ours, 99)
            time.sleep(0.1)
    time.sleep(600)
"""
# The job adds up its own CPU time, whose counter a move resets. It prints when it began and when it ended.
_JOB = """if True:
    import sys, time
    print(time.time(), flush=True)
    left, counter = float(sys.argv[1]), 0.0
    while left > 0:
        sum(range(20000))
        earlier, counter = counter, time.process_time()
        left -= max(0.0, counter - earlier)
    print(time.time())
"""


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.time()))


def _own(lab: Lab, host: str, zero: float) -> None:
    """Have the host's owner type in a terminal during each stay. A sleep is a drain, as it is to the balancer."""
    spans = list(zip(DAYS[host], DAYS[host][1:], strict=False))
    stays = [
        (zero + at, zero + end - IDLE_SECONDS * (then is OPEN)) for (at, use), (end, then) in spans if use is OWNED
    ]
    lab.begin(host, "python3", "-c", _OWNER, json.dumps(stays))
    for (at, use), (end, _) in spans:
        for moment, command in ((at, "drain"), (end + 1, "undrain")) if use is ASLEEP else ():
            _sleep_until(zero + moment)
            lab.sh("h1", "sojourn", command, host, expect=None)


def _submit(lab: Lab, way: tuple[str, ...], job: Job, zero: float) -> tuple[float, int]:
    """Return the job's time to finish, by its own clock, and its moves."""
    _sleep_until(submitted_at := zero + job.submit_seconds)
    command = ("sojourn", *way, "--", "python3", "-c", _JOB, str(job.cpu_seconds * SHARE))
    name = lab.sh("h1", *command, user=f"user{job.home}").stdout.strip()
    lab.sh("h1", "sojourn", "wait", name, timeout=STORY.end_seconds)
    _began_at, ended_at = map(float, lab.logs_of(name).split())  # A job that began again would have printed more.
    return ended_at - submitted_at, lab.show(name)["moves"]


def run() -> Iterator[Result]:
    for policy, way in WAYS.items():
        with ThreadPoolExecutor(len(DAYS) + len(JOBS)) as threads, a_testbed(len(DAYS), SHARE, CONFIG) as lab:
            zero = time.time() + LEAD_SECONDS
            owners = [threads.submit(_own, lab, host, zero) for host in DAYS]
            jobs = [threads.submit(_submit, lab, way, job, zero) for job in JOBS]
            real = [job.result() for job in jobs]
            for owner in owners:
                owner.result()
        for (seconds, moves), outcome in zip(real, comparison.simulate(STORY, policy), strict=True):
            what = f"{policy}, a job of {outcome.cpu_seconds:g} s, the simulator's error"
            detail = f"{seconds:.1f} s with {moves} moves, and simulated {outcome.response_seconds:.1f} s"
            error = 100 * abs(outcome.response_seconds / seconds - 1)
            yield Result(what, error, MOST_PERCENT, "%", f"{detail} with {outcome.moves}")
