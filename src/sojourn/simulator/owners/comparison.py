"""Runs jobs among owners under a named policy, and summarises how jobs of each length fared."""

from collections.abc import Sequence
from itertools import islice
from math import inf
from statistics import fmean

from msgspec.structs import replace

from sojourn.model.record import Record
from sojourn.simulator.owners import balancer, baselines, limits, office
from sojourn.simulator.owners.pool import Outcome, OwnedPool, Story, Workstation
from sojourn.simulator.workload import Job, Machine

POLICIES: dict[str, type[OwnedPool]] = {
    "kill": baselines.Kill,
    "suspend": baselines.Suspend,
    "checkpoint": baselines.PeriodicCheckpoints,
    "sojourn-run": balancer.SojournRun,
    "sojourn-submit": balancer.SojournSubmit,
    "even-share": baselines.EvenShare,
    "clairvoyant": baselines.Clairvoyant,
}
MACHINES = (Machine(cores=4),) * 20
WEEKS = 8  # in which jobs are submitted
LENGTHS = {"hour": (0.0, office.HOUR), "day": (office.HOUR, office.DAY), "week": (office.DAY, inf)}
_EXTRA_SECONDS = 4 * office.WEEK  # how long a simulation goes on after the last job could have ended


class LengthScore(Record, frozen=True):
    """Summarises how the jobs of one length fared under one policy. The means are for one job."""

    policy: str
    length: str
    jobs: int
    unfinished: int  # If there are any, the times are lower bounds.
    mean_cpu_seconds: float
    mean_response_seconds: float
    p95_response_seconds: float
    mean_lost_seconds: float
    mean_moves: float


def drawn_jobs(seed: int, machines: Sequence[Machine] = MACHINES, load_factor: float = 1.0) -> list[Job]:
    """Return the seed's jobs in order. Drawing ends as soon as there are more than the limit allows."""
    jobs = office.jobs(seed, WEEKS, sum(machine.cores for machine in machines), len(machines), load_factor)
    return sorted(islice(jobs, limits.MAX_TASKS + 1), key=lambda job: job.submit_seconds)


def from_trace(jobs: Sequence[Job]) -> list[Job]:
    """Return a job for each task of a trace that begins at time 0, with the first on Monday morning."""
    shifted = ((job, job.submit_seconds + office.ARRIVAL_SECONDS) for job in jobs)
    return [replace(job, submit_seconds=seconds, tasks=1) for job, seconds in shifted for _ in range(job.tasks)]


def story_of(
    seed: int, jobs: Sequence[Job], machines: Sequence[Machine] = MACHINES, idle_seconds: float = office.IDLE_SECONDS
) -> Story:
    end_seconds = max(job.submit_seconds + job.cpu_seconds for job in jobs) + _EXTRA_SECONDS
    changes = (office.owner_changes(seed, host, end_seconds, idle_seconds) for host in range(len(machines)))
    return Story([Workstation(one.cores, own) for one, own in zip(machines, changes, strict=True)], jobs, end_seconds)


def simulate(story: Story, policy: str) -> list[Outcome]:
    return POLICIES[policy](story).run()


def scores(policy: str, outcomes: Sequence[Outcome]) -> list[LengthScore]:
    """Return a score for each length that some job has."""
    result = []
    for length, (above, most) in LENGTHS.items():
        if own := [outcome for outcome in outcomes if above < outcome.cpu_seconds <= most]:
            cpu, responses, finished, lost, moves = zip(*own, strict=True)
            slow = sorted(responses)[len(own) * 95 // 100]
            figures = (round(one, 3) for one in (fmean(cpu), fmean(responses), slow, fmean(lost), fmean(moves)))
            result.append(LengthScore(policy, length, len(own), len(own) - sum(finished), *figures))
    return result
