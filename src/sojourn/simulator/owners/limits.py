"""Refuses pools and jobs that the simulation of owners does not model, or could not finish in reasonable time."""

from collections.abc import Sequence
from itertools import accumulate

from sojourn.errors import ErrorKind, SojournError
from sojourn.simulator.owners.baselines import Clairvoyant
from sojourn.simulator.owners.office import WEEK
from sojourn.simulator.owners.pool import Story
from sojourn.simulator.workload import Job, Machine

MAX_HOSTS, MAX_CORES, MAX_TASKS, MAX_TASKS_AT_ONCE, MAX_WEEKS = 200, 2000, 100_000, 500, 104


def check_hosts(machines: Sequence[Machine]) -> None:
    if len(machines) > MAX_HOSTS or sum(machine.cores for machine in machines) > MAX_CORES:
        problem = f"With --owners, at most {MAX_HOSTS} hosts with {MAX_CORES:,} cores in all can be simulated."
        raise SojournError(problem, ErrorKind.USAGE)


def check_jobs(jobs: Sequence[Job]) -> None:
    if not jobs:
        raise SojournError("So light a load has no job in it. Raise --load-factor.", ErrorKind.USAGE)
    weeks = max(job.submit_seconds + job.cpu_seconds for job in jobs) / WEEK
    if sum(job.tasks for job in jobs) > MAX_TASKS or weeks > MAX_WEEKS:
        problem = f"With --owners, at most {MAX_TASKS:,} tasks within {MAX_WEEKS} weeks can be simulated."
        raise SojournError(f"{problem} Change --load-factor, or take a part of a trace with --first.", ErrorKind.USAGE)


def check_backlog(story: Story) -> None:
    """Refuse an overloaded pool, because each of the policy's rounds looks at every job that has not ended."""
    pairs = zip(story.jobs, Clairvoyant(story).run(), strict=True)
    steps = [(job.submit_seconds + outcome.response_seconds, -1) for job, outcome in pairs]
    steps += ((job.submit_seconds, 1) for job in story.jobs)
    if (most := max(accumulate(step for _, step in sorted(steps)))) > MAX_TASKS_AT_ONCE:
        problem = f"Even a clairvoyant pool would have {most:,} tasks at once, and the limit is {MAX_TASKS_AT_ONCE}."
        raise SojournError(f"{problem} Lower --load-factor.", ErrorKind.USAGE)
