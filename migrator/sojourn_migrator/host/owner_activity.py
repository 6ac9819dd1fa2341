"""Who has lately touched this host: at a keyboard or a mouse, or on a terminal. Which keys they were is never kept."""

import asyncio
import glob
import os
import re
import struct
import time
from contextlib import suppress

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls

NOBODY = -1  # somebody is at the seat, and who is not known
_EVENT = struct.Struct("llHHi")  # the kernel's input_event
_BY_HAND = (1, 2)  # keys and buttons, and a mouse's movement; not a lid's switch, or a sensor
_IN_ACCESS, _IN_IGNORED = 0x1, 0x8000


def has_seat() -> bool:
    """Whether a keyboard is plugged in, by udev's word."""
    return bool(glob.glob("/dev/input/by-path/*-event-kbd"))


class OwnerActivity:
    """Input devices are read directly, so it is the same under X11, Wayland and the console."""

    def __init__(self) -> None:
        self.active_at: dict[int, float] = {}  # by user
        self._devices: dict[str, int] = {}
        self._watches: dict[str, int] = {}
        self._read_at: dict[str, float] = {}  # each terminal's access time
        self._inotify: int | None = None

    def look(self) -> None:
        """For new devices and terminals, and at the terminals that it has."""
        loop = asyncio.get_running_loop()
        if self._inotify is None:
            with suppress(OSError):
                self._inotify = fd = syscalls.inotify()
                loop.add_reader(fd, self._terminals_were_read, fd)
        for path in set(glob.glob("/dev/input/event*")) - self._devices.keys():
            with suppress(OSError):
                self._devices[path] = fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                loop.add_reader(fd, self._device_has_input, path)
        terminals = glob.glob("/dev/pts/[0-9]*") + glob.glob("/dev/tty[1-9]*")
        self._read_at = {path: read_at for path in terminals if (read_at := self._look_at(path)) is not None}

    def close(self) -> None:
        for path in list(self._devices):
            self._drop(path)
        if self._inotify is not None:
            asyncio.get_running_loop().remove_reader(self._inotify)
            os.close(self._inotify)
        self._inotify, self._watches, self._read_at = None, {}, {}

    def _look_at(self, path: str) -> float | None:
        """The kernel notes the time of a terminal's input only once in 8 s, and inotify misses reads of /dev/tty."""
        try:
            status = os.stat(path)
        except OSError:
            return None
        # The change time is that of the login, which is not activity.
        if status.st_atime > max(status.st_ctime, self._read_at.get(path, 0.0)):
            self._touch(status.st_uid, min(status.st_atime, time.time()))
        if path not in self._watches and self._inotify is not None:
            with suppress(OSError):
                self._watches[path] = syscalls.watch(self._inotify, path, _IN_ACCESS)
        return status.st_atime

    def _terminals_were_read(self, fd: int) -> None:
        paths = {watch: path for path, watch in self._watches.items()}
        for watch, mask in syscalls.events(fd):
            with suppress(OSError, KeyError):
                if mask & _IN_IGNORED:
                    del self._watches[paths[watch]]
                else:
                    self._touch(os.stat(paths[watch]).st_uid, time.time())

    def _device_has_input(self, path: str) -> None:
        try:
            data = os.read(self._devices[path], 256 * _EVENT.size)
        except BlockingIOError:
            return
        except OSError:  # unplugged
            data = b""
        whole = data[: len(data) - len(data) % _EVENT.size]
        if by_hand := any(event[2] in _BY_HAND for event in _EVENT.iter_unpack(whole)):
            self._touch(_seated(), time.time())
        # A mouse speaks a thousand times a second, and the next look opens it again.
        if by_hand or not data:
            self._drop(path)

    def _drop(self, path: str) -> None:
        asyncio.get_running_loop().remove_reader(fd := self._devices.pop(path))
        os.close(fd)

    def _touch(self, uid: int, when: float) -> None:
        self.active_at[uid] = max(when, self.active_at.get(uid, 0.0))


def _seated() -> int:
    if match := re.search(r"^ACTIVE_UID=(\d+)", read("/run/systemd/seats/seat0"), re.MULTILINE):
        return int(match[1])
    with suppress(OSError):  # without logind, whoever has the console in front
        if console := read("/sys/class/tty/tty0/active").strip():
            return os.stat(f"/dev/{console}").st_uid
    return NOBODY
