"""`sojourn forward`."""

import os
import select
import signal

import click

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, task_requests


@click.command()
@click.option("--local", metavar="PORT", type=click.IntRange(0, 65535), help="Another than the task's; 0 for any.")
@click.argument("job")
@click.argument("port", type=click.IntRange(1, 65535))
def forward(job: str, port: int, local: int | None) -> None:
    """Lead a local port to a job's first task, through its moves.

    It prints the local address, lets only you in, and stays until the task and its connections end or you interrupt it.

    \b
        sojourn forward --local 8888 notebook 8888
    """
    client = Client()
    task = client.call(commands.Find(job))[0]
    try:
        opened = client.call(commands.Forward(task.task, port, port if local is None else local), TASK_SECONDS)
    except SojournError as error:
        if local is not None or error.kind is not ErrorKind.FAILED:
            raise
        opened = client.call(commands.Forward(task.task, port, 0), TASK_SECONDS)  # that port is taken here
    relay = os.pidfd_open(opened.pid)
    click.echo(f"127.0.0.1:{opened.port}")
    while not client.insist(task_requests.WaitForTask(task.task), say).ended:
        pass
    say(f"{task.task} has ended. Connections that are still open may finish.")
    signal.pidfd_send_signal(relay, signal.SIGUSR1)
    select.select([relay], [], [])
