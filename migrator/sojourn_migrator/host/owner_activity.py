"""Detects who has recently used this host's keyboard, mouse or terminals. It never keeps which keys were pressed."""

import asyncio
import glob
import os
import re
import struct
import time
from contextlib import suppress

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls

UNKNOWN_USER = -1  # stands for a user at the keyboard whose uid is not known
_EVENT = struct.Struct("llHHi")  # the kernel's input_event
_HUMAN_EVENT_TYPES = (1, 2)  # EV_KEY and EV_REL: keys, buttons and mouse movement, but not a lid switch or a sensor.
_IN_ACCESS, _IN_IGNORED = 0x1, 0x8000


def has_keyboard() -> bool:
    """Return whether udev lists a keyboard."""
    return bool(glob.glob("/dev/input/by-path/*-event-kbd"))


class OwnerActivity:
    """Tracks the time of each user's last input on this host.

    It reads the input devices directly, so it works the same under X11, Wayland and the console.
    """

    def __init__(self) -> None:
        self.active_at: dict[int, float] = {}  # the time of the last input, by uid
        self._devices: dict[str, int] = {}
        self._watches: dict[str, int] = {}
        self._access_times: dict[str, float] = {}  # by terminal
        self._inotify: int | None = None

    def scan(self) -> None:
        """Start to watch any new input devices and terminals, and check every terminal's access time."""
        loop = asyncio.get_running_loop()
        if self._inotify is None:
            with suppress(OSError):
                self._inotify = fd = syscalls.inotify_init()
                loop.add_reader(fd, self._on_terminal_read, fd)
        for path in set(glob.glob("/dev/input/event*")) - self._devices.keys():
            with suppress(OSError):
                self._devices[path] = fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                loop.add_reader(fd, self._on_device_input, path)
        terminals = glob.glob("/dev/pts/[0-9]*") + glob.glob("/dev/tty[1-9]*")
        self._access_times = {path: atime for path in terminals if (atime := self._check_terminal(path)) is not None}

    def close(self) -> None:
        for path in list(self._devices):
            self._close_device(path)
        if self._inotify is not None:
            asyncio.get_running_loop().remove_reader(self._inotify)
            os.close(self._inotify)
        self._inotify, self._watches, self._access_times = None, {}, {}

    def _check_terminal(self, path: str) -> float | None:
        """Record a terminal's recent input, and watch the terminal. Return its access time, or None if it has gone.

        Both methods are needed: the kernel updates the access time only once in 8 s, and inotify misses reads of
        /dev/tty.
        """
        try:
            status = os.stat(path)
        except OSError:
            return None
        # A terminal's change time is the time of the login, which does not count as activity.
        if status.st_atime > max(status.st_ctime, self._access_times.get(path, 0.0)):
            self._record_input(status.st_uid, min(status.st_atime, time.time()))
        if path not in self._watches and self._inotify is not None:
            with suppress(OSError):
                self._watches[path] = syscalls.inotify_add_watch(self._inotify, path, _IN_ACCESS)
        return status.st_atime

    def _on_terminal_read(self, fd: int) -> None:
        paths = {watch: path for path, watch in self._watches.items()}
        for watch, mask in syscalls.read_inotify_events(fd):
            with suppress(OSError, KeyError):
                if mask & _IN_IGNORED:
                    del self._watches[paths[watch]]
                else:
                    self._record_input(os.stat(paths[watch]).st_uid, time.time())

    def _on_device_input(self, path: str) -> None:
        try:
            data = os.read(self._devices[path], 256 * _EVENT.size)
        except BlockingIOError:
            return
        except OSError:  # The device was unplugged.
            data = b""
        whole = data[: len(data) - len(data) % _EVENT.size]
        if is_human := any(event[2] in _HUMAN_EVENT_TYPES for event in _EVENT.iter_unpack(whole)):
            self._record_input(_seat_uid(), time.time())
        # A mouse can send a thousand events a second, so close the device until the next `scan` opens it again.
        if is_human or not data:
            self._close_device(path)

    def _close_device(self, path: str) -> None:
        asyncio.get_running_loop().remove_reader(fd := self._devices.pop(path))
        os.close(fd)

    def _record_input(self, uid: int, when: float) -> None:
        self.active_at[uid] = max(when, self.active_at.get(uid, 0.0))


def _seat_uid() -> int:
    """Return the uid of the user who is logged in at the screen and keyboard, or UNKNOWN_USER."""
    if match := re.search(r"^ACTIVE_UID=(\d+)", read("/run/systemd/seats/seat0"), re.MULTILINE):
        return int(match[1])
    with suppress(OSError):  # Without logind, take the owner of the active virtual console.
        if console := read("/sys/class/tty/tty0/active").strip():
            return os.stat(f"/dev/{console}").st_uid
    return UNKNOWN_USER
