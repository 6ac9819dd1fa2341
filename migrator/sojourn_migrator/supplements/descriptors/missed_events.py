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
from sojourn_migrator.supplements.descriptors.replay import OVERFLOW, InotifyEvent

# The limit for one descriptor. In folders beyond it, a change of the entries is reported as an overflow.
MAX_ENTRIES = 4096


class FileStamp(NamedTuple):
    """Holds the parts of a file's status that show a change."""

    inode: int
    mode: int
    size: int
    modified_ns: int


class WatchSnapshot(NamedTuple):
    """Records the status of a watched file or folder, and of a folder's entries."""

    stamp: FileStamp
    # The creation time. With the inode number, it tells a shared file from another host's file at the same path.
    birth_ns: int
    entries: dict[bytes, FileStamp] | None  # None for a file, or for a folder with too many entries


def snapshot(link: bytes, max_entries: int) -> WatchSnapshot:
    """Record a file or folder, and the folder's entries if it has at most `max_entries`."""
    own, entries = _stamp(os.stat(link)), None
    if stat.S_ISDIR(own.mode):
        with syscalls.scan_folder(link + b"/.") as (_, listing):
            if len(found := [entry for entry, _ in zip(listing, range(max_entries + 1), strict=False)]) <= max_entries:
                entries = dict(_stamps(found))
    return WatchSnapshot(own, syscalls.birth_ns(link), entries)


def since(wd: int, mask: int, before: WatchSnapshot, link: bytes) -> Iterator[InotifyEvent]:
    """Yield the events that a watch with this mask would have reported since the snapshot `before`."""
    now = snapshot(link, 2 * MAX_ENTRIES if before.entries is not None else 0)
    if (now.stamp.inode, now.birth_ns) != (before.stamp.inode, before.birth_ns):
        return
    if not stat.S_ISDIR(now.stamp.mode):
        found = list(_changes(wd, b"", before.stamp, now.stamp))
    elif before.entries is None or now.entries is None:
        found = [OVERFLOW] if now.stamp != before.stamp else []
    else:
        found = list(_differences(wd, before.entries, now.entries))
    yield from (event for event in found if event.mask & (mask | InotifyMask.Q_OVERFLOW) & ~InotifyMask.ISDIR)


def _differences(wd: int, before: dict[bytes, FileStamp], now: dict[bytes, FileStamp]) -> Iterator[InotifyEvent]:
    gone = {name: stamp for name, stamp in before.items() if name not in now or now[name].inode != stamp.inode}
    former = {stamp: name for name, stamp in gone.items()}
    renamed = {name: former.pop(stamp) for name, stamp in now.items() if stamp in former and before.get(name) != stamp}
    for name in gone.keys() - renamed.values() - renamed.keys():
        yield InotifyEvent(wd, InotifyMask.DELETE | _folder_bit(gone[name]), 0, name)
    for cookie, (name, stamp) in enumerate(sorted(now.items(), key=lambda entry: (entry[1].modified_ns, entry[0])), 1):
        if name in renamed:
            yield InotifyEvent(wd, InotifyMask.MOVED_FROM | _folder_bit(stamp), -cookie, renamed[name])
            yield InotifyEvent(wd, InotifyMask.MOVED_TO | _folder_bit(stamp), -cookie, name)
        elif name in before and name not in gone:
            yield from _changes(wd, name, before[name], stamp)
        else:
            yield InotifyEvent(wd, InotifyMask.CREATE | _folder_bit(stamp), 0, name)
            if stat.S_ISREG(stamp.mode):
                yield from [InotifyEvent(wd, InotifyMask.MODIFY, 0, name)] if stamp.size else []
                yield InotifyEvent(wd, InotifyMask.CLOSE_WRITE, 0, name)


def _changes(wd: int, name: bytes, before: FileStamp, now: FileStamp) -> Iterator[InotifyEvent]:
    if stat.S_ISREG(now.mode) and (now.size, now.modified_ns) != (before.size, before.modified_ns):
        yield from (InotifyEvent(wd, kind, 0, name) for kind in (InotifyMask.MODIFY, InotifyMask.CLOSE_WRITE))
    if now.mode != before.mode:
        yield InotifyEvent(wd, InotifyMask.ATTRIB | _folder_bit(now), 0, name)


def _folder_bit(stamp: FileStamp) -> int:
    return InotifyMask.ISDIR if stat.S_ISDIR(stamp.mode) else 0


def _stamp(status: os.stat_result) -> FileStamp:
    return FileStamp(status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)


def _stamps(entries: list[os.DirEntry[str]]) -> Iterator[tuple[bytes, FileStamp]]:
    for entry in entries:
        try:
            yield os.fsencode(entry.name), _stamp(entry.stat(follow_symlinks=False))
        except OSError:  # The entry has just been removed, or the folder may be listed but not searched.
            continue
