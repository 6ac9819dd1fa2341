"""Finds a CRIU that works on this host, by trying each, and records it. It says what it finds as it goes."""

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

_NONE_WORKS = "`sojourn doctor` says what is missing."


def search(mirror: str | None) -> None:
    candidates: dict[str, Callable[[], installation.CriuInstallation | None]] = {
        "The CRIU that was set up before": lambda: installation.chosen() if installation.CHOICE_FILE.exists() else None,
        "The system's CRIU": criu_debian.system_build,
        f"The CRIU of Debian {criu_debian.SUITE}": lambda: criu_debian.fetch(mirror),
    }
    with _alone():
        for name, find in candidates.items():
            try:
                candidate = find()
            except SojournError as error:
                click.echo(printable(f"{name} cannot be had. {error}"))
                continue
            if candidate and _take(name, candidate):
                return
    raise SojournError(f"No CRIU works on this host. {_NONE_WORKS}")


def take_bundle(data: bytes, origin: str) -> None:
    with _alone():
        if not _take(f"The CRIU of {origin}", criu_bundle.unpack(data, f"The bundle of {origin}"), data):
            raise SojournError(f"The choice of CRIU is as it was. {_NONE_WORKS}")


def _take(name: str, candidate: installation.CriuInstallation, its_bundle: bytes | None = None) -> bool:
    if failure := criu_selftest.failure_of(candidate):
        click.echo(printable(f"{name} ({candidate.version}) does not work here. {failure}"))
        return False
    installation.choose(candidate)
    criu_bundle.keep(candidate, its_bundle)
    click.echo(printable(f"{name} ({candidate.version}) moved a task with a live TCP connection, and will be used."))
    return True


@contextmanager
def _alone() -> Iterator[None]:
    os.umask(0o022)
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    folder = os.open(CRIU_FOLDER, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
