"""Carries inotify's unread events, its next wd and its watches, and keeps the events of a move itself from the task.

CRIU drops the events and the one-shot mode of a watch, and fails on a watch whose path it cannot find. So the keeper
takes the events and the watches out for the dump, and puts them back. Only a watch on a file of the host's that reports
no reads stays in, so that a task which goes on here loses nothing that others have done meanwhile.

An observer is an inotify descriptor of the keeper's with the same watches. It collects events while the task has none.

The work is done in a child of the keeper, since a share may hang, or admit only the user.
"""

import asyncio
import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from msgspec import field
from msgspec.structs import replace

from sojourn.client import workdir
from sojourn.errors import SojournError
from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record, User
from sojourn.model.tasks import within
from sojourn.system.procfs import read
from sojourn.text import MIB, format_size
from sojourn_migrator.linux import file_watches, syscalls
from sojourn_migrator.linux.file_watches import InotifyMask, InotifyWatch
from sojourn_migrator.messages.keeper import SCRATCH, TRAVELLING_FOLDERS
from sojourn_migrator.refusal import Refusal, display_path
from sojourn_migrator.supplements.base import Descriptor, Processes, Stopped, Supplement
from sojourn_migrator.supplements.descriptors import missed, replay
from sojourn_migrator.supplements.descriptors.files import by_open_file
from sojourn_migrator.supplements.descriptors.replay import OVERFLOW, Event
from sojourn_migrator.supplements.descriptors.watched import Finder, is_held, reference

MOST_QUEUED = 1 << 20  # the largest fs.inotify.max_queued_events at which events are carried
MOST_UNREAD_BYTES = 2 * MIB  # in a task, which is 65,536 events with short names
_CLOSE_AFTER_SECONDS = 1.0
_ROUNDS = 3  # in which a rollback tries to catch up with what others do, before it reports an overflow
_NAMES_OF_A_MOVE = (workdir.PROBE_PREFIX, b"link_remap.")  # the second is CRIU's
_NO_SETUID_FIXUP = 4


class Watched(Record, frozen=True):
    watch: InotifyWatch
    path: bytes
    is_own: bool  # only the task can change it
    stays: bool  # in the dump
    snapshot: missed.Snapshot | None = None


class Queue(Record, frozen=True):
    pid: int
    fd: int
    watched: list[Watched]
    events: list[Event] = field(default_factory=list)
    next_wd: int = 1
    is_intact: bool = True  # no event of another process was discarded when the watches were taken out


class _Taken(NamedTuple):
    queues: list[Queue]
    unfound: tuple[int, int] | None = None  # the process and the inode of a watch that keeps the task here


