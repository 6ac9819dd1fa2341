"""Serves the clients of one task, and ends a client's session once a later copy of the task has taken over."""

import errno
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable

import msgspec

from sojourn.protocol import epochs
from sojourn_migrator.home import control, wire
from sojourn_migrator.home.channel import FileChannel
from sojourn_migrator.home.server.locks import LockTable
from sojourn_migrator.home.server.logged_operations import LoggedOperations
from sojourn_migrator.home.server.operations import Operations
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.undo.job_log import JobLog

_IDLE_SECONDS = 10.0  # A server that has had no session for this long exits.
_GUARD_SECONDS = 0.05  # The server tries this often to make a shared WAL guard exclusive.
_DECODER, _encode = msgspec.msgpack.Decoder(wire.RequestFrame), msgspec.msgpack.Encoder().encode
_CONTROL = (control.ServeSession, control.ListSessions, control.EndSession, control.DowngradeWalGuards)
OpenLog = Callable[[], JobLog | None]


class _Session:
    """The state of the client in one pod. It outlasts the client's connections."""

    def __init__(self, host: str, operations: Operations, log: JobLog | None) -> None:
        self.host, self.operations, self.log, self.epoch = host, operations, log, 0
        self.channel: FileChannel | None = None
        self.is_new = True
        self.replies: deque[tuple[int, bytes]] = deque()  # those that the client may not have received, by id

    def answer(self, frame: wire.RequestFrame) -> bytes:
        """Return the reply to a request, and carry the request out unless that has been done."""
        if isinstance(frame.request, wire.Resumption):
            return _encode(wire.FileReply(number=int(not self.is_new)))
        self.is_new = False  # Only now is it certain that the client has had the reply to its `Resumption`.
        replies = self.replies
        while replies and replies[0][0] <= frame.answered:
            replies.popleft()
        if replies and frame.id <= replies[-1][0]:
            return next((reply for number, reply in replies if number == frame.id), _REFUSED)
        replies.append((frame.id, reply := _encode(self.operations.carry_out(frame))))
        return reply

    def disconnect(self) -> None:
        if self.channel:
            self.channel.connection.close()
            self.channel = None


_REFUSED = _encode(wire.FileReply(errno.EPROTO))


class TaskServer:
    """Runs the server's loop. There is one session for each of the task's pods, so there are two during a move."""

    def __init__(self, listener: socket.socket, view: FileView, open_log: OpenLog = lambda: None) -> None:
        self._listener, self._view, self._locks, self._open_log = listener, view, LockTable(), open_log
        self._sessions: dict[str, _Session] = {}
        self._epoch = 0  # the highest epoch under which a client has changed something

    @property
    def _logs(self) -> set[JobLog]:
        return {session.log for session in self._sessions.values() if session.log}

    def run(self) -> None:
        active_at = time.monotonic()
        while self._sessions or time.monotonic() - active_at < _IDLE_SECONDS:
            poller, by_fd = select.poll(), {}
            poller.register(self._listener, select.POLLIN)
            for session in self._sessions.values():
                if channel := session.channel:
                    by_fd[channel.connection.fileno()] = session
                    poller.register(channel.connection, channel.events)
            seconds = _IDLE_SECONDS if self._locks.guards.upgrade_all() else _GUARD_SECONDS
            events = poller.poll(1000 * min([seconds, *(log.settle_due() for log in self._logs)]))
            if self._sessions:  # The migrator's questions must not keep a server alive.
                active_at = time.monotonic()
            for fd, mask in events:
                if fd in by_fd:
                    self._serve(by_fd[fd], mask)
            if any(fd not in by_fd for fd, _ in events):
                self._control(control.ControlCall(self._listener, _CONTROL))

    def _serve(self, session: _Session, mask: int) -> None:
        if (channel := session.channel) is None:
            return
        try:
            if mask & select.POLLOUT:
                channel.send_backlog()
            for message in channel.receive() if mask != select.POLLOUT else ():
                frame = _DECODER.decode(message)
                if session.epoch > self._epoch and wire.changes_something(frame.request):
                    self._take_over(session)
                channel.send(session.answer(frame), more=isinstance(frame.request, wire.CloseHandle))
            channel.flush()
        except (OSError, msgspec.DecodeError):
            session.disconnect()

    def _take_over(self, session: _Session) -> None:
        """End the sessions of earlier copies. A copy changes a file only once it runs, and so has the task."""
        self._epoch = session.epoch
        for pod in [pod for pod, other in self._sessions.items() if other.epoch < session.epoch]:
            self._end(pod)

    def _end(self, pod: str) -> None:
        session = self._sessions.pop(pod)
        session.disconnect()
        session.operations.close()
        if session.log and session.log not in self._logs:
            session.log.close()

    def _new_session(self, pod: str, host: str, epoch: int) -> _Session:
        """A task that moves keeps its log. Any other copy opens it anew, since an undo may have replaced its files."""
        live = (one for one in self._sessions.values() if one.channel and not epochs.is_fenced(one.epoch, epoch))
        log, arguments = next((one.log for one in live), None) or self._open_log(), (pod, self._view, self._locks)
        return _Session(host, LoggedOperations(*arguments, log) if log else Operations(*arguments), log)

    def _control(self, call: control.ControlCall) -> None:
        match call.request:
            case control.ServeSession(pod, host, epoch, key):
                if epoch < self._epoch or (pod in self._sessions and self._sessions[pod].host != host):
                    os.close(call.fds[0])
                    call.reply()
                    return
                call.reply()  # Opening a log may have to wait for the balancer.
                session = self._sessions.get(pod) or self._new_session(pod, host, epoch)
                session.disconnect()
                session.channel = FileChannel(socket.socket(fileno=call.fds[0]), key, is_server=True)
                self._sessions[pod], session.epoch = session, epoch
            case control.ListSessions():
                call.reply([(pod, session.host, session.epoch) for pod, session in self._sessions.items()])
            case control.EndSession(pod, host):
                if pod in self._sessions and self._sessions[pod].host == host:
                    self._end(pod)
                call.reply()
            case control.DowngradeWalGuards(undo):
                for guard in self._locks.guards.by_file.values():
                    guard.upgrade() if undo else guard.downgrade()
                call.reply()
