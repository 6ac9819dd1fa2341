"""Standard input of an attached command, and its terminal's modes while it has the foreground."""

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

_INPUT, _OUTPUT, _LOCAL, _KEYS = 0, 1, 3, 6
_POLL_SECONDS = 0.2


def parse_key(text: str) -> bytes:
    """`^]`, `ctrl-]` or `none`."""
    name = text.strip().upper().removeprefix("^").removeprefix("CTRL-").removeprefix("CTRL+").removeprefix("C-")
    if name == "NONE":
        return b""
    if len(name) != 1 or not "A" <= name <= "_" or name == text.strip().upper():
        raise ValueError(f"{text!r} is not a control key like ^], or none")
    return bytes([ord(name) ^ 0x40])


def window() -> TerminalSize:
    for fd in (0, 1, 2):
        with suppress(OSError):
            rows, columns = struct.unpack("HH4x", fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
            return TerminalSize(rows, columns)
    return TerminalSize()


def in_foreground() -> bool:
    """SIGTTIN must be blocked. Process groups would not tell, where the session's leader is outside a container."""
    try:
        os.read(0, 0)
    except BlockingIOError:
        pass
    except OSError:
        return False
    return True


def modes() -> bytes:
    """In the background they are the shell's own, and no use to the job."""
    return fcntl.ioctl(0, termios.TCGETS, bytes(64)) if os.isatty(0) and in_foreground() else b""


class Keyboard:
    def __init__(self, *, raw: bool, escape: bytes, on_foreground: Callable[[], None]) -> None:
        self._raw, self._on_foreground, self._is_terminal = raw, on_foreground, os.isatty(0)
        self.escape = escape if self._is_terminal else b""
        self._saved: list[Any] | None = None
        self._wanted = True
        self._turn = threading.Lock()

    def read(self) -> bytes:
        while True:
            try:
                if self._is_terminal and os.isatty(0) and not self._grab():
                    time.sleep(_POLL_SECONDS)
                elif not self._is_terminal or (select.select([0], [], [], _POLL_SECONDS)[0] and self._wanted):
                    return os.read(0, 1 << 16)
            except BlockingIOError:
                select.select([0], [], [], _POLL_SECONDS)
            except (OSError, termios.error):
                if not os.isatty(0):
                    return b""

    def release(self) -> None:
        """Gives the terminal back as it was, until `reclaim`."""
        with self._turn, suppress(termios.error):
            saved, self._saved, self._wanted = self._saved, None, False
            if saved and in_foreground():
                termios.tcsetattr(0, termios.TCSADRAIN, saved)

    def reclaim(self) -> None:
        self._wanted = True
        with suppress(termios.error):
            if self._is_terminal:
                self._grab()

    def _grab(self) -> bool:
        with self._turn:
            if (has_it := self._wanted and in_foreground()) and self._saved is None:
                self._saved, wanted = termios.tcgetattr(0), termios.tcgetattr(0)
                if self._raw:  # the task's own terminal does all that
                    wanted[_INPUT] = 0
                    wanted[_OUTPUT] = wanted[_LOCAL] = 0
                    wanted[_KEYS][termios.VMIN], wanted[_KEYS][termios.VTIME] = 1, 0
                    termios.tcsetattr(0, termios.TCSANOW, wanted)
                elif self.escape and os.isatty(1):  # in a pipeline the terminal may be a pager's
                    wanted[_KEYS][termios.VEOL] = self.escape  # so that it is read without Enter
                    termios.tcsetattr(0, termios.TCSANOW, wanted)
                else:
                    self._saved = []
                self._on_foreground()
        return has_it
