"""The self-test of a CRIU: checks its version, and has `criu_test_moves` move a task with it.

The moves run in a process of their own, because each CRIU has its own pycriu, and because they need namespaces.
"""

import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import msgspec

from sojourn.errors import SojournError
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu import versions
from sojourn_migrator.criu.installation import CriuInstallation

FOLDER_PREFIX = ".trial-"


def cgroup_of(folder: Path) -> Cgroup:
    """Return the cgroup of the test that has this folder."""
    return Cgroup(f"sojourn-trial-{folder.name.removeprefix(FOLDER_PREFIX)}")


def run(criu: CriuInstallation) -> str:
    """Run the self-test. Return what CRIU has done, as the predicate of a sentence, or raise what went wrong."""
    # The program is asked, because a bundle's manifest or an old choice may name another version than it has.
    versions.require_known(versions.reported_by(criu.command))
    command = [sys.executable, "-I", "-m", "sojourn_migrator.admin.criu_test_moves"]
    # Only the test's process can end its pods, so it must outlive an interrupted caller.
    # `subprocess.run` would kill it.
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True) as process:
        output, errors = (data.decode(errors="replace") for data in process.communicate(msgspec.json.encode(criu)))
    if process.returncode:
        raise SojournError(errors.strip().rpartition("\n")[2] or "The self-test failed.")
    return output.strip()
