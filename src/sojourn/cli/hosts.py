"""`sojourn drain`, `undrain`, `take`, `give-back` and `forget`."""

import time

import click

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.hosts import HostState
from sojourn.text import printable

_LOOK_SECONDS = 0.3
_OUTAGE_SECONDS = 10.0


@click.command()
@click.option("--no-wait", is_flag=True, help="Return at once.")
@click.argument("host")
def drain(host: str, no_wait: bool) -> None:
    """Empty a host, and keep it so until `undrain`. For root.

    Tasks move off alive, or are checkpointed and go on once there is room. One that can do neither stays and is
    named, and the command exits 3.

    \b
        sojourn drain lab-07
    """
    client = Client()
    click.echo(printable(client.call(commands.SetAvailability(host, "drain"), TASK_SECONDS)))
    if not no_wait:
        watch_drain(client, host)


def watch_drain(client: Client, host: str) -> None:
    seen: dict[str, str] = {}
    while True:
        try:
            state = client.insist(commands.Explain(host), say, _OUTAGE_SECONDS)
        except SojournError as error:
            raise SojournError(
                f"{error} {host} takes no task, and its own leave once that answers.", ErrorKind.UNKNOWN
            ) from None
        if state.state in (HostState.UP, HostState.OWNED, HostState.CLOSED) and seen:
            raise SojournError(f"{host} is no longer being drained.")
        here = {fate.task for fate in state.tasks}
        for task in sorted(seen.keys() - here):
            (now,) = client.insist(commands.Find(task), say, _OUTAGE_SECONDS)
            went = f"is {now.state}" if now.is_inactive else f"has moved to {now.host}"
            say(f"{task} {went}; {len(here)} left.")
            del seen[task]
        for fate in state.tasks:
            if fate.sentence and not fate.stranded and not seen.get(fate.task):
                say(f"{fate.task}: {fate.sentence}")
            seen[fate.task] = seen.get(fate.task) or fate.sentence
        if not state.tasks:
            click.echo(f"{host} is empty.")
            return
        if state.stalled:
            raise SojournError(f"{state.stalled} {host} still has {len(here)} tasks.", ErrorKind.UNKNOWN)
        if all(fate.stranded for fate in state.tasks):
            for fate in state.tasks:
                (now,) = client.insist(commands.Find(fate.task), say, _OUTAGE_SECONDS)
                say(" ".join([f"{fate.task} of {now.user}: {fate.sentence}", *(one.message for one in now.reasons)]))
            raise SojournError(
                f"{', '.join(sorted(here))} cannot leave {host}. Wait for it, or vacate it.", ErrorKind.REFUSED
            )
        time.sleep(_LOOK_SECONDS)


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
    """Have a host to yourself until `give-back`. For its owners.

    HOST is by default this one. Others' tasks move off it, or are suspended.

    \b
        sojourn take lab-07
    """
    click.echo(printable(Client().call(commands.SetAvailability(host, "take"), TASK_SECONDS)))


@click.command("give-back")
@click.argument("host", required=False)
def give_back(host: str | None) -> None:
    """Open a host to guests at once, by default this one. For its owners.

    \b
        sojourn give-back
    """
    click.echo(printable(Client().call(commands.SetAvailability(host, "give-back"), TASK_SECONDS)))


@click.command()
@click.argument("host")
def forget(host: str) -> None:
    """Declare that a host is gone. For root.

    Its keys are revoked. Its tasks with --restart go on elsewhere, and the others are lost. Be sure that it is off:
    if it is only cut off, its tasks run on until the balancer reaches it.

    \b
        sojourn forget lab-07
    """
    client, deadline = Client(), time.monotonic() + 2 * _OUTAGE_SECONDS
    while not (farewell := client.call(commands.Forget(host), TASK_SECONDS)).settled and time.monotonic() < deadline:
        pass
    click.echo(f"{printable(host)} is forgotten, and its keys are revoked.")
    for fate in farewell.tasks:
        click.echo(f"{fate.task} {fate.sentence}.")
    if not farewell.settled:
        raise SojournError(
            "Not every host has been heard on it yet. `sojourn status` names those awaited.", ErrorKind.UNKNOWN
        )
