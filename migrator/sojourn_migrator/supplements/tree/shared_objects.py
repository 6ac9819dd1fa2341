"""Finds what processes share, or keep apart, in ways that CRIU cannot restore. unsupported.py has the rest."""

import threading
from collections.abc import Iterator
from functools import cmp_to_key, partial
from itertools import pairwise

from sojourn_migrator import linux, strays
from sojourn_migrator.supplements.base import Processes
from sojourn_migrator.supplements.tree.shape import Member, Obstacle, Shape


def obstacles(task: Processes, members: list[Member], shape: Shape) -> Iterator[Obstacle]:
    living = [member.pid for member in members if not member.is_zombie]
    for member in shape.adopted:
        if not linux.compare(member.pid, member.parent, linux.KCMP_FILES) and strays.has_memory(member.pid):
            yield Obstacle(member.pid, "shares its table of descriptors (CLONE_FILES) with a parent in another session")
    linux.unshare(linux.CLONE_SYSVSEM)  # which leaves this thread with no list of adjustments, to compare with
    with_lists = [pid for pid in living if linux.compare(pid, threading.get_native_id(), linux.KCMP_SYSVSEM)]
    for one, other in pairwise(sorted(with_lists, key=cmp_to_key(partial(linux.compare, kind=linux.KCMP_SYSVSEM)))):
        if not linux.compare(one, other, linux.KCMP_SYSVSEM) and strays.has_memory(one) and strays.has_memory(other):
            yield Obstacle(other, "shares its SEM_UNDO with another process (CLONE_SYSVSEM)")
    for thread, pid in task.threads.items():
        if (
            thread != pid
            and linux.compare(thread, pid, linux.KCMP_SYSVSEM)
            and strays.has_memory(thread)
            and strays.has_memory(pid)
        ):
            yield Obstacle(pid, "has a thread with SEM_UNDO of its own")
    for pid, kind in ((pid, kind) for pid in living for kind in ("pid", "time") if not task.spec.user.uid):
        own, for_children = (strays.link_target(pid, f"ns/{name}") for name in (kind, f"{kind}_for_children"))
        if own != for_children and strays.has_memory(pid):  # a PID namespace has no link before its first process
            yield Obstacle(pid, f"has made a {kind} namespace for its children")


def traced_threads(task: Processes) -> Iterator[Obstacle]:
    """The survey sees only a tracer of a process's first thread."""
    for thread, pid in task.threads.items():
        if _is_traced(thread) and not _is_traced(pid):
            yield Obstacle(pid, "has a debugger attached to one of its threads")


def _is_traced(thread: int) -> bool:
    return strays.status_fields(thread).get("TracerPid", "0") != "0"
