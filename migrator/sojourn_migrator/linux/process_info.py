"""Reads processes from /proc, identifies them, and gathers a plain process tree in a cgroup that can be frozen."""

import os
import re
import signal
from contextlib import suppress

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.process_identity import ProcessIdentity

_EXITING = 0x4  # PF_EXITING, in the flags of /proc/PID/stat
_STATUS_FIELD = re.compile(r"^(\w+):\t(.*)", re.MULTILINE)


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the third, the state, onwards, or none if the process has gone."""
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
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""  # Even root gets EACCES if the process is being reaped at that moment.


def has_memory(thread: int) -> bool:
    """Return whether a thread still has its memory. An exiting thread releases that before its other resources."""
    return bool(link_target(thread, "exe"))


def cgroup_of(pid: int) -> str | None:
    match = re.search(r"^0::/(.*)", read(f"/proc/{pid}/cgroup"), re.MULTILINE)
    return match[1] if match else None


def identify(pid: int) -> ProcessIdentity | None:
    """Return the identity of the process that has this PID now, or None if it has ended or has no cgroup v2 path."""
    fields, cgroup = stat_fields(pid), cgroup_of(pid)
    alive = fields and (fields[0] not in "ZX" or len(threads(pid)) > 1)
    return ProcessIdentity(pid, int(fields[19]), cgroup) if alive and cgroup is not None else None


def is_alive(process: ProcessIdentity) -> bool:
    current = identify(process.pid)
    return current is not None and current.start_ticks == process.start_ticks


def kill(process: ProcessIdentity) -> None:
    """Send SIGKILL to the process, unless it has ended. The pidfd ensures that a reused PID is not hit."""
    with suppress(ProcessLookupError), syscalls.closing_fd(os.pidfd_open(process.pid)) as pidfd:
        if is_alive(process):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)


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
    """Return a process and its descendants, parents first. The list is exact only while all of them are stopped."""
    pids = [root]
    for pid in pids:
        pids += children(pid)
    return pids


def is_exiting(thread: int) -> bool:
    fields = stat_fields(thread)
    return not fields or bool(int(fields[6]) & _EXITING)
