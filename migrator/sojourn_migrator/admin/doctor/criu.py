"""Checks that the chosen CRIU can move a task on this host."""

import os

from sojourn.errors import SojournError
from sojourn_migrator.admin import criu_selftest
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.criu import installation


def _criu() -> str:
    chosen = installation.chosen()
    if os.geteuid() != 0:
        raise Note(f"CRIU {chosen.version} is set up. Run `sojourn doctor` as root to test it.")
    if failure := criu_selftest.failure_of(chosen):
        raise SojournError(f"CRIU {chosen.version} fails a real move. {failure} Run `sojourn setup` to replace it.")
    return f"CRIU {chosen.version} moved a task with a live TCP connection."


CHECKS = {"criu": _criu}
