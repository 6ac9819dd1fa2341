"""Says which versions of CRIU Sojourn accepts.

Sojourn edits CRIU's images and replaces calls inside CRIU, so another version can pass a test and still damage a task.
CRIU 4.1 counts a pagemap entry's pages in another field than 4.2 does, for example. Patch releases only fix bugs.
"""

import re
import subprocess

from sojourn.config.paths import CRIU_FOLDER
from sojourn.errors import SojournError, explain
from sojourn_migrator.criu.installation import CriuInstallation

# Add a version only after the whole test suite has passed with it.
KNOWN = ("4.2",)
KNOWN_IN_WORDS = " or ".join(f"{version}.x" for version in KNOWN)
SETUP_ADVICE = "Run `sojourn setup` as root, and restart the migrator."
_TIMEOUT_SECONDS = 10.0


def without_patch_number(version: str) -> str:
    return ".".join(version.split(".")[:2])


def require_known(version: str) -> None:
    if without_patch_number(version) not in KNOWN:
        raise SojournError(f"Sojourn works only with CRIU {KNOWN_IN_WORDS}, and this is {version[:40]}.")


def reported_by(command: tuple[str, ...]) -> str:
    """Run a CRIU, and return the version that it prints."""
    try:
        done = subprocess.run([*command, "--version"], capture_output=True, timeout=_TIMEOUT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SojournError(f"{command[-1]} could not be run: {explain(error)}.") from None
    if not (match := re.search(rb"^Version: ([!-~]+)", done.stdout, re.MULTILINE)):
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0] or f"status {done.returncode}"
        raise SojournError(f"{command[-1]} does not print its version: {cause.rstrip('.')}.")
    return match[1].decode()


def is_own_copy(criu: CriuInstallation) -> bool:
    """Return whether a CRIU is in Sojourn's folder, where nothing replaces it. Version 0.1.0 ran the system's."""
    return criu.command[-1].startswith(f"{CRIU_FOLDER}/")


def problem_with(criu: CriuInstallation) -> str | None:
    """Return why the chosen CRIU must not touch a task, if so. A package manager may have replaced the system's."""
    try:
        require_known(criu.version)
        if not is_own_copy(criu) and (now := reported_by(criu.command)) != criu.version:
            return f"{criu.command[-1]} was CRIU {criu.version} when it was set up, and is {now} now."
    except SojournError as error:
        return str(error)
    return None
