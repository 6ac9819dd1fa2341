"""Starts and stops this host's daemons through systemd. Without systemd, it tells the administrator what to run."""

import hashlib
import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from importlib.metadata import distribution
from pathlib import Path

import click

from sojourn.config.paths import STATE_FOLDER
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.system.atomic_file import write
from sojourn.text import printable
from sojourn_migrator.admin import keys, programs
from sojourn_migrator.admin.installed_files import HostInventory
from sojourn_migrator.criu import installation
from sojourn_migrator.linux import selinux

UNIT_FOLDER = Path("/etc/systemd/system")
_STOP_SECONDS = 15.0


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()  # the same test as sd_booted(3)


def start(roles: Sequence[Role], inventory: HostInventory) -> bool:
    """Start the daemons, and return whether all of them are running now.

    A running daemon is restarted only if its unit, Sojourn, CRIU or the appended settings have changed.
    """
    units = {f"sojourn-{role}.service": _unit_text(role) for role in roles}
    package_files = distribution("sojourn").read_text("RECORD")
    parts = (*units.values(), package_files, installation.chosen(), inventory.added.settings)
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()
    changed = inventory.added.running not in ("", fingerprint)
    if not has_systemd():
        pids = {role: frozenset(daemon_pids(role)) for role in roles}
        outdated = frozenset(pid for own in pids.values() for pid in own if changed or pid in inventory.added.outdated)
        inventory.record(running=fingerprint, outdated=outdated)
        return _print_start_commands([role for role in roles if not pids[role] - outdated], restart=bool(outdated))
    inventory.record(units=inventory.added.units | set(units))
    for name, text in units.items():
        write(UNIT_FOLDER / name, text.encode())
    programs.run("systemctl", "enable", *units)  # This also makes systemd reload the unit files.
    for name in units:
        try:
            programs.run("systemctl", "restart" if changed else "start", name)
        except SojournError:
            raise SojournError(f"{name} does not start. {_last_log_line(name)}") from None
    inventory.record(running=fingerprint)
    click.echo(f"systemd runs {', '.join(f'sojourn-{role}' for role in roles)}, and starts them at each boot.")
    return True


def stop(roles: Sequence[Role]) -> None:
    """Stop the daemons, whether systemd or the administrator started them."""
    names = (f"sojourn-{role}.service" for role in roles)
    if has_systemd() and (units := [name for name in names if (UNIT_FOLDER / name).exists()]):
        programs.run("systemctl", "stop", *units)
    began = time.monotonic()
    while pids := [pid for role in roles for pid in daemon_pids(role)]:
        if (waited := time.monotonic() - began) > 2 * _STOP_SECONDS:
            raise SojournError(f"The daemon with PID {pids[0]} does not end, or is started again. Stop it by hand.")
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if waited > _STOP_SECONDS else signal.SIGTERM)
        time.sleep(0.1)


def remove_units(inventory: HostInventory) -> None:
    if units := [name for name in sorted(inventory.added.units) if (UNIT_FOLDER / name).exists()]:
        programs.run("systemctl", "disable", "--no-reload", *units)
        for name in units:
            (UNIT_FOLDER / name).unlink()
        if has_systemd():
            programs.run("systemctl", "daemon-reload")


def _unit_text(role: Role) -> str:
    text = (resources.files("sojourn") / "units" / f"sojourn-{role}.service").read_text()
    program = str(programs.folder() / f"sojourn-{role}").replace("%", "%%")
    note = "# `sojourn init` and `join` write this file anew. Keep changes in a drop-in: `systemctl edit`.\n"
    start = f'ExecStart="{program}"'
    if role is Role.MIGRATOR and selinux.is_enabled():
        # Tasks inherit this label. The policy lets a shell enter it, as at a login, and not every installed script.
        start = f"""ExecStart=/bin/sh -c 'exec "$$0"' "{program}"\nSyslogIdentifier=sojourn-{role}"""
        start += f"\nSELinuxContext=-{selinux.LOGIN_LABEL}"
    return note + text.replace(f"ExecStart=sojourn-{role}", start)


def _print_start_commands(roles: Sequence[Role], *, restart: bool) -> bool:
    """Print the commands that start these daemons by hand. Return True if there are none to start."""
    if roles:
        verb = "Sojourn or its CRIU has changed, so restart" if restart else "Start"
        click.echo(f"This host has no systemd. {verb} these, and have them started at each boot:")
    for role in roles:
        program, user = shlex.quote(str(programs.folder() / f"sojourn-{role}")), keys.user_of(role)
        click.echo(printable(f"    {program}" if user == "root" else f"    runuser -u {user} -- {program}"))
    return not roles


def daemon_pids(role: Role) -> list[int]:
    """Return a daemon's PIDs: the processes that have its lock file open, and run as that file's owner."""
    lock, pids = STATE_FOLDER / role / "lock", []
    for process in Path("/proc").glob("[0-9]*") if lock.exists() else ():
        with suppress(OSError):
            if process.stat().st_uid == lock.stat().st_uid and any(_refers_to(fd, lock) for fd in process.glob("fd/*")):
                pids.append(int(process.name))
    return pids


def _refers_to(descriptor: Path, lock: Path) -> bool:
    """Return whether a descriptor in /proc refers to the lock file.

    The path alone could be that of a container's file, so the inodes are compared too. The path is compared first,
    because stat would hang on a file whose server is down.
    """
    with suppress(OSError):
        return os.readlink(descriptor) == str(lock.resolve()) and descriptor.samefile(lock)
    return False


def _last_log_line(unit: str) -> str:
    with suppress(SojournError):
        lines = programs.run("journalctl", "--output=cat", "--lines=1", f"_SYSTEMD_UNIT={unit}").strip()
        if lines:
            return f"Its log ends: {lines}"
    return f"See `journalctl -u {unit}`."
