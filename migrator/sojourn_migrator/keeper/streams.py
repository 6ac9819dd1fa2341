"""The keeper's ends of a task's pipes or terminal. Output goes to the spool; input comes from the attached command."""

import asyncio
import fcntl
import os
import termios
from contextlib import suppress
from pathlib import Path

from sojourn.background import wait_event
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.task_requests import Attachment
from sojourn.model.record import User
from sojourn_migrator.keeper.terminal import RETRY_SECONDS, TaskTerminal
from sojourn_migrator.messages.keeper import RuntimeState
from sojourn_migrator.storage import spool

_FULL_SPOOL_SECONDS = 0.1  # between attempts to write to a full spool
_READ_BYTES = 1 << 16
Triple = tuple[int, int, int]


class Streams:
    """Connects a task's standard streams to the spool and to the one command that is attached to the task."""

    def __init__(self, user: User, limit_bytes: int, tty: bool) -> None:
        self._limit_bytes = limit_bytes
        self._loop = asyncio.get_running_loop()
        stdin, self._input = os.pipe()
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        self.task_ends: Triple = stdin, stdout, stderr
        # The keeper has its own reading end of the input pipe, to see what the task has not read yet.
        self._input_reader = os.open(f"/proc/self/fd/{stdin}", os.O_RDONLY | os.O_NONBLOCK)
        self._outputs, self._pipes = {1: out, 2: err}, (self._input_reader, out, err)
        for fd in (self._input, out, err):
            os.fchown(fd, user.uid, user.gid)  # Otherwise the task could not open /dev/stdout.
            os.set_blocking(fd, False)
        self.inodes: Triple = os.fstat(stdin).st_ino, os.fstat(out).st_ino, os.fstat(err).st_ino
        self.input_offset, self.input_ended = 0, False
        self._backlog: list[tuple[int, bytes]] = []
        self.terminal = TaskTerminal(user) if tty else None
        self.ticket = self.seen_cursor = 0  # the number of the latest attachment, and how far it has read the output
        self._suspend_typed = False
        self._changed = asyncio.Event()
        self._spool: spool.SpoolWriter | None = None  # None until the task runs on this host

    def open(self) -> None:
        """Start to spool the output. Call this once the task has its ends and its earlier output is in the spool."""
        for fd in self.task_ends:
            os.close(fd)
        if self.terminal:
            os.close(self.terminal.task_end)
            self._input = self.terminal.master
            self._outputs = {1: self.terminal.master}
        self._spool = spool.SpoolWriter(Path(spool.FOLDER), self._limit_bytes)
        self._listen()

    def set_limit(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        if self._spool:
            self._spool.limit_bytes = limit_bytes

    def attach(self) -> Attachment:
        """Give a new command the next ticket, which detaches the command that had the last one."""
        self.ticket += 1
        self._changed.set()
        return Attachment(self.ticket, self.seen_cursor, self.input_offset)

    def check_ticket(self, ticket: int) -> None:
        # A restore takes the task back to an earlier ticket, so a higher ticket than the task's is accepted too.
        if ticket < self.ticket:
            raise SojournError("The job has been attached elsewhere.", ErrorKind.REFUSED)

    def announce_suspend(self) -> None:
        self._suspend_typed = True
        self._changed.set()

    def sizes(self) -> Triple:
        stdin, stdout, stderr = (fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) for fd in self._pipes)
        return stdin, stdout, stderr

    def unpack(self, runtime: RuntimeState) -> None:
        """Restore the sizes of the pipes, the unread input and the attachment that came with the task."""
        for fd, size in zip(self._pipes, runtime.pipe_sizes, strict=True):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)
        os.write(self._input, runtime.unread_input)
        self.input_offset, self.ticket, self.seen_cursor = runtime.input_offset, runtime.ticket, runtime.seen_cursor
        if runtime.input_ended:
            self.end_input()

    def unread_input(self) -> bytes:
        """Return the input that the task has not read. The task must be frozen, as the pipe is emptied and refilled."""
        try:
            data = os.read(self._input_reader, self.sizes()[0])
        except BlockingIOError:
            return b""
        if data:
            Path(f"/proc/self/fd/{self._input_reader}").write_bytes(data)
        return data

    def write_input(self, offset: int, data: bytes) -> None:
        """Write as much as fits of the input that has not been written before. Empty `data` means end of file."""
        if self.input_ended or offset > self.input_offset or (self.terminal and self.terminal.backlog):
            return
        if not data and self.terminal:  # A terminal gets the EOF key, and stays open for more input.
            with suppress(BlockingIOError):
                os.write(self._input, self.terminal.control_character(termios.VEOF))
        elif not data:
            self.end_input()
        elif fresh := data[self.input_offset - offset :]:
            with suppress(BlockingIOError):
                self.input_offset += os.write(self._input, fresh)

    def end_input(self) -> None:
        if not self.input_ended:
            self.input_ended = True
            self._loop.remove_writer(self._input)
            os.close(self._input)

    async def await_input_room(self, within_seconds: float) -> None:
        if self.terminal and self.terminal.backlog:
            await asyncio.sleep(RETRY_SECONDS)
        elif not self.input_ended:
            room = asyncio.Event()
            self._loop.add_writer(self._input, room.set)
            await wait_event(room, within_seconds)
            if not self.input_ended:
                self._loop.remove_writer(self._input)

    async def await_output(self, cursor: int, within_seconds: float, ticket: int | None) -> bool:
        """Wait for output after `cursor`. Return True, once, to tell the attached command that ^Z was typed."""
        if ticket is not None:
            self.check_ticket(ticket)
            self.seen_cursor = cursor
        if (self._spool is None or self._spool.cursor <= cursor) and not (self._suspend_typed and ticket is not None):
            self._changed.clear()
            await wait_event(self._changed, within_seconds)
        if ticket is None:
            return False
        self.check_ticket(ticket)
        typed, self._suspend_typed = self._suspend_typed, False
        return typed

    def drain(self) -> bool:
        """Spool all the output of a task that is frozen or has ended. Return False if the disk has no room for it."""
        for number, fd in self._outputs.items():
            with suppress(BlockingIOError):
                while data := os.read(fd, _READ_BYTES):
                    self._backlog.append((number, data))
        return self._flush(past_limit=True)

    def sync(self) -> None:
        if self._spool:
            self._spool.sync()

    def _listen(self) -> None:
        if self._flush():
            for number, fd in self._outputs.items():
                self._loop.add_reader(fd, self._readable, number)

    def _readable(self, number: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._outputs[number], _READ_BYTES):
                self._backlog.append((number, data))
                self._flush()
            else:
                self._loop.remove_reader(self._outputs[number])

    def _flush(self, past_limit: bool = False) -> bool:
        """Write the backlog to the spool, and return whether all of it fitted.

        While the spool is full, the pipes are not read, and the task blocks as it would for any slow reader.
        """
        while self._backlog:
            if self._spool is None or not self._spool.append(*self._backlog[0], past_limit=past_limit):
                for fd in self._outputs.values():
                    self._loop.remove_reader(fd)
                self._loop.call_later(_FULL_SPOOL_SECONDS, self._listen)
                return False
            del self._backlog[0]
            self._changed.set()
        return True
