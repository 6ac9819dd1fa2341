"""The installed commands, as others will find them, and the system's own that joining runs."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import click

import sojourn
from sojourn.errors import ErrorKind, SojournError
from sojourn.text import printable
from sojourn_migrator.admin import run_program
from sojourn_migrator.admin.installed_files import Inventory

LINKS = Path("/usr/local/bin")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # from a sandboxed daemon
_NOBODY = 65534
_SECONDS = 330  # longer than a unit may take to start


def folder() -> Path:
    return Path(sys.argv[0]).resolve().parent


def run(*command: str) -> str:
    return run_program.run(command, _SECONDS, environment={"PATH": _PATH})


def require_public() -> None:
    """Two of the daemons, and everybody's commands, run it as other users."""
    advice = "Install it where every user can read it, such as /opt/sojourn, under `umask 022`."
    for path in (folder(), Path(sojourn.__file__).resolve().parent, Path(sys.executable).resolve()):
        if any(map(path.is_relative_to, _HIDDEN)):
            raise SojournError(f"Sojourn runs from {path}, which its daemons may not see. {advice}", ErrorKind.REFUSED)
    nobody: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": [], "cwd": "/", "env": {}}
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run([folder() / "sojourn", "--version"], capture_output=True, check=True, timeout=_SECONDS, **nobody)
        return
    raise SojournError(f"Only root can run {folder() / 'sojourn'}. {advice}", ErrorKind.REFUSED)


def link(inventory: Inventory) -> None:
    for name in sorted(distribution("sojourn").entry_points.select(group="console_scripts").names):
        place, target = LINKS / name, folder() / name
        if place.resolve() == target:
            continue
        if os.path.lexists(place) and not _is_ours(place, inventory):
            click.echo(printable(f"{place} is another program, and stays. Sojourn's is {target}."))
            continue
        place.unlink(missing_ok=True)
        inventory.note(links=inventory.added.links | {str(place): str(target)})
        LINKS.mkdir(parents=True, exist_ok=True)
        place.symlink_to(target)


def unlink(inventory: Inventory) -> None:
    for place in map(Path, inventory.added.links):
        if _is_ours(place, inventory):
            place.unlink()


def _is_ours(place: Path, inventory: Inventory) -> bool:
    return place.is_symlink() and os.readlink(place) == inventory.added.links.get(str(place))
