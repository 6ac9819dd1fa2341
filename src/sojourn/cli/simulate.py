"""`sojourn simulate`. The simulator is imported only when it runs, because `sojourn --help` imports this module."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from sojourn.cli.console import json_option, print_json, print_table
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.text import GIB, MIB, format_duration, format_size, parse_duration, parse_size, printable, suggestion

if TYPE_CHECKING:
    from sojourn.simulator.comparison import Score
    from sojourn.simulator.workload import Trace

_HEADINGS = ("POLICY", "MEAN SLOWDOWN", "MEDIAN", "95TH PERCENTILE", "MEAN RESPONSE", "MOVES")
_BATCH_HEADINGS = ("POLICY", "MEAN BOUNDED SLOWDOWN", *_HEADINGS[2:], "PAUSES", "UTILISATION")
_LOAD_FACTORS = (0.01, 100.0)


@click.command()
@click.argument("path", metavar="[TRACE]", required=False, type=click.Path(path_type=Path))
@click.option(
    "--hosts",
    metavar="N[,cores=N][,speed=X][,memory=SIZE]",
    multiple=True,
    help="Repeat this for each kind of host. By default, as many as the trace has, with one core and ample memory.",
)
@click.option(
    "--policy", "policies", metavar="NAME", multiple=True, help="Policies to run, like none,sojourn; can be repeated."
)
@click.option("--batch", is_flag=True, help="Queue each job until its cores are free, beside EASY backfilling.")
@click.option("--owners", is_flag=True, help="Run long jobs among owners who come and go. TRACE is then optional.")
@click.option("--seed", metavar="N", type=click.IntRange(0, 2**32), default=0, help="Draw other owners and jobs.")
@click.option(
    "--checkpoint-every",
    metavar="DURATION",
    default="3h",
    type=parse_duration,
    show_default=True,
    help="With --owners, how often the policy `checkpoint` saves a job.",
)
@click.option("--load-factor", metavar="X", type=float, default=1.0, help="Submit the jobs X times as fast.")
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
    type=parse_size,
    help="The memory of each task, where the trace does not give it. By default 16MiB, or 1GiB with --owners.",
)
@click.option(
    "--cost",
    "prices",
    metavar="NAME=DURATION",
    multiple=True,
    help="Replace a cost: submit, start, pause, source, destination or freeze, or the last three with -per-mib.",
)
@click.option("--free", is_flag=True, help="Make starts and moves cost nothing, except as --cost says.")
@click.option("--plot", metavar="FILE.svg", type=click.Path(dir_okay=False, path_type=Path), help="Also draw a chart.")
@json_option
def simulate(
    path: Path | None,
    hosts: tuple[str, ...],
    policies: tuple[str, ...],
    batch: bool,
    owners: bool,
    seed: int,
    checkpoint_every: float,
    load_factor: float,
    first: int | None,
    short: float,
    task_memory: int | None,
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
        sojourn simulate jobs.swf.gz --batch --hosts 8,cores=16
        sojourn simulate --owners --hosts 30,cores=8
    """
    from sojourn.cli import simulate_owners
    from sojourn.simulator import batch_comparison, comparison, options, traces
    from sojourn.simulator.owners import comparison as owned
    from sojourn.simulator.plot import draw
    from sojourn.simulator.pool import SimulationSettings

    _refuse_unused_options(owners=owners, has_trace=path is not None)
    names = _parse_policies(policies, list((owned if owners else batch_comparison if batch else comparison).POLICIES))
    if task_memory is None:
        task_memory = GIB if owners else 16 * MIB
    if not _LOAD_FACTORS[0] <= load_factor <= _LOAD_FACTORS[1]:
        raise SojournError("--load-factor takes a number from {:g} to {:g}.".format(*_LOAD_FACTORS), ErrorKind.USAGE)
    machines, costs = options.parse_hosts(hosts), options.parse_costs(prices, free=free)
    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        problem = f"--plot takes a name that ends in .svg, in a folder that exists, not {plot}."
        raise SojournError(problem, ErrorKind.USAGE)
    if owners:
        if checkpoint_every < 1:
            raise SojournError("--checkpoint-every takes 1s or more.", ErrorKind.USAGE)
        options.check_alike(machines, "--owners")
        traced = shown = None
        if path:
            _mention_skipped(trace := traces.read(path, first), path)
            traced, shown = batch_comparison.at_load(trace.jobs, load_factor), printable(str(path))
        chosen = simulate_owners.Model(shown, seed, load_factor, task_memory, checkpoint_every, costs)
        simulate_owners.report(chosen, traced, machines or owned.MACHINES, names, as_json=as_json)
        return
    if path is None:
        raise SojournError("Give a TRACE, or --owners to have jobs drawn at random.", ErrorKind.USAGE)
    trace = traces.read(path, first)
    settings = SimulationSettings(machines or options.hosts_for_trace(trace, path), costs, short, task_memory)
    if batch:
        options.check_batch_pool(trace, settings.machines)
    _mention_skipped(trace, path)
    submitted, scores = batch_comparison.at_load(trace.jobs, load_factor), list["Score"]()
    if batch:
        results = ((name, batch_comparison.POLICIES[name](submitted, settings)) for name in names)
        scores += (batch_comparison.score(submitted, settings, name, result) for name, result in results)
    else:
        scores += (comparison.score(submitted, settings, name) for name in names)
    jobs, count = len(trace.jobs), len(settings.machines)
    short_jobs = 0 if batch else sum(job.cpu_seconds < short for job in trace.jobs)
    span = format_duration(submitted[-1].submit_seconds)
    summary = f"{jobs:,} job{'s' * (jobs > 1)} in {span} on {count:,} host{'s' * (count > 1)}"
    summary += f", of which {short_jobs:,} under {short:g} s ran at home." if short_jobs else "."
    if as_json:
        facts = {"jobs": jobs, "short_jobs": short_jobs, "skipped_jobs": trace.skipped, "hosts": count}
        model = {
            "short_seconds": short,
            "task_bytes": task_memory,
            "costs": costs,
            "batch": batch,
            "load_factor": load_factor,
        }
        print_json({"trace": printable(str(path)), **facts, **model, "policies": scores})
    else:
        click.echo(f"{summary} A move of {format_size(task_memory)} takes {costs.move_seconds(task_memory):.2f} s.\n")
        print_table(_BATCH_HEADINGS if batch else _HEADINGS, [_row(score) for score in scores])
    if plot:
        plot.write_bytes(draw(path.name, summary, scores))


