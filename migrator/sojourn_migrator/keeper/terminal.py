"""A task's terminal, which is a pseudo-terminal in the pod."""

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

PATH = "/dev/pts/0"  # the first terminal of the pod's own devpts
_SIZE = struct.Struct("HH4x")
RETRY_SECONDS = 0.02
_OPEN = os.O_RDWR | os.O_NOCTTY


class TaskTerminal:
    """Holds the master of the task's pseudo-terminal, and carries its unread input through a move."""

    def __init__(self, user: User) -> None:
        self.master = os.open("/dev/pts/ptmx", _OPEN | os.O_NONBLOCK)
        fcntl.ioctl(self.master, syscalls.TIOCSPTLCK, bytes(4))
        self._slave, self.task_end = os.open(PATH, _OPEN | os.O_NONBLOCK), os.open(PATH, _OPEN)
        os.fchown(self._slave, user.uid, user.gid)
        status = os.fstat(self._slave)
        self.name = f"tty[{status.st_rdev:x}:{status.st_dev:x}]"  # CRIU's name for an external terminal
        self.stopped, self.backlog = False, b""

    def set_modes(self, modes: bytes) -> None:
        fcntl.ioctl(self.master, termios.TCSETS, modes.ljust(64, b"\0"))

    def resize(self, window: TerminalSize) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, _SIZE.pack(window.rows, window.columns))

    def foreground(self) -> int:
        """Return the foreground process group, or 0 if there is none."""
        with suppress(OSError):
            return os.tcgetpgrp(self.master)
        return 0

    def control_character(self, index: int) -> bytes:
        key: bytes = termios.tcgetattr(self.master)[line_discipline.CONTROL_CHARACTERS][index]
        return key

    def has_suspend_key(self, data: bytes) -> bool:
        """Return whether this input makes the terminal send SIGTSTP."""
        key = self.control_character(termios.VSUSP)
        sends_signals = bool(termios.tcgetattr(self.master)[line_discipline.LOCAL_MODES] & termios.ISIG)
        return sends_signals and key != b"\0" and key in data

    def continue_foreground(self) -> None:
        if self.stopped and (group := self.foreground()) > 0:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGCONT)
        self.stopped = False

    def unread_input(self) -> TerminalInput:
        """Return the input that the task has not read. The task must be frozen, as the input is read and put back."""
        unread = TerminalInput(*line_discipline.take_input(self._slave), self.backlog, self.stopped)
        self.type(unread)
        return unread

    def type(self, unread: TerminalInput) -> None:
        self.stopped = unread.stopped
        self.backlog = line_discipline.put_input(self._slave, unread.lines, unread.partial_line) + unread.backlog
        self._write_backlog()

    def _write_backlog(self) -> None:
        """Write the backlog as the terminal gets room for it.

        The backlog is the input that was still in the kernel's queue in front of the line discipline.
        """
        with suppress(BlockingIOError):
            self.backlog = self.backlog[os.write(self.master, self.backlog) :]
        if self.backlog:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._write_backlog)
