"""Gives a new server the client's state, after the home has rebooted or its server was killed.

Whatever cannot be put back is a *loss*. The task is then held, so that it does not rely on a lost lock or file.
"""

import errno
import os

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.home import wire
from sojourn_migrator.home.client.connection import Steps
from sojourn_migrator.home.client.file_locks import LockOperations
from sojourn_migrator.home.client.nodes import FileHandle, FileNode, NodeTable
from sojourn_migrator.home.client.unsynced import UnsyncedChanges
from sojourn_migrator.refusal import REMEDY_HELD, bounded, display_path


class Recovery:
    """Holds the state of one recovery. `run` returns the losses."""

    def __init__(self, home: str, nodes: NodeTable, locks: LockOperations, unsynced: UnsyncedChanges) -> None:
        self._home, self._nodes, self._locks, self._unsynced = home, nodes, locks, unsynced
        self._losses: list[Reason] = []
        self._changed: set[FileNode] = set()  # the open files that somebody else has changed

    def run(self) -> Steps:
        self._nodes.listings.clear()
        self._nodes.distrust_folder_inodes()
        for handle in list(self._nodes.handles.values()):
            yield from self._reopen(handle)
        yield from self._retake_locks()
        yield from self._check_names()
        yield from self._repair_data()
        return bounded(dict.fromkeys(self._losses))

    def _reopen(self, handle: FileHandle) -> Steps:
        node, flags = handle.node, handle.flags & (os.O_ACCMODE | os.O_DIRECTORY | os.O_NOATIME)
        try:
            reply = yield wire.OpenHandle(node.place(by_name=True), handle.id, flags, as_owner=True)
        except OSError as error:
            if handle in node.handles:
                cause = "it was deleted or replaced" if error.errno == errno.ESTALE else error.strerror
                self._lose(ReasonCode.HOME_LOST_FILE, node.path, f"could not be opened again ({cause}) after")
        else:
            if reply.status.changed_ns > node.status.changed_ns and not node.is_folder:
                self._changed.add(node)

    def _retake_locks(self) -> Steps:
        for key, held in list(self._locks.held.items()):
            node = held.handle.node
            try:
                for one in held.ranges:
                    yield wire.SetLock(held.handle.id, held.owner, held.is_flock, one)
            except OSError:
                self._locks.held.pop(key, None)
                self._lose(ReasonCode.LOCK_LOST, node.path, "is no longer locked by the task after")
            else:
                if node in self._changed and not node.unanswered_writes:
                    self._lose(ReasonCode.FILE_CHANGED, node.path, "was changed without the task's lock after")

    def _check_names(self) -> Steps:
        """Check that the task's last creations, renames and removals have survived."""
        for (folder, name), (_, node) in list(self._unsynced.names.items()):
            if folder.path and (folder, name) not in self._unsynced.changing:
                try:
                    inode = (yield wire.StatFile(folder.entry(name))).status.inode
                except OSError:
                    inode = 0
                if not (node and node.is_folder and inode) and inode != (node.status.inode if node else 0):
                    path = folder.path + b"/" + name
                    self._lose(ReasonCode.HOME_LOST_FILE, path, "is not as the task left it just before")

    def _repair_data(self) -> Steps:
        changes, uncertain = self._unsynced.to_repair()
        for change in changes:
            node, size = change.node, change.offset if change.data is None else None
            try:
                place = node.place(by_name=True)
                reply = yield wire.RepairData(place, node.status.changed_ns, change.offset, change.data or b"", size)
                is_whole = not (reply.number and node in uncertain)
            except OSError:
                is_whole = False
            if not is_whole:
                self._lose(ReasonCode.HOME_LOST_FILE, node.path, "lacks what the task wrote just before")

    def _lose(self, code: ReasonCode, path: bytes, predicate: str) -> None:
        subject = display_path(path) if path else "A deleted file"
        self._losses.append(Reason(code, f"{subject} {predicate} its home {self._home} restarted. {REMEDY_HELD}"))
