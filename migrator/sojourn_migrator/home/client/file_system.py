"""Answers the kernel's requests about names and statuses. Each public method is a callback of libfuse.

A callback's pointers are valid only up to its first `yield`.
"""

import ctypes
import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sojourn_migrator.home import wire
from sojourn_migrator.home.client.connection import SILENCE_SECONDS, HomeConnection, Steps
from sojourn_migrator.home.client.libfuse import KernelRequest, OpenInfo
from sojourn_migrator.home.client.nodes import CACHE_SECONDS, ROOT_ID, FileNode, NodeTable
from sojourn_migrator.home.client.unsynced import DataChange, UnsyncedChanges
from sojourn_migrator.messages.keeper import FIRST_TASK_PID

_FOR_EVER_SECONDS = 1e9
_MODE, _UID, _GID, _SIZE, _ATIME, _MTIME, _ATIME_NOW, _MTIME_NOW = 1, 2, 4, 8, 16, 32, 128, 256
_RENAME_EXCHANGE = 2
# After this many lookups in one folder within `CACHE_SECONDS`, the statuses of so many entries are fetched at once.
_FETCH_AFTER = {4: 128, 16: 1024, 64: 8192}


class NameOperations:
    """Has the callbacks that need no open file."""

    def __init__(self, connection: HomeConnection, nodes: NodeTable, unsynced: UnsyncedChanges) -> None:
        self._connection, self._nodes, self._unsynced = connection, nodes, unsynced
        self._volumes: dict[int, tuple[float, tuple[int, ...]]] = {}  # by device, each with its time of expiry

    def lookup(self, kernel: KernelRequest, folder: FileNode, name: bytes) -> Steps:
        nodes, known = self._nodes, folder.children.get(name)
        if known and known.is_fixed:
            kernel.reply_entry(known.id, known.status, known.inode, 0.0, _FOR_EVER_SECONDS)
            return
        until, count, statuses = nodes.listings.get(folder) or (0.0, 0, {})
        if until < (now := time.monotonic()):
            until, count, statuses = now + CACHE_SECONDS, 0, {}
        retry = nodes.retries.get(kernel.pid) if nodes.retries else None
        if retry and retry.name == name and now < retry.until:
            retry.name, retry.node = b"", None
            reply = yield wire.HoldFile(folder.entry(name), retry.handle)
            retry.node = self._reply_entry(kernel, folder, name, reply)
            # The kernel may look a file up twice before it opens it. After any other outcome, the try is over.
            retry.name = name if stat.S_ISREG(reply.status.mode) else b""
            return
        if status := statuses.pop(name, None):
            node = nodes.enter(folder, name, status, until)
            kernel.reply_entry(node.id, node.show(), node.inode, until - now, until - now)
            return
        # That a name is missing is never cached, so a task sees at once what another has made.
        try:
            reply = yield wire.StatFile(folder.entry(name))
        except FileNotFoundError:
            folder.detach(name)
            raise
        self._reply_entry(kernel, folder, name, reply)
        listing = nodes.listings[folder] = until, count + 1, nodes.listings.get(folder, (0, 0, {}))[2] if count else {}
        if limit := _FETCH_AFTER.get(count + 1):
            fetched = yield wire.StatEntries(folder.place(), limit)
            listing[2].update(fetched.statuses)  # A change since the request has dropped this listing.

    def forget(self, kernel: KernelRequest, node: FileNode, count: int) -> None:
        self._nodes.forget(node, count)
        kernel.reply("none")

    def getattr(self, kernel: KernelRequest, node: FileNode, _: OpenInfo) -> Steps:
        if node.fresh_until < time.monotonic() and not self._is_described_locally(kernel, node):
            try:
                node.update((yield wire.StatFile(node.place())).status)
            except OSError:
                if not node.is_fixed:  # The home may lack a folder that only leads to a mount point.
                    raise
        kernel.reply_status(node.show(), node.inode, max(0.0, node.fresh_until - time.monotonic()))

    def _is_described_locally(self, kernel: KernelRequest, node: FileNode) -> bool:
        """Return whether to give a folder's last known status, because asking would make the task need its home."""
        connection = self._connection
        if node.is_fixed and (connection.channel is None or connection.waited_seconds > SILENCE_SECONDS):
            return True
        return (node.is_fixed or bool(node.root_path)) and 0 < kernel.pid < FIRST_TASK_PID

    def setattr(self, kernel: KernelRequest, node: FileNode, wanted: Any, fields: int, info: OpenInfo) -> Steps:
        new = wanted[0]

        def timespec(value: Any, is_set: int, is_now: int) -> tuple[int, int]:
            if fields & is_now or not fields & is_set:
                return 0, wire.UTIME_NOW if fields & is_now else wire.UTIME_OMIT
            return value.tv_sec, value.tv_nsec

        times = *timespec(new.st_atimespec, _ATIME, _ATIME_NOW), *timespec(new.st_mtimespec, _MTIME, _MTIME_NOW)
        owner = new.st_uid if fields & _UID else -1, new.st_gid if fields & _GID else -1
        # The home's truncate sets the time by itself. Setting it once more would need the file's owner.
        sets_times = fields & (_ATIME | _MTIME | _ATIME_NOW | _MTIME_NOW) and not fields & _SIZE
        request = wire.SetStatus(
            wire.FilePlace(handle=info[0].fh) if info else node.place(by_name=bool(fields & _SIZE)),
            new.st_size if fields & _SIZE else None,
            owner if fields & (_UID | _GID) else None,
            new.st_mode if fields & _MODE else None,
            times if sets_times else None,
        )
        node.head = None
        node.update((yield from self._change(request)).status)
        if request.size is not None:
            self._unsynced.add_data(DataChange(self._connection.answered_id, node, request.size, None))
        kernel.reply_status(node.show(), node.inode, CACHE_SECONDS)

    def readlink(self, kernel: KernelRequest, node: FileNode) -> Steps:
        if node.head is None or node.fresh_until < time.monotonic():
            node.head = (yield wire.ReadLink(node.place())).data
        kernel.reply("readlink", node.head)

    def access(self, kernel: KernelRequest, node: FileNode, mode: int) -> Steps:
        if node.handles and not kernel.pid:  # The user helper of a move asks this about each open file, in the freeze.
            if node.unanswered_writes:
                yield wire.Barrier()
            node.raise_write_error()
            is_fresh, status = time.monotonic() < node.fresh_until, node.status
            if is_fresh and status.uid == kernel.uid and status.mode >> 6 & mode == mode:
                return
        if mode and not (mode == os.X_OK and self._is_described_locally(kernel, node)):
            yield wire.CheckMode(node.place(), mode)

    def statfs(self, kernel: KernelRequest, node: FileNode) -> Steps:
        until, numbers = self._volumes.get(node.status.device, (0.0, ()))
        if until < time.monotonic():  # CRIU asks once for each open file.
            numbers = (yield wire.StatVolume(node.place())).numbers
            self._volumes[node.status.device] = time.monotonic() + CACHE_SECONDS, numbers
        kernel.reply_volume(numbers)

    def mknod(self, kernel: KernelRequest, folder: FileNode, name: bytes, mode: int, device: int) -> Steps:
        return self._make(kernel, folder, name, wire.MakeEntry(folder.entry(name), mode, kernel.umask, b"", device))

    def mkdir(self, kernel: KernelRequest, folder: FileNode, name: bytes, mode: int) -> Steps:
        return self._make(kernel, folder, name, wire.MakeEntry(folder.entry(name), mode | stat.S_IFDIR, kernel.umask))

    def symlink(self, kernel: KernelRequest, folder: FileNode, target: bytes, name: bytes) -> Steps:
        return self._make(kernel, folder, name, wire.MakeEntry(folder.entry(name), stat.S_IFLNK, target=target))

    def link(self, kernel: KernelRequest, node: FileNode, folder_id: int, name: bytes) -> Steps:
        folder = self._folder(node, folder_id)
        yield from self._make(kernel, folder, name, wire.LinkEntry(node.place(), folder.entry(name)))

    def unlink(self, _: KernelRequest, folder: FileNode, name: bytes, is_folder: bool = False) -> Steps:
        with self.changing((folder, name)):
            yield wire.RemoveEntry(folder.entry(name), is_folder)
        if (node := folder.detach(name)) and is_folder:
            self._nodes.retire(node)
        self.record_name(folder, name)

    def rmdir(self, kernel: KernelRequest, folder: FileNode, name: bytes) -> Steps:
        return self.unlink(kernel, folder, name, is_folder=True)

    def rename(
        self, _: KernelRequest, folder: FileNode, name: bytes, new_id: int, new_name: bytes, flags: int
    ) -> Steps:
        new_folder = self._folder(folder, new_id)
        inode = node.status.inode if (node := folder.children.get(name)) else 0
        with self.changing((folder, name), (new_folder, new_name)):
            yield wire.RenameEntry(folder.entry(name, inode), new_folder.entry(new_name), flags)
        moved, replaced = folder.detach(name), new_folder.detach(new_name)
        if moved:
            new_folder.attach(new_name, moved)
        if replaced and flags & _RENAME_EXCHANGE:
            folder.attach(name, replaced)
        elif replaced and replaced.is_folder:
            self._nodes.retire(replaced)
        self.record_name(folder, name)
        self.record_name(new_folder, new_name)

    def getxattr(self, kernel: KernelRequest, node: FileNode, name: bytes | None, size: int) -> Steps:
        if name == b"security.capability":  # The kernel asks before each write, and the mount ignores capabilities.
            raise OSError(errno.ENODATA, "")
        kernel.reply_attribute((yield wire.GetAttribute(node.place(), name)).data, size)

    def listxattr(self, kernel: KernelRequest, node: FileNode, size: int) -> Steps:
        return self.getxattr(kernel, node, None, size)

    def setxattr(self, _: KernelRequest, node: FileNode, name: bytes, value: int, size: int, flags: int) -> Steps:
        yield from self._change(wire.SetAttribute(node.place(), name, ctypes.string_at(value, size), flags))
        node.fresh_until = 0.0

    def removexattr(self, _: KernelRequest, node: FileNode, name: bytes) -> Steps:
        yield from self._change(wire.SetAttribute(node.place(), name, None))
        node.fresh_until = 0.0

    @contextmanager
    def changing(self, *names: tuple[FileNode, bytes]) -> Iterator[None]:
        """Mark the block in which a request to change these names has no reply yet."""
        self._nodes.listings.clear()
        self._unsynced.changing.update(names)
        try:
            yield
        finally:
            self._unsynced.changing.difference_update(names)

    def record_name(self, folder: FileNode, name: bytes) -> None:
        """Note that the request which has just been answered has changed what a name leads to."""
        folder.fresh_until = 0.0
        self._unsynced.names[folder, name] = self._connection.answered_id, folder.children.get(name)

    def _folder(self, beside: FileNode, kernel_id: int) -> FileNode:
        return beside.mount if kernel_id == ROOT_ID else self._nodes.by_id[kernel_id]

    def _change(self, request: wire.FileRequest) -> Steps:
        self._nodes.listings.clear()
        return (yield request)

    def _make(self, kernel: KernelRequest, folder: FileNode, name: bytes, request: wire.FileRequest) -> Steps:
        with self.changing((folder, name)):
            reply = yield request
        self._reply_entry(kernel, folder, name, reply)
        self.record_name(folder, name)

    def _reply_entry(self, kernel: KernelRequest, folder: FileNode, name: bytes, reply: wire.FileReply) -> FileNode:
        assert reply.status is not None
        node = self._nodes.enter(folder, name, reply.status)
        if not kernel.reply_entry(
            node.id, node.show(), node.inode, CACHE_SECONDS * bool(node.fresh_until), CACHE_SECONDS
        ):
            self._nodes.forget(node, 1)
        return node
