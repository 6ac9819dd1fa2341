"""Reads an attached command's standard input, and sets the terminal's modes while the command is in the foreground."""

import fcntl
import os
import select
import struct
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sojourn.model.tasks import TerminalSize

_INPUT, _OUTPUT, _LOCAL, _KEYS = 0, 1, 3, 6  # Indexes into the list that termios.tcgetattr returns.
_POLL_SECONDS = 0.2


def parse_key(text: str) -> bytes:
    """Return the byte of a control key that is written like `^]` or `ctrl-]`, or no byte for `none`."""
    name = text.strip().upper().removeprefix("^").removeprefix("CTRL-").removeprefix("CTRL+").removeprefix("C-")
    if name == "NONE":
        return b""
    if len(name) != 1 or not "A" <= name <= "_" or name == text.strip().upper():
        raise ValueError(f"{text!r} is not a control key like ^], or none")
    return bytes([ord(name) ^ 0x40])


def window_size() -> TerminalSize:
    """Return the size of the first standard stream that is a terminal, or else the default size."""
    for fd in (0, 1, 2):
        with suppress(OSError):
            rows, columns = struct.unpack("HH4x", fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
            return TerminalSize(rows, columns)
    return TerminalSize()


def in_foreground() -> bool:
    """Return whether this process may read from its terminal. The caller must have blocked SIGTTIN.

    The test is an empty read. Comparing process groups would fail in a container whose session leader is outside it.
    """
    try:
        os.read(0, 0)
    except BlockingIOError:
        pass
    except OSError:
        return False
    return True


def modes() -> bytes:
    """Return the terminal's modes for the job to inherit.

    In the background the result is empty, because the terminal then has the modes of the shell's own prompt.
    """
    return fcntl.ioctl(0, termios.TCGETS, bytes(64)) if os.isatty(0) and in_foreground() else b""


class Keyboard:
    """Reads standard input. If that is a terminal, it changes the terminal's modes and restores them afterwards."""

    def __init__(self, *, raw: bool, escape: bytes, on_foreground: Callable[[], None]) -> None:
        self._raw, self._on_foreground, self._is_terminal = raw, on_foreground, os.isatty(0)
        self.escape = escape if self._is_terminal else b""
        # The modes to restore. This is None while the terminal is not taken, and empty if no mode was changed.
        self._saved: list[Any] | None = None
        self._enabled = True
        self._lock = threading.Lock()

    def read(self) -> bytes:
        """Wait for input and return it. A terminal is read only while this command is in the foreground."""
        while True:
            try:
                if self._is_terminal and os.isatty(0) and not self._take_terminal():
                    time.sleep(_POLL_SECONDS)
                elif not self._is_terminal or (select.select([0], [], [], _POLL_SECONDS)[0] and self._enabled):
                    return os.read(0, 1 << 16)
            except BlockingIOError:
                select.select([0], [], [], _POLL_SECONDS)
            except (OSError, termios.error):
                if not os.isatty(0):
                    return b""

    def release(self) -> None:
        """Restore the terminal's modes, and stop reading from the terminal until `reclaim`."""
        with self._lock, suppress(termios.error):
            saved, self._saved, self._enabled = self._saved, None, False
            if saved and in_foreground():
                termios.tcsetattr(0, termios.TCSADRAIN, saved)

    def reclaim(self) -> None:
        self._enabled = True
        with suppress(termios.error):
            if self._is_terminal:
                self._take_terminal()

    def _take_terminal(self) -> bool:
        """Set the terminal's modes if this command has come to the foreground, and return whether it may read."""
        with self._lock:
            if (may_read := self._enabled and in_foreground()) and self._saved is None:
                self._saved, new_modes = termios.tcgetattr(0), termios.tcgetattr(0)
                if self._raw:  # The task's own terminal does the echoing, line editing and signalling.
                    new_modes[_INPUT] = 0
                    new_modes[_OUTPUT] = new_modes[_LOCAL] = 0
                    new_modes[_KEYS][termios.VMIN], new_modes[_KEYS][termios.VTIME] = 1, 0
                    termios.tcsetattr(0, termios.TCSANOW, new_modes)
                elif self.escape and os.isatty(1):  # In a pipeline, a pager may be using the terminal.
                    # The escape key ends a line, so it is read without Enter.
                    new_modes[_KEYS][termios.VEOL] = self.escape
                    termios.tcsetattr(0, termios.TCSANOW, new_modes)
                else:
                    self._saved = []
                self._on_foreground()
        return may_read
