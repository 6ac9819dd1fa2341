"""Makes this host forget the names that it has cached from an NFS share.

For up to a minute a client answers from its cache whether a file exists, and how large it is. A task that arrives would
then miss what it has itself just done on another host.
"""

import asyncio
import logging
import os
import re
from collections.abc import Collection

from sojourn.model.tasks import within
from sojourn.system.libc import NATIVE, checked, libc, syscall
from sojourn_migrator.linux import syscalls

log = logging.getLogger(__name__)
_SECONDS = 2.0
_FSPICK_CLOEXEC, _FSPICK_NO_AUTOMOUNT, _FSCONFIG_CMD_RECONFIGURE = 1, 4, 7
_under_way: dict[bytes, asyncio.Task[None]] = {}  # so that a share which hangs holds one thread, and no more


async def forget_names(paths: Collection[bytes]) -> None:
    """Of the shares that these lie on. A slow one is not waited for."""
    with open("/proc/self/mounts", "rb") as table:
        points = shares_of(paths, table.read())
    for point in points - _under_way.keys():
        _under_way[point] = asyncio.create_task(_forget(point))
    if points and (await asyncio.wait([_under_way[point] for point in points], timeout=_SECONDS))[1]:
        log.warning("Waited %g s in vain for NFS to drop its cached names.", _SECONDS)


def shares_of(paths: Collection[bytes], mount_table: bytes) -> set[bytes]:
    escaped = re.findall(rb"^\S+ (\S+) nfs4? ", mount_table, re.MULTILINE)
    points = (re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point) for point in escaped)
    return {point for point in points if point == b"/" or any(within(path, (point,)) for path in paths)}


async def _forget(point: bytes) -> None:
    try:
        await asyncio.to_thread(_remount, point)
    except OSError as error:
        log.warning("The cached names of %s were not dropped: %s.", os.fsdecode(point), error.strerror)
    finally:
        del _under_way[point]


def _remount(point: bytes) -> None:
    """With no option changed. The kernel then drops the names that nothing holds open, and keeps the files' pages."""
    fd = checked(libc.syscall(NATIVE["fspick"], syscalls.AT_FDCWD, point, _FSPICK_CLOEXEC | _FSPICK_NO_AUTOMOUNT))
    try:
        syscall("fsconfig", fd, _FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)
    finally:
        os.close(fd)
