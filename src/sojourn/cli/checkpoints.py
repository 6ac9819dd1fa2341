"""`sojourn checkpoint` and `restore`."""

import os
from collections.abc import Callable
from typing import TypeVar

import click
from msgspec.structs import asdict

from sojourn.cli.console import json_option, print_json
from sojourn.cli.migrate import exit_code_of, print_outcome
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind
from sojourn.messages import commands
from sojourn.model.undo import ChangedFiles
from sojourn.rpc import envelope
from sojourn.text import printable

R = TypeVar("R")


def _run_operation(build: Callable[[commands.OperationToken], envelope.Call[R | None]]) -> R:
    """Begin a checkpoint or restore on the local migrator, and poll until the operation has a result."""
    client, token = Client(), int.from_bytes(os.urandom(7))
    reply = client.call(build(commands.OperationToken(token)), TASK_SECONDS)
    while reply is None:
        poll = build(commands.OperationToken(token, is_repeat=True))
        reply = client.call_retrying(poll, say, 10.0, (ErrorKind.UNANSWERED,))
    return reply


@click.command()
@click.option("--stop", is_flag=True, help="Also stop the job, to free its hosts until `restore`.")
@json_option
@click.argument("job")
def checkpoint(job: str, stop: bool, as_json: bool) -> None:
    """Save a job's state in a checkpoint. The job keeps running.

    \b
        sojourn checkpoint --stop solve
    """
    taken = _run_operation(lambda operation: commands.CheckpointJob(operation, job, stop))
    if as_json:
        print_json([{"task": task, **asdict(saved)} for task, saved in taken.items()])
    for task, saved in taken.items():
        if not as_json:
            click.echo(f"{task} has {'stopped at' if stop else 'its'} {saved.summary}.")
        if len(saved.hosts) < 2:
            say(f"sojourn: no other host took a copy, so the checkpoint of {task} would be lost with {saved.hosts[0]}.")


@click.command()
@click.option("--on", metavar="HOST", help="Restore on this host, instead of letting the balancer choose.")
@click.option("--checkpoint", "number", metavar="N", type=click.IntRange(1, 10**9), help="Use N, not the newest.")
@click.option("--truncate", is_flag=True, help="Undo what the job has done to files since the checkpoint.")
@click.option(
    "--changed-files",
    type=click.Choice([ChangedFiles.KEEP.value, ChangedFiles.UNDO.value], case_sensitive=False),
    help="Like --truncate, but keep or also undo the files that others have changed.",
)
@json_option
@click.argument("job")
def restore(
    job: str, on: str | None, number: int | None, truncate: bool, changed_files: str | None, as_json: bool
) -> None:
    """Continue a job from a checkpoint. The job must have stopped, ended, been lost or been held.

    \b
        sojourn restore solve --on lab-07
    """
    choice = ChangedFiles(changed_files) if changed_files else None
    moves = _run_operation(lambda operation: commands.RestoreJob(operation, job, on, number, truncate, choice))
    if as_json:
        print_json(moves)
    elif not moves:
        click.echo(f"{printable(job)} has no checkpoint, so it starts again from its beginning.")
    for move in moves:
        print_outcome(move, "sojourn", quiet=as_json)
    raise click.exceptions.Exit(max(map(exit_code_of, moves), default=0))
