"""Gets a userfaultfd for a running process of the task. Only the process itself can create one for its memory."""

import os
from contextlib import suppress

from sojourn_migrator.linux import process_info, remote_syscalls, syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.memory import layout, userfaultfd
from sojourn_migrator.native import programs


async def create_in(pid: int, children: ChildProcesses) -> int | None:
    """Make a process create a userfaultfd, and return the keeper's copy of it, or None if that is not possible.

    No thread runs while the process has the descriptor, so none can see it or fork with it.
    """
    if remote_syscalls.SUPPORTED and _is_safe(pid):
        with suppress(OSError):
            async with programs.seized(children, pid) as tracer:
                if _is_safe(pid) and await tracer.can_call(pid):
                    return await _fetch(pid, tracer)
    return None


def _is_safe(pid: int) -> bool:
    """Return whether the process has no seccomp filter, is not stopped, and does not share its parent's memory."""
    is_stopped = process_info.stat_fields(pid)[:1] == ["T"]
    return userfaultfd.has_no_seccomp(pid) and not is_stopped and not layout.shares_parent_memory(pid)


async def _fetch(pid: int, tracer: remote_syscalls.Tracer) -> int | None:
    if (fd := await tracer.call(pid, "userfaultfd", userfaultfd.UNPRIVILEGED_FLAGS)) < 0:
        return None
    try:
        with syscalls.borrowed_fd(pid, fd) as ours:
            return os.dup(ours)
    finally:
        await tracer.call(pid, "close", fd)
