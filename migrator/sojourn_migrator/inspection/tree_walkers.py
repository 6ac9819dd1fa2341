"""Finds the processes that are walking a tree of folders whose device number may change in a move.

Such a program remembers the device numbers of the folders above it. If they change, `find` and `rm -r` stop with an
error, and `find -xdev` and `du -x` skip folders without one.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from sojourn.model.reasons import Reason
from sojourn.model.tasks import TaskSpec, within
from sojourn.system.procfs import read
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.refusal import TRANSIENT

# At the top of its tree, a walker has only one folder open, as a server may have for good. These are known by name.
_WALKERS = frozenset({
    "bfs", "bsdtar", "chgrp", "chmod", "chown", "cp", "diff", "du", "fd", "fdfind", "find", "grep", "gtar", "mv", "rg",
    "rm", "rsync", "tar",
})  # fmt: skip
_KERNEL_FOLDERS = (b"/proc", b"/sys", b"/dev/pts", b"/dev/mqueue")
_FLAGS = re.compile(r"^flags:\t(\d+)", re.MULTILINE)


class Walker(NamedTuple):
    """A process that is walking a tree."""

    reason: Reason
    is_in_own_folders: bool  # Otherwise the tree is outside the task's own folders.


class TreeWalkers:
    """Looks at a task's open folders several times, because a process that walks a tree keeps opening others."""

    def __init__(self, spec: TaskSpec, isolation: Isolation) -> None:
        self._spec, self._isolation = spec, isolation
        self._seen: dict[int, set[bytes]] | None = None

    def look(self, host_pids: Iterable[int]) -> list[Walker]:
        """Return the walkers among these processes. This blocks, but asks no file server."""
        earlier, self._seen = self._seen, {pid: set(_open_folders(pid)) for pid in host_pids}
        walkers = []
        for pid, folders in self._seen.items():
            status = process_info.status_fields(pid) if folders else {}
            for is_own in (True, False) if "NSpid" in status else ():
                here = {folder for folder in folders if self._isolation.is_own(self._spec, folder) is is_own}
                is_nested = any(os.path.dirname(folder) in folders for folder in here - {b"/"})
                has_new = earlier is not None and not here <= earlier.get(pid, set())
                if here and (status["Name"] in _WALKERS or is_nested or has_new):
                    process = f"Its process {self._isolation.inner_pid(status['NSpid'])} ({status['Name']})"
                    problem = f"{process} is walking a tree of folders, whose device number could change under it."
                    walkers.append(Walker(Reason(TRANSIENT, f"{problem} Try again once it has finished."), is_own))
        return walkers


def _open_folders(pid: int) -> Iterator[bytes]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                path = os.readlink(os.fsencode(link := f"/proc/{pid}/fd/{fd}"))
                if path.startswith(b"/") and not within(path, _KERNEL_FOLDERS) and _is_folder(link):
                    yield path


def _is_folder(link: str) -> bool:
    """A user's FUSE mount hides a file's type from root, so the flags with which it was opened count too."""
    if syscalls.file_type(link) == stat.S_IFDIR:
        return True
    flags = _FLAGS.search(read(link.replace("/fd/", "/fdinfo/")))
    return flags is not None and int(flags[1], 8) & os.O_TMPFILE == os.O_DIRECTORY
