"""`sojourn simulate`. The simulator is imported only when it runs, because `sojourn --help` imports this module."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sojourn.cli.console import json_option, print_json, print_table
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.text import format_duration, format_size, parse_duration, parse_size, printable, suggestion

if TYPE_CHECKING:
    from sojourn.simulator.comparison import Score

_HEADINGS = ("POLICY", "MEAN SLOWDOWN", "MEDIAN", "95TH PERCENTILE", "MEAN RESPONSE", "MOVES")


@click.command()
@click.argument("path", metavar="TRACE", type=click.Path(path_type=Path))
@click.option(
    "--hosts",
    metavar="N[,cores=N][,speed=X][,memory=SIZE]",
    multiple=True,
    help="Repeat this for each kind of host. By default, as many as the trace has, with one core and ample memory.",
)
@click.option(
    "--policy", "policies", metavar="NAME", multiple=True, help="Policies to run, like none,sojourn; can be repeated."
)
@click.option("--first", metavar="N", type=click.IntRange(1), help="Read only the first N jobs.")
@click.option(
    "--short",
    metavar="DURATION",
    default="1s",
    type=parse_duration,
    show_default=True,
    help="Under every policy, a job that needs less CPU time runs where it was submitted, outside Sojourn.",
)
@click.option(
    "--task-memory",
    metavar="SIZE",
    default="16MiB",
    type=parse_size,
    show_default=True,
    help="The memory of each task, where the trace does not give it.",
)
@click.option(
    "--cost",
    "prices",
    metavar="NAME=DURATION",
    multiple=True,
    help="Replace a measured cost: submit, start, source, destination or freeze, or the last three with -per-mib.",
)
@click.option("--free", is_flag=True, help="Make starts and moves cost nothing, except as --cost says.")
@click.option("--plot", metavar="FILE.svg", type=click.Path(dir_okay=False, path_type=Path), help="Also draw a chart.")
@json_option
def simulate(
    path: Path,
    hosts: tuple[str, ...],
    policies: tuple[str, ...],
    first: int | None,
    short: float,
    task_memory: int,
    prices: tuple[str, ...],
    free: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a trace under the balancer's policy, and under others.

    TRACE is in the Standard Workload Format, or is CSV with a header like submit,cpu_seconds,host. It may be
    compressed. This needs neither root nor a daemon.

    \b
        sojourn simulate jobs.swf.gz
    """
    from sojourn.simulator import comparison, options, traces
    from sojourn.simulator.plot import draw
    from sojourn.simulator.pool import SimulationSettings

    names = _parse_policies(policies, list(comparison.POLICIES))
    machines, costs = options.parse_hosts(hosts), options.parse_costs(prices, free=free)
    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        problem = f"--plot takes a name that ends in .svg, in a folder that exists, not {plot}."
        raise SojournError(problem, ErrorKind.USAGE)
    trace = traces.read(path, first)
    settings = SimulationSettings(machines or options.hosts_for_trace(trace, path), costs, short, task_memory)
    if trace.skipped:
        say(f"Left out for lack of a submit time, a length or a processor: {trace.skipped:,} of the jobs in {path}.")
    scores = [comparison.score(trace.jobs, settings, name) for name in names]
    jobs, count = len(trace.jobs), len(settings.machines)
    short_jobs = sum(job.cpu_seconds < short for job in trace.jobs)
    span = format_duration(trace.jobs[-1].submit_seconds)
    summary = f"{jobs:,} job{'s' * (jobs > 1)} in {span} on {count:,} host{'s' * (count > 1)}"
    summary += f", of which {short_jobs:,} under {short:g} s ran at home." if short_jobs else "."
    if as_json:
        facts = {"jobs": jobs, "short_jobs": short_jobs, "skipped_jobs": trace.skipped, "hosts": count}
        model = {"short_seconds": short, "task_bytes": task_memory, "costs": costs}
        print_json({"trace": printable(str(path)), **facts, **model, "policies": scores})
    else:
        click.echo(f"{summary} A move of {format_size(task_memory)} takes {costs.move_seconds(task_memory):.2f} s.\n")
        print_table(_HEADINGS, [_row(score) for score in scores])
    if plot:
        plot.write_bytes(draw(path.name, summary, scores))


def _parse_policies(texts: tuple[str, ...], policies: list[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for text in texts for name in text.split(",")))
    for name in names:
        if name not in policies:
            advice = suggestion(name, policies) or f" Choose from {', '.join(policies)}."
            raise SojournError(f"There is no policy {name!r}.{advice}", ErrorKind.USAGE)
    return names or policies


def _row(score: "Score") -> tuple[str, ...]:
    slowdowns = (f"{figure:,.3f}" for figure in (score.mean_slowdown, score.median_slowdown, score.p95_slowdown))
    return score.policy, *slowdowns, f"{score.mean_response_seconds:,.2f} s", f"{score.moves:,}"
