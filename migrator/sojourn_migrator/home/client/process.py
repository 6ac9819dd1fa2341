"""The client's loop: it waits for the kernel, the server and the migrator, and passes each event to its handler."""

import errno
import os
import select
import signal
import socket
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sojourn.model.homes import FileStatus
from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.home import control, wire
from sojourn_migrator.home.client import unsynced
from sojourn_migrator.home.client.connection import SILENCE_SECONDS, FileOperation, HomeConnection, Steps
from sojourn_migrator.home.client.file_locks import LockOperations
from sojourn_migrator.home.client.file_system import NameOperations
from sojourn_migrator.home.client.libfuse import FuseSession, KernelRequest
from sojourn_migrator.home.client.nodes import ROOT_ID, FileNode, NodeTable
from sojourn_migrator.home.client.open_files import OpenFileOperations
from sojourn_migrator.home.client.recovery import Recovery
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.refusal import bounded, display_path

_TICK_SECONDS, _REPORT_SECONDS = 0.1, 1.0
_OUTSIDER_SECONDS = 2 * SILENCE_SECONDS  # CRIU and Sojourn's own processes wait this long for a silent home.
_KILLED_BY_SIGNAL = 0x400  # PF_SIGNALED, in the flags of /proc/PID/stat
_MAX_RENAMED = 32
_PLAIN_FOLDER = FileStatus(0, 1, stat.S_IFDIR | 0o755)
_CONTROL = (
    control.WatchClient, control.UseConnection, control.ContinueAfterLoss, control.ReachHome, control.FinishWrites,
    control.FindRenamedFolders, control.ListServedLocks, control.UseMarks,
)  # fmt: skip
# These signals do not end a process that has no handler for them.
_HARMLESS_SIGNALS = sum(
    1 << getattr(signal, f"SIG{name}") - 1 for name in ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
)
# The callbacks that work through a descriptor that is open already, or that reveal nothing.
_FOR_ANY_USER = frozenset({
    "fallocate", "flock", "flush", "forget", "fsync", "fsyncdir", "getattr", "getlk", "lseek", "read", "readdir",
    "release", "releasedir", "setlk", "statfs", "write",
})  # fmt: skip


