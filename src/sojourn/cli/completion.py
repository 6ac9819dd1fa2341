"""Answers a shell that asks how a command line could go on. It offers the pool's jobs and hosts too."""

import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

import click
from click.shell_completion import CompletionItem, shell_complete

from sojourn.client.connection import Client
from sojourn.errors import SojournError
from sojourn.messages import commands

_SECONDS = 1.0


def _jobs() -> Iterable[str]:
    tasks = Client().call(commands.ListTasks(), _SECONDS).tasks
    return (word for task in tasks if os.getuid() in (0, task.uid) for word in (task.job, task.name or ""))


def _hosts() -> Iterable[str]:
    return (host.host for host in Client().call(commands.ListHosts(), _SECONDS).hosts)


_SOURCES: dict[str, tuple[Callable[[], Iterable[str]], ...]] = {
    **dict.fromkeys(("job", "jobs", "task"), (_jobs,)),
    **dict.fromkeys(("host", "on"), (_hosts,)),
    "subject": (_jobs, _hosts),
}


class _Name(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        """A shell puts an offer on the line as it is, so a name that would need quotes is left out."""
        words = set[str]()
        with suppress(SojournError):
            words = {word for source in _SOURCES[param.name or ""] for word in source()}
        plain = (word for word in sorted(words) if re.fullmatch(r"\w[\w.-]*", word))
        return [CompletionItem(word) for word in plain if word.startswith(incomplete)]


class _Signal(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        names = sorted(number.name.removeprefix("SIG") for number in signal.Signals)
        return [CompletionItem(name) for name in names if name.startswith(incomplete.upper())]


def complete(command: click.Command, name: str, variable: str) -> int:
    commands: list[click.Command | None] = [command]
    if isinstance(command, click.Group):
        context = click.Context(command)
        commands += (command.get_command(context, one) for one in command.list_commands(context))
    for parameter in (parameter for one in commands if one for parameter in one.params):
        if parameter.name in _SOURCES and parameter.type is click.STRING:
            parameter.type = _Name()
        elif parameter.metavar == "SIG":
            parameter.type = _Signal()
    return shell_complete(command, {}, name, variable, os.environ[variable])