class Inotify(Supplement[list[Queue]]):
    name = "inotify-events"
    rolls_back_late = True

    def __init__(self) -> None:
        self._observers: list[int] = []  # one for each queue

    def look(self, task: Processes) -> str | None:
        if not (descriptors := _descriptors(task)):
            return None
        _check_size(task, descriptors)
        finder = Finder(task)
        for one in descriptors:
            queue, lost = _find(task, finder, one)
            # A file may have been renamed or removed during the search, so it counts as lost only after a second one.
            if lost and not finder.is_partial and (lost := lost & _find(task, finder, one)[1]):
                raise _unfound(task, one.pid, min(lost).inode)
            for path in (watched.path for watched in queue.watched if not watched.is_own):
                with suppress(OSError):
                    task.needed_folders[path if finder.kind(path) == stat.S_IFDIR else os.path.dirname(path)] = one.pid
        return "it has an inotify descriptor"

    async def save(self, task: Stopped) -> list[Queue] | None:
        if not (descriptors := _descriptors(task)):
            return None
        _check_size(task, descriptors)
        self._close_observers()
        self._observers = [syscalls.inotify_init() for _ in descriptors]

        def take() -> _Taken:
            _take_ids(task.spec.user)
            found = _find_all(task, finder := Finder(task), descriptors)
            for queue, lost in found:
                if lost:
                    return _Taken([], (queue.pid, min(lost).inode))
            # A snapshot opens folders, so the watches of every descriptor go first.
            queues = list(map(partial(_take_out, finder), (queue for queue, _ in found), self._observers))
            return _Taken(list(map(partial(_with_snapshots, finder), queues, self._observers)))

        queues, unfound = await task.children.evaluate(take, _Taken, "Saving the task's inotify events")
        if unfound:
            raise _unfound(task, *unfound)
        return queues

    async def roll_back(self, task: Stopped, saved: list[Queue]) -> None:
        def put_back() -> None:
            _take_ids(task.spec.user)
            for queue, observer in zip(saved, self._observers, strict=True):
                _put_back(task, queue, observer)

        try:
            await task.children.evaluate(put_back, type(None), "Putting the task's inotify events back")
        finally:
            self._close_observers()

    async def restore(self, task: Stopped, saved: list[Queue]) -> None:
        def restore() -> str:
            _take_ids(task.spec.user)
            try:
                # Folders are listed for what has been missed, so that comes before any descriptor has its watches.
                late = [_missed(task, queue, observer) for queue, observer in zip(saved, self._observers, strict=True)]
                for queue, observer, events in zip(saved, self._observers, late, strict=True):
                    _restore(task, queue, observer, events)
            except SojournError as error:
                return str(error)
            return ""

        self._observers = [syscalls.inotify_init() for _ in saved]
        try:
            if problem := await task.children.evaluate(restore, str, "Restoring the task's inotify events"):
                raise SojournError(problem)
        finally:
            self._close_observers()

    def _close_observers(self) -> None:
        """Closing an observer can wait for an RCU grace period, so that is left until the task runs."""
        while self._observers:
            asyncio.get_running_loop().call_later(_CLOSE_AFTER_SECONDS, os.close, self._observers.pop())


def _descriptors(task: Processes) -> list[Descriptor]:
    return [one for one, *_ in by_open_file(task, file_watches.INOTIFY)]


def _check_size(task: Processes, descriptors: list[Descriptor]) -> None:
    """To put events back, the whole queue is filled, and each event is made again."""
    is_long = int(read("/proc/sys/fs/inotify/max_queued_events") or 0) > MOST_QUEUED
    unread_bytes = 0
    for one in descriptors:
        with suppress(OSError), syscalls.borrowed_fd(one.pid, one.fd) as fd:
            unread_bytes += replay.waiting_bytes(fd)
        if unread_bytes and is_long:
            problem = f"has unread inotify events, and fs.inotify.max_queued_events is over {MOST_QUEUED}."
            raise task.refusal(ReasonCode.WATCH, one.pid, f"{problem} Lower that, or try again.")
        if unread_bytes > MOST_UNREAD_BYTES:
            problem = f"has over {format_size(MOST_UNREAD_BYTES)} of unread inotify events."
            raise task.refusal(ReasonCode.WATCH, one.pid, f"{problem} The task can move once it has read them.")


def _unfound(task: Processes, pid: int, inode: int) -> Refusal:
    problem = f"has an inotify watch on a file whose path cannot be found (inode {inode})."
    return task.refusal(ReasonCode.WATCH, pid, f"{problem} The task can move once that watch is removed.")


def _take_ids(user: User) -> None:
    """As CRIU does, this child acts under the user's ids and keeps root's capabilities."""
    syscalls.prctl(syscalls.PR_SET_SECUREBITS, _NO_SETUID_FIXUP)
    syscalls.become_user(user)


def _find(task: Processes, finder: Finder, one: Descriptor) -> tuple[Queue, set[InotifyWatch]]:
    """Also returns the watches whose files were not found."""
    wanted = set(file_watches.inotify_watches(one.pid, one.fd))
    by_handle = finder.by_handle(wanted)
    paths, watched = by_handle | finder.by_search(wanted - by_handle.keys()), []
    for watch, path in sorted(paths.items()):
        is_own = is_held(path) or within(path, task.isolation.own_folders)
        stays = watch in by_handle and not is_own and not watch.mask & (InotifyMask.READING | InotifyMask.ONESHOT)
        watched.append(Watched(watch, path, is_own, stays and finder.kind(path) != stat.S_IFLNK))
    return Queue(one.pid, one.fd, watched), wanted - paths.keys()


