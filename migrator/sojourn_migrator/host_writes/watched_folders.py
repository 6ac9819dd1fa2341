"""Decides which folders of a task are watched, and which mounts get a mark on their whole file system."""

import os
from collections.abc import Mapping

from sojourn.config.paths import PODS_FOLDER, STATE_FOLDER
from sojourn.model.tasks import within
from sojourn_migrator.linux import mount_table
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages.file_view import SITE_FOLDERS, SYSTEM_FOLDERS, FileView, PathKind, nearest
from sojourn_migrator.messages.keeper import SUPPORT_FOLDER

KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")
_SOJOURNS_FOLDERS = (os.path.dirname(SUPPORT_FOLDER).encode(), bytes(STATE_FOLDER))  # The daemons keep writing there.
_BUSY_FOLDERS = (b"/", b"/etc", b"/home", b"/var")


class WatchedFolders:
    """The set of the paths at which a change keeps a task on this host."""

    def __init__(self, view: FileView) -> None:
        self.tops, self.site_folders = (*SYSTEM_FOLDERS, *view.home.local), SITE_FOLDERS + view.home.local
        unwatched = (*KERNEL_FOLDERS, *_SOJOURNS_FOLDERS, os.path.realpath(bytes(PODS_FOLDER)))

        def is_watched(folder: bytes) -> bool:
            is_system = view.kind(folder) in (PathKind.SYSTEM, PathKind.SHARED)
            return is_system and not (within(folder, unwatched) or view.serves(folder))

        # These are the folders at which the answer can change.
        edges = (*self.tops, *unwatched, *view.folders)
        self.edges = {folder: is_watched(folder) for folder in edges if within(folder, self.tops)}

    def __contains__(self, path: bytes) -> bool:
        return nearest(self.edges, path, False)

    def has_mount(self, mount: Mount) -> bool:
        return mount_table.is_local(mount.file_system) and not mount.is_read_only and mount.path in self


def may_have_users(mount: Mount, mounts: Mapping[bytes, Mount]) -> bool:
    """Return whether users may work on a mount's file system, or in a part of it that the mount does not show."""
    busy = (mounts[point].device for point in _BUSY_FOLDERS if point in mounts)
    return mount.device in busy or mount.source != mount.device_name
