"""`sojourn map` and `sojourn packets`. The packet scheduler is imported only when one of them runs."""

import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sojourn.cli.options import parse_cores, parse_globs, parse_memory_limit
from sojourn.client import workdir
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.record import Record
from sojourn.model.selectors import check_job_name
from sojourn.text import parse_duration

if TYPE_CHECKING:
    from sojourn.packets.frames import Style
    from sojourn.packets.pool import WorkerPool

F = TypeVar("F", bound=Callable[..., Any])
_SETTINGS = {"allow_interspersed_args": False}


class _PoolOptions(Record, frozen=True):
    """The options that `map` and `packets` share, as `_pool_options` declares them."""

    command: tuple[str, ...]
    jobs: int | None
    retries: int
    timeout_seconds: float | None
    ledger: str | None
    retry_failed: bool
    tries: int
    cpus: float
    memory_bytes: int | None
    hosts: tuple[str, ...]
    name: str | None


def _time_limit(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError("it must be more than 0.")
    return seconds


def _pool_options(command: F) -> F:
    options = (
        click.option(
            "-j",
            "-P",
            "--jobs",
            metavar="N",
            type=click.IntRange(0, 1000),
            help="Use at most N workers; by default, or with 0, as many as fit.",
        ),
        click.option(
            "--retries", metavar="N", default=0, type=click.IntRange(0, 1000), help="Retry a failure up to N times."
        ),
        click.option(
            "--timeout", "timeout_seconds", metavar="DURATION", type=_time_limit, help="Limit each run, like 90s."
        ),
        click.option("--ledger", metavar="FILE", help="Record the work in FILE, and redo only what is unfinished."),
        click.option("--retry-failed", is_flag=True, help="Also redo what the ledger records as failed."),
        click.option(
            "--tries",
            metavar="N",
            default=3,
            type=click.IntRange(1, 1000),
            help="Give up on a packet after N workers have died running it; by default 3.",
        ),
        click.option(
            "--cpus", metavar="N", default="1", type=parse_cores, help="The cores that each worker keeps busy."
        ),
        click.option(
            "--memory",
            "memory_bytes",
            metavar="SIZE",
            type=parse_memory_limit,
            help="Reserve this much memory for each worker, and limit the worker to it.",
        ),
        click.option("--hosts", metavar="GLOB", multiple=True, help="Use only these hosts, like 'lab-*,big-1'."),
        click.option("--name", metavar="NAME", help="The workers' name in `sojourn ps`."),
        click.argument("command", nargs=-1, required=True),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command("map", context_settings=_SETTINGS)
@click.option("-0", "--null", "nul", is_flag=True, help="NULs separate the items, as from `find -print0`.")
@click.option("-a", "--arg-file", metavar="FILE", help="Read FILE instead of standard input.")
@click.option("-I", "--replace", "placeholder", metavar="TEXT", help="The placeholder for the line, instead of {}.")
@click.option("-k", "--keep-order", is_flag=True, help="Print the output in the order of the input.")
@click.option(
    "--progress/--no-progress", "--bar", "bar", default=None, help="Show progress; by default, on a terminal."
)
@click.option("--barrier", is_flag=True, help="Near the end, let idle workers run copies of slow commands.")
@_pool_options
def map_lines(
    nul: bool,
    arg_file: str | None,
    placeholder: str | None,
    keep_order: bool,
    bar: bool | None,
    barrier: bool,
    **given: Any,
) -> None:
    """Run a command on the pool for each line of standard input.

    The line takes the place of {}, or else is the last argument. {.} is the line without its extension, {/} without
    its folder, {/.} without both, {//} its folder, and {#} its number. A command may run twice if a host goes down, and
    its output is printed once. The status is 1 if any line failed.

    \b
        ls *.wav | sojourn map -- flac {} -o {.}.flac
        sojourn map -k --ledger sweep.ledger -- ./solve {} <cases >results
    """
    from sojourn.packets.items import CommandTemplate
    from sojourn.packets.shell_map import ShellMap

    options = _PoolOptions(**given)
    template = CommandTemplate(options.command, placeholder)
    file = _standard_input() if arg_file in (None, "-") else open(arg_file or "", "rb")  # noqa: SIM115
    bar = os.isatty(2) and not file.isatty() if bar is None else bar
    with _pool("map", "arguments", options) as pool:
        keyed = options.ledger is not None
        shell_map = ShellMap(pool, template, keyed=keyed, in_order=keep_order, barrier=barrier, bar=bar)
        succeeded = shell_map.run(file, nul=nul)
    raise click.exceptions.Exit(0 if succeeded else 1)


@click.command(context_settings=_SETTINGS)
@click.option("--main", metavar="COMMAND", help="Run this main program, and talk to it on its input and output.")
@_pool_options
def packets(main: str | None, **given: Any) -> None:
    """Run packets for a main program in any language.

    A packet is an independent piece of work. The main program submits packets in the line protocol below, on standard
    input and output. COMMAND runs on the pool once for each packet: it reads the packet, and prints the result.

    \b
        submit NAME TEXT    gives    result NAME TEXT, or failed NAME STATUS WHY
        receipt NAME        gives    want NAME, which `supply NAME TEXT` answers
        barrier             gives    barrier, after the results of all before it

    \b
        echo 'submit a hello' | sojourn packets -- tr a-z A-Z
    """
    import subprocess

    from sojourn.packets.line_protocol import LineServer

    options = _PoolOptions(**given)
    try:
        words = shlex.split(main or "")
    except ValueError as error:
        raise SojournError(f"--main cannot be split into words: {explain(error)}.", ErrorKind.USAGE) from None
    if main is not None and not words:
        raise SojournError("--main needs a command.", ErrorKind.USAGE)
    command = b"\0".join(map(os.fsencode, options.command))
    with _pool("packets", "input", options) as pool:
        if not words:
            requests = _standard_input()
            raise click.exceptions.Exit(0 if LineServer(pool.dispatcher, command, requests, 1).run() else 1)
        (stdin, replies), (requests_fd, stdout) = os.pipe(), os.pipe()
        program, succeeded = subprocess.Popen(words, stdin=stdin, stdout=stdout), True
        os.close(stdin)
        os.close(stdout)
        with suppress(BrokenPipeError):  # The main program has exited, and its own status says how.
            succeeded = LineServer(pool.dispatcher, command, open(requests_fd, "rb"), replies).run()  # noqa: SIM115
        os.close(replies)
    status = program.wait()
    raise click.exceptions.Exit(128 - status if status < 0 else status or int(not succeeded))


def _standard_input() -> io.BufferedReader:
    os.set_blocking(0, True)  # Otherwise a pause in the input would look like its end.
    return open(0, "rb", closefd=False)


@contextmanager
def _pool(subcommand: str, style: "Style", options: _PoolOptions) -> Iterator["WorkerPool"]:
    """Yield a pool of workers, and close it afterwards.

    A fatal signal takes effect only once the pool is closed, so that no worker that is still starting is left behind.
    """
    from sojourn.packets.commands import initial_environment
    from sojourn.packets.dispatcher import RetryPolicy
    from sojourn.packets.frames import Setup, encode
    from sojourn.packets.pool import PoolSettings, WorkerPool, WorkSpec
    from sojourn.packets.scaling_policy import MAX_WORKERS, WorkerLimits

    if options.name is not None:
        check_job_name(options.name)
    command, folder = options.command, os.fsdecode(workdir.folder())
    identity = encode([os.fsencode(word) for word in (subcommand, folder, *command)])
    title = f"`sojourn {subcommand} -- {shlex.join(command)[:200]}` in {folder}"
    setup = Setup(style, options.timeout_seconds)
    work = WorkSpec(identity, title, ("worker", "of", *command), setup, initial_environment())
    limits = WorkerLimits(options.jobs or MAX_WORKERS, options.cpus, options.memory_bytes, parse_globs(options.hosts))
    retry_policy = RetryPolicy(options.tries, options.retries, options.retry_failed)
    pool, received = WorkerPool(work, PoolSettings(options.ledger, options.name, limits, retry_policy)), []

    def interrupt(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        received.append(number)
        sys.exit(128 + number)

    fatal: tuple[int, ...] = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    caught = [number for number in fatal if signal.getsignal(number) != signal.SIG_IGN]
    try:
        for number in caught:
            signal.signal(number, interrupt)
        yield pool
    finally:
        pool.close()
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        for number in received:
            signal.raise_signal(number)
