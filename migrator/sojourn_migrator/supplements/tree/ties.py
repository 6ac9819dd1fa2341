"""Finds what processes share, or keep apart, in ways that CRIU cannot restore. unsupported.py has the rest."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cmp_to_key, partial
from itertools import pairwise

from sojourn.cgroups import read
from sojourn_migrator import linux
from sojourn_migrator.supplements.base import Processes
from sojourn_migrator.supplements.tree.shape import Member, Obstacle, Shape

_DESCRIPTORS, _SEM_UNDO = 2, 6  # kinds of kcmp
_CLONE_SYSVSEM = 0x40000
_TRACED = re.compile(r"^TracerPid:\t[1-9]", re.MULTILINE)


def obstacles(task: Processes, members: list[Member], shape: Shape) -> Iterator[Obstacle]:
    living = [member.pid for member in members if not member.is_zombie]
    for member in shape.adopted:
        if not _order(member.pid, member.parent, _DESCRIPTORS) and _has_memory(member.pid):
            yield Obstacle(member.pid, "shares its table of descriptors (CLONE_FILES) with a parent in another session")
    linux.unshare(_CLONE_SYSVSEM)  # which leaves this thread with no list of adjustments, to compare with
    with_lists = [pid for pid in living if _order(pid, threading.get_native_id(), _SEM_UNDO)]
    for one, other in pairwise(sorted(with_lists, key=cmp_to_key(partial(_order, kind=_SEM_UNDO)))):
        if not _order(one, other, _SEM_UNDO) and _has_memory(one) and _has_memory(other):
            yield Obstacle(other, "shares its SEM_UNDO with another process (CLONE_SYSVSEM)")
    for thread, pid in task.threads.items():
        if thread != pid and _order(thread, pid, _SEM_UNDO) and _has_memory(thread) and _has_memory(pid):
            yield Obstacle(pid, "has a thread with SEM_UNDO of its own")
    for pid, kind in ((pid, kind) for pid in living for kind in ("pid", "time") if not task.spec.user.uid):
        if _namespace(pid, kind) != _namespace(pid, f"{kind}_for_children") and _has_memory(pid):
            yield Obstacle(pid, f"has made a {kind} namespace for its children")


def traced_threads(task: Processes) -> Iterator[Obstacle]:
    """The survey sees only a tracer of a process's first thread."""
    for thread, pid in task.threads.items():
        if _TRACED.search(read(f"/proc/{thread}/status")) and not _TRACED.search(read(f"/proc/{pid}/status")):
            yield Obstacle(pid, "has a debugger attached to one of its threads")


def _order(one: int, other: int, kind: int) -> int:
    """It is 0 if the two share the thing. kcmp says 1 for less and 2 for greater."""
    try:
        return (0, -1, 1)[linux.syscall(linux.KCMP, one, other, kind, 0, 0)]
    except ProcessLookupError:
        return 1


def _has_memory(thread: int) -> bool:
    """A thread that is ending gives up its memory first, and then all the rest."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return bool(os.readlink(f"/proc/{thread}/exe"))
    return False


def _namespace(pid: int, name: str) -> str:
    with suppress(FileNotFoundError, ProcessLookupError):  # a PID namespace has no link before its first process
        return os.readlink(f"/proc/{pid}/ns/{name}")
    return ""
