"""Tests whether a folder is the same one on the source and on the destination.

The first probe is a lock on the folder, which changes nothing in it. Where other hosts do not see locks on folders, as
on NFS, an empty file is created and removed instead. That changes the folder's times, which `tar` notices, so it is
done only once for each file system and destination.

A task that watches a folder, as with inotify, could notice either probe. Such a probe is postponed until the freeze,
because the task never receives the events from that time.
"""

import os
import secrets
from collections.abc import Awaitable, Callable

from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux.file_watches import WatchedInodes
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import Access, OpenFile, Sharing, SharingProbe


class SharedFolderProbe:
    """Finds out, for one move, which of the task's folders the destination shares with this host."""

    def __init__(
        self,
        helper: UserHelper,
        find_probes: Callable[[tuple[SharingProbe, ...]], Awaitable[tuple[bool, ...]]],
        shared_devices: set[int],
    ) -> None:
        """`find_probes` asks the destination which probes it sees.

        `shared_devices` has the file systems that are known to be shared with this destination. The probe adds to that
        set, which outlives the move.
        """
        self._helper, self._find_probes, self._shared_devices = helper, find_probes, shared_devices
        self.results: dict[bytes, Sharing] = {}
        self._postponed = set[bytes]()  # Until they are probed, these folders are compared by inode number.

    async def probe(self, folders: set[bytes], watching: WatchedInodes) -> None:
        """Test the folders that have no final result yet, and record in `results` whether each is shared."""
        self._postponed = folders - (self.results.keys() - self._postponed)
        self.results |= dict.fromkeys(self._postponed, Sharing.BY_INODE)
        if watching.read_watched:
            return
        locks = [SharingProbe(folder, lock_offset=secrets.randbits(62)) for folder in sorted(self._postponed)]
        files, self._postponed = [], set()
        for probe, device, seen in await self._run(locks):
            if seen or device in self._shared_devices:
                self.results[probe.path] = Sharing.SHARED if seen else Sharing.BY_INODE
            elif watching.inodes and await self._inode(probe.path) in watching.inodes:
                self._postponed.add(probe.path)
            else:
                files.append(SharingProbe.file_in(probe.path))
        for probe, device, seen in await self._run(files):
            verdict = Sharing.UNTESTED if device is None else Sharing.SHARED if seen else Sharing.UNSHARED
            self.results[os.path.dirname(probe.path)] = verdict
            if seen and device is not None:
                self._shared_devices.add(device)

    async def _inode(self, folder: bytes) -> int:
        return (await self._helper.call(user_helper.StatFiles((OpenFile(folder, Access.CWD),))))[0].inode

    async def _run(self, probes: list[SharingProbe]) -> list[tuple[SharingProbe, int | None, bool]]:
        """Create and remove the probes. Return each one with its device, and whether the destination saw it."""
        if not probes:
            return []
        devices = await self._helper.call(user_helper.CreateProbes(tuple(probes)))
        try:
            return list(zip(probes, devices, await self._find_probes(tuple(probes)), strict=True))
        finally:
            await self._helper.call(user_helper.RemoveProbes())
