"""Selects a CRIU that works on this host by testing each candidate, and prints the result of each test."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from sojourn.config.paths import BUNDLE_FILE, CRIU_FOLDER
from sojourn.errors import SojournError
from sojourn.text import printable
from sojourn_migrator.admin import criu_bundle, criu_debian, criu_selftest
from sojourn_migrator.criu import installation, versions
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux import syscalls

_DOCTOR_ADVICE = "`sojourn doctor` says whether the host lacks something."


def select_first_working(mirror: str | None) -> None:
    """Select the first CRIU of a known version that passes the self-test: the last choice, the system's or Debian's."""
    candidates: dict[str, Callable[[], CriuInstallation | None]] = {
        "The CRIU that was set up before": _previous_choice,
        "The system's CRIU": _copy_of_system_criu,
        f"The CRIU of Debian {criu_debian.SUITE}": lambda: criu_debian.fetch(mirror),
    }
    with _folder_lock():
        for name, find in candidates.items():
            try:
                candidate = find()
            except SojournError as error:
                click.echo(printable(f"{name} cannot be used. {error}"))
                continue
            if candidate and _select_if_working(name, candidate):
                return
    bundle = f"Give --bundle a copy of {BUNDLE_FILE} from a host that is set up"
    remedy = f"{bundle}, or install CRIU {versions.KNOWN_IN_WORDS} with its Python bindings."
    raise SojournError(f"No CRIU works on this host. {remedy} {_DOCTOR_ADVICE}")


def select_bundle(data: bytes, origin: str) -> None:
    """Select the CRIU in a bundle if it passes the self-test. `origin` names the host or file that it came from."""
    with _folder_lock():
        if not _select_if_working(f"The CRIU of {origin}", criu_bundle.unpack(data, f"The bundle of {origin}"), data):
            raise SojournError(f"The choice of CRIU is unchanged. {_DOCTOR_ADVICE}")


def _previous_choice() -> CriuInstallation | None:
    """Return the chosen CRIU. If that is the system's file, return the copy that this host's bundle has of it."""
    if not installation.CHOICE_FILE.exists():
        return None
    versions.require_known((chosen := installation.chosen()).version)
    if versions.is_own_copy(chosen):
        return chosen
    return criu_bundle.unpack(criu_bundle.read(BUNDLE_FILE), str(BUNDLE_FILE)) if BUNDLE_FILE.exists() else None


def _copy_of_system_criu() -> CriuInstallation | None:
    """Copy the system's CRIU into Sojourn's folder, so that no upgrade of a package changes it under running tasks."""
    criu = criu_debian.system_installation()
    return criu and criu_bundle.unpack(criu_bundle.pack(criu), "The system's CRIU")


def _select_if_working(name: str, candidate: CriuInstallation, bundle: bytes | None = None) -> bool:
    """Test a candidate, and record it as this host's CRIU if it passes. Return whether it passed."""
    try:
        achievement = criu_selftest.run(candidate)
    except SojournError as error:
        click.echo(printable(f"{name} ({candidate.version}) does not work here. {error}"))
        return False
    installation.choose(candidate)
    criu_bundle.save_own(candidate, bundle)
    click.echo(printable(f"{name} ({candidate.version}) {achievement}. It will be used."))
    return True


@contextmanager
def _folder_lock() -> Iterator[None]:
    """Create CRIU's folder and lock it, so that only one command at a time selects a CRIU."""
    os.umask(0o022)
    CRIU_FOLDER.mkdir(parents=True, exist_ok=True)
    with syscalls.closing_fd(os.open(CRIU_FOLDER, os.O_RDONLY)) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
