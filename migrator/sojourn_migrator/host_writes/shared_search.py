"""The migrator's search of the folders that a user cannot change, which all of that user's tasks on the host share.

Such folders are nearly all that a search sees. If each keeper searched and marked them, every start would take longer
than the last, because the kernel walks a folder's list of marks for each new mark and each event.
"""

import asyncio
import os
import select
import time
from collections.abc import Callable

from sojourn.background import spawn
from sojourn.model.record import User
from sojourn.model.tasks import innermost_folder
from sojourn_migrator.host_writes.folder_search import Entry, FolderSearch
from sojourn_migrator.host_writes.watched_folders import WatchedFolders, may_have_users
from sojourn_migrator.linux import fanotify, mount_table
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.keeper import WatchEntries

_KEEP_SECONDS = 600.0  # A search is kept up to date for this long after its last task has left.
_PRUNE_EVERY = 1000  # The folders that have gone are forgotten whenever so many new ones have been marked.


class SharedSearch(FolderSearch):
    """Finds the outermost entries that the user can change, and calls each of `followers` when it has found more."""

    def __init__(self, user: User, watched: WatchedFolders, mounts: tuple[Mount, ...], points: set[bytes]) -> None:
        super().__init__(user, watched)
        self.searched_points, self.used_at = tuple(mount.path for mount in mounts), time.monotonic()
        self.followers: set[Callable[[], object]] = set()
        self._unsearched, self._points = mounts, points
        self._count = 0  # Each finding has a number, so that a keeper is told of it only once.
        self._found: dict[bytes, tuple[int, int]] = {}  # the number and the levels of each writable entry
        self._prune_at = 2 * _PRUNE_EVERY
        self._incomplete: dict[bytes, int] = {}
        self._events, self._lock, self._has_events = select.epoll(), asyncio.Lock(), asyncio.Event()
        self._following = spawn(self._follow())

    async def findings_after(self, number: int) -> tuple[WatchEntries, int]:
        """Bring the search up to date. Return the findings after this number, and the number of the last one."""
        return await asyncio.shield(self._findings_after(number))  # The lock must outlast the work in the thread.

    async def _findings_after(self, number: int) -> tuple[WatchEntries, int]:
        async with self._lock:
            if self._unsearched or self._events.poll(0):
                before = self._count
                await asyncio.to_thread(self._update)
                for follower in self.followers if self._count != before else ():
                    follower()
            entries = tuple((path, levels) for path, (at, levels) in self._found.items() if at > number)
            incomplete = tuple(point for point, at in self._incomplete.items() if at > number)
            return WatchEntries(entries, incomplete), self._count

    async def close(self) -> None:
        async with self._lock:
            self._following.cancel()
            asyncio.get_running_loop().remove_reader(self._events)
            self._events.close()
            for group in self._groups.values():
                await asyncio.to_thread(os.close, group.fd)

    async def _follow(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self.findings_after(self._count)
            await asyncio.sleep(fanotify.PAUSE_SECONDS)
            self._has_events.clear()
            loop.add_reader(self._events, self._has_events.set)
            await self._has_events.wait()
            loop.remove_reader(self._events)

    def _update(self) -> None:
        for mount in self._unsearched:
            self.search_mount(mount, self._points)
        self._unsearched = ()
        events = [(device, event) for device, group in self._groups.items() for event in group.names()]
        folders = ((self._folders.get((device, event.folder)), event.name) for device, event in events)
        changed = {folder.child(name) for folder, name in folders if folder}
        points = self._points | set(mount_table.read()) if changed else set()
        for entry in changed:
            self._found.pop(entry.path, None)
            self._search(entry, points)
        self._found = {path: found for path, found in self._found.items() if os.path.lexists(path)}
        if len(self._folders) > self._prune_at:  # No event reports a removal.
            self._folders = {key: one for key, one in self._folders.items() if self._key(one.path, key[0]) == key}
            self._prune_at = len(self._folders) + _PRUNE_EVERY

    def _on_writable(self, entry: Entry, status: os.stat_result) -> bool:
        self._count += 1
        self._found[entry.path] = self._count, entry.levels
        return False

    def _on_incomplete(self, mount: Mount) -> None:
        self._count += 1
        self._incomplete.setdefault(mount.path, self._count)

    def _on_new_group(self, device: int) -> None:
        self._events.register(self._groups[device].fd, select.EPOLLIN)


class SharedSearches:
    """The searches of one host. Tasks share one if they have the same ids, watched folders and mounts."""

    def __init__(self) -> None:
        self._searches: dict[object, SharedSearch] = {}

    def for_task(self, user: User, view: FileView) -> SharedSearch | None:
        """Return the search for a task. Root's task has none, since root can change every folder."""
        if user.uid == 0:
            return None
        watched, table = WatchedFolders(view), mount_table.read()
        mounts = [one for one in table.values() if watched.has_mount(one) and may_have_users(one, table)]
        for top in sorted(set(watched.tops) - table.keys()):  # In a pod, each of these is a mount of its own.
            mount = table[innermost_folder(top, table) or b"/"]._replace(path=top)
            mounts += [mount] if watched.has_mount(mount) and os.path.realpath(top) == top else []
        key = user.uid, user.gid, user.groups, watched.tops, frozenset(watched.edges.items()), *mounts
        if key not in self._searches:
            self._searches[key] = SharedSearch(user, watched, tuple(mounts), {*table, *watched.tops})
        self._searches[key].used_at = time.monotonic()
        return self._searches[key]

    async def close_unused(self) -> None:
        for key, search in list(self._searches.items()):
            if search.followers:
                search.used_at = time.monotonic()
            elif time.monotonic() - search.used_at > _KEEP_SECONDS:
                await self._searches.pop(key).close()
