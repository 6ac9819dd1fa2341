"""`sojourn doctor`: tests what this host can do, and says how to fix what fails.

Each check returns a message if all is well, raises `Note` for a limitation, and raises `SojournError` for a failure.
"""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import click

from sojourn.cli.console import json_option, print_json
from sojourn.errors import SojournError, explain
from sojourn.model.record import Record
from sojourn.text import printable
from sojourn_migrator.admin.doctor import criu, daemons, network, power, resources, system
from sojourn_migrator.admin.doctor.note import Note

_CHECKS: dict[str, Callable[[], str]] = {
    **system.CHECKS,
    **resources.CHECKS,
    **criu.CHECKS,
    **power.CHECKS,
    **daemons.CHECKS,
    **network.CHECKS,
}


class Finding(Record, frozen=True):
    """The result of one check, which doctor prints as a line of text or as a JSON object."""

    check: str
    state: Literal["ok", "note", "failed"]
    message: str


def _run_check(name: str) -> Finding:
    try:
        return Finding(name, "ok", _CHECKS[name]())
    except Note as note:
        return Finding(name, "note", str(note))
    except (SojournError, OSError, subprocess.SubprocessError) as error:
        return Finding(name, "failed", str(error) if isinstance(error, SojournError) else f"{explain(error)}.")


def require_supported_system() -> None:
    """Raise an error if the system lacks something that no CRIU and no configuration could make up for."""
    for name in ("kernel", "namespaces", "cgroups", "firewall"):
        with suppress(Note):
            _CHECKS[name]()


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Test this host, and say how to fix what fails.

    Checks the kernel, CRIU, the configuration, the daemons, the ports and the overlay network. Exits 1 if any fails.

    \b
        sudo sojourn doctor
    """
    raise click.exceptions.Exit(report(as_json=as_json))


def report(*, as_json: bool = False) -> int:
    """Run every check, print the findings, and return the exit code."""
    findings = [_run_check(name) for name in _CHECKS]
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            for line in finding.message.split("\n"):
                click.echo(f"{finding.state:<8}{finding.check:<15}{printable(line)}")
    return int(any(finding.state == "failed" for finding in findings))
