"""Puts events into the queue of an inotify descriptor.

The kernel has no call for that. So each event is made again, on a scratch file or folder that is watched under the
event's own wd. Removing those watches would queue IN_IGNORED for each, but a full queue drops events. So the queue is
first filled with padding, which is read off its head at the end.
"""

import fcntl
import os
import shutil
import struct
import termios
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, groupby
from typing import NamedTuple

from sojourn.system.libc import checked, libc
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.file_watches import InotifyMask

_SET_NEXT_WD = 0x40044900
_PADDING_WD = 0x7FFFFFF0
_UTIME_OMIT, _MNT_DETACH = (1 << 30) - 2, 2
_ENDINGS = InotifyMask.DELETE_SELF | InotifyMask.UNMOUNT  # which IN_IGNORED follows
_NOTHING = InotifyMask.UNMOUNT  # a mask may not be empty, and every watch has this bit anyway


class Event(NamedTuple):
    wd: int
    mask: int
    cookie: int = 0
    name: bytes = b""


OVERFLOW = Event(-1, InotifyMask.Q_OVERFLOW)


def waiting_bytes(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


def drain(fd: int) -> list[Event]:
    data, at, events = os.read(fd, size) if (size := waiting_bytes(fd)) else b"", 0, []
    while at < len(data):
        wd, mask, cookie, length = syscalls.INOTIFY_EVENT.unpack_from(data, at)
        at += syscalls.INOTIFY_EVENT.size + length
        events.append(Event(wd, mask, cookie, data[at - length : at].rstrip(b"\0")))
    return events


def set_next_wd(fd: int, wd: int) -> None:
    fcntl.ioctl(fd, _SET_NEXT_WD, wd)


def next_wd(fd: int, scratch: str) -> int:
    """Only a new watch shows it. This queues an IN_IGNORED."""
    remove_watch(fd, wd := syscalls.inotify_add_watch(fd, scratch, _NOTHING))
    set_next_wd(fd, wd)
    return wd


def add_watch(fd: int, wd: int, path: bytes, mask: int) -> None:
    set_next_wd(fd, wd)
    syscalls.inotify_add_watch(fd, path, mask)


def remove_watch(fd: int, wd: int) -> None:
    """The kernel may have removed it already."""
    libc.inotify_rm_watch(fd, wd)


def replay(fd: int, wanted: Callable[[], list[Event]], scratch: str) -> None:
    """The descriptor must have no watch and an empty queue. The events are asked for as late as possible."""
    with ExitStack() as stack:
        os.mkdir(top := b"%s/replay-%d" % (scratch.encode(), os.getpid()))
        stack.callback(shutil.rmtree, top)
        stack.callback(os.close, padding := os.open(top + b"/padding", os.O_RDWR | os.O_CREAT))
        add_watch(fd, _PADDING_WD, top + b"/padding", InotifyMask.MODIFY | InotifyMask.ACCESS)
        room = _fill(fd, padding)
        events = _normalized(wanted())
        maker = _Maker(fd, top, events, stack)
        if len(events) >= room and OVERFLOW not in events[: room + 1]:
            events = [*events[:room], OVERFLOW]
        # The queue holds only one overflow. Unless that is one of the events, it is the last of the padding.
        unread = room + 1
        if OVERFLOW in events:
            before, events = events[: (at := events.index(OVERFLOW))], events[at + 1 :]
            drain(fd)
            _pad(padding, unread := room - len(before))
            maker.make(before)
            _pad(padding, 1)  # a full queue merges nothing
            events = events[: max(0, unread - 1)]
        if events:
            unread -= _discard(fd, len(events) + 1)
            maker.make(events)
        for wd in (*maker.watched, _PADDING_WD):
            remove_watch(fd, wd)
        _discard(fd, unread)


def _fill(fd: int, padding: int) -> int:
    """Returns how many events the queue holds, apart from an overflow."""
    made = 0
    while (queued := waiting_bytes(fd) // syscalls.INOTIFY_EVENT.size) == made:
        _pad(padding, step := max(1024, made // 8 * 2))
        made += step
    return queued - 1


def _pad(padding: int, events: int) -> None:
    """The kernel would merge equal events, so two kinds take turns."""
    for _ in range(events // 2):
        os.pwrite(padding, b"x", 0)
        os.pread(padding, 1, 0)
    if events % 2:
        os.pwrite(padding, b"x", 0)


def _discard(fd: int, events: int) -> int:
    return len(os.read(fd, events * syscalls.INOTIFY_EVENT.size)) // syscalls.INOTIFY_EVENT.size if events else 0


def _normalized(events: list[Event]) -> list[Event]:
    """Gives each event one cause, and keeps together the events that one cause makes."""
    arrivals = {event.cookie: event for event in events if event.mask & InotifyMask.MOVED_TO}
    paired = arrivals.keys() & {event.cookie for event in events if event.mask & InotifyMask.MOVED_FROM}
    ended, result = set[int](), list[Event]()
    for event in events:
        if event.wd in ended or (event.mask & InotifyMask.MOVED_TO and event.cookie in paired):
            continue
        result += [event._replace(mask=bit | event.mask & InotifyMask.ISDIR) for bit in _bits(event.mask)]
        if event.mask & InotifyMask.MOVED_FROM and event.cookie in paired and arrivals[event.cookie].wd not in ended:
            result.append(arrivals[event.cookie])
        if event.mask & _ENDINGS:
            result.append(Event(event.wd, InotifyMask.IGNORED))
        if event.mask & (_ENDINGS | InotifyMask.IGNORED | InotifyMask.Q_OVERFLOW):
            ended.add(event.wd)
    return [next(equal) for _, equal in groupby(result, lambda event: (event.wd, event.mask, event.name))]


def _bits(mask: int) -> Iterator[int]:
    return (1 << shift for shift in range(16) if mask >> shift & 1)


class _Maker:
    """Each scratch watch reports nothing, except for the instant in which its event is made."""

    def __init__(self, fd: int, top: bytes, events: list[Event], stack: ExitStack) -> None:
        self._fd, self._stack = fd, stack
        self._names = (b"%s/%d" % (top, number) for number in count())
        self._folders = {event.wd for event in events if event.name or event.mask & InotifyMask.ISDIR}
        self._mounted = {event.wd for event in events if event.mask & InotifyMask.UNMOUNT}
        self.watched: dict[int, bytes] = {}

    def make(self, events: list[Event]) -> None:
        left = deque(events)
        while left:
            caused = [event := left.popleft()]
            if left and left[0].mask & InotifyMask.MOVED_TO and left[0].cookie == event.cookie:
                caused.append(left.popleft())
            elif left and event.mask & _ENDINGS:
                left.popleft()  # the kernel adds IN_IGNORED itself
            self._make(caused)

    def _make(self, caused: list[Event]) -> None:
        """One event, or both of a rename."""
        event, kind = caused[0], caused[0].mask & ~InotifyMask.ISDIR
        path, other, *_ = *map(self._path, caused), next(self._names)
        if event.name and kind != InotifyMask.CREATE:
            _create(other if kind == InotifyMask.MOVED_TO else path, bool(event.mask & InotifyMask.ISDIR))
        for one in caused:
            syscalls.inotify_add_watch(self._fd, self.watched[one.wd], kind | caused[-1].mask & InotifyMask.MOVED_TO)
        self._cause(event, kind, path, other)
        for one in caused:
            if one.wd in self.watched:
                syscalls.inotify_add_watch(self._fd, self.watched[one.wd], _NOTHING)
        if event.name and kind != InotifyMask.DELETE:
            _remove(other if kind == InotifyMask.MOVED_FROM else path)

    def _path(self, event: Event) -> bytes:
        """The scratch file or folder for the event's wd, or else the name in it."""
        if event.wd not in self.watched:
            os.mkdir(parent := next(self._names))
            if event.wd in self._mounted:
                syscalls.mount("replay", parent, "tmpfs")
                self._stack.callback(libc.umount2, parent, _MNT_DETACH)
            _create(path := parent + b"/a", event.wd in self._folders)
            add_watch(self._fd, event.wd, path, _NOTHING)
            self.watched[event.wd] = path
        return self.watched[event.wd] + (b"/" + event.name if event.name else b"")

    def _cause(self, event: Event, kind: int, path: bytes, other: bytes) -> None:
        match kind:
            case InotifyMask.ACCESS | InotifyMask.MODIFY:  # setting one of the times alone counts as that
                times = (1, 0, 0, _UTIME_OMIT) if kind == InotifyMask.ACCESS else (0, _UTIME_OMIT, 1, 0)
                checked(libc.utimensat(syscalls.AT_FDCWD, path, struct.pack("4l", *times), 0), path)
            case InotifyMask.ATTRIB:
                os.chmod(path, 0o700)
            case InotifyMask.OPEN | InotifyMask.CLOSE_NOWRITE | InotifyMask.CLOSE_WRITE:
                os.close(os.open(path, os.O_WRONLY if kind == InotifyMask.CLOSE_WRITE else os.O_RDONLY))
            case InotifyMask.CREATE:
                _create(path, bool(event.mask & InotifyMask.ISDIR))
            case InotifyMask.MOVED_FROM:
                os.rename(path, other)
            case InotifyMask.MOVED_TO:
                os.rename(other, path)
            case InotifyMask.MOVE_SELF:
                os.rename(path, moved := path[:-1] + (b"a" if path.endswith(b"b") else b"b"))
                self.watched[event.wd] = moved
            case InotifyMask.DELETE | InotifyMask.DELETE_SELF:
                _remove(path)
            case InotifyMask.UNMOUNT:
                checked(libc.umount2(os.path.dirname(path), 0), path)
            case InotifyMask.IGNORED:
                remove_watch(self._fd, event.wd)
        if kind & (_ENDINGS | InotifyMask.IGNORED):
            del self.watched[event.wd]


def _create(path: bytes, is_folder: bool) -> None:
    (os.mkdir if is_folder else os.mknod)(path)


def _remove(path: bytes) -> None:
    (os.rmdir if os.path.isdir(path) else os.unlink)(path)
