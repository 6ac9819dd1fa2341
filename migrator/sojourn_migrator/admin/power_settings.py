"""Adds and removes the system's settings that give tasks time and a network to leave by, and keep GNOME awake.

GNOME's own suspend inhibitor is of no use here. gnome-session passes it on to logind as a `sleep` lock in the mode
`block`, for which systemd 257 refuses every suspend, including one from the menu.
"""

import asyncio
from contextlib import suppress
from importlib import resources
from pathlib import Path

import click

from sojourn.errors import SojournError, explain
from sojourn.system.atomic_file import write
from sojourn.text import format_duration
from sojourn_migrator.admin.installed_files import HostInventory
from sojourn_migrator.service import logind

DELAY_SECONDS = 300
# The drop-in whose name sorts last wins, and unattended-upgrades-logind-maxdelay.conf sets 30 s.
DELAY_FILE = Path("/etc/systemd/logind.conf.d/zz-sojourn.conf")
RULE_FILE = Path("/etc/polkit-1/rules.d/10-sojourn.rules")
PRE_DOWN_FILE = Path("/etc/NetworkManager/dispatcher.d/pre-down.d/sojourn-drain")
_DELAY_TEXT = f"""\
# `sojourn init` and `join` write this file anew, and `sojourn leave` removes it. It overrides logind.conf.
# For a longer delay, set that in logind.conf and run `sojourn join`, which then removes this file.
[Login]
InhibitDelayMaxSec={DELAY_SECONDS}
"""


def install(inventory: HostInventory) -> None:
    """Add polkit's rule and NetworkManager's script, and lengthen a short delay. Without logind, do nothing."""
    if asyncio.run(logind.delay_seconds()) is None:
        return
    for file, mode in ((RULE_FILE, 0o644), (PRE_DOWN_FILE, 0o755)):
        _add(file, (resources.files("sojourn") / "units" / file.name).read_text(), inventory, mode)
    # The administrator may have set a longer delay since the drop-in was added, and the drop-in would hide that.
    DELAY_FILE.unlink(missing_ok=True)
    if (seconds := _reload()) is not None and seconds < DELAY_SECONDS:
        _add(DELAY_FILE, _DELAY_TEXT, inventory)
        _reload()
        click.echo(f"{DELAY_FILE} gives tasks up to {format_duration(DELAY_SECONDS)} to leave before a shutdown.")


def remove(inventory: HostInventory) -> None:
    RULE_FILE.unlink(missing_ok=True)
    PRE_DOWN_FILE.unlink(missing_ok=True)
    if DELAY_FILE.exists():
        DELAY_FILE.unlink()
        _reload()
    for folder in sorted(inventory.added.folders, reverse=True):
        with suppress(OSError):  # The folder stays if somebody has put something else in it.
            Path(folder).rmdir()


def _reload() -> float | None:
    return asyncio.run(logind.delay_seconds(reload=True))


def _add(file: Path, text: str, inventory: HostInventory, mode: int = 0o644) -> None:
    inventory.record(folders=inventory.added.folders | {str(one) for one in file.parents if not one.exists()})
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write(file, text.encode())
        file.chmod(mode)
    except OSError as error:
        raise SojournError(
            f"{file} cannot be written: {explain(error)}. Fix that, and run this command again."
        ) from None
