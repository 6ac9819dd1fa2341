"""Carries inotify's unread events, watches and next watch descriptor (wd), and hides the events that a move causes.

CRIU drops the events and the one-shot mode of a watch, and fails on a watch whose path it cannot find. The keeper
therefore takes the events and the watches out for the dump, and puts them back afterwards. A watch stays in only if it
is on a file of the host's and reports no reads, so that a task that is rolled back misses nothing that other processes
have done meanwhile.

An observer is an inotify descriptor of the keeper's with the same watches. It collects events while the task's own
watches are out.

The work is done in a child of the keeper, because a shared file system may hang, or may admit only the user.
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

from sojourn.errors import SojournError
from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record, User
from sojourn.system.procfs import read
from sojourn.text import MIB, format_size
from sojourn_migrator.linux import file_watches, syscalls
from sojourn_migrator.linux.file_watches import InotifyMask, InotifyWatch
from sojourn_migrator.messages.files import PROBE_PREFIX
from sojourn_migrator.messages.keeper import SCRATCH
from sojourn_migrator.refusal import Refusal, display_path
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.descriptors import missed_events, replay
from sojourn_migrator.supplements.descriptors.open_files import by_open_file
from sojourn_migrator.supplements.descriptors.replay import OVERFLOW, InotifyEvent
from sojourn_migrator.supplements.descriptors.watched_files import PathFinder, is_proc_link, path_link

MAX_QUEUED = 1 << 20  # the largest fs.inotify.max_queued_events at which events are carried
MAX_UNREAD_BYTES = 2 * MIB  # per task; this is 65,536 events with short names
_CLOSE_AFTER_SECONDS = 1.0
# How often a refill tries to catch up with the events of other processes, before it reports an overflow.
_ROUNDS = 3
_MOVE_FILE_PREFIXES = (PROBE_PREFIX, b"link_remap.")  # CRIU creates the second kind of file.
_NO_SETUID_FIXUP = 4
_Observe = Callable[[], list[InotifyEvent]]
_AddWatch = Callable[[int, InotifyWatch], None]


class SavedWatch(Record, frozen=True):
    """Records one watch, and the path of the file that it is on."""

    watch: InotifyWatch
    path: bytes
    is_own: bool  # whether only the task can change the file
    stays: bool  # whether the watch stays in place during the dump
    snapshot: missed_events.WatchSnapshot | None = None


class InotifyQueue(Record, frozen=True):
    """Records the watches and the unread events of one inotify descriptor."""

    pid: int
    fd: int
    watched: list[SavedWatch]
    events: list[InotifyEvent] = field(default_factory=list)
    next_wd: int = 1
    # False if an event of another process was discarded when the watches were taken out.
    is_intact: bool = True


class _Taken(NamedTuple):
    """Holds what the keeper's child has saved, or the reason why it could not."""

    queues: list[InotifyQueue]
    unfound: tuple[int, int] | None = None  # the PID and the inode of a watch whose file was not found