def _find_all(task: Processes, finder: Finder, descriptors: list[Descriptor]) -> list[tuple[Queue, set[InotifyWatch]]]:
    """In the freeze. The search may list a watched folder once the watches that would report that have been muted."""
    muted = dict[tuple[int, int, int], Watched]()

    def set_mask(pid: int, fd: int, one: Watched, mask: int) -> None:
        with syscalls.borrowed_fd(pid, fd) as ours, finder.file_of(one.watch, one.path) as link:
            syscalls.inotify_add_watch(ours, link, mask)

    with ExitStack() as stack:
        while True:
            found, known = [_find(task, finder, one) for one in descriptors], len(muted)
            for queue, _ in found if any(lost for _, lost in found) else ():
                for one in (one for one in queue.watched if one.watch.mask & InotifyMask.READING):
                    set_mask(queue.pid, queue.fd, one, one.watch.mask & ~InotifyMask.READING | InotifyMask.UNMOUNT)
                    stack.callback(set_mask, queue.pid, queue.fd, one, one.watch.mask)
                    muted[queue.pid, queue.fd, one.watch.wd] = one
            if len(muted) == known:
                break
    return [
        (replace(queue, watched=[muted.get((queue.pid, queue.fd, one.watch.wd), one) for one in queue.watched]), lost)
        for queue, lost in found
    ]


def _take_out(finder: Finder, queue: Queue, observer: int) -> Queue:
    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        for one in queue.watched:
            with suppress(OSError):  # another process has just removed the file
                if not one.is_own:
                    with finder.file_of(one.watch, one.path) as link:
                        replay.add_watch(observer, one.watch.wd, link, _observed_mask(one.watch))
        replay.drain(observer)
        events, staying = replay.drain(fd), {one.watch.wd for one in queue.watched if one.stays}
        for one in queue.watched:
            if not one.stays:
                replay.remove_watch(fd, one.watch.wd)
        try:
            next_wd = replay.next_wd(fd, SCRATCH)
        except OSError:  # the user has as many watches as the kernel allows
            next_wd = 1 + max((one.watch.wd for one in queue.watched), default=0)
        is_intact = not any(event.wd in staying or event == OVERFLOW for event in replay.drain(fd))
    return replace(queue, events=events, next_wd=next_wd, is_intact=is_intact)


def _observed_mask(watch: InotifyWatch) -> int:
    return watch.mask & ~(InotifyMask.READING | InotifyMask.ONESHOT) | InotifyMask.UNMOUNT  # a mask may not be empty


def _with_snapshots(finder: Finder, queue: Queue, observer: int) -> Queue:
    watched, room = [], missed.MOST_ENTRIES
    for one in queue.watched:
        snapshot = None
        with suppress(OSError):
            if not one.is_own:
                with finder.file_of(one.watch, one.path) as link:
                    snapshot = missed.snapshot(link, room)
                room -= len(snapshot.entries or ())
        watched.append(replace(one, snapshot=snapshot))
    late = replay.drain(observer)
    return replace(queue, watched=watched, events=queue.events + late, is_intact=queue.is_intact and not late)