def _refuse_unused_options(*, owners: bool, has_trace: bool) -> None:
    unused = dict.fromkeys(("batch", "short", "plot"), "does not go with --owners") if owners else {}
    unused |= {} if owners else dict.fromkeys(("seed", "checkpoint_every"), "needs --owners")
    unused |= {} if has_trace else {"first": "needs a TRACE"}
    for name, problem in unused.items():
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise SojournError(f"--{name.replace('_', '-')} {problem}.", ErrorKind.USAGE)


def _mention_skipped(trace: "Trace", path: Path) -> None:
    if trace.skipped:
        say(f"Left out for lack of a submit time, a length or a processor: {trace.skipped:,} of the jobs in {path}.")


def _parse_policies(texts: tuple[str, ...], policies: list[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for text in texts for name in text.split(",")))
    for name in names:
        if name not in policies:
            advice = suggestion(name, policies) or f" Choose from {', '.join(policies)}."
            raise SojournError(f"There is no policy {name!r}.{advice}", ErrorKind.USAGE)
    return names or policies


def _row(score: "Score") -> tuple[str, ...]:
    from sojourn.simulator.batch_comparison import BatchScore

    more = (f"{score.pauses:,}", f"{score.utilisation:.1%}") if isinstance(score, BatchScore) else ()
    slowdowns = (f"{figure:,.3f}" for figure in (score.mean_slowdown, score.median_slowdown, score.p95_slowdown))
    return score.policy, *slowdowns, f"{score.mean_response_seconds:,.2f} s", f"{score.moves:,}", *more