class Inotify(Supplement[list[InotifyQueue]]):
    """Takes the watches and events out of each inotify descriptor for the dump, and puts them back afterwards."""

    name = "inotify-events"
    rolls_back_late = True

    def __init__(self) -> None:
        self._observers: list[int] = []  # one for each queue

    def inspect(self, task: TaskProcesses) -> str | None:
        if not (descriptors := _descriptors(task)):
            return None
        _check_size(task, descriptors)
        finder = PathFinder(task)
        for file in descriptors:
            queue, lost = _find(task, finder, file)
            # A file may have been renamed or removed during the search, so it counts as lost only after a second one.
            if lost and not finder.is_partial and (lost := lost & _find(task, finder, file)[1]):
                raise _not_found(task, file.pid, min(lost).inode)
            for path in (watched.path for watched in queue.watched if not watched.is_own):
                task.watched_paths.add(path)
                with suppress(OSError):
                    folder = path if finder.file_type(path) == stat.S_IFDIR else os.path.dirname(path)
                    task.needed_folders[folder] = file.pid
        return "it has an inotify descriptor"

    async def save(self, task: StoppedTask) -> list[InotifyQueue] | None:
        if not (descriptors := _descriptors(task)):
            return None
        _check_size(task, descriptors)
        self._close_observers()
        self._observers = [syscalls.inotify_init() for _ in descriptors]

        def take() -> _Taken:
            _assume_ids(task.spec.user)
            found = _find_all(task, finder := PathFinder(task), descriptors)
            for queue, lost in found:
                if lost:
                    return _Taken([], (queue.pid, min(lost).inode))
            # A snapshot opens folders, which a watch would report, so all watches are taken out first.
            queues = list(map(partial(_take_out, finder), (queue for queue, _ in found), self._observers))
            return _Taken(list(map(partial(_with_snapshots, finder), queues, self._observers)))

        queues, unfound = await task.children.evaluate(take, _Taken, "Saving the task's inotify events")
        if unfound:
            raise _not_found(task, *unfound)
        task.watched_paths.update(one.path for queue in queues for one in queue.watched if not one.is_own)
        return queues

    async def roll_back(self, task: StoppedTask, saved: list[InotifyQueue]) -> None:
        def put_back() -> None:
            _assume_ids(task.spec.user)
            for queue, observer in zip(saved, self._observers, strict=True):
                _put_back(task, queue, observer)

        try:
            await task.children.evaluate(put_back, type(None), "Putting the task's inotify events back")
        finally:
            self._close_observers()

    async def restore(self, task: StoppedTask, saved: list[InotifyQueue]) -> None:
        def restore() -> str:
            _assume_ids(task.spec.user)
            try:
                # Finding the missed events lists folders, so it is done before any descriptor has its watches.
                pairs = list(zip(saved, self._observers, strict=True))
                late = [_missed_events(task, queue, observer) for queue, observer in pairs]
                for (queue, observer), events in zip(pairs, late, strict=True):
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
        """Close the observers later, when the task runs again, because closing one can wait for an RCU grace period."""
        while self._observers:
            asyncio.get_running_loop().call_later(_CLOSE_AFTER_SECONDS, os.close, self._observers.pop())


def _descriptors(task: TaskProcesses) -> list[Descriptor]:
    return [file for file, *_ in by_open_file(task, file_watches.INOTIFY)]


def _check_size(task: TaskProcesses, descriptors: list[Descriptor]) -> None:
    """Refuse a task whose events would take too long to replay, which fills the queue and causes each event anew."""
    is_long = int(read("/proc/sys/fs/inotify/max_queued_events") or 0) > MAX_QUEUED
    unread_bytes = 0
    for file in descriptors:
        with suppress(OSError), syscalls.borrowed_fd(file.pid, file.fd) as fd:
            unread_bytes += replay.unread_bytes(fd)
        if unread_bytes and is_long:
            problem = f"has unread inotify events, and fs.inotify.max_queued_events is over {MAX_QUEUED}."
            raise task.refusal(ReasonCode.WATCH, file.pid, f"{problem} Lower that, or try again.")
        if unread_bytes > MAX_UNREAD_BYTES:
            problem = f"has over {format_size(MAX_UNREAD_BYTES)} of unread inotify events."
            raise task.refusal(ReasonCode.WATCH, file.pid, f"{problem} The task can move once it has read them.")


def _not_found(task: TaskProcesses, pid: int, inode: int) -> Refusal:
    problem = f"has an inotify watch on a file whose path cannot be found (inode {inode})."
    return task.refusal(ReasonCode.WATCH, pid, f"{problem} The task can move once that watch is removed.")


def _assume_ids(user: User) -> None:
    """Switch this child to the user's ids but keep root's capabilities, as CRIU does."""
    syscalls.prctl(syscalls.PR_SET_SECUREBITS, _NO_SETUID_FIXUP)
    syscalls.become_user(user)


def _find(task: TaskProcesses, finder: PathFinder, file: Descriptor) -> tuple[InotifyQueue, set[InotifyWatch]]:
    """Return a descriptor's watches with the paths of their files, and the watches whose files were not found."""
    wanted = set(file_watches.inotify_watches(file.pid, file.fd))
    by_handle = finder.by_handle(wanted)
    paths, watched = by_handle | finder.by_search(wanted - by_handle.keys()), []
    for watch, path in sorted(paths.items()):
        is_own = is_proc_link(path) or task.isolation.travels(task.spec, path)
        stays = watch in by_handle and not is_own and not watch.mask & (InotifyMask.READING | InotifyMask.ONESHOT)
        watched.append(SavedWatch(watch, path, is_own, stays and finder.file_type(path) != stat.S_IFLNK))
    return InotifyQueue(file.pid, file.fd, watched), wanted - paths.keys()


