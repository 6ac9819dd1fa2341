"""Selects a CRIU that works on this host by testing each candidate, and prints the result of each test."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError
from sojourn.text import printable
from sojourn_migrator.admin import criu_bundle, criu_debian, criu_selftest
from sojourn_migrator.criu import installation
from sojourn_migrator.linux import syscalls

_DOCTOR_ADVICE = "`sojourn doctor` says what is missing."


def select_first_working(mirror: str | None) -> None:
    """Select the first CRIU that passes the self-test: the previous choice, the system's, or Debian's."""
    candidates: dict[str, Callable[[], installation.CriuInstallation | None]] = {
        "The CRIU that was set up before": lambda: installation.chosen() if installation.CHOICE_FILE.exists() else None,
        "The system's CRIU": criu_debian.system_installation,
        f"The CRIU of Debian {criu_debian.SUITE}": lambda: criu_debian.fetch(mirror),
    }
    with _folder_lock():
        for name, find in candidates.items():
            try:
                candidate = find()
            except SojournError as error:
                click.echo(printable(f"{name} is not available. {error}"))
                continue
            if candidate and _select_if_working(name, candidate):
                return
    raise SojournError(f"No CRIU works on this host. {_DOCTOR_ADVICE}")


def select_bundle(data: bytes, origin: str) -> None:
    """Select the CRIU in a bundle if it passes the self-test. `origin` names the host or file that it came from."""
    with _folder_lock():
        if not _select_if_working(f"The CRIU of {origin}", criu_bundle.unpack(data, f"The bundle of {origin}"), data):
            raise SojournError(f"The choice of CRIU is unchanged. {_DOCTOR_ADVICE}")


def _select_if_working(name: str, candidate: installation.CriuInstallation, bundle: bytes | None = None) -> bool:
    """Test a candidate, and record it as this host's CRIU if it passes. Return whether it passed."""
    if failure := criu_selftest.failure_of(candidate):
        click.echo(printable(f"{name} ({candidate.version}) does not work here. {failure}"))
        return False
    installation.choose(candidate)
    criu_bundle.save_own(candidate, bundle)
    click.echo(printable(f"{name} ({candidate.version}) moved a task with a live TCP connection, and will be used."))
    return True


@contextmanager
def _folder_lock() -> Iterator[None]:
    """Create CRIU's folder and lock it, so that only one command at a time selects a CRIU."""
    os.umask(0o022)
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    with syscalls.closing_fd(os.open(CRIU_FOLDER, os.O_RDONLY)) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