def _put_back(task: Processes, queue: Queue, observer: int) -> None:
    finder = Finder(task)
    renamed = finder.by_handle(one.watch for one in queue.watched if not finder.is_at(one.watch, one.path))
    paths = {one.watch: renamed.get(one.watch, one.path) for one in queue.watched}
    written = {os.path.basename(one.target) for one in task.descriptors if one.flags() & os.O_ACCMODE}

    def is_real(event: Event) -> bool:
        """A destination that shares this kernel closes the files of the copy that it destroys."""
        return not (
            event.name.startswith(_NAMES_OF_A_MOVE) or (event.mask & InotifyMask.CLOSE_WRITE and event.name in written)
        )

    def add(fd: int, watch: InotifyWatch) -> None:
        if finder.is_at(watch, paths[watch]):  # or it has been removed, which the observer reports
            with suppress(FileNotFoundError), finder.file_of(watch, paths[watch]) as link:
                replay.add_watch(fd, watch.wd, link, watch.mask or InotifyMask.UNMOUNT)

    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        late, staying = replay.drain(observer), {one.watch.wd for one in queue.watched if one.stays}
        if queue.is_intact and not queue.events and all(event.wd in staying and is_real(event) for event in late):
            for one in queue.watched:
                if not one.stays:
                    add(fd, one.watch)
            replay.set_next_wd(fd, queue.next_wd)
        else:
            _refill(fd, queue, [*filter(is_real, late)], lambda: [*filter(is_real, replay.drain(observer))], add)


def _missed(task: Processes, queue: Queue, observer: int) -> list[Event]:
    """Return the events for what other processes have done since the freeze. The observer collects later ones."""
    late = list[Event]()
    for one in queue.watched:
        try:
            with _reached(task, one.path) as link:
                if not one.is_own:
                    replay.add_watch(observer, one.watch.wd, link, _observed_mask(one.watch))
                if one.snapshot:
                    late += missed.events(one.watch.wd, one.watch.mask, one.snapshot, link)
        except OSError as error:
            problem = f"The task's watch on {display_path(one.path)} cannot be set here"
            raise SojournError(f"{problem}: {error.strerror}.") from None
    seen = {(event.wd, event.mask, event.name) for event in late}
    return late + [event for event in replay.drain(observer) if (event.wd, event.mask, event.name) not in seen]


def _restore(task: Processes, queue: Queue, observer: int, late: list[Event]) -> None:
    paths = {one.watch: one.path for one in queue.watched}

    def add(fd: int, watch: InotifyWatch) -> None:
        with suppress(FileNotFoundError), _reached(task, paths[watch]) as link:  # the observer reports its removal
            replay.add_watch(fd, watch.wd, link, watch.mask or InotifyMask.UNMOUNT)

    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        _refill(fd, queue, late, lambda: replay.drain(observer), add)


@contextmanager
def _reached(task: Processes, path: bytes) -> Iterator[bytes]:
    """The task's own files are reached whatever their modes have become, and the host's with the user's rights."""
    with ExitStack() as stack:
        is_own = int(path.split(b"/")[2]) in task.pids if is_held(path) else within(path, TRAVELLING_FOLDERS)
        if not is_own:
            stack.enter_context(syscalls.without_capabilities())
        link = stack.enter_context(reference(path))
        if is_own and not is_held(path) and os.readlink(link) != path:
            raise PermissionError(errno.ELOOP, "A link leads elsewhere")
        yield link


def _refill(
    fd: int, queue: Queue, late: list[Event], later: Callable[[], list[Event]], add: Callable[[int, InotifyWatch], None]
) -> None:
    """Gives the descriptor its events and its watches. `later` returns what the observer collects meanwhile."""
    one_shots = {one.watch.wd for one in queue.watched if one.watch.mask & InotifyMask.ONESHOT}
    events = list(queue.events)

    def extended(more: list[Event]) -> list[Event]:
        for event in more:
            events.extend([event, Event(event.wd, InotifyMask.IGNORED)] if event.wd in one_shots else [event])
        return events

    for rounds_left in reversed(range(_ROUNDS)):
        for watch in list(file_watches.inotify_watches(os.getpid(), fd)):
            replay.remove_watch(fd, watch.wd)
        replay.drain(fd)
        if extended(late):
            lost = [] if rounds_left else [OVERFLOW]
            replay.replay(fd, lambda: extended(later()) + lost, SCRATCH)  # noqa: B023
        ended = {event.wd for event in events if event.mask & InotifyMask.IGNORED}
        for one in queue.watched:
            if one.watch.wd not in ended:
                add(fd, one.watch)
        if not (late := later()):
            break
    replay.set_next_wd(fd, queue.next_wd)
