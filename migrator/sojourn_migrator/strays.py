"""A plain process tree, outside any pod: finding it, and holding it still in a cgroup below its own."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from sojourn.cgroups import Cgroup, read
from sojourn_migrator.keeper.protocol import Stray

PEN_PREFIX = "sojourn-adopting-"


def stat_fields(pid: int) -> list[str]:
    """From the state on, which is the third. Empty if the process has gone."""
    return read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


def cgroup_of(pid: int) -> str | None:
    match = re.search(r"^0::/(.*)", read(f"/proc/{pid}/cgroup"), re.MULTILINE)
    return match[1] if match else None


def find(pid: int) -> Stray | None:
    fields, cgroup = stat_fields(pid), cgroup_of(pid)
    alive = fields and (fields[0] not in "ZX" or len(threads(pid)) > 1)
    return Stray(pid, int(fields[19]), cgroup) if alive and cgroup is not None else None


def is_alive(stray: Stray) -> bool:
    found = find(stray.pid)
    return found is not None and found.start_ticks == stray.start_ticks


def kill(stray: Stray) -> None:
    with suppress(ProcessLookupError):
        pinned = os.pidfd_open(stray.pid)
        try:
            if is_alive(stray):
                signal.pidfd_send_signal(pinned, signal.SIGKILL)
        finally:
            os.close(pinned)


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def children(pid: int) -> list[int]:
    return [child for thread in threads(pid) for child in children_of_thread(pid, thread)]


def children_of_thread(pid: int, thread: int) -> list[int]:
    return [int(child) for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def tree(root: int) -> list[int]:
    """Exact only while they are all stopped."""
    found = [root]
    for pid in found:
        found += children(pid)
    return found


def pen(stray: Stray, pod: str) -> Cgroup:
    """Below its own, so that its limits still hold and its service manager does not take that one for empty."""
    return Cgroup(stray.cgroup) / f"{PEN_PREFIX}{pod}"


def gather(cgroup: Cgroup, pids: list[int]) -> None:
    Path(cgroup.folder()).mkdir(0o755, exist_ok=True)
    for pid in pids:
        with suppress(ProcessLookupError):
            cgroup.write("cgroup.procs", pid)


def release(cgroup: Cgroup) -> None:
    """Can be repeated. Each process thaws as it leaves."""
    for pid in cgroup.processes():
        with suppress(ProcessLookupError):
            cgroup.parent.write("cgroup.procs", pid)
    with suppress(OSError):
        os.rmdir(cgroup.folder())
