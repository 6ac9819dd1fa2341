"""Finds out, by trying, whether a folder is the same one on the source and on the destination.

A lock on the folder is tried first, since that changes nothing in it. Where locks on folders do not cross the share, as
on NFS, an empty file is made and removed. That changes the folder's times, which `tar` notices, so it is done once for
each file system and destination.

A watch of the task's can report either probe. Such a probe waits for the freeze, whose events the task is never given.
"""

import os
import secrets
from collections.abc import Awaitable, Callable

from sojourn.client import workdir
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux.file_watches import Watching
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import Access, OpenFile, Sharing, SharingProbe


class SharedFolderProbe:
    """For one move. `shared_devices` outlives it, and belongs to this destination."""

    def __init__(
        self,
        helper: UserHelper,
        seen: Callable[[tuple[SharingProbe, ...]], Awaitable[tuple[bool, ...]]],
        shared_devices: set[int],
    ) -> None:
        self._deputy, self._seen, self._shared_devices = helper, seen, shared_devices
        self.found: dict[bytes, Sharing] = {}
        self._postponed = set[bytes]()  # meanwhile they go by their inode numbers

    async def probe(self, folders: set[bytes], watching: Watching) -> None:
        self._postponed = folders - (self.found.keys() - self._postponed)
        self.found |= dict.fromkeys(self._postponed, Sharing.ALIKE)
        if watching.heard:
            return
        locks = [SharingProbe(folder, lock=secrets.randbits(62)) for folder in sorted(self._postponed)]
        files, self._postponed = [], set()
        for sign, device, seen in await self._try(locks):
            if seen or device in self._shared_devices:
                self.found[sign.path] = Sharing.SHARED if seen else Sharing.ALIKE
            elif watching.inodes and await self._inode(sign.path) in watching.inodes:
                self._postponed.add(sign.path)
            else:
                files.append(SharingProbe(os.path.join(sign.path, workdir.probe_name())))
        for sign, device, seen in await self._try(files):
            verdict = Sharing.UNTESTED if device is None else Sharing.SHARED if seen else Sharing.UNSHARED
            self.found[os.path.dirname(sign.path)] = verdict
            if seen and device is not None:
                self._shared_devices.add(device)

    async def _inode(self, folder: bytes) -> int:
        return (await self._deputy.call(user_helper.StatFiles((OpenFile(folder, Access.WORK),))))[0].inode

    async def _try(self, signs: list[SharingProbe]) -> list[tuple[SharingProbe, int | None, bool]]:
        if not signs:
            return []
        devices = await self._deputy.call(user_helper.CreateProbes(tuple(signs)))
        try:
            return list(zip(signs, devices, await self._seen(tuple(signs)), strict=True))
        finally:
            await self._deputy.call(user_helper.RemoveProbes())
