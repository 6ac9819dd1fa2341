"""The `sojourn` command."""

import sys
from importlib import import_module

import click

from sojourn import __version__
from sojourn.cli.console import run_or_complete

_MODULES = {
    "run": ("run",),
    "listings": ("ps", "show", "hosts", "moves", "status"),
    "why": ("why",),
    "top": ("top",),
    "feed": ("feed",),
    "jobs": ("logs", "attach", "wait"),
    "control": ("signal", "suspend", "resume", "cancel", "vacate"),
    "checkpoints": ("checkpoint", "restore"),
    "hosts": ("drain", "undrain", "take", "give-back", "forget"),
    "token": ("token",),
    "packets": ("map", "packets"),
    "forward": ("forward",),
    "rsh": ("rsh",),
    "simulate": ("simulate",),
}
_HOMES = {command: module for module, commands in _MODULES.items() for command in commands}


class _Lazy(click.Group):
    """Loads only the command that is run. Those that prepare a host live with the migrator, and are entry points."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from importlib.metadata import entry_points

        return [*_HOMES, *sorted(entry_points(group="sojourn.commands").names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _HOMES:
            names = vars(import_module(f"sojourn.cli.{_HOMES[cmd_name]}")).values()
            return next(one for one in names if isinstance(one, click.Command) and one.name == cmd_name)
        from importlib.metadata import entry_points  # slow to load

        return next((point.load() for point in entry_points(group="sojourn.commands", name=cmd_name)), None)


@click.group(cls=_Lazy, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def sojourn() -> None:
    """Run programs on a pool of workstations, which moves them from busy hosts to idle ones.

    A JOB is an id, a unique prefix of one, or a name. To move a task by hand, use `migrate`.

    \b
        sojourn run --detach --name solve -- ./solver input.dat
        sojourn top
        sojourn logs --follow solve
    """


def main() -> None:
    run_or_complete(sojourn, speaks_for_job=sys.argv[1:2] in (["run"], ["rsh"], ["attach"], ["wait"]))
