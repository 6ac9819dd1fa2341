"""Answers the kernel's requests about open files and folders. Each public method is a callback of libfuse.

A callback's pointers are valid only up to its first `yield`.
"""

import ctypes
import errno
import os
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from sojourn.text import MIB
from sojourn_migrator.home import wire
from sojourn_migrator.home.client import unsynced
from sojourn_migrator.home.client.connection import HomeConnection, Steps
from sojourn_migrator.home.client.file_locks import LockOperations
from sojourn_migrator.home.client.file_system import NameOperations
from sojourn_migrator.home.client.libfuse import FuseSession, KernelRequest, OpenInfo
from sojourn_migrator.home.client.nodes import CACHE_SECONDS, FileHandle, FileNode, NodeTable, OpenRetry
from sojourn_migrator.home.client.unsynced import DataChange, UnsyncedChanges
from sojourn_migrator.linux import process_info

_HEAD_BYTES = 128 << 10
# A write waits for the home, so that the program gets the home's error from that very write. Only once this much has
# been written through one handle are writes acknowledged at once, as on NFS, to keep the link busy.
_STREAMING_BYTES = MIB
_MAX_UNANSWERED_BYTES = 4 * MIB
_LEASE_PAUSE_SECONDS = 0.02
_CAP_DAC_OVERRIDE = 1 << 1


