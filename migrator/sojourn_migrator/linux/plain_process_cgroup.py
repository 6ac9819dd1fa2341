"""The cgroup in which a plain process is frozen during its move."""

import os
from contextlib import suppress
from pathlib import Path

from sojourn.system.cgroups import Cgroup
from sojourn_migrator.linux.process_identity import ProcessIdentity

FREEZER_CGROUP_PREFIX = "sojourn-adopting-"


def freezer_cgroup(process: ProcessIdentity, pod: str) -> Cgroup:
    """Return the cgroup in which a plain process is frozen during its move.

    That cgroup is below the process's own, so that the process's limits still apply, and its service manager does not
    take its own cgroup for empty.
    """
    return Cgroup(process.cgroup) / f"{FREEZER_CGROUP_PREFIX}{pod}"


def move_into_cgroup(cgroup: Cgroup, pids: list[int]) -> None:
    """Create the cgroup, and move these processes into it."""
    Path(cgroup.folder()).mkdir(0o755, exist_ok=True)
    for pid in pids:
        with suppress(ProcessLookupError):
            cgroup.write("cgroup.procs", pid)


def dissolve_cgroup(cgroup: Cgroup) -> None:
    """Move the cgroup's processes back to its parent, which thaws them, and remove it. This can be repeated."""
    for pid in cgroup.processes():
        with suppress(ProcessLookupError):
            cgroup.parent.write("cgroup.procs", pid)
    with suppress(OSError):
        os.rmdir(cgroup.folder())
