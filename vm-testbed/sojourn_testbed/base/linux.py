"""The system calls for namespaces and mounts that Python 3.11 lacks."""

import ctypes
import os
from pathlib import Path

from sojourn.system.libc import checked, libc

NAMESPACES = {
    "net": 0x40000000,
    "pid": 0x20000000,
    "uts": 0x04000000,
    "ipc": 0x08000000,
    "time": 0x80,
    "mnt": 0x00020000,
}
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE, MS_SHARED = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 18, 1 << 20
MS_SLAVE = 1 << 19
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1


def unshare(*kinds: str) -> None:
    checked(libc.unshare(sum(NAMESPACES[kind] for kind in kinds)), "unshare")


def setns(fd: int) -> None:
    checked(libc.setns(fd, 0), "setns")


def mount(source: str | Path, target: str | Path, kind: str = "", options: str = "", flags: int = 0) -> None:
    """Mount a file system, first creating the target folder if it is missing."""
    if not os.path.exists(target):
        os.makedirs(target)
    names = os.fsencode(source), os.fsencode(target), kind.encode()
    checked(libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)), f"mounting {kind or source} on {target}")


def bind(source: str | Path, target: str | Path, *, read_only: bool = False) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)
    if read_only:  # The first call ignores every flag but MS_BIND and MS_REC.
        mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY)


def detach(target: Path) -> None:
    checked(libc.umount2(bytes(target), _MNT_DETACH), f"unmounting {target}")


def pivot_root(new: Path, old: Path) -> None:
    checked(libc.pivot_root(bytes(new), bytes(old)), "pivot_root")
    os.chdir("/")


def signal_when_parent_dies(number: int) -> None:
    """Set the parent-death signal. Call this after changing user, because that change clears the setting."""
    checked(libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0), "prctl")
