"""`sojourn simulate --owners`."""

from collections.abc import Sequence
from typing import NamedTuple

import click
from msgspec.structs import replace

from sojourn.cli.console import print_json, print_table
from sojourn.simulator.costs import Costs
from sojourn.simulator.owners import comparison, limits
from sojourn.simulator.workload import Job, Machine
from sojourn.text import format_duration, format_size

_HEADINGS = ("JOBS OF", "POLICY", "MEAN TIME TO FINISH", "95TH PERCENTILE", "WORK LOST", "MOVES", "UNFINISHED")


class Model(NamedTuple):
    """Holds the options that the report repeats."""

    trace: str | None
    seed: int
    load_factor: float
    task_bytes: int
    checkpoint_seconds: float
    costs: Costs


def report(
    model: Model, traced: Sequence[Job] | None, machines: Sequence[Machine], names: Sequence[str], *, as_json: bool
) -> None:
    """Simulate the trace's jobs, or else jobs that are drawn from the seed, and print how they fared."""
    limits.check_hosts(machines)
    jobs = traced or comparison.drawn_jobs(model.seed, machines, model.load_factor)
    limits.check_jobs(jobs)
    story = comparison.story_of(model.seed, comparison.from_trace(jobs) if traced else jobs, machines)
    story = replace(story, costs=model.costs, task_bytes=model.task_bytes, checkpoint_seconds=model.checkpoint_seconds)
    limits.check_backlog(story)
    scores = [score for name in names for score in comparison.scores(name, comparison.simulate(story, name))]
    scores.sort(key=lambda score: list(comparison.LENGTHS).index(score.length))
    if as_json:
        print_json({**model._asdict(), "jobs": len(story.jobs), "hosts": len(machines), "policies": scores})
        return
    count, span = len(story.jobs), format_duration(jobs[-1].submit_seconds - jobs[0].submit_seconds)
    summary = f"{count:,} job{'s' * (count > 1)} in {span} on {len(machines):,} host{'s' * (len(machines) > 1)}"
    move = f"A move of {format_size(model.task_bytes)} takes {model.costs.move_seconds(model.task_bytes):.2f} s."
    click.echo(f"{summary} with owners. {move} Work lost and moves are means for one job.\n")
    print_table(_HEADINGS, [_row(score) for score in scores])


def _row(score: comparison.LengthScore) -> tuple[str, ...]:
    over = "> " if score.unfinished else ""
    return (
        "over a day" if score.length == "week" else f"up to 1 {score.length}",
        score.policy,
        f"{over}{score.mean_response_seconds / 3600:,.2f} h",
        f"{over}{score.p95_response_seconds / 3600:,.2f} h",
        format_duration(score.mean_lost_seconds) if score.mean_lost_seconds else "none",
        f"{score.mean_moves:,.1f}",
        f"{score.unfinished:,} of {score.jobs:,}",
    )
