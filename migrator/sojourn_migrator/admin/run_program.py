"""Runs one of the system's own programs while a host is being set up, and makes a sentence of its failure."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sojourn.errors import SojournError, explain


def run(
    command: Sequence[str], seconds: float, folder: Path | None = None, environment: Mapping[str, str] | None = None
) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=seconds, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SojournError(f"{command[0]} could not be run: {explain(error)}.") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        raise SojournError(f"{Path(command[0]).name} failed: {lines[0].rstrip('.')}.")
    return done.stdout
