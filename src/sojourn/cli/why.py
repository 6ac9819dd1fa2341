"""`sojourn why`, which prints the balancer's explanation for a task or a host."""

import time

import click

from sojourn.cli.console import json_option, print_json, print_table
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.messages import commands
from sojourn.text import printable


@click.command()
@click.argument("subject", metavar="TASK-OR-HOST")
@json_option
def why(subject: str, as_json: bool) -> None:
    """Explain a task or a host. Show why a task waits, stays or has moved, or why a host is in its state.

    \b
        sojourn why solve
        sojourn why lab-07
    """
    answer = Client().call(commands.Explain(subject), TASK_SECONDS)
    if as_json:
        print_json(answer)
        return
    click.echo(f"{answer.subject} is {answer.state}.")
    for sentence in answer.sentences:
        click.echo(printable(sentence))
    if answer.due_at is not None:
        click.echo(time.strftime("The guarantee falls due at %Y-%m-%d %H:%M:%S.", time.localtime(answer.due_at)))
    if rows := answer.candidates:
        click.echo()
        cells = [(row.host, *(f"{term:.2f}" for term in (row.cost, *row.terms.values())), row.obstacle) for row in rows]
        print_table(("HOST", "COST", *map(str.upper, rows[0].terms), "WHY NOT"), cells)
    if answer.tasks:
        click.echo()
        print_table(("TASK", "PLAN"), [(plan.task, plan.sentence or "It may stay.") for plan in answer.tasks])
