"""Makes Sojourn's installed commands available to all users, and runs system programs for `join` and `leave`."""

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
from sojourn_migrator.admin.installed_files import HostInventory

LINK_FOLDER = Path("/usr/local/bin")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HIDDEN_FROM_DAEMONS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # by their units' sandboxes
_NOBODY = 65534
_SECONDS = 330  # longer than a systemd unit may take to start


def folder() -> Path:
    """Return the folder in which Sojourn's commands are installed."""
    return Path(sys.argv[0]).resolve().parent


def run(*command: str, seconds: float = _SECONDS) -> str:
    """Run a system program with a fixed PATH, and return its output."""
    return run_program.run(command, seconds, environment={"PATH": _PATH})


def require_usable_by_all() -> None:
    """Refuse an installation that only root can use. The monitor, the balancer and users' commands are not root."""
    advice = "Install it where every user can read it, such as /opt/sojourn, under `umask 022`."
    for path in (folder(), Path(sojourn.__file__).resolve().parent, Path(sys.executable).resolve()):
        if any(map(path.is_relative_to, HIDDEN_FROM_DAEMONS)):
            raise SojournError(f"Sojourn runs from {path}, which its daemons may not see. {advice}", ErrorKind.REFUSED)
    nobody: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": [], "cwd": "/", "env": {}}
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run([folder() / "sojourn", "--version"], capture_output=True, check=True, timeout=_SECONDS, **nobody)
        return
    raise SojournError(f"Only root can run {folder() / 'sojourn'}. {advice}", ErrorKind.REFUSED)


def create_links(inventory: HostInventory) -> None:
    """Link each of Sojourn's commands into /usr/local/bin, but never replace another program there."""
    for name in sorted(distribution("sojourn").entry_points.select(group="console_scripts").names):
        symlink, target = LINK_FOLDER / name, folder() / name
        if symlink.resolve() == target:
            continue
        if os.path.lexists(symlink) and not _is_ours(symlink, inventory):
            click.echo(printable(f"{symlink} is another program, so it was kept. Sojourn's is {target}."))
            continue
        symlink.unlink(missing_ok=True)
        inventory.record(links=inventory.added.links | {str(symlink): str(target)})
        LINK_FOLDER.mkdir(parents=True, exist_ok=True)
        symlink.symlink_to(target)


def remove_links(inventory: HostInventory) -> None:
    for symlink in map(Path, inventory.added.links):
        if _is_ours(symlink, inventory):
            symlink.unlink()


def _is_ours(symlink: Path, inventory: HostInventory) -> bool:
    return symlink.is_symlink() and os.readlink(symlink) == inventory.added.links.get(str(symlink))
