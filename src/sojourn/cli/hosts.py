"""`sojourn drain`, `undrain`, `take`, `give-back` and `forget`."""

import time
from contextlib import suppress

import click

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.hosts import HostState
from sojourn.text import printable

_POLL_SECONDS = 0.3
_OUTAGE_SECONDS = 10.0


@click.command()
@click.option("--no-wait", is_flag=True, help="Do not wait for the host to be empty.")
@click.argument("host")
def drain(host: str, no_wait: bool) -> None:
    """Empty a host, and keep it empty until `undrain`. For root.

    Each task is moved, or is checkpointed and continues once there is room. If neither is possible, the task stays,
    and the command names it and exits 3. The command also names the tasks whose home the host is, for which it must
    stay on.

    \b
        sojourn drain lab-07
    """
    client = Client()
    click.echo(printable(client.call(commands.SetAvailability(host, "drain"), TASK_SECONDS)))
    try:
        if not no_wait:
            watch_drain(client, host)
    finally:
        with suppress(SojournError):  # The drain has begun even if the balancer does not answer.
            if dependants := client.call(commands.Explain(host), TASK_SECONDS).dependants:
                click.echo(printable(dependants.sentence(host)))


def watch_drain(client: Client, host: str) -> None:
    """Report each task as it leaves a draining host. Return once the host is empty, or raise if it cannot be."""
    seen: dict[str, str] = {}
    while True:
        try:
            state = client.call_retrying(commands.Explain(host), say, _OUTAGE_SECONDS)
        except SojournError as error:
            effect = f"{host} takes no task, and its tasks will leave once that daemon answers."
            raise SojournError(f"{error} {effect}", ErrorKind.UNKNOWN) from None
        if state.state in (HostState.UP, HostState.OWNED, HostState.CLOSED) and seen:
            raise SojournError(f"{host} is no longer being drained.")
        here = {plan.task for plan in state.tasks}
        for task in sorted(seen.keys() - here):
            (latest,) = client.call_retrying(commands.Find(task), say, _OUTAGE_SECONDS)
            change = f"is {latest.state}" if latest.is_inactive else f"has moved to {latest.host}"
            say(f"{task} {change}; {len(here)} left.")
            del seen[task]
        for plan in state.tasks:
            if plan.sentence and not plan.stranded and not seen.get(plan.task):
                say(f"{plan.task}: {plan.sentence}")
            seen[plan.task] = seen.get(plan.task) or plan.sentence
        if not state.tasks:
            click.echo(f"{host} is empty.")
            return
        if state.stalled:
            raise SojournError(f"{state.stalled} {host} still has {len(here)} tasks.", ErrorKind.UNKNOWN)
        if all(plan.stranded for plan in state.tasks):
            for plan in state.tasks:
                (latest,) = client.call_retrying(commands.Find(plan.task), say, _OUTAGE_SECONDS)
                sentences = [plan.sentence, *(reason.message for reason in latest.reasons)]
                say(f"{plan.task} of {latest.user}: {' '.join(sentences)}")
            problem = f"{', '.join(sorted(here))} cannot leave {host}."
            raise SojournError(f"{problem} Wait for the job to end, or vacate it.", ErrorKind.REFUSED)
        time.sleep(_POLL_SECONDS)


@click.command()
@click.argument("host")
def undrain(host: str) -> None:
    """Let a drained host take tasks again. For root.

    \b
        sojourn undrain lab-07
    """
    click.echo(printable(Client().call(commands.SetAvailability(host, "undrain"), TASK_SECONDS)))


@click.command()
@click.argument("host", required=False)
def take(host: str | None) -> None:
    """Reserve a host for yourself until `give-back`. For its owners.

    HOST defaults to this host. Other users' tasks move off it, or are suspended.

    \b
        sojourn take lab-07
    """
    click.echo(printable(Client().call(commands.SetAvailability(host, "take"), TASK_SECONDS)))


@click.command("give-back")
@click.argument("host", required=False)
def give_back(host: str | None) -> None:
    """Open a host to other users' tasks at once. For its owners.

    HOST defaults to this host.

    \b
        sojourn give-back
    """
    click.echo(printable(Client().call(commands.SetAvailability(host, "give-back"), TASK_SECONDS)))


@click.command()
@click.argument("host")
def forget(host: str) -> None:
    """Declare that a host is gone. For root.

    The host's keys are revoked. Its tasks with --restart continue elsewhere, and its other tasks are lost. Make sure
    that the host is off: if it is only disconnected, its tasks keep running until the balancer reaches it.

    \b
        sojourn forget lab-07
    """
    client, deadline = Client(), time.monotonic() + 2 * _OUTAGE_SECONDS
    while not (result := client.call(commands.Forget(host), TASK_SECONDS)).settled and time.monotonic() < deadline:
        pass
    click.echo(f"{printable(host)} is forgotten, and its keys are revoked.")
    for plan in result.tasks:
        click.echo(f"{plan.task} {plan.sentence}.")
    if not result.settled:
        raise SojournError("Not every host has confirmed this yet. `sojourn status` says which.", ErrorKind.UNKNOWN)
