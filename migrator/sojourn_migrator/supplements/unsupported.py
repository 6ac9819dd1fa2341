"""Refuses processes and open files that CRIU would fail on in the middle of a freeze, or would restore wrongly.

Ordinary programs are in some of these states for an instant, as a child is between vfork and exec. The inspection of a
running task therefore refuses only a state that lasts, and a freeze that meets such a state is tried again.
"""

import os
import re
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cmp_to_key, partial
from itertools import groupby

from sojourn.model.reasons import ReasonCode
from sojourn.model.tasks import within
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.refusal import REMEDY_CLOSE, REMEDY_END, TRANSIENT, Refusal, display_path
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses

LASTING_SECONDS = 2.0
_PAUSE_SECONDS = 0.02
_PARENT, _VIRTUAL_SIZE, _EXIT_SIGNAL = 1, 20, 35  # indexes into `process_info.stat_fields`
_IN_PROC = re.compile(rb"/proc/(\d+)(/.+?)?(?: \(deleted\))?")

_Obstacle = tuple[ReasonCode, int, str]  # a code, a process, and the predicate of a sentence about that process


class ProcessChecks(Supplement[None]):
    """Checks for the processes and open files that CRIU does not support, and saves no state."""

    name = "process-checks"

    def inspect(self, task: TaskProcesses) -> None:
        lasting, deadline = set(_obstacles_while_running(task)), time.monotonic() + LASTING_SECONDS
        while lasting and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            lasting &= set(_obstacles_while_running(task.refreshed()))
        if lasting:
            raise Refusal(task.reason(*obstacle) for obstacle in sorted(lasting))

    async def save(self, task: StoppedTask) -> None:
        for _, pid, predicate in _obstacles(task):
            raise task.refusal(TRANSIENT, pid, predicate)


def _obstacles_while_running(task: TaskProcesses) -> Iterator[_Obstacle]:
    """Yield the obstacles of a running task, including those of its open files.

    Files are not examined during the freeze, because a shared file system may hang. The dump's own checks then stop the
    move without harming the task.
    """
    yield from _obstacles(task)
    for file in task.descriptors:
        if file.target.startswith(b"/") and not within(file.target, (b"/proc", b"/dev/pts")):
            # The file has been closed, or is on a user's FUSE mount, which denies root.
            with suppress(OSError):
                if obstacle := _reopening_obstacle(file, task):
                    yield obstacle[0], file.pid, f"has {display_path(file.target)} open, {obstacle[1]}. {REMEDY_CLOSE}"


def _reopening_obstacle(file: Descriptor, task: TaskProcesses) -> tuple[ReasonCode, str] | None:
    """Return a code and a clause for a file that cannot be opened again by its path."""
    root, is_own = b"/proc/%d/root" % file.pid, task.isolation.travels(task.spec, file.target)
    if not file.target.endswith(syscalls.DELETED) or os.path.lexists(root + file.target):
        if not is_own and syscalls.file_type(file.link) == stat.S_IFLNK:
            return ReasonCode.KERNEL_OBJECT, "which is a symbolic link outside its own folders"
    elif is_own:  # CRIU briefly re-creates a deleted file at its old path, together with any missing folder.
        folder = file.target
        while task.spec.is_own(folder := os.path.dirname(folder)):
            with suppress(FileNotFoundError, NotADirectoryError):
                if not stat.S_ISDIR(os.lstat(root + folder).st_mode):
                    clause = f"whose folder {display_path(folder)} has been replaced by a file or a link"
                    return ReasonCode.FILE_UNLINKED, clause
    return None


def _obstacles(task: TaskProcesses) -> Iterator[_Obstacle]:
    stats = {pid: process_info.stat_fields(pid) for pid in task.pids if pid != task.shepherd}
    # Exiting processes have released their memory, and kcmp would report that they all share it.
    stats = {pid: fields for pid, fields in stats.items() if fields and int(fields[_VIRTUAL_SIZE])}
    yield from _sharing_obstacles({pid: int(fields[_PARENT]) for pid, fields in stats.items()})
    for pid, fields in stats.items():
        if int(fields[_EXIT_SIGNAL]) != signal.SIGCHLD:
            problem = "was cloned to end without a SIGCHLD, which CRIU cannot restore."
            yield ReasonCode.FAMILY, pid, f"{problem} {REMEDY_END}"
        if process_info.link_target(pid, "exe").startswith(b"/memfd:"):
            yield ReasonCode.KERNEL_OBJECT, pid, f"was started from a memfd, which CRIU cannot restore. {REMEDY_END}"
    yield from _files_in_proc(task)


def _sharing_obstacles(parents: dict[int, int]) -> Iterator[_Obstacle]:
    """Yield an obstacle for each kernel object that processes share in a way that CRIU cannot restore.

    CRIU restores only a shared descriptor table, and only if each child shares it with its parent.
    """
    for kind, what in ((syscalls.KCMP_VM, "all of its memory"), (syscalls.KCMP_FS, "its working folder and umask")):
        for group in _sharing_groups(list(parents), kind):
            cause = "as between vfork and exec" if kind == syscalls.KCMP_VM else "through CLONE_FS"
            problem = f"shares {what} with another process, {cause}, which CRIU cannot save."
            remedy = "The task can move once one of them ends or starts a program."
            yield ReasonCode.FAMILY, max(group), f"{problem} {remedy}"
    for group in _sharing_groups(list(parents), syscalls.KCMP_FILES):
        if len(roots := [pid for pid in group if parents[pid] not in group]) > 1:
            problem = "shares its table of descriptors with a process other than its parent, which CRIU cannot restore."
            yield ReasonCode.FAMILY, max(roots), f"{problem} {REMEDY_END}"


def _sharing_groups(pids: list[int], kind: int) -> list[set[int]]:
    """Return each set of two or more processes that share a kernel object of this kind."""
    key = cmp_to_key(partial(syscalls.kcmp, kind=kind))
    return [group for _, equal in groupby(sorted(pids, key=key), key) if len(group := set(equal)) > 1]


def _files_in_proc(task: TaskProcesses) -> Iterator[_Obstacle]:
    """Yield an obstacle for each open file in /proc that CRIU could not open again by its path.

    For a process that has ended, CRIU starts a temporary process with the same PID, which has no other threads.
    """
    for file in task.descriptors:
        if not (match := _IN_PROC.fullmatch(file.target)):
            continue
        folder, rest = b"/proc/%d/root/proc/%s" % (file.pid, match[1]), match[2] or b""
        if not os.path.exists(folder):
            whose = "a process that has ended" if b"/" in rest[1:] else None
        elif not os.path.lexists(folder + rest):
            whose = "a thread or descriptor that is gone"
        else:
            whose = None if task.isolation.has_own_pids or _is_in_task(task, int(match[1])) else "a process that stays"
        if whose:
            problem = f"has {display_path(file.target)} open, which describes {whose}."
            yield ReasonCode.KERNEL_OBJECT, file.pid, f"{problem} {REMEDY_CLOSE}"


def _is_in_task(task: TaskProcesses, pid: int) -> bool:
    """Return whether a PID is the task's. A zombie is not among the task's living processes, but its parent is."""
    parent = process_info.stat_fields(pid)[_PARENT : _PARENT + 1]
    return pid in task.threads or any(int(number) in task.pids for number in parent)
