"""A task's terminal: a pseudo-terminal of the pod's, whose master stays with the keeper."""

import asyncio
import fcntl
import os
import signal
import struct
import termios
from contextlib import suppress

from sojourn.model.record import User
from sojourn.model.tasks import TerminalSize
from sojourn_migrator.linux import line_discipline, syscalls
from sojourn_migrator.messages.keeper import TerminalInput

PATH = "/dev/pts/0"  # the pod's first
_SIZE = struct.Struct("HH4x")
RETRY_SECONDS = 0.02
_OPEN = os.O_RDWR | os.O_NOCTTY


class Terminal:
    def __init__(self, user: User) -> None:
        self.master = os.open("/dev/pts/ptmx", _OPEN | os.O_NONBLOCK)
        fcntl.ioctl(self.master, syscalls.TIOCSPTLCK, bytes(4))
        self._slave, self.task_end = os.open(PATH, _OPEN | os.O_NONBLOCK), os.open(PATH, _OPEN)
        os.fchown(self._slave, user.uid, user.gid)
        status = os.fstat(self._slave)
        self.name = f"tty[{status.st_rdev:x}:{status.st_dev:x}]"  # as CRIU knows it
        self.stopped, self.backlog = False, b""

    def set_modes(self, modes: bytes) -> None:
        fcntl.ioctl(self.master, termios.TCSETS, modes.ljust(64, b"\0"))

    def resize(self, window: TerminalSize) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, _SIZE.pack(window.rows, window.columns))

    def foreground(self) -> int:
        with suppress(OSError):
            return os.tcgetpgrp(self.master)
        return 0

    def key(self, index: int) -> bytes:
        key: bytes = termios.tcgetattr(self.master)[line_discipline.KEYS][index]
        return key

    def suspends(self, data: bytes) -> bool:
        key = self.key(termios.VSUSP)
        return (
            bool(termios.tcgetattr(self.master)[line_discipline.LOCAL] & termios.ISIG) and key != b"\0" and key in data
        )

    def continue_foreground(self) -> None:
        if self.stopped and (group := self.foreground()) > 0:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGCONT)
        self.stopped = False

    def typed(self) -> TerminalInput:
        """Only while the task is frozen: it is read out, and typed again."""
        typed = TerminalInput(*line_discipline.take_input(self._slave), self.backlog, self.stopped)
        self.type(typed)
        return typed

    def type(self, typed: TerminalInput) -> None:
        self.stopped = typed.stopped
        self.backlog = line_discipline.put_input(self._slave, typed.lines, typed.rest) + typed.backlog
        self._catch_up()

    def _catch_up(self) -> None:
        """The excess came out of the kernel's queue before the line discipline, and goes back as that has room."""
        with suppress(BlockingIOError):
            self.backlog = self.backlog[os.write(self.master, self.backlog) :]
        if self.backlog:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._catch_up)
