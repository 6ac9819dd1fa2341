"""The `migrate` command."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from sojourn import __version__
from sojourn.cli.console import json_option, run_or_complete
from sojourn.cli.move_json import MoveJson
from sojourn.cli.targets import find_one_job
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError, UnhandledRequest
from sojourn.messages import task_requests
from sojourn.model.moves import MoveInfo, MoveMode, MoveOptions, MoveOutcome
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.selectors import single_task
from sojourn.protocol.signals import LOCK_HOLD
from sojourn.text import format_duration, format_size, parse_duration, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_DOUBT_SECONDS = 10.0  # How long the command waits for an uncertain outcome before it reports the uncertainty.
_BAR_AFTER_SECONDS = 0.7
_EXIT_CODES = {
    MoveOutcome.MOVED: 0,
    MoveOutcome.MOVABLE: 0,
    MoveOutcome.ROLLED_BACK: 1,
    MoveOutcome.REFUSED: 3,
    MoveOutcome.UNKNOWN: 5,
}


class _Command(click.Command):
    """Prints a move record for `--json` even if the command line is wrong."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        record = MoveJson(wanted="--json" in args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            record.print_failure(SojournError(error.format_message(), ErrorKind.USAGE))
            raise


@click.command(cls=_Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("task", metavar="TASK-OR-PID")
@click.argument("host", required=False)
@click.option("--check", is_flag=True, help="Only check whether the task could move.")
@click.option("--abort", is_flag=True, help="Abort the task's move, unless the task has been handed over.")
@click.option("--move-locks", is_flag=True, help="Accept that locks on shared files are released for an instant.")
@click.option(
    "--mode",
    type=click.Choice([mode.value for mode in MoveMode], case_sensitive=False),
    help="Pre-copy memory while the task runs, or stop it for all of the copying. By default, Sojourn chooses.",
)
@click.option(
    "--max-freeze", metavar="DURATION", help="Refuse or roll back a move that freezes for longer, like 200ms."
)
@click.option("--audit", is_flag=True, help="Compare every page before the handover. This lengthens the freeze.")
@json_option
@click.version_option(__version__)
def migrate(
    task: str,
    host: str | None,
    check: bool,
    abort: bool,
    move_locks: bool,
    mode: str | None,
    max_freeze: str | None,
    audit: bool,
    as_json: bool,
) -> None:
    """Move a running task to HOST, or to the best other host. A plain process of this host becomes a task by moving.

    A move that fails leaves the task running where it was, and interrupting this command does not stop the move.

    \b
        migrate k3f9 lab-07
        migrate solve --max-freeze 200ms
        migrate --check 48213
        migrate --abort solve
    """
    client, record = Client(), MoveJson(wanted=as_json, destination=host and printable(host))
    with record.printing_on_failure():
        if abort and (host or check or move_locks or mode or max_freeze or audit):
            raise SojournError("--abort takes no host, and no option but --json.", ErrorKind.USAGE)
        options = MoveOptions(MoveMode(mode) if mode else None, _parse_max_freeze(max_freeze), audit)
        subject = _identify(client, task, record)
        if abort:
            raise click.exceptions.Exit(_abort(client, subject, record, quiet=as_json))
        if isinstance(subject, int):
            request = task_requests.MigrateProcess(subject, host, check, move_locks, options)
            record.move = client.call(request, TASK_SECONDS)
        else:
            record.move = client.call(task_requests.Migrate(subject, host, check, move_locks, options), TASK_SECONDS)
        record.move = move = _follow(client, record.move)
        lock_reasons = _lock_reasons(client, move.task) if move_locks and move.outcome is MoveOutcome.MOVED else ()
        record.print(move := replace(move, reasons=move.reasons + lock_reasons))
    if move.outcome is MoveOutcome.MOVED and not as_json:
        for phase in move.phases:
            size, state = format_size(phase.bytes_sent) if phase.bytes_sent else "", "frozen" if phase.frozen else ""
            click.echo(f"  {printable(phase.name):<22}{format_duration(phase.seconds):>9}{size:>12}  {state}".rstrip())
    print_outcome(move, "migrate", quiet=as_json)
    raise click.exceptions.Exit(1 if lock_reasons else exit_code_of(move))


def _identify(client: Client, reference: str, record: MoveJson) -> str | int:
    """Return the task's id, or the PID of a process."""
    if not (reference.isascii() and reference.isdigit()):
        task = single_task(find_one_job(client, reference))
        record.task, record.source = task.task, task.host or None
        return task.task
    if len(reference) >= 10:
        raise SojournError(f"There is no process {reference[:40]} on this host.", ErrorKind.USAGE)
    record.pid = int(reference)
    return record.pid


def _abort(client: Client, subject: str | int, record: MoveJson, *, quiet: bool) -> int:
    """Abort a move and return the exit code. The move's own outcome shows whether the abort came in time."""
    request = task_requests.AbortProcessMove(subject) if isinstance(subject, int) else task_requests.Abort(subject)
    try:
        record.move = client.call(request, TASK_SECONDS)
    except UnhandledRequest:
        problem = "The migrator on this host is too old to abort a move."
        raise SojournError(f"{problem} Restart it, so that it runs the installed Sojourn.", ErrorKind.REFUSED) from None
    if record.move is None:
        name = f"Process {subject}" if isinstance(subject, int) else subject
        raise SojournError(f"{name} is not moving, so there is nothing to abort.", ErrorKind.REFUSED)
    record.print(move := _follow(client, record.move))
    if move.outcome in (MoveOutcome.MOVED, MoveOutcome.UNKNOWN):
        late = "It is too late to abort: the task has been handed over. " if move.outcome is MoveOutcome.MOVED else ""
        say(f"migrate: {late}{move.sentence}")
        return 1 if late else _EXIT_CODES[MoveOutcome.UNKNOWN]
    if not quiet:
        click.echo(printable(move.sentence))
    return 0


def _parse_max_freeze(text: str | None) -> float | None:
    try:
        if text is not None and (seconds := parse_duration(text)) <= 0:
            raise ValueError("it must be more than 0")
    except ValueError as error:
        raise SojournError(f"--max-freeze: {error}.", ErrorKind.USAGE) from None
    return None if text is None else seconds


def exit_code_of(move: MoveInfo) -> int:
    return 4 if any(reason.code == ReasonCode.UNREACHABLE for reason in move.reasons) else _EXIT_CODES[move.outcome]


def print_outcome(move: MoveInfo, command: str, *, quiet: bool) -> None:
    """Print a move's outcome and reasons. With `quiet`, nothing goes to standard output.

    After a successful move, the last line is the sentence that gives the freeze.
    """
    if exit_code_of(move):
        say(f"{command}: {replace(move, reasons=move.reasons[:1]).sentence}")
        for reason in move.reasons[1:]:
            say(f"  {reason.message}")
        return
    for reason in move.reasons:
        say(f"{command}: {reason.message}")
    if not quiet:
        click.echo(printable(replace(move, reasons=()).sentence))


def _follow(client: Client, move: MoveInfo) -> MoveInfo:
    """Poll a move until it is over or has long been in doubt, and return its record."""
    with _progress_bar(move) as show:
        request = task_requests.FollowMove(move.task, move.move, move.source)
        while True:
            try:
                progress = client.call_retrying(request, say, _DOUBT_SECONDS)
            except SojournError as error:
                message = f"{error} `sojourn ps` will show where it runs."
                return replace(move, reasons=(Reason(ReasonCode.IN_DOUBT, message),))
            if progress.over:
                return progress.info
            if progress.doubt_seconds > _DOUBT_SECONDS:
                message = f"It is kept frozen on {move.source} until {move.destination} answers."
                return replace(progress.info, reasons=(Reason(ReasonCode.IN_DOUBT, message),))
            show(progress)


def _lock_reasons(client: Client, task: str) -> tuple[Reason, ...]:
    """Wait for a moved task to retake its locks, and return the reasons if it has not."""
    request, deadline = task_requests.WaitForTask(task, at_once=True), time.monotonic() + _DOUBT_SECONDS
    while LOCK_HOLD in (info := client.call_retrying(request, say, _DOUBT_SECONDS)).holds and not info.reasons:
        if time.monotonic() > deadline:
            message = "It is kept frozen until it has its locks again; see `sojourn show`."
            return (Reason(ReasonCode.LOCK_PENDING, message),)
        time.sleep(0.05)
    return info.reasons


@contextmanager
def _progress_bar(move: MoveInfo) -> Iterator[Callable[[task_requests.MoveProgress], None]]:
    """Yield a function that shows a move's progress. The bar appears only on a terminal, and only for a long move."""
    began = time.monotonic()
    with ExitStack() as stack:
        bars: list[Progress] = []

        def show(progress: task_requests.MoveProgress) -> None:
            if not sys.stderr.isatty() or time.monotonic() - began < _BAR_AFTER_SECONDS:
                return
            from rich import progress as rich
            from rich.console import Console

            if not bars:
                sizes = rich.DownloadColumn(binary_units=True)
                columns = rich.TextColumn("{task.description}"), rich.BarColumn(), sizes
                bars.append(stack.enter_context(rich.Progress(*columns, console=Console(stderr=True), transient=True)))
                bars[0].add_task("")
            sent, label = progress.info.bytes_sent, f"{move.task} to {move.destination}: {progress.step}"
            total = max(sent, progress.bytes_expected)
            bars[0].update(bars[0].task_ids[0], description=label, completed=sent, total=total)

        yield show


def main() -> None:
    run_or_complete(migrate)
