"""Checks that a shutdown or sleep leaves tasks the time to move away."""

import asyncio

from sojourn.text import format_duration
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.service import sleep_guard

MIN_SHUTDOWN_DELAY_SECONDS = 60.0


def _shutdown() -> str:
    if (seconds := asyncio.run(sleep_guard.delay_seconds())) is None:
        raise Note("systemd-logind does not answer, so a shutdown kills the tasks here. Run `sojourn drain` first.")
    if seconds < MIN_SHUTDOWN_DELAY_SECONDS:
        problem = f"A shutdown or sleep leaves tasks only {format_duration(seconds)} to move away."
        raise Note(f"{problem} Set InhibitDelayMaxSec=300 in /etc/systemd/logind.conf.")
    return f"A shutdown or sleep waits up to {format_duration(seconds)} for tasks to move away."


CHECKS = {"shutdown": _shutdown}
