"""Runs a system program while a host is being set up."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sojourn.errors import SojournError, explain


def run(
    command: Sequence[str],
    timeout_seconds: float,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Return the program's standard output. If it fails, raise an error that quotes the first line of its stderr."""
    try:
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout_seconds, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SojournError(f"{command[0]} could not be run: {explain(error)}.") from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"status {result.returncode}"]
        raise SojournError(f"{Path(command[0]).name} failed: {lines[0].rstrip('.')}.")
    return result.stdout