def _find_all(
    task: TaskProcesses, finder: PathFinder, descriptors: list[Descriptor]
) -> list[tuple[InotifyQueue, set[InotifyWatch]]]:
    """Call `_find` for each descriptor during the freeze.

    The search skips a folder if a watch would report its listing. Such watches are muted, and the search is repeated.
    """
    muted = dict[tuple[int, int, int], SavedWatch]()

    def set_mask(pid: int, fd: int, entry: SavedWatch, mask: int) -> None:
        with syscalls.borrowed_fd(pid, fd) as ours, finder.file_of(entry.watch, entry.path) as link:
            syscalls.inotify_add_watch(ours, link, mask)

    with ExitStack() as stack:
        while True:
            found, known = [_find(task, finder, file) for file in descriptors], len(muted)
            for queue, _ in found if any(lost for _, lost in found) else ():
                for entry in (entry for entry in queue.watched if entry.watch.mask & InotifyMask.READING):
                    set_mask(queue.pid, queue.fd, entry, entry.watch.mask & ~InotifyMask.READING | InotifyMask.UNMOUNT)
                    stack.callback(set_mask, queue.pid, queue.fd, entry, entry.watch.mask)
                    muted[queue.pid, queue.fd, entry.watch.wd] = entry
            if len(muted) == known:
                break
    for queue, _ in found:
        queue.watched[:] = [muted.get((queue.pid, queue.fd, entry.watch.wd), entry) for entry in queue.watched]
    return found


def _take_out(finder: PathFinder, queue: InotifyQueue, observer: int) -> InotifyQueue:
    """Copy a descriptor's watches to its observer, and take out its events and the watches that do not stay."""
    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        for entry in queue.watched:
            with suppress(OSError):  # Another process has just removed the file.
                if not entry.is_own:
                    with finder.file_of(entry.watch, entry.path) as link:
                        replay.add_watch(observer, entry.watch.wd, link, _observed_mask(entry.watch))
        replay.drain(observer)
        events, staying = replay.drain(fd), {entry.watch.wd for entry in queue.watched if entry.stays}
        for entry in queue.watched:
            if not entry.stays:
                replay.remove_watch(fd, entry.watch.wd)
        try:
            next_wd = replay.next_wd(fd, SCRATCH)
        except OSError:  # The user has as many watches as the kernel allows.
            next_wd = 1 + max((entry.watch.wd for entry in queue.watched), default=0)
        is_intact = not any(event.wd in staying or event == OVERFLOW for event in replay.drain(fd))
    return replace(queue, events=events, next_wd=next_wd, is_intact=is_intact)


def _observed_mask(watch: InotifyWatch) -> int:
    # UNMOUNT is added because a mask may not be empty.
    return watch.mask & ~(InotifyMask.READING | InotifyMask.ONESHOT) | InotifyMask.UNMOUNT


def _with_snapshots(finder: PathFinder, queue: InotifyQueue, observer: int) -> InotifyQueue:
    watched, budget = [], missed_events.MAX_ENTRIES
    for entry in queue.watched:
        snapshot = None
        with suppress(OSError):
            if not entry.is_own:
                with finder.file_of(entry.watch, entry.path) as link:
                    snapshot = missed_events.snapshot(link, budget)
                budget -= len(snapshot.entries or ())
        watched.append(replace(entry, snapshot=snapshot))
    late = replay.drain(observer)
    return replace(queue, watched=watched, events=queue.events + late, is_intact=queue.is_intact and not late)


def _put_back(task: TaskProcesses, queue: InotifyQueue, observer: int) -> None:
    """Give a descriptor its watches and events back in a rollback."""
    finder = PathFinder(task)
    renamed = finder.by_handle(entry.watch for entry in queue.watched if not finder.is_at(entry.watch, entry.path))
    paths = {entry.watch: renamed.get(entry.watch, entry.path) for entry in queue.watched}
    written = {os.path.basename(entry.target) for entry in task.descriptors if entry.flags() & os.O_ACCMODE}

    def is_real(event: InotifyEvent) -> bool:
        """Return False for an event that the move itself has caused.

        That includes CLOSE_WRITE, because a destination on the same kernel closes the files of the copy that it
        destroys.
        """
        closed_by_copy = event.mask & InotifyMask.CLOSE_WRITE and event.name in written
        return not (event.name.startswith(_MOVE_FILE_PREFIXES) or closed_by_copy)

    def add(fd: int, watch: InotifyWatch) -> None:
        # Otherwise the file has been removed, which the observer reports.
        if finder.is_at(watch, paths[watch]):
            with suppress(FileNotFoundError), finder.file_of(watch, paths[watch]) as link:
                replay.add_watch(fd, watch.wd, link, watch.mask or InotifyMask.UNMOUNT)

    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        late, staying = replay.drain(observer), {entry.watch.wd for entry in queue.watched if entry.stays}
        if queue.is_intact and not queue.events and all(event.wd in staying and is_real(event) for event in late):
            for entry in queue.watched:
                if not entry.stays:
                    add(fd, entry.watch)
            replay.set_next_wd(fd, queue.next_wd)
        else:
            _refill(fd, queue, [*filter(is_real, late)], lambda: [*filter(is_real, replay.drain(observer))], add)


