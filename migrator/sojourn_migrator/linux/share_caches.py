"""Makes this host drop the file names that it has cached from a share.

For up to a minute, an NFS client answers from its cache whether a file exists and how large it is. A task that arrives
would then not see the changes that it has just made on another host.
"""

import asyncio
import logging
import os

from sojourn.system.libc import NATIVE, checked, libc, syscall
from sojourn_migrator.linux import mount_table, syscalls

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 2.0
_FSPICK_CLOEXEC, _FSPICK_NO_AUTOMOUNT, _FSCONFIG_CMD_RECONFIGURE = 1, 4, 7
# The remount that is under way for each mount point, so that a mount which hangs blocks only one thread.
_remounts: dict[bytes, asyncio.Task[None]] = {}


async def drop_cached_names() -> None:
    """Drop the cached names of every share, since the task may have changed any. Stop waiting for a slow one."""
    points = {mount.path for mount in mount_table.read().values() if mount.file_system in mount_table.DROPPABLE}
    for point in points - _remounts.keys():
        _remounts[point] = asyncio.create_task(_drop_cache(point))
    if points and (await asyncio.wait([_remounts[point] for point in points], timeout=_TIMEOUT_SECONDS))[1]:
        log.warning("A share did not drop its cached names within %g s.", _TIMEOUT_SECONDS)


async def _drop_cache(point: bytes) -> None:
    try:
        await asyncio.to_thread(_remount, point)
    except OSError as error:
        log.warning("The cached names of %s were not dropped: %s.", os.fsdecode(point), error.strerror)
    finally:
        del _remounts[point]


def _remount(point: bytes) -> None:
    """Remount with no option changed. The kernel drops the names that nothing holds open, and keeps cached pages."""
    fd = checked(libc.syscall(NATIVE["fspick"], syscalls.AT_FDCWD, point, _FSPICK_CLOEXEC | _FSPICK_NO_AUTOMOUNT))
    with syscalls.closing_fd(fd):
        syscall("fsconfig", fd, _FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)
