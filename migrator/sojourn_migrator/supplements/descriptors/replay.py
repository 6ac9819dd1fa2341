"""Puts events into the queue of an inotify descriptor.

The kernel has no call for that. Each event is therefore caused again, on a scratch file or folder that is watched under
the event's own watch descriptor (wd). Removing those watches would queue an IN_IGNORED for each, but a full queue drops
new events. The queue is therefore first filled with padding events, which are read off its head at the end.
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
_ENDINGS = InotifyMask.DELETE_SELF | InotifyMask.UNMOUNT  # The kernel follows these with IN_IGNORED.
_NOTHING = InotifyMask.UNMOUNT  # A mask may not be empty, and every watch has this bit anyway.


class InotifyEvent(NamedTuple):
    """Holds one inotify event, as a read returns it."""

    wd: int
    mask: int
    cookie: int = 0
    name: bytes = b""


OVERFLOW = InotifyEvent(-1, InotifyMask.Q_OVERFLOW)


def unread_bytes(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


def drain(fd: int) -> list[InotifyEvent]:
    data, at, events = os.read(fd, size) if (size := unread_bytes(fd)) else b"", 0, []
    while at < len(data):
        wd, mask, cookie, length = syscalls.INOTIFY_EVENT.unpack_from(data, at)
        at += syscalls.INOTIFY_EVENT.size + length
        events.append(InotifyEvent(wd, mask, cookie, data[at - length : at].rstrip(b"\0")))
    return events


def set_next_wd(fd: int, wd: int) -> None:
    fcntl.ioctl(fd, _SET_NEXT_WD, wd)


def next_wd(fd: int, scratch: str) -> int:
    """Return the wd that the next watch will get. Only a new watch shows that, so this queues an IN_IGNORED."""
    remove_watch(fd, wd := syscalls.inotify_add_watch(fd, scratch, _NOTHING))
    set_next_wd(fd, wd)
    return wd


def add_watch(fd: int, wd: int, path: bytes, mask: int) -> None:
    set_next_wd(fd, wd)
    syscalls.inotify_add_watch(fd, path, mask)


def remove_watch(fd: int, wd: int) -> None:
    """Remove a watch, unless the kernel has already removed it."""
    libc.inotify_rm_watch(fd, wd)


def replay(fd: int, get_events: Callable[[], list[InotifyEvent]], scratch: str) -> None:
    """Queue the events that `get_events` returns, which is called as late as possible.

    The descriptor must have no watches and an empty queue.
    """
    with ExitStack() as stack:
        os.mkdir(top := b"%s/replay-%d" % (scratch.encode(), os.getpid()))
        stack.callback(shutil.rmtree, top)
        stack.callback(os.close, padding := os.open(top + b"/padding", os.O_RDWR | os.O_CREAT))
        add_watch(fd, _PADDING_WD, top + b"/padding", InotifyMask.MODIFY | InotifyMask.ACCESS)
        capacity = _fill(fd, padding)
        events = _normalized(get_events())
        maker = _EventMaker(fd, top, events, stack)
        if len(events) >= capacity and OVERFLOW not in events[: capacity + 1]:
            events = [*events[:capacity], OVERFLOW]
        # The queue holds only one overflow event. Unless the events include it, it is the last of the padding.
        unread = capacity + 1
        if OVERFLOW in events:
            before, events = events[: (at := events.index(OVERFLOW))], events[at + 1 :]
            drain(fd)
            _pad(padding, unread := capacity - len(before))
            maker.make(before)
            _pad(padding, 1)  # A full queue merges nothing, so this queues the overflow.
            events = events[: max(0, unread - 1)]
        if events:
            unread -= _discard(fd, len(events) + 1)
            maker.make(events)
        for wd in (*maker.watched, _PADDING_WD):
            remove_watch(fd, wd)
        _discard(fd, unread)


def _fill(fd: int, padding: int) -> int:
    """Fill the queue until it overflows. Return how many events it holds, apart from the overflow."""
    made = 0
    while (queued := unread_bytes(fd) // syscalls.INOTIFY_EVENT.size) == made:
        _pad(padding, step := max(1024, made // 8 * 2))
        made += step
    return queued - 1


def _pad(padding: int, events: int) -> None:
    """Queue padding events. The kernel would merge equal events, so two kinds alternate."""
    for _ in range(events // 2):
        os.pwrite(padding, b"x", 0)
        os.pread(padding, 1, 0)
    if events % 2:
        os.pwrite(padding, b"x", 0)


def _discard(fd: int, events: int) -> int:
    return len(os.read(fd, events * syscalls.INOTIFY_EVENT.size)) // syscalls.INOTIFY_EVENT.size if events else 0


def _normalized(events: list[InotifyEvent]) -> list[InotifyEvent]:
    """Split each event into events of one kind, and put the events that one action causes next to each other."""
    arrivals = {event.cookie: event for event in events if event.mask & InotifyMask.MOVED_TO}
    paired = arrivals.keys() & {event.cookie for event in events if event.mask & InotifyMask.MOVED_FROM}
    ended, result = set[int](), list[InotifyEvent]()
    for event in events:
        if event.wd in ended or (event.mask & InotifyMask.MOVED_TO and event.cookie in paired):
            continue
        result += [event._replace(mask=bit | event.mask & InotifyMask.ISDIR) for bit in _bits(event.mask)]
        if event.mask & InotifyMask.MOVED_FROM and event.cookie in paired and arrivals[event.cookie].wd not in ended:
            result.append(arrivals[event.cookie])
        if event.mask & _ENDINGS:
            result.append(InotifyEvent(event.wd, InotifyMask.IGNORED))
        if event.mask & (_ENDINGS | InotifyMask.IGNORED | InotifyMask.Q_OVERFLOW):
            ended.add(event.wd)
    return [next(equal) for _, equal in groupby(result, lambda event: (event.wd, event.mask, event.name))]


def _bits(mask: int) -> Iterator[int]:
    return (1 << shift for shift in range(16) if mask >> shift & 1)


class _EventMaker:
    """Causes events on scratch files. A scratch watch reports nothing, except while its event is being caused."""

    def __init__(self, fd: int, top: bytes, events: list[InotifyEvent], stack: ExitStack) -> None:
        self._fd, self._stack = fd, stack
        self._names = (b"%s/%d" % (top, number) for number in count())
        self._folders = {event.wd for event in events if event.name or event.mask & InotifyMask.ISDIR}
        self._mounted = {event.wd for event in events if event.mask & InotifyMask.UNMOUNT}
        self.watched: dict[int, bytes] = {}

    def make(self, events: list[InotifyEvent]) -> None:
        left = deque(events)
        while left:
            caused = [event := left.popleft()]
            if left and left[0].mask & InotifyMask.MOVED_TO and left[0].cookie == event.cookie:
                caused.append(left.popleft())
            elif left and event.mask & _ENDINGS:
                left.popleft()  # The kernel adds IN_IGNORED itself.
            self._make(caused)

    def _make(self, caused: list[InotifyEvent]) -> None:
        """Cause one event, or the two events of a rename."""
        event, kind = caused[0], caused[0].mask & ~InotifyMask.ISDIR
        path, other, *_ = *map(self._path, caused), next(self._names)
        if event.name and kind != InotifyMask.CREATE:
            _create(other if kind == InotifyMask.MOVED_TO else path, bool(event.mask & InotifyMask.ISDIR))
        for part in caused:
            syscalls.inotify_add_watch(self._fd, self.watched[part.wd], kind | caused[-1].mask & InotifyMask.MOVED_TO)
        self._cause(event, kind, path, other)
        for part in caused:
            if part.wd in self.watched:
                syscalls.inotify_add_watch(self._fd, self.watched[part.wd], _NOTHING)
        if event.name and kind != InotifyMask.DELETE:
            _remove(other if kind == InotifyMask.MOVED_FROM else path)

    def _path(self, event: InotifyEvent) -> bytes:
        """Return the scratch path for an event: the file or folder of its wd, plus the event's name if it has one."""
        if event.wd not in self.watched:
            os.mkdir(parent := next(self._names))
            if event.wd in self._mounted:
                syscalls.mount("replay", parent, "tmpfs")
                self._stack.callback(libc.umount2, parent, _MNT_DETACH)
            _create(path := parent + b"/a", event.wd in self._folders)
            add_watch(self._fd, event.wd, path, _NOTHING)
            self.watched[event.wd] = path
        return self.watched[event.wd] + (b"/" + event.name if event.name else b"")

    def _cause(self, event: InotifyEvent, kind: int, path: bytes, other: bytes) -> None:
        match kind:
            # Setting only one of the two times causes this event.
            case InotifyMask.ACCESS | InotifyMask.MODIFY:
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
