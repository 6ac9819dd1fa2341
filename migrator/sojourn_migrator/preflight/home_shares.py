"""Finds the file systems that this host shares with a task's home, which the task then uses directly.

A share that is missed does no harm, since the home serves it instead. Two different disks must never pass for one.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from sojourn.errors import SojournError
from sojourn.model.homes import Home, HomePath
from sojourn.model.record import User
from sojourn.model.tasks import PRIVATE_FOLDERS, innermost_folder, within
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.home import layout
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux import mount_table
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages import user_helper
from sojourn_migrator.messages.files import Access, FileInfo, OpenFile, SharingProbe
from sojourn_migrator.messages.homes import LookFromHome

_TRY_SECONDS = 2.0
_SHARED_SECONDS, _UNSHARED_SECONDS = 3600.0, 60.0  # how long the outcome of a try is trusted
_MAX_OUTCOMES, _MAX_TRIED = 4096, 64
Sightings = tuple[tuple[bool, FileInfo], ...]


class ShareFinder:
    """Tries this host's mounts with homes, and remembers the outcomes."""

    def __init__(self, host: str, transport: Transport) -> None:
        self._host, self._transport = host, transport
        self._outcomes: dict[tuple[object, ...], tuple[bool, float]] = {}

    async def shares(self, home: Home, user: User, denial: Callable[[], Awaitable[object]]) -> tuple[bytes, ...]:
        """Return the mount points at which this host has the same file system as the home."""
        mounts = mount_table.read()
        automounts = tuple(mount.path for mount in mounts.values() if mount.file_system == "autofs")
        if (on_demand := [folder for folder in home.in_use if within(folder, automounts)]) and not await denial():
            await self._mount_on_demand(user, on_demand)
            mounts = mount_table.read()
        theirs = {entry.path: entry for entry in home.paths if entry.file_system}
        shared, untried, now = [], {}, time.monotonic()
        for mount in mounts.values():
            if not mount.holds_data or mount.path == b"/" or within(mount.path, (b"/dev", b"/run", *PRIVATE_FOLDERS)):
                continue
            other = theirs.get(mount.path)
            if home.kernel == layout.kernel_id() and other and _is_same_mount(mount, other):
                shared.append(mount.path)
            elif _may_be_share(mount, other, theirs.get(innermost_folder(mount.path, theirs) or b"")):
                key = home.host, user.uid, mount, other and (other.file_system, other.source)
                is_shared, until = self._outcomes.get(key, (False, 0.0))
                if until < now:
                    untried[key] = mount
                elif is_shared:
                    shared.append(mount.path)
        if untried and not await denial():
            candidates = sorted(untried.values(), key=lambda mount: _probe_folder(mount, home, mounts) == mount.path)
            tried = await self._try(
                home, user, {_probe_folder(one, home, mounts): one for one in candidates[:_MAX_TRIED]}
            )
            for key, mount in untried.items():
                if mount in tried:
                    self._remember(key, tried[mount])
                if tried.get(mount, self._outcomes.get(key, (_has_same_server(mount, theirs.get(mount.path)),))[0]):
                    shared.append(mount.path)
        return tuple(sorted(shared))

    def _remember(self, key: tuple[object, ...], is_shared: bool) -> None:
        self._outcomes[key] = is_shared, time.monotonic() + (_SHARED_SECONDS if is_shared else _UNSHARED_SECONDS)
        if len(self._outcomes) > _MAX_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]

    async def _mount_on_demand(self, user: User, folders: list[bytes]) -> None:
        with closing(UserHelper(user, self._host)) as helper, suppress(SojournError, TimeoutError):
            async with asyncio.timeout(_TRY_SECONDS):
                await helper.start()
                await helper.call(user_helper.StatFiles(tuple(OpenFile(folder, Access.CWD) for folder in folders)))

    async def _try(self, home: Home, user: User, mounts: dict[bytes, Mount]) -> dict[Mount, bool]:
        """Have the home look for a probe file in a folder of each mount. Return nothing if it or a share is silent.

        Where the user cannot make a probe, the folder must have the same inode number and change time on both hosts.
        """
        probes = tuple(map(SharingProbe.file_in, mounts))
        with closing(UserHelper(user, self._host)) as helper, suppress(SojournError, TimeoutError):
            async with asyncio.timeout(2 * _TRY_SECONDS):
                await helper.start()
                made = await helper.call(user_helper.CreateProbes(probes))
                ours = await helper.call(user_helper.StatFiles(tuple(OpenFile(one, Access.READ) for one in mounts)))
                request = LookFromHome(tuple(zip(mounts, probes, strict=True)))
                seen = await self._transport.ask_migrator(home.host, request, _TRY_SECONDS, user)
                await helper.call(user_helper.RemoveProbes())
            return {
                mount: is_seen if device is not None else _is_same_folder(here, there)
                for mount, device, here, (is_seen, there) in zip(mounts.values(), made, ours, seen, strict=True)
            }
        return {}


async def look_from_home(host: str, user: User, request: LookFromHome) -> Sightings:
    """Answer `LookFromHome`."""
    with closing(UserHelper(user, host)) as helper:
        await helper.start()
        seen = await helper.call(user_helper.LookForProbes(tuple(probe for _, probe in request.probes)))
        folders = tuple(OpenFile(folder, Access.READ) for folder, _ in request.probes)
        return tuple(zip(seen, await helper.call(user_helper.StatFiles(folders)), strict=True))


def _probe_folder(mount: Mount, home: Home, mounts: dict[bytes, Mount]) -> bytes:
    """Return the folder of a mount in which the user is most likely to be allowed a probe."""
    for folder in home.in_use:
        if innermost_folder(folder, mounts) == mount.path:
            return folder
    return mount.path


def _may_be_share(mount: Mount, other: HomePath | None, nearest: HomePath | None) -> bool:
    """Return whether a mount is worth a try. `other` is the home's at that path, and `nearest` the home's above it.

    If either host could go on seeing a file as it was before the task changed it on the other, the home serves it.
    """
    if mount_table.is_local(mount.file_system) and (not other or mount_table.is_local(other.file_system)):
        return False
    is_unchanging = mount.is_read_only and nearest is not None and nearest.is_read_only
    return is_unchanging or not (mount.may_be_stale or (nearest and nearest.may_be_stale))


def _is_same_mount(mount: Mount, other: HomePath) -> bool:
    return (mount.device, mount.source) == (other.status.device, other.source)


def _is_same_folder(here: FileInfo, there: FileInfo) -> bool:
    return here.error is None and (here.inode, here.changed_ns) == (there.inode, there.changed_ns)


def _has_same_server(mount: Mount, other: HomePath | None) -> bool:
    """Return whether both hosts have mounted the same export of one server. This decides if the home is silent."""
    names_server = ":/" in mount.source or mount.source.startswith("//")
    is_own = any(name in mount.source for name in ("localhost", "127.0.0.", "[::1]"))
    return other is not None and other.source == mount.source and names_server and not is_own
