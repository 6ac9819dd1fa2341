"""Starts and stops this host's daemons: by systemd, or else by telling the administrator what to run."""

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
from sojourn.system.atomic_file import put
from sojourn.text import printable
from sojourn_migrator.admin import keys, programs
from sojourn_migrator.admin.installed_files import Inventory
from sojourn_migrator.criu import installation

UNITS = Path("/etc/systemd/system")
_STOP_SECONDS = 15.0


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()  # as sd_booted(3)


def start(roles: Sequence[Role], inventory: Inventory) -> bool:
    """Says whether all run now. Those that did are restarted only if what they would run with has changed."""
    texts = {f"sojourn-{role}.service": _unit_text(role) for role in roles}
    parts = (
        *texts.values(),
        distribution("sojourn").read_text("RECORD"),
        installation.chosen(),
        inventory.added.settings,
    )
    running = hashlib.sha256(repr(parts).encode()).hexdigest()
    changed = inventory.added.running not in ("", running)
    if not has_systemd():
        pids = {role: frozenset(_processes(role)) for role in roles}
        outdated = frozenset(pid for own in pids.values() for pid in own if changed or pid in inventory.added.outdated)
        inventory.note(running=running, outdated=outdated)
        return _advise([role for role in roles if not pids[role] - outdated], again=bool(outdated))
    inventory.note(units=inventory.added.units | set(texts))
    for name, text in texts.items():
        put(UNITS / name, text.encode())
    programs.run("systemctl", "enable", *texts)  # which also has systemd read them again
    for name in texts:
        try:
            programs.run("systemctl", "restart" if changed else "start", name)
        except SojournError:
            raise SojournError(f"{name} does not start. {_last_words(name)}") from None
    inventory.note(running=running)
    click.echo(f"systemd runs {', '.join(f'sojourn-{role}' for role in roles)}, and starts them at each boot.")
    return True


def stop(roles: Sequence[Role]) -> None:
    """However they were started."""
    if has_systemd() and (units := [name for role in roles if (UNITS / (name := f"sojourn-{role}.service")).exists()]):
        programs.run("systemctl", "stop", *units)
    began = time.monotonic()
    while pids := [pid for role in roles for pid in _processes(role)]:
        if (waited := time.monotonic() - began) > 2 * _STOP_SECONDS:
            raise SojournError(f"The daemon with PID {pids[0]} does not end, or is started again. Stop it by hand.")
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if waited > _STOP_SECONDS else signal.SIGTERM)
        time.sleep(0.1)


def remove_units(inventory: Inventory) -> None:
    if units := [name for name in sorted(inventory.added.units) if (UNITS / name).exists()]:
        programs.run("systemctl", "disable", "--no-reload", *units)
        for name in units:
            (UNITS / name).unlink()
        if has_systemd():
            programs.run("systemctl", "daemon-reload")


def _unit_text(role: Role) -> str:
    text = (resources.files("sojourn") / "units" / f"sojourn-{role}.service").read_text()
    program = str(programs.folder() / f"sojourn-{role}").replace("%", "%%")
    note = "# `sojourn init` and `join` write this file anew. Keep changes in a drop-in: `systemctl edit`.\n"
    return note + text.replace(f"ExecStart=sojourn-{role}", f'ExecStart="{program}"')


def _advise(roles: Sequence[Role], *, again: bool) -> bool:
    if roles:
        verb = "Sojourn or its CRIU has changed, so restart" if again else "Start"
        click.echo(f"This host has no systemd. {verb} these, and have them started at each boot:")
    for role in roles:
        program, user = shlex.quote(str(programs.folder() / f"sojourn-{role}")), keys.user_of(role)
        click.echo(printable(f"    {program}" if user == "root" else f"    runuser -u {user} -- {program}"))
    return not roles


def _processes(role: Role) -> list[int]:
    """Those of its own user that have its lock open."""
    lock, found = STATE_FOLDER / role / "lock", []
    for process in Path("/proc").glob("[0-9]*") if lock.exists() else ():
        with suppress(OSError):
            if process.stat().st_uid == lock.stat().st_uid and any(_leads_to(fd, lock) for fd in process.glob("fd/*")):
                found.append(int(process.name))
    return found


def _leads_to(descriptor: Path, lock: Path) -> bool:
    """The name alone could be that of a container's. It comes first, since a file on a dead share would hang."""
    with suppress(OSError):
        return os.readlink(descriptor) == str(lock.resolve()) and descriptor.samefile(lock)
    return False


def _last_words(unit: str) -> str:
    with suppress(SojournError):
        lines = programs.run("journalctl", "--output=cat", "--lines=1", f"_SYSTEMD_UNIT={unit}").strip()
        if lines:
            return f"Its log ends: {lines}"
    return f"See `journalctl -u {unit}`."
