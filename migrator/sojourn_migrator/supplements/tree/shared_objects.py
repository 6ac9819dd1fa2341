"""Finds kernel objects that processes share, or keep apart, in ways that CRIU cannot restore.

../unsupported.py has further checks of this kind.
"""

import threading
from collections.abc import Iterator
from functools import cmp_to_key, partial
from itertools import pairwise

from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.supplements.base import TaskProcesses
from sojourn_migrator.supplements.tree.planner import Obstacle, TreeMember, TreePlanner


def obstacles(task: TaskProcesses, members: list[TreeMember], planner: TreePlanner) -> Iterator[Obstacle]:
    living = [member.pid for member in members if not member.is_zombie]
    for member in planner.adopted:
        if not syscalls.kcmp(member.pid, member.parent, syscalls.KCMP_FILES) and process_info.has_memory(member.pid):
            yield Obstacle(member.pid, "shares its table of descriptors (CLONE_FILES) with a parent in another session")
    # This leaves the calling thread without a SEM_UNDO list, so a process that differs from it has one.
    syscalls.unshare(syscalls.CLONE_SYSVSEM)
    compare_undo_lists = partial(syscalls.kcmp, kind=syscalls.KCMP_SYSVSEM)
    with_lists = [pid for pid in living if compare_undo_lists(pid, threading.get_native_id())]
    for one, other in pairwise(sorted(with_lists, key=cmp_to_key(compare_undo_lists))):
        if not compare_undo_lists(one, other) and all(map(process_info.has_memory, (one, other))):
            yield Obstacle(other, "shares its SEM_UNDO with another process (CLONE_SYSVSEM)")
    for thread, pid in task.threads.items():
        if thread != pid and compare_undo_lists(thread, pid) and all(map(process_info.has_memory, (thread, pid))):
            yield Obstacle(pid, "has a thread with SEM_UNDO of its own")
    for pid, kind in ((pid, kind) for pid in living for kind in ("pid", "time") if not task.spec.user.uid):
        own, for_children = (process_info.link_target(pid, f"ns/{name}") for name in (kind, f"{kind}_for_children"))
        # A new PID namespace has no link until it has a process.
        if own != for_children and process_info.has_memory(pid):
            yield Obstacle(pid, f"has made a {kind} namespace for its children")


def traced_threads(task: TaskProcesses) -> Iterator[Obstacle]:
    """Yield an obstacle for each traced thread. The general inspection sees only a tracer of a first thread."""
    for thread, pid in task.threads.items():
        if _is_traced(thread) and not _is_traced(pid):
            yield Obstacle(pid, "has a debugger attached to one of its threads")


def _is_traced(thread: int) -> bool:
    return process_info.status_fields(thread).get("TracerPid", "0") != "0"
