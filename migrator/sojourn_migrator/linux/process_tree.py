"""A plain process tree, outside any pod: finding it, and holding it still in a cgroup below its own."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn_migrator.linux.process_identity import ProcessIdentity

PEN_PREFIX = "sojourn-adopting-"
_STATUS_FIELD = re.compile(r"^(\w+):\t(.*)", re.MULTILINE)


def stat_fields(pid: int) -> list[str]:
    """From the state on, which is the third. Empty if the process has gone."""
    return read(f"/proc/{pid}/stat").rpartition(") ")[2].split()


def status_fields(pid: int, thread: int | None = None) -> dict[str, str]:
    """Return the fields of the status file of a process or a thread, or none if it has gone."""
    return dict(_STATUS_FIELD.findall(read(f"/proc/{pid}/task/{thread}/status" if thread else f"/proc/{pid}/status")))


def has_signal(status: dict[str, str], number: int, *masks: str) -> bool:
    """Return whether a signal is in any of these masks of a status file. Signal 0 is in none."""
    return any(int(status.get(name, "0"), 16) << 1 >> number & 1 for name in masks)


def link_target(pid: int, name: str) -> bytes:
    """Return what a link in a process's folder in /proc says, or nothing if the link or the process has gone."""
    try:
        return os.readlink(os.fsencode(f"/proc/{pid}/{name}"))
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # even root gets EACCES if it is reaped just then
        return b""


def has_memory(thread: int) -> bool:
    """A thread that is ending gives up its memory first, and then its descriptors and all the rest."""
    return bool(link_target(thread, "exe"))


def cgroup_of(pid: int) -> str | None:
    match = re.search(r"^0::/(.*)", read(f"/proc/{pid}/cgroup"), re.MULTILINE)
    return match[1] if match else None


def find(pid: int) -> ProcessIdentity | None:
    fields, cgroup = stat_fields(pid), cgroup_of(pid)
    alive = fields and (fields[0] not in "ZX" or len(threads(pid)) > 1)
    return ProcessIdentity(pid, int(fields[19]), cgroup) if alive and cgroup is not None else None


def is_alive(stray: ProcessIdentity) -> bool:
    found = find(stray.pid)
    return found is not None and found.start_ticks == stray.start_ticks


def kill(stray: ProcessIdentity) -> None:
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


def pen(stray: ProcessIdentity, pod: str) -> Cgroup:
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
