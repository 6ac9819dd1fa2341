"""What the commands share on a terminal: shell completion, tables and JSON."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click
import msgspec

from sojourn.entry_point import run_command
from sojourn.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [headings, *([printable("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def run_or_complete(command: click.Command, *, exits_as_job: bool = False) -> NoReturn:
    """Run the command, unless a shell is only asking for completions."""
    name = os.path.basename(sys.argv[0])
    if os.environ.get(variable := f"_{name.upper().replace('-', '_')}_COMPLETE"):
        from sojourn.cli.completion import complete

        sys.exit(complete(command, name, variable))
    run_command(command, exits_as_job=exits_as_job)
