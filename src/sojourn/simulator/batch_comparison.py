"""Runs a trace as a batch queue under a named policy, and summarises how its jobs fared."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict, replace

from sojourn.simulator import easy
from sojourn.simulator.batch_pool import BatchPool
from sojourn.simulator.comparison import Score, summarise
from sojourn.simulator.pool import SimulationSettings
from sojourn.simulator.workload import Job

BOUND_SECONDS = 10.0  # in a bounded slowdown, a shorter job counts as this long


class BatchResult(NamedTuple):
    """Holds what one simulation of a batch queue measured."""

    end_times: list[float]
    core_seconds_by_last_submission: float
    moves: int = 0
    pauses: int = 0


class BatchScore(Score, frozen=True):
    """Adds a batch queue's pauses and utilisation to a score. Its slowdowns are bounded slowdowns."""

    pauses: int
    utilisation: float  # from the first submission to the last
    overall_utilisation: float  # from the first submission to the end of the last job


def _easy(jobs: Sequence[Job], settings: SimulationSettings) -> BatchResult:
    starts = easy.start_times(jobs, cores_of(settings), settings.costs)
    pairs = [(job, start + settings.costs.start_seconds) for job, start in zip(jobs, starts, strict=True)]
    done = sum(job.tasks * min(job.cpu_seconds, max(0.0, jobs[-1].submit_seconds - began)) for job, began in pairs)
    return BatchResult([began + job.cpu_seconds for job, began in pairs], done)


def _sojourn(jobs: Sequence[Job], settings: SimulationSettings) -> BatchResult:
    pool = BatchPool(jobs, settings)
    pool.run()
    return BatchResult(pool.end_times, pool.core_seconds_by_last_submission, pool.moves, pool.pauses)


POLICIES: dict[str, Callable[[Sequence[Job], SimulationSettings], BatchResult]] = {"easy": _easy, "sojourn": _sojourn}


def cores_of(settings: SimulationSettings) -> int:
    return sum(machine.cores for machine in settings.machines)


def at_load(jobs: Sequence[Job], factor: float) -> list[Job]:
    """Return the jobs, submitted `factor` times as fast, and the first at time 0."""
    return [replace(job, submit_seconds=(job.submit_seconds - jobs[0].submit_seconds) / factor) for job in jobs]


def bounded_slowdowns(jobs: Sequence[Job], result: BatchResult) -> list[float]:
    pairs = zip(jobs, result.end_times, strict=True)
    return [max(1.0, (end - job.submit_seconds) / max(job.cpu_seconds, BOUND_SECONDS)) for job, end in pairs]


def score(jobs: Sequence[Job], settings: SimulationSettings, policy: str, result: BatchResult) -> BatchScore:
    cores, first = cores_of(settings), jobs[0].submit_seconds
    response_seconds = fmean(end - job.submit_seconds for job, end in zip(jobs, result.end_times, strict=True))
    overall = sum(job.tasks * job.cpu_seconds for job in jobs) / (cores * (max(result.end_times) - first))
    span_seconds = jobs[-1].submit_seconds - first
    utilisation = result.core_seconds_by_last_submission / (cores * span_seconds) if span_seconds else overall
    common = summarise(policy, bounded_slowdowns(jobs, result), response_seconds, result.moves)
    return BatchScore(
        **asdict(common), pauses=result.pauses, utilisation=round(utilisation, 6), overall_utilisation=round(overall, 6)
    )
