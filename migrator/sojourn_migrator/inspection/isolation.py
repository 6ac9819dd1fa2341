"""What separates a task's processes from the rest of their host: a pod, or for a plain process nothing."""

import os
from collections.abc import Container
from typing import Protocol

from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec, within
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, SUPPORT_FOLDER

Paths = tuple[bytes, ...]


class Isolation(Protocol):
    """Answers the questions on which the inspection of a pod and that of a plain process differ."""

    replaced_files: Paths  # the files that Sojourn mounts over the host's, and that are different files on each host
    name_cache_folders: Paths  # where the task may have mapped the caches of the host's nscd
    lowest_pid: int  # A process that the task would know by a lower PID belongs to CRIU or to the keeper.
    root_is_subreaper: bool  # whether the root of the restored tree adopts orphans from the start
    # Whatever is not the task's own is shared with the host, and stays behind in a move.
    has_own_pids: bool
    has_own_ipc: bool
    has_own_network: bool
    has_own_terminals: bool

    def is_own(self, spec: TaskSpec, path: bytes) -> bool:
        """Return whether a path is in the folders that the task can write to, and that travel with it."""

    def travels(self, spec: TaskSpec, path: bytes) -> bool:
        """Return whether a path is in the task's own folders, or in the pod's support folder."""

    def shepherd(self, root: int) -> int | None:
        """Return the PID of the shepherd, if there is one, given the root of the task's process tree."""

    def inner_pid(self, nspid: str) -> int:
        """Return the PID by which the task knows a process, given the NSpid field of the process's status."""

    def is_member(self, pid: int, living: Container[int]) -> bool:
        """Return whether a PID that the keeper sees names a process of the task, and will do so after a move."""

    def owns_namespace(self, pid: int, kind: bytes, target: bytes) -> bool:
        """Return whether a process's descriptor of a namespace, whose link says `target`, can move with the task."""

    def may_have_had_capabilities(self, user: User) -> bool:
        """Return whether a process of the task may have had capabilities at some time, even if it has none now."""


class PodIsolation(Isolation):
    """Describes a task in a pod, which has its own namespaces and temporary folders, and a shepherd as its root."""

    replaced_files = (b"/etc/hosts",)
    name_cache_folders = ()  # a pod hides nscd
    lowest_pid = FIRST_TASK_PID
    root_is_subreaper = has_own_pids = has_own_ipc = has_own_network = has_own_terminals = True

    def is_own(self, spec: TaskSpec, path: bytes) -> bool:
        return spec.is_own(path)

    def travels(self, spec: TaskSpec, path: bytes) -> bool:
        return spec.is_own(path) or within(path, (SUPPORT_FOLDER.encode(),))

    def shepherd(self, root: int) -> int | None:
        return root

    def inner_pid(self, nspid: str) -> int:
        return int(nspid.split()[:2][-1])  # the migrator sees the host's PID first, and the keeper does not see it

    def is_member(self, pid: int, living: Container[int]) -> bool:
        return pid >= FIRST_TASK_PID  # even if the process has ended

    def owns_namespace(self, pid: int, kind: bytes, target: bytes) -> bool:
        return os.readlink(b"/proc/%d/ns/%s" % (pid, kind)) == target

    def may_have_had_capabilities(self, user: User) -> bool:
        return user.uid == 0


class HostIsolation(Isolation):
    """Describes a plain process, which was started outside Sojourn and shares all namespaces with its host."""

    replaced_files = ()
    name_cache_folders = (b"/var/cache/nscd", b"/var/db/nscd", b"/var/lib/nscd")
    lowest_pid = 0
    root_is_subreaper = has_own_pids = has_own_ipc = has_own_network = has_own_terminals = False

    def is_own(self, spec: TaskSpec, path: bytes) -> bool:
        return False

    def travels(self, spec: TaskSpec, path: bytes) -> bool:
        return False

    def shepherd(self, root: int) -> int | None:
        return None

    def inner_pid(self, nspid: str) -> int:
        return int(nspid.split()[0])

    def is_member(self, pid: int, living: Container[int]) -> bool:
        return pid in living

    def owns_namespace(self, pid: int, kind: bytes, target: bytes) -> bool:
        return False

    def may_have_had_capabilities(self, user: User) -> bool:
        return True


POD: Isolation = PodIsolation()
HOST: Isolation = HostIsolation()
