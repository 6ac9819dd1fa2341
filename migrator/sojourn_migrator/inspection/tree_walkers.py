"""Finds the processes that are walking a tree of folders whose device number may change in a move.

Such a program remembers the device numbers of the folders above it. If they change, `find` and `rm -r` stop with an
error, and `find -xdev` and `du -x` skip folders without one.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sojourn.model.reasons import Reason
from sojourn.model.tasks import TaskSpec, within
from sojourn.system.procfs import read
from sojourn_migrator.inspection.folder_listings import FolderListings
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.refusal import TRANSIENT

# At the top of its tree, a walker has only one folder open, as a server may have for good. These are known by name.
_WALKERS = frozenset({
    "bfs", "bsdtar", "chgrp", "chmod", "chown", "cp", "diff", "du", "fd", "fdfind", "find", "grep", "gtar", "mv", "rg",
    "rm", "rsync", "tar",
})  # fmt: skip
_RESTING_SECONDS = 0.5  # A process that has listed no new folder for this long has finished.
_KERNEL_FOLDERS = (b"/proc", b"/sys", b"/dev/pts", b"/dev/mqueue")
_UNKNOWN = -1
_FLAGS = re.compile(r"^flags:\t(\d+)", re.MULTILINE)


class Walker(NamedTuple):
    """A process that is walking a tree."""

    reason: Reason
    is_in_own_folders: bool  # Otherwise the tree is outside the task's own folders.
    is_certain: bool  # If false, the process lists sibling folders only, as a data loader may do for days.


@dataclass
class _Lister:
    """A process that has listed folders which the task had not listed before."""

    folders: set[bytes] = field(default_factory=set)
    latest: bytes = b""
    listed_at: float = 0.0
    descends: bool = False  # It has listed a folder, and then one inside that.

    def add(self, folder: bytes) -> None:
        self.descends |= os.path.dirname(folder) in self.folders
        self.folders.add(folder)
        self.latest, self.listed_at = folder, time.monotonic()

    @property
    def is_active(self) -> bool:
        return len(self.folders) > 1 and time.monotonic() - self.listed_at < _RESTING_SECONDS


class TreeWalkers:
    """Looks at a task's open folders several times, because a process that walks a tree keeps opening others."""

    def __init__(self, spec: TaskSpec, isolation: Isolation) -> None:
        self._spec, self._isolation = spec, isolation
        self._seen: dict[int, set[bytes]] | None = None
        self._listings: FolderListings | None = None
        self._listed: set[bytes] = set()  # by any process, so that a loop which starts one program again is no walker
        self._listers: dict[int, _Lister] = {}
        self._is_closed = False

    def close(self) -> None:
        """Stop looking. This blocks."""
        self._is_closed = True
        if self._listings:
            self._listings.close()

    def look(self, host_pids: list[int]) -> list[Walker]:
        """Return the walkers among these processes. This blocks."""
        self._read_listings(host_pids)
        earlier, self._seen = self._seen, {pid: set(_open_folders(pid)) for pid in host_pids}
        walkers = []
        for pid, folders in self._seen.items():
            lister = self._listers.get(pid)
            lister = lister if lister and lister.is_active else None
            status = process_info.status_fields(pid) if folders or lister else {}
            for is_own in (True, False) if "NSpid" in status else ():
                here = {folder for folder in folders if self._isolation.is_own(self._spec, folder) is is_own}
                is_nested = any(os.path.dirname(folder) in folders for folder in here - {b"/"})
                has_new = earlier is not None and not here <= earlier.get(pid, set())
                lists_here = lister is not None and self._isolation.is_own(self._spec, lister.latest) is is_own
                is_certain = bool(here) and (status["Name"] in _WALKERS or is_nested or (has_new and not lister))
                is_certain |= lists_here and lister is not None and lister.descends
                if is_certain or lists_here:
                    process = f"Its process {self._isolation.inner_pid(status['NSpid'])} ({status['Name']})"
                    problem = f"{process} is walking a tree of folders, whose device number could change under it."
                    reason = Reason(TRANSIENT, f"{problem} Try again once it has finished.")
                    walkers.append(Walker(reason, is_own, is_certain))
        return walkers

    def _read_listings(self, host_pids: list[int]) -> None:
        if self._listings is None and host_pids:
            self._listings = FolderListings(self._spec, host_pids[0])
            if self._is_closed:  # The move has ended meanwhile.
                self._listings.close()
        members = set(host_pids)
        for pid, folder in self._listings.take() if self._listings else ():
            if pid in members and folder not in self._listed:
                self._listed.add(folder)
                self._listers.setdefault(pid, _Lister()).add(folder)


def _open_folders(pid: int) -> Iterator[bytes]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            try:
                path = os.readlink(os.fsencode(link)) if _is_folder(link := f"/proc/{pid}/fd/{fd}") else b""
            except OSError:
                continue
            if path.startswith(b"/") and not within(path, _KERNEL_FOLDERS):
                yield path


def _is_folder(link: str) -> bool:
    """A user's FUSE mount hides a file's type from root, so the flags with which it was opened count too."""
    if (kind := syscalls.file_type(link, _UNKNOWN)) != _UNKNOWN:
        return kind == stat.S_IFDIR
    flags = _FLAGS.search(read(link.replace("/fd/", "/fdinfo/")))
    return flags is not None and int(flags[1], 8) & os.O_TMPFILE == os.O_DIRECTORY
