"""`sojourn doctor`: tests what this host can do, and says how to fix what fails.

Each check returns a message if all is well, raises `Note` for a limitation, and raises `SojournError` for a failure.
"""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from sojourn.cli.console import json_option, print_json
from sojourn.errors import SojournError, explain
from sojourn.text import printable
from sojourn_migrator.admin.doctor import bug_report, criu, daemons, network, power, resources, system
from sojourn_migrator.admin.doctor.finding import Finding
from sojourn_migrator.admin.doctor.note import Note

_CHECKS: dict[str, Callable[[], str]] = {
    **system.CHECKS,
    **resources.CHECKS,
    **criu.CHECKS,
    **power.CHECKS,
    **daemons.CHECKS,
    **network.CHECKS,
}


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
@click.option("--report", "path", type=Path, metavar="FILE", help="Also write a new file to attach to a bug report.")
def doctor(as_json: bool, path: Path | None) -> None:
    """Test this host, and say how to fix what fails.

    Checks the kernel, CRIU, the configuration, the daemons, the ports and the overlay network. Exits 1 if any fails.
    The file of --report also has versions, settings and recent logs, but no secret, environment or command line.

    \b
        sudo sojourn doctor
        sudo sojourn doctor --report sojourn-report.txt
    """
    if path is None:
        raise click.exceptions.Exit(report(as_json=as_json))
    with bug_report.new_file(path) as file:
        findings = [_run_check(name) for name in _CHECKS]
        file.write(bug_report.compose(findings))
    status = _print(findings, as_json=as_json)
    click.echo(printable(f"The report is in {path}."), err=True)
    raise click.exceptions.Exit(status)


def report(*, as_json: bool = False) -> int:
    """Run every check, print the findings, and return the exit code."""
    return _print([_run_check(name) for name in _CHECKS], as_json=as_json)


def _print(findings: list[Finding], *, as_json: bool) -> int:
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            for line in finding.message.split("\n"):
                click.echo(f"{finding.state:<8}{finding.check:<15}{printable(line)}")
    return int(any(finding.state == "failed" for finding in findings))