def _missed_events(task: TaskProcesses, queue: InotifyQueue, observer: int) -> list[InotifyEvent]:
    """Return the events for what other processes have done since the freeze. The observer collects later ones."""
    late = list[InotifyEvent]()
    for entry in queue.watched:
        try:
            with _open_path(task, entry.path) as link:
                if not entry.is_own:
                    replay.add_watch(observer, entry.watch.wd, link, _observed_mask(entry.watch))
                if entry.snapshot:
                    late += missed_events.since(entry.watch.wd, entry.watch.mask, entry.snapshot, link)
        except OSError as error:
            problem = f"The task's watch on {display_path(entry.path)} cannot be set here"
            raise SojournError(f"{problem}: {error.strerror}.") from None
    seen = {(event.wd, event.mask, event.name) for event in late}
    return late + [event for event in replay.drain(observer) if (event.wd, event.mask, event.name) not in seen]


def _restore(task: TaskProcesses, queue: InotifyQueue, observer: int, late: list[InotifyEvent]) -> None:
    paths = {entry.watch: entry.path for entry in queue.watched}

    def add(fd: int, watch: InotifyWatch) -> None:
        # If the file has been removed, the observer reports that.
        with suppress(FileNotFoundError), _open_path(task, paths[watch]) as link:
            replay.add_watch(fd, watch.wd, link, watch.mask or InotifyMask.UNMOUNT)

    with syscalls.borrowed_fd(queue.pid, queue.fd) as fd:
        _refill(fd, queue, late, lambda: replay.drain(observer), add)


@contextmanager
def _open_path(task: TaskProcesses, path: bytes) -> Iterator[bytes]:
    """Yield a link to a path. The task's own files are opened whatever their modes, and others as the user."""
    with ExitStack() as stack:
        is_own = (
            int(path.split(b"/")[2]) in task.pids if is_proc_link(path) else task.isolation.travels(task.spec, path)
        )
        if not is_own:
            stack.enter_context(syscalls.without_capabilities())
        link = stack.enter_context(path_link(path))
        if is_own and not is_proc_link(path) and os.readlink(link) != path:
            raise PermissionError(errno.ELOOP, "A link leads elsewhere")
        yield link


def _refill(fd: int, queue: InotifyQueue, late: list[InotifyEvent], observe: _Observe, add: _AddWatch) -> None:
    """Give a descriptor its events and its watches. `observe` returns what the observer has collected meanwhile."""
    one_shots = {entry.watch.wd for entry in queue.watched if entry.watch.mask & InotifyMask.ONESHOT}
    events = list(queue.events)

    def extended(more: list[InotifyEvent]) -> list[InotifyEvent]:
        for event in more:
            events.extend([event, InotifyEvent(event.wd, InotifyMask.IGNORED)] if event.wd in one_shots else [event])
        return events

    for rounds_left in reversed(range(_ROUNDS)):
        for watch in list(file_watches.inotify_watches(os.getpid(), fd)):
            replay.remove_watch(fd, watch.wd)
        replay.drain(fd)
        if extended(late):
            lost = [] if rounds_left else [OVERFLOW]
            replay.replay(fd, lambda: extended(observe()) + lost, SCRATCH)  # noqa: B023
        ended = {event.wd for event in events if event.mask & InotifyMask.IGNORED}
        for entry in queue.watched:
            if entry.watch.wd not in ended:
                add(fd, entry.watch)
        if not (late := observe()):
            break
    replay.set_next_wd(fd, queue.next_wd)
