"""Checks that the chosen CRIU is of a known version, and can move a task on this host."""

import os

from sojourn.errors import SojournError
from sojourn_migrator.admin import criu_selftest
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.criu import installation, versions


def _criu() -> str:
    chosen = installation.chosen()
    if problem := versions.problem_with(chosen):
        raise SojournError(f"{problem} No task moves or is checkpointed here. {versions.SETUP_ADVICE}")
    if os.geteuid() != 0:
        raise Note(f"CRIU {chosen.version} is set up. Run `sojourn doctor` as root to test it.")
    try:
        achievement = criu_selftest.run(chosen)
    except SojournError as error:
        raise SojournError(f"CRIU {chosen.version} fails a real move. {error} {versions.SETUP_ADVICE}") from None
    if not versions.is_own_copy(chosen):
        risk = f"An upgrade of the system's packages can replace {chosen.command[-1]}, so Sojourn should run a copy."
        raise Note(f"CRIU {chosen.version} {achievement}. {risk} {versions.SETUP_ADVICE}")
    return f"CRIU {chosen.version} {achievement}."


CHECKS = {"criu": _criu}
