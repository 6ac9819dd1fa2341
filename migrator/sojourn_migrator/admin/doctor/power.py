"""Checks that a shutdown or sleep leaves tasks the time to move away, and that GNOME does not suspend under them."""

import asyncio
import os
import shutil
from pathlib import Path

from sojourn.text import format_duration
from sojourn_migrator.admin import programs
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.admin.power_settings import DELAY_FILE, PRE_DOWN_FILE, RULE_FILE
from sojourn_migrator.service import logind

MIN_SHUTDOWN_DELAY_SECONDS = 60.0
_GNOME_POWER = Path("/usr/libexec/gsd-power")
_POLKIT_WITHOUT_RULES = "0.105"


def _shutdown() -> str:
    if (seconds := asyncio.run(logind.delay_seconds())) is None:
        raise Note("systemd-logind does not answer, so a shutdown kills the tasks here. Run `sojourn drain` first.")
    if seconds < MIN_SHUTDOWN_DELAY_SECONDS:
        problem = f"A shutdown or sleep leaves tasks only {format_duration(seconds)} to move away."
        if DELAY_FILE.exists():
            advice = "`systemd-analyze cat-config systemd/logind.conf` shows which. Remove InhibitDelayMaxSec there."
            raise Note(f"{problem} Another file overrides {DELAY_FILE}, and {advice}")
        raise Note(f"{problem} Run `sojourn join` as root, which allows more.")
    if shutil.which("nmcli") and not os.access(PRE_DOWN_FILE, os.X_OK):
        problem = "NetworkManager disconnects this host before a sleep, so tasks cannot move away."
        raise Note(f"{problem} Run `sojourn join` as root, which adds {PRE_DOWN_FILE}.")
    return f"A shutdown or sleep waits up to {format_duration(seconds)} for tasks to move away."


def _idle_sleep() -> str:
    if not _GNOME_POWER.exists():
        return "GNOME, which would suspend an idle host that has tasks, is not installed."
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    problem = "GNOME may suspend this host while tasks need it"
    if not shutil.which("pkaction") or programs.run("pkaction", "--version").split()[-1] == _POLKIT_WITHOUT_RULES:
        advice = "Turn Automatic Suspend off, for the login screen too."
        raise Note(f"{problem}, because it has no polkit that reads rules. {advice}")
    if not RULE_FILE.exists():
        raise Note(f"{problem}. Run `sojourn join`, which adds {RULE_FILE}.")
    return f"{RULE_FILE} keeps GNOME from suspending this host while tasks need it."


CHECKS = {"shutdown": _shutdown, "idle-sleep": _idle_sleep}
