"""Decides whose file a path names, for one task on one host. docs/files.md has the rule."""

import os
from enum import Enum, auto
from functools import cached_property
from typing import TypeVar

from sojourn.model.homes import Home
from sojourn.model.record import Record
from sojourn.model.tasks import PRIVATE_FOLDERS

T = TypeVar("T")
SYSTEM_FOLDERS = tuple(
    b"/" + name
    for name in b"bin boot dev efi etc gnu lib lib32 lib64 libx32 nix opt proc run sbin snap sys usr var".split()
)
SITE_FOLDERS = (b"/opt", b"/usr/local", b"/var")  # the system folders in which a site keeps things of its own


class PathKind(Enum):
    """Whose a path is."""

    OWN = auto()  # the task's own
    SYSTEM = auto()  # the present host's
    SHARED = auto()  # on a file system that the present host shares with the home, and that is not the home itself
    HOME = auto()  # the home's


class FileView(Record, frozen=True, dict=True):
    """What a task's paths lead to on one host. The host works this out before it builds the task's pod."""

    home: Home
    host: str
    bound_folder: bytes | None = None  # as in `TaskSpec`
    shares: tuple[bytes, ...] = ()  # the mount points that this host shares with the home; there are none on the home
    # This is set if the job's changes are logged, which needs a server even at home. It has the task's present mark in
    # the undo log, and the mark of its earliest checkpoint, before which the log may be deleted.
    marks: tuple[int, int] | None = None
    served_shares: tuple[bytes, ...] = ()  # the shares whose changes a server on this host logs

    @property
    def is_away(self) -> bool:
        return self.host != self.home.host

    @property
    def servers(self) -> tuple[str, ...]:
        """The hosts whose servers the task uses. The home comes first, and this host follows if it serves shares."""
        if not (self.is_away or self.marks):
            return ()
        return (self.home.host, self.host) if self.served_shares else (self.home.host,)

    @property
    def direct(self) -> "FileView":
        """The view that the task would have without an undo log."""
        return FileView(self.home, self.host, self.bound_folder, self.shares)

    @cached_property
    def folders(self) -> dict[bytes, PathKind]:
        """The folders at which the kind or the file system changes. A path has the kind of the nearest one above it."""
        home = self.home
        kinds = dict.fromkeys((*SYSTEM_FOLDERS, *home.local), PathKind.SYSTEM)
        kinds |= dict.fromkeys((*PRIVATE_FOLDERS, *home.scratch), PathKind.OWN)
        kinds |= dict.fromkeys(home.folders, PathKind.HOME)
        for entry in home.paths:
            if not entry.target and (entry.file_system or entry.path.count(b"/") == 1):
                kinds.setdefault(entry.path, nearest(kinds, entry.path, PathKind.HOME))
        mount_points = {entry.path for entry in home.paths if entry.file_system}
        for share in self.shares:
            if nearest(kinds, share, PathKind.HOME) is not PathKind.OWN and share not in home.local:
                kinds[share] = PathKind.SHARED
        # A folder of the home's that lies on a share needs no serving, unless the home has a disk mounted there.
        for folder in home.folders:
            above = nearest(kinds, os.path.dirname(folder), PathKind.HOME)
            if above is PathKind.SHARED and folder not in mount_points:
                del kinds[folder]
        return kinds | ({self.bound_folder: PathKind.HOME} if self.bound_folder else {})

    def kind(self, path: bytes) -> PathKind:
        """Return the kind of a path without symbolic links. A file directly in / is the present host's."""
        return nearest(self.folders, path, PathKind.SYSTEM)

    def serves(self, path: bytes) -> bool:
        return self.server_of(path) is not None

    def server_of(self, path: bytes) -> str | None:
        """Return the host through whose file server the task reaches a path, if it does not reach it directly."""
        if (kind := self.kind(path)) is PathKind.HOME:
            return self.home.host if self.is_away or self.marks else None
        while kind is PathKind.SHARED and path not in self.folders:
            path = path.rpartition(b"/")[0]
        return self.host if kind is PathKind.SHARED and path in self.served_shares else None

    def sees_homes(self, path: bytes) -> bool:
        """Return whether the path names the same file as on the home, by whatever means."""
        kind = self.kind(path)
        return kind in (PathKind.HOME, PathKind.SHARED) or (kind is PathKind.SYSTEM and not self.is_away)


def nearest(values: dict[bytes, T], path: bytes, default: T) -> T:
    """Return the value of the path itself, or of the nearest folder above it that has one."""
    while path and path not in values:
        path = path.rpartition(b"/")[0]
    return values.get(path, default)
