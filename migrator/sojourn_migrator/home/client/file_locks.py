"""Answers the kernel's requests about locks, which the server holds on the home.

As on NFS, a lock also makes the file coherent: its pages are written before a release, and dropped after a grant.
"""

import errno
import fcntl
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sojourn_migrator.home import control, wire
from sojourn_migrator.home.client.connection import Steps
from sojourn_migrator.home.client.libfuse import FuseSession, KernelRequest, OpenInfo
from sojourn_migrator.home.client.nodes import FileHandle, FileNode, NodeTable
from sojourn_migrator.home.sqlite_wal import INDEX_SUFFIX, LOG_SUFFIX

# The server never waits for a lock, so that it can answer the task's other requests. The client asks again instead.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.05


@dataclass
class HeldLocks:
    """The locks that one owner has on one file."""

    handle: FileHandle
    owner: int
    is_flock: bool
    pid: int
    ranges: tuple[wire.LockRange, ...]


class LockOperations:
    """Has the callbacks for locks, and knows which locks the task has. The kernel does not record them."""

    def __init__(self, nodes: NodeTable, sessions: Mapping[FileNode, FuseSession]) -> None:
        self._nodes, self._sessions = nodes, sessions
        self.held: dict[tuple[FileNode, int, bool], HeldLocks] = {}

    def getlk(self, kernel: KernelRequest, _: FileNode, info: OpenInfo, lock: Any) -> Steps:
        handle, owner = self._nodes.handles[info[0].fh], info[0].lock_owner
        if lock[0].l_start == control.HANDLE_QUERY_OFFSET and not kernel.pid:
            handle.own_lock_owner = owner
            kernel.reply_lock(fcntl.F_RDLCK, handle.id, 1)
        elif found := (yield wire.FindLock(handle.id, owner, _range_of(lock))).locks:
            kernel.reply_lock(fcntl.F_WRLCK if found[0].exclusive else fcntl.F_RDLCK, found[0].start, found[0].length)
        else:
            kernel.reply_lock(fcntl.F_UNLCK)

    def setlk(self, kernel: KernelRequest, _: FileNode, info: OpenInfo, lock: Any, waits: int) -> Steps:
        request = wire.SetLock(info[0].fh, info[0].lock_owner, False, _range_of(lock), lock[0].l_type == fcntl.F_UNLCK)
        return self._set(kernel, request, lock[0].l_pid, bool(waits))

    def flock(self, kernel: KernelRequest, _: FileNode, info: OpenInfo, operation: int) -> Steps:
        whole_file = wire.LockRange(bool(operation & fcntl.LOCK_EX), 0, 0)
        request = wire.SetLock(info[0].fh, info[0].lock_owner, True, whole_file, bool(operation & fcntl.LOCK_UN))
        return self._set(kernel, request, 0, not operation & fcntl.LOCK_NB)

    def _set(self, kernel: KernelRequest, request: wire.SetLock, pid: int, waits: bool) -> Steps:
        handle, pause = self._nodes.handles[request.handle], _FIRST_PAUSE_SECONDS
        node, key = handle.node, (handle.node, request.owner, request.is_flock)
        invalidate = partial(self._sessions[node.mount].invalidate_pages, node.kernel_id)
        if key in self.held and handle.flags & os.O_ACCMODE and not request.range.exclusive:
            yield invalidate
        while True:
            try:
                reply = yield request
                break
            except BlockingIOError:
                if request.is_flock:  # A flock that cannot be converted is gone.
                    self.held.pop(key, None)
                if not waits:
                    raise
            yield (pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            if kernel.is_interrupted:
                raise OSError(errno.EINTR, "")
        node.update(reply.status)
        if reply.locks:
            pid = pid or (self.held[key].pid if key in self.held else 0)
            self.held[key] = HeldLocks(handle, request.owner, request.is_flock, pid, reply.locks)
        else:
            self.held.pop(key, None)
        if kernel.is_answered:  # The process was killed while it waited for a silent home.
            yield from self.drop(handle, None)
        elif not request.unlock:
            node.head = node.cached_stamp = None
            self._nodes.listings.clear()
            yield invalidate
        # SQLite locks only the index to use a database's files, and only the database file when it closes them.
        is_closing = request.range.exclusive and not request.unlock
        for other in _siblings(node, INDEX_SUFFIX) if reply.number else _siblings(node, b"") if is_closing else ():
            other.head = other.cached_stamp = None
            other.fresh_until = 0.0
            yield partial(self._sessions[other.mount].invalidate_pages, other.kernel_id)

    def drop(self, handle: FileHandle, owner: int | None) -> Steps:
        """Release an owner's POSIX locks on the handle's file, or without an owner the locks of the handle itself."""
        if owner is None:
            keys = [key for key, held in self.held.items() if held.handle is handle]
        else:
            keys = [key] if (key := (handle.node, owner, False)) in self.held else []
        for key in keys:
            if self.held.pop(key, None):
                yield wire.DropLocks(handle.id, key[1], key[2])

    def listed(self) -> Iterator[control.ServedLock]:
        for held in self.held.values():
            kind = "FLOCK" if held.is_flock else "OFDLCK" if held.owner == held.handle.own_lock_owner else "POSIX"
            yield control.ServedLock(held.handle.id, kind, held.pid, held.ranges)


def _siblings(node: FileNode, suffix: bytes) -> list[FileNode]:
    """Return the other files of the SQLite database in WAL mode, if any, whose file with this suffix is the node."""
    stems = ((folder, name.removesuffix(suffix)) for folder, name in node.names)
    stems = ((folder, stem) for folder, stem in stems if stem + INDEX_SUFFIX in folder.children)
    found = (folder.children.get(stem + one) for folder, stem in stems for one in (b"", LOG_SUFFIX, INDEX_SUFFIX))
    return [other for other in found if other and other is not node]


def _range_of(lock: Any) -> wire.LockRange:
    return wire.LockRange(lock[0].l_type == fcntl.F_WRLCK, lock[0].l_start, lock[0].l_len)