class OpenFileOperations:
    """Has the callbacks that open, read, write and close."""

    def __init__(
        self,
        connection: HomeConnection,
        nodes: NodeTable,
        changes: UnsyncedChanges,
        sessions: Mapping[FileNode, FuseSession],
        others: tuple[NameOperations, LockOperations],
    ) -> None:
        self._connection, self._nodes, self._unsynced, self._sessions = connection, nodes, changes, sessions
        self._names, self._locks = others
        self._unanswered_bytes = 0
        self.unseen_errors: dict[FileHandle, tuple[bytes, int]] = {}  # each with its path, until a process has got it

    def open(self, kernel: KernelRequest, node: FileNode, info: OpenInfo) -> Steps:
        handle, thread = FileHandle(node, info[0].flags & ~os.O_CREAT), kernel.pid
        is_read = not handle.flags & (os.O_ACCMODE | os.O_TRUNC) and node.cached_stamp != node.stamp
        if handle.flags & os.O_TRUNC:
            self._nodes.listings.clear()
        retry, name = self._nodes.retries.pop(thread, None), node.names[-1] if node.names else None
        is_held = retry and retry.node is node and time.monotonic() < retry.until
        try:
            place = wire.FilePlace(handle=retry.handle) if retry and is_held else node.place(by_name=True)
            request = wire.OpenHandle(place, handle.id, handle.flags, _HEAD_BYTES * is_read)
            reply = yield from _open_when_free(kernel, request)
        except OSError as error:
            if error.errno == errno.ESTALE:  # The kernel now looks the name up again, and retries.
                self._expect_retry(thread, node, name)
            raise
        finally:
            self._end_retry(retry)
        node.update(reply.status)
        node.head = reply.data if is_read and not node.unanswered_writes else None
        if handle.flags & os.O_TRUNC:
            self._unsynced.add_data(DataChange(self._connection.answered_id, node, 0, None))
        if node.stamp != node.shown_stamp:
            self._sessions[node.mount].invalidate_status(node.kernel_id)
        keep_cache, node.cached_stamp = node.cached_stamp == node.stamp, node.stamp if reply.number else None
        yield from self._register(handle, kernel.reply_open(handle.id, keep_cache, _bypasses_cache(handle)))

    def _expect_retry(self, thread: int, node: FileNode, name: tuple[FileNode, bytes] | None) -> None:
        retries, now = self._nodes.retries, time.monotonic()
        if name and name[0].children.get(name[1]) is node:
            name[0].detach(name[1])
        for other in [other for other, retry in retries.items() if retry.until < now]:
            self._end_retry(retries.pop(other))
        if thread:
            retries[thread] = OpenRetry(node.last_name, now + CACHE_SECONDS)

    def _end_retry(self, retry: OpenRetry | None) -> None:
        def close(handle: int) -> Steps:
            yield wire.CloseHandle(handle)

        if retry and retry.node:
            self._connection.start(close(retry.handle))

    def create(self, kernel: KernelRequest, folder: FileNode, name: bytes, mode: int, info: OpenInfo) -> Steps:
        handle = FileHandle(folder, info[0].flags)
        request = wire.OpenHandle(folder.entry(name), handle.id, handle.flags | os.O_CREAT, 0, mode, kernel.umask)
        try:
            with self._names.changing((folder, name)):
                reply = yield request
        except OSError as error:  # Somebody may have made a symbolic link since the kernel's lookup.
            raise OSError(errno.ESTALE, "") if error.errno == errno.ELOOP else error from None
        node = handle.node = self._nodes.enter(folder, name, reply.status)
        self._names.record_name(folder, name)
        arguments = node.id, node.show(), node.inode, CACHE_SECONDS, handle.id, _bypasses_cache(handle)
        yield from self._register(handle, kernel.reply_create(*arguments))

    def opendir(self, kernel: KernelRequest, node: FileNode, info: OpenInfo) -> Steps:
        handle = FileHandle(node, os.O_DIRECTORY | info[0].flags & os.O_NOATIME)
        reply = yield wire.OpenHandle(node.place(), handle.id, handle.flags)
        node.update(reply.status)
        yield from self._register(handle, kernel.reply_open(handle.id))

    def _register(self, handle: FileHandle, is_taken: bool) -> Steps:
        if is_taken:
            self._nodes.handles[handle.id] = handle
            handle.node.handles.append(handle)
        else:
            yield wire.CloseHandle(handle.id)

    def readdir(self, kernel: KernelRequest, _: FileNode, size: int, position: int, info: OpenInfo) -> Steps:
        """Pass the home's own positions on, so that a listing can go on after a move to the home or away from it."""
        handle = self._nodes.handles[info[0].fh]
        if position != handle.position or not position or not (handle.entries or handle.has_last_entries):
            reply = yield wire.ReadEntries(handle.id, position)
            handle.entries, handle.position, handle.has_last_entries = list(reply.entries), position, bool(reply.number)
        if count := kernel.reply_entries(handle.entries, size):
            handle.position = handle.entries[count - 1][3]
            del handle.entries[:count]

    def read(self, kernel: KernelRequest, node: FileNode, size: int, offset: int, info: OpenInfo) -> Steps:
        head = node.head
        if head is not None and offset < len(head) and (offset + size <= len(head) or len(head) == node.status.size):
            node.head = head if offset + size < len(head) else None
            kernel.reply_data(head[offset : offset + size])
        else:
            kernel.reply_data((yield wire.ReadData(info[0].fh, offset, size)).data)

    def write(self, kernel: KernelRequest, node: FileNode, data: int, size: int, offset: int, info: OpenInfo) -> Steps:
        handle, is_of_mapping = self._nodes.handles[info[0].fh], info[0].writepage
        flags = 0 if is_of_mapping else info[0].flags
        append = bool(flags & os.O_APPEND)
        request = wire.WriteData(handle.id, offset, ctypes.string_at(data, size), append)
        kernel.must_complete = True
        if not is_of_mapping:
            self._raise_deferred(handle)
        handle.written_bytes += size
        has_room = self._unanswered_bytes < _MAX_UNANSWERED_BYTES and self._unsynced.size_bytes < unsynced.MAX_BYTES
        if (
            handle.written_bytes > _STREAMING_BYTES
            and has_room
            and not (append or is_of_mapping or handle.is_short_of_room)
        ):
            kernel.reply("write", size)
        self._nodes.listings.clear()
        node.head, node.cached_stamp, node.fresh_until = None, None, 0.0
        node.unanswered_writes += 1
        self._unanswered_bytes += size
        try:
            reply = yield request
        except OSError as error:
            if kernel.is_answered or is_of_mapping:
                self._defer(handle, error.errno or errno.EIO)
            raise
        finally:
            node.unanswered_writes -= 1
            self._unanswered_bytes -= size
        node.update(reply.status)
        (written_at, count), handle.is_short_of_room = reply.numbers, bool(reply.number)
        self._unsynced.add_data(DataChange(self._connection.answered_id, node, written_at, request.data[:count]))
        if count < size and (kernel.is_answered or is_of_mapping):
            self._defer(handle, errno.ENOSPC)
        if self._unsynced.size_bytes >= unsynced.MAX_BYTES and not kernel.is_answered:
            self._unsynced.all_synced((yield wire.SyncChanges(wait=True)).number)
        if _bypasses_cache(handle) and not is_of_mapping:
            yield from self._finish_uncached_write(handle, flags)
        kernel.reply("write", count)
        if written_at != offset and not _bypasses_cache(handle):  # Others have appended, so the pages are wrong.
            yield self._page_dropper(node)

    def _finish_uncached_write(self, handle: FileHandle, flags: int) -> Steps:
        """Do what the kernel does only for a write through its cache: heed O_SYNC, and let readers see the data."""
        if flags & os.O_DSYNC:
            yield from self._sync(handle, data_only=flags & os.O_SYNC != os.O_SYNC)
        if any(other.flags & os.O_ACCMODE != os.O_WRONLY for other in handle.node.handles):
            yield self._page_dropper(handle.node)

    def _defer(self, handle: FileHandle, number: int) -> None:
        if not handle.error:
            self.unseen_errors[handle] = handle.node.path, number
        handle.error = number

    def _raise_deferred(self, handle: FileHandle) -> None:
        """Raise a handle's error, and keep it. The kernel hides an error of a write's second part from the program."""
        if handle.error:
            self.unseen_errors.pop(handle, None)
            raise OSError(handle.error, os.strerror(handle.error))

    def _page_dropper(self, node: FileNode) -> Callable[[], None]:
        return partial(self._sessions[node.mount].invalidate_pages, node.kernel_id)

    def fallocate(self, _: KernelRequest, node: FileNode, mode: int, offset: int, length: int, info: OpenInfo) -> Steps:
        self._nodes.listings.clear()
        node.head = None
        node.update((yield wire.AllocateSpace(handle := info[0].fh, mode, offset, length)).status)
        if mode & ~1:  # A hole is not among the changes that can be repeated after a crash of the home.
            yield from self._sync(self._nodes.handles[handle], data_only=True)
        else:
            self._unsynced.add_data(DataChange(self._connection.answered_id, node, node.status.size, None))

    def lseek(self, kernel: KernelRequest, node: FileNode, offset: int, whence: int, info: OpenInfo) -> Steps:
        request = wire.SeekData(info[0].fh, offset, whence)
        # What was written through a mapping is still a hole on the home, and the kernel does not write it first.
        if any(other.flags & os.O_ACCMODE == os.O_RDWR for other in node.handles):
            yield self._page_dropper(node)
        kernel.reply("lseek", (yield request).number)

    def fsync(self, kernel: KernelRequest, node: FileNode, data_only: int, info: OpenInfo) -> Steps:
        if kernel.pid:
            yield from self._sync(self._nodes.handles[info[0].fh], bool(data_only))
            return
        # The user helper of a move only wants the dirty pages of mappings written. `ReachHome` then syncs all files.
        if node.unanswered_writes:
            yield wire.Barrier()
        node.raise_write_error()

    fsyncdir = fsync

    def _sync(self, handle: FileHandle, data_only: bool) -> Steps:
        yield wire.SyncFile(handle.id, data_only)
        self._unsynced.file_synced(handle.node, self._connection.answered_id)
        try:
            self._raise_deferred(handle)
        finally:
            handle.error = 0

    def flush(self, kernel: KernelRequest, node: FileNode, info: OpenInfo) -> Steps:
        """Make the writes visible to whoever opens the file next, and release the closing process's POSIX locks."""
        handle, owner, is_of_task = self._nodes.handles[info[0].fh], info[0].lock_owner, bool(kernel.pid)
        if node.unanswered_writes:
            yield wire.Barrier()
        yield from self._locks.drop(handle, owner)
        # An exiting process closes its files, but learns nothing from that.
        if is_of_task and handle.error and not (kernel.is_answered or process_info.is_exiting(kernel.pid)):
            self._raise_deferred(handle)

    def release(self, kernel: KernelRequest, node: FileNode, info: OpenInfo) -> Steps:
        handle = self._nodes.handles[info[0].fh]
        kernel.reply("err", 0)
        yield from self._locks.drop(handle, None)
        node.handles.remove(handle)
        if not node.handles:
            node.head = None
        try:
            yield wire.CloseHandle(handle.id)
        finally:  # A new server must be given the handle for as long as a request may need it.
            del self._nodes.handles[handle.id]

    releasedir = release


def _open_when_free(kernel: KernelRequest, request: wire.OpenHandle) -> Steps:
    """Open a file. If a program on the home has a lease on it, wait here, since the server waits for nothing."""
    while True:
        try:
            return (yield request)
        except BlockingIOError:
            if request.flags & os.O_NONBLOCK:
                raise
        except PermissionError:
            if request.as_owner or not _overrides_modes(kernel.pid):
                raise
            request = replace(request, as_owner=True)
            continue
        yield _LEASE_PAUSE_SECONDS
        if kernel.is_interrupted:
            raise OSError(errno.EINTR, "")


def _overrides_modes(thread: int) -> bool:
    """Return whether a thread may ignore modes, as a task's processes may while CRIU restores them."""
    return bool(thread and int(process_info.status_fields(thread).get("CapEff", "0"), 16) & _CAP_DAC_OVERRIDE)


def _bypasses_cache(handle: FileHandle) -> bool:
    """Return whether the handle only appends. Through the page cache, one append could become two on the home."""
    return handle.flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND
