"""Reaches a file through a descriptor that may have been opened with O_PATH."""

import os
import stat


def link_to(fd: int) -> bytes:
    """Return a path that leads to an open file itself, even if that is a symbolic link or has been deleted."""
    return b"/proc/self/fd/%d" % fd


def path_of(fd: int) -> bytes:
    """Return an open file's present path, or nothing if that is longer than the kernel can tell."""
    try:
        return os.readlink(link_to(fd))
    except OSError:
        return b""


def open_as_owner(found: int, flags: int) -> int:
    """Open a file anew. If it is a regular file of the caller's own, its mode is no obstacle."""
    try:
        return os.open(link_to(found), flags)
    except PermissionError:
        status = os.fstat(found)
        if not (stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()):
            raise
    os.chmod(link_to(found), stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
    try:
        return os.open(link_to(found), flags)
    finally:
        os.chmod(link_to(found), stat.S_IMODE(status.st_mode))
