"""Synthesises the inotify events for changes that others make to a shared folder while the task has no watch on it.

The status of the watched file, or of each entry of the watched folder, is recorded during the freeze, and is compared
after the restore.
"""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.file_watches import InotifyMask
from sojourn_migrator.supplements.descriptors.replay import OVERFLOW, Event

# The limit for one descriptor. In folders beyond it, a change of the entries is reported as an overflow.
MOST_ENTRIES = 4096


class Stamp(NamedTuple):
    """Holds the parts of a file's status that show a change."""

    inode: int
    mode: int
    size: int
    modified_ns: int


class Snapshot(NamedTuple):
    """Records the status of a watched file or folder, and of a folder's entries."""

    own: Stamp
    # The creation time. With the inode number, it tells a shared file from another host's file at the same path.
    born_ns: int
    entries: dict[bytes, Stamp] | None  # None for a file, or for a folder with too many entries


def snapshot(link: bytes, max_entries: int) -> Snapshot:
    """Record a file or folder, and the folder's entries if it has at most `max_entries`."""
    own, entries = _stamp(os.stat(link)), None
    if stat.S_ISDIR(own.mode):
        with syscalls.scan_folder(link + b"/.") as (_, listing):
            if len(found := [entry for entry, _ in zip(listing, range(max_entries + 1), strict=False)]) <= max_entries:
                entries = dict(_stamps(found))
    return Snapshot(own, syscalls.birth_ns(link), entries)


def events(wd: int, mask: int, before: Snapshot, link: bytes) -> Iterator[Event]:
    """Yield the events that a watch with this mask would have reported since the snapshot `before`."""
    now = snapshot(link, 2 * MOST_ENTRIES if before.entries is not None else 0)
    if (now.own.inode, now.born_ns) != (before.own.inode, before.born_ns):
        return
    if not stat.S_ISDIR(now.own.mode):
        found = list(_changes(wd, b"", before.own, now.own))
    elif before.entries is None or now.entries is None:
        found = [OVERFLOW] if now.own != before.own else []
    else:
        found = list(_differences(wd, before.entries, now.entries))
    yield from (event for event in found if event.mask & (mask | InotifyMask.Q_OVERFLOW) & ~InotifyMask.ISDIR)


def _differences(wd: int, before: dict[bytes, Stamp], now: dict[bytes, Stamp]) -> Iterator[Event]:
    gone = {name: stamp for name, stamp in before.items() if name not in now or now[name].inode != stamp.inode}
    former = {stamp: name for name, stamp in gone.items()}
    renamed = {name: former.pop(stamp) for name, stamp in now.items() if stamp in former and before.get(name) != stamp}
    for name in gone.keys() - renamed.values() - renamed.keys():
        yield Event(wd, InotifyMask.DELETE | _folder_bit(gone[name]), 0, name)
    for cookie, (name, stamp) in enumerate(sorted(now.items(), key=lambda entry: (entry[1].modified_ns, entry[0])), 1):
        if name in renamed:
            yield Event(wd, InotifyMask.MOVED_FROM | _folder_bit(stamp), -cookie, renamed[name])
            yield Event(wd, InotifyMask.MOVED_TO | _folder_bit(stamp), -cookie, name)
        elif name in before and name not in gone:
            yield from _changes(wd, name, before[name], stamp)
        else:
            yield Event(wd, InotifyMask.CREATE | _folder_bit(stamp), 0, name)
            if stat.S_ISREG(stamp.mode):
                yield from [Event(wd, InotifyMask.MODIFY, 0, name)] if stamp.size else []
                yield Event(wd, InotifyMask.CLOSE_WRITE, 0, name)


def _changes(wd: int, name: bytes, before: Stamp, now: Stamp) -> Iterator[Event]:
    if stat.S_ISREG(now.mode) and (now.size, now.modified_ns) != (before.size, before.modified_ns):
        yield from (Event(wd, kind, 0, name) for kind in (InotifyMask.MODIFY, InotifyMask.CLOSE_WRITE))
    if now.mode != before.mode:
        yield Event(wd, InotifyMask.ATTRIB | _folder_bit(now), 0, name)


def _folder_bit(stamp: Stamp) -> int:
    return InotifyMask.ISDIR if stat.S_ISDIR(stamp.mode) else 0


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)


def _stamps(entries: list[os.DirEntry[str]]) -> Iterator[tuple[bytes, Stamp]]:
    for entry in entries:
        try:
            yield os.fsencode(entry.name), _stamp(entry.stat(follow_symlinks=False))
        except OSError:  # The entry has just been removed, or the folder may be listed but not searched.
            continue
