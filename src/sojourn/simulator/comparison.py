"""Runs a trace under a named policy, and summarises the slowdowns of its jobs."""

from collections.abc import Sequence
from statistics import fmean

from sojourn.model.record import Record
from sojourn.simulator import baselines
from sojourn.simulator.balancer import BalancerWithoutMoves, SimulatedBalancer
from sojourn.simulator.pool import SimulatedPool, SimulationResult, SimulationSettings, Strategy
from sojourn.simulator.workload import Job

POLICIES: dict[str, type[Strategy]] = {
    "none": baselines.NoBalancing,
    "round-robin": baselines.RoundRobin,
    "least-loaded": baselines.LeastLoaded,
    "opportunity-placement": baselines.OpportunityPlacement,
    "sojourn-placement": BalancerWithoutMoves,
    "harchol-balter-downey": baselines.HarcholBalterDowney,
    "opportunity-cost": baselines.OpportunityCost,
    "sojourn": SimulatedBalancer,
}


class Score(Record, frozen=True):
    """Summarises how the jobs of a trace fared under one policy."""

    policy: str
    mean_slowdown: float
    median_slowdown: float
    p95_slowdown: float
    mean_response_seconds: float
    moves: int


def simulate(jobs: Sequence[Job], settings: SimulationSettings, policy: str) -> SimulationResult:
    return SimulatedPool(jobs, settings, POLICIES[policy]).run()


def score(jobs: Sequence[Job], settings: SimulationSettings, policy: str) -> Score:
    outcome = simulate(jobs, settings, policy)
    response_seconds = fmean(slowdown * job.cpu_seconds for slowdown, job in zip(outcome.slowdowns, jobs, strict=True))
    return summarise(policy, outcome.slowdowns, response_seconds, outcome.moves)


def summarise(policy: str, slowdowns: Sequence[float], response_seconds: float, moves: int) -> Score:
    """Return the score for the slowdowns of a trace's jobs."""
    ordered = sorted(slowdowns)
    figures = fmean(ordered), ordered[(len(ordered) - 1) // 2], ordered[len(ordered) * 95 // 100], response_seconds
    mean, median, p95, response = (round(figure, 4) for figure in figures)
    return Score(policy, mean, median, p95, response, moves)