class HomeClient:
    """Serves the FUSE mounts of one pod."""

    def __init__(
        self, view: FileView, server: str, uid: int, mounts: Mapping[bytes, int], listener: socket.socket
    ) -> None:
        """`mounts` has the descriptor of /dev/fuse for each folder that the host `server` serves."""
        self._home, self._uid, self._listener, self._is_logged = server, uid, listener, view.marks is not None
        self._connection = connection = HomeConnection(self._recover, self._in_thread)
        connection.marks = view.marks or connection.marks
        self._nodes, self._unsynced = nodes, changes = NodeTable(), unsynced.UnsyncedChanges()
        sessions: dict[FileNode, FuseSession] = {}
        self._locks = locks = LockOperations(nodes, sessions)
        names = NameOperations(connection, nodes, changes)
        self._files = OpenFileOperations(connection, nodes, changes, sessions, (names, locks))
        self._operations = names, self._files, locks
        self._sessions: dict[int, FuseSession] = {}
        for root in self._roots(view, mounts):
            fd = mounts[root.root_path]
            sessions[root] = self._sessions[fd] = FuseSession(fd, lambda name, root=root: self._callback(root, name))  # type: ignore[misc]
        self._threads, self._from_threads = ThreadPoolExecutor(4), deque[FileOperation]()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._watcher: control.ControlCall | None = None
        self._losses: tuple[Reason, ...] = ()
        self._reported = control.ClientStatus(None)
        self._reported_at = self._ticked_at = 0.0
        self._sync_at: float | None = None
        self._is_syncing = False

    def _roots(self, view: FileView, served: Iterable[bytes]) -> list[FileNode]:
        """Return the root of each mount, with the nodes that lead to the mount points below it."""
        known = {entry.path: entry.status for entry in view.home.paths}
        roots = {path: FileNode(known.get(path, _PLAIN_FOLDER), None, path) for path in served}
        for point in (Path(os.fsdecode(path)) for path in view.folders):
            above = next((folder for folder in point.parents if bytes(folder) in view.folders), None)
            if above and (node := roots.get(bytes(above))):
                for name in map(os.fsencode, point.relative_to(above).parts):
                    node = self._nodes.add_fixed(node, name, known.get(node.path + b"/" + name, _PLAIN_FOLDER))
        return list(roots.values())

    def _callback(self, root: FileNode, name: str) -> Callable[..., None] | None:
        method = next((getattr(part, name) for part in self._operations if hasattr(part, name)), None)
        nodes, advance = self._nodes.by_id, self._connection.advance
        is_for_root_only = self._uid == 0 and name not in _FOR_ANY_USER

        def steps(kernel: KernelRequest, node_id: int, *arguments: Any) -> Steps:
            assert method is not None
            node = root if node_id == ROOT_ID else nodes[node_id]
            # The server has root's rights for root's task, and a process that has given them up must not regain them.
            if is_for_root_only and kernel.uid and not (name == "lookup" and node.leads_to_mount(arguments[0])):
                raise OSError(errno.EACCES, "")
            try:
                yield from method(kernel, node, *arguments) or ()
            except OSError as error:
                if error.errno == errno.ESTALE:  # The kernel now looks the path up again, and must get fresh answers.
                    self._nodes.listings.clear()
                raise

        def callback(pointer: int, node_id: int, *arguments: object) -> None:
            kernel = KernelRequest(pointer)
            advance(FileOperation(steps(kernel, node_id, *arguments), kernel))

        if name == "symlink":  # Only this callback has another argument ahead of its node.
            return lambda pointer, target, node_id, link: callback(pointer, node_id, target, link)
        return method and callback

    def run(self) -> None:
        """Serve until the pod ends, which kills this process."""
        connection, sessions, poller = self._connection, self._sessions, select.poll()
        for fd in (*sessions, self._listener.fileno(), self._wake_fd):
            poller.register(fd, select.POLLIN)
        polled: tuple[int, int] | None = None
        events: list[tuple[int, int]] = []
        while True:
            wanted = (channel.connection.fileno(), channel.events) if (channel := connection.channel) else None
            if wanted != polled:
                if polled:
                    poller.unregister(polled[0])
                if polled := wanted:
                    poller.register(*polled)
            events = poller.poll(self._timeout_ms(had_events=bool(events)))
            for fd, mask in events:
                if session := sessions.get(fd):
                    if not session.process_request():
                        poller.unregister(fd)
                elif fd == self._wake_fd:
                    os.eventfd_read(fd)
                    while self._from_threads:
                        connection.advance(self._from_threads.popleft())
                elif fd == self._listener.fileno():
                    self._control(control.ControlCall(self._listener, _CONTROL))
                elif channel is connection.channel:
                    connection.on_events(mask)
            connection.wake_sleepers()
            if (now := time.monotonic()) > self._ticked_at + _TICK_SECONDS or connection.channel is None:
                self._ticked_at = now
                self._tick(now)

    def _timeout_ms(self, *, had_events: bool) -> float | None:
        if (at := self._connection.next_wake_up) is not None:
            return 1000 * min(max(0.0, at - time.monotonic()), _TICK_SECONDS)
        is_idle = not (had_events or self._connection.is_busy or self._unsynced)
        is_idle = is_idle and self._reported.traffic == self._connection.traffic
        return None if is_idle else 1000 * _TICK_SECONDS

    def _tick(self, now: float) -> None:
        if self._connection.waited_seconds > SILENCE_SECONDS:
            self._release_waiters()
        if self._unsynced and not self._is_syncing:
            self._sync_at = self._sync_at or now + unsynced.SYNC_SECONDS
            if now > self._sync_at or self._unsynced.size_bytes > unsynced.SYNC_BYTES:
                self._connection.start(self._sync_in_background())
        if self._watcher and (status := self._status()) != self._reported:
            is_urgent = status.wants_connection or status.losses or self._reported.traffic is None
            if is_urgent or now > self._reported_at + _REPORT_SECONDS:
                self._report(self._watcher)

    def _release_waiters(self) -> None:
        """Fail the requests of processes that have been killed, which could not end otherwise, and of outsiders."""
        for kernel in self._connection.waiting_requests():
            if (pid := kernel.pid) and process_info.cgroup_of(pid) != process_info.cgroup_of(os.getpid()):
                if _is_killed(pid):
                    kernel.reply("err", errno.EINTR)
            elif not kernel.must_complete and self._connection.waited_seconds > _OUTSIDER_SECONDS:
                kernel.reply("err", errno.EHOSTDOWN)

    def _sync_in_background(self) -> Steps:
        self._is_syncing, self._sync_at, wanted = True, None, self._connection.answered_id
        try:
            while (durable := (yield wire.SyncChanges(wait=False)).number) < wanted:
                yield _TICK_SECONDS
            self._unsynced.all_synced(durable)
        finally:
            self._is_syncing = False

    def _in_thread(self, work: Callable[[], None], operation: FileOperation) -> None:
        def run() -> None:
            work()
            self._from_threads.append(operation)
            os.eventfd_write(self._wake_fd, 1)

        self._threads.submit(run)

    def _recover(self) -> Steps:
        self._losses += yield from Recovery(self._home, self._nodes, self._locks, self._unsynced).run()
        while self._losses:
            yield _TICK_SECONDS

    def _status(self) -> control.ClientStatus:
        connection = self._connection
        # With locks or unsynced changes, a crash of the home must come to light even if the task is idle.
        wants = connection.channel is None and bool(connection.is_busy or self._locks.held or self._unsynced)
        return control.ClientStatus(connection.traffic, wants, self._losses)

    def _report(self, call: control.ControlCall) -> None:
        self._reported, self._reported_at, self._watcher = self._status(), time.monotonic(), None
        call.reply(self._reported)

    def _control(self, call: control.ControlCall) -> None:
        match call.request:
            case control.WatchClient(at_once):
                self._watcher = call
                if at_once or (status := self._status()).wants_connection or status.losses:
                    self._report(call)
            case control.UseConnection(key):
                self._connection.connect(socket.socket(fileno=call.fds[0]), key)
                self._reported = self._status()
                call.reply()
            case control.ContinueAfterLoss():
                self._losses = ()
                call.reply()
            case control.ReachHome(sync):
                self._connection.start(self._reach(call, sync))
            case control.UseMarks(marks):
                self._connection.start(self._use_marks(call, marks))
            case control.FinishWrites():
                self._connection.start(self._finish_writes(call))
            case control.FindRenamedFolders():
                self._connection.start(self._find_renamed(call))
            case control.ListServedLocks():
                call.reply(list(self._locks.listed()))

    def _reach(self, call: control.ControlCall, sync: bool) -> Steps:
        if not sync or self._connection.is_busy:
            yield wire.Barrier()
        if sync and self._is_logged:
            yield from self._sync_all()
        if sync and self._unsynced:
            self._unsynced.all_synced((yield wire.SyncChanges(wait=True)).number)
        call.reply()

    def _use_marks(self, call: control.ControlCall, marks: tuple[int, int]) -> Steps:
        yield from self._sync_all()
        self._connection.marks = marks
        call.reply()

    def _sync_all(self) -> Steps:
        if self._connection.has_changes:
            self._connection.has_changes = False
            self._unsynced.all_synced((yield wire.SyncChanges(wait=True)).number)

    def _finish_writes(self, call: control.ControlCall) -> Steps:
        if self._is_logged:  # A crash after the task's end must not take its results.
            yield from self._sync_all()
        if self._connection.has_unanswered_writes:
            yield wire.Barrier()
        problems = (
            f"{display_path(path)} on {self._home} ({os.strerror(n)})" for path, n in self._files.unseen_errors.values()
        )
        late = "It has ended without learning that a write failed, which leaves this file incomplete:"
        call.reply(bounded(Reason(ReasonCode.HOME_WRITE_FAILED, f"{late} {problem}.") for problem in problems))

    def _find_renamed(self, call: control.ControlCall) -> Steps:
        located = ((path, self._nodes.by_id.get(number)) for path, number, *_ in (yield wire.LocateFolders()).entries)
        renamed = (path for path, node in located if path and node and node.path != path)
        call.reply([path for path in renamed if not path.endswith(syscalls.DELETED)][:_MAX_RENAMED])


def _is_killed(thread: int) -> bool:
    """Return whether a thread is ending, or will end as soon as its request has an answer."""
    fields, status = process_info.stat_fields(thread), process_info.status_fields(thread)
    pending, shared, blocked, ignored, caught = (
        int(status.get(name, "0"), 16) for name in ("SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt")
    )
    is_fatal = (pending | shared) & ~(blocked | ignored | caught | _HARMLESS_SIGNALS)
    return not fields or bool(int(fields[6]) & _KILLED_BY_SIGNAL or is_fatal)
