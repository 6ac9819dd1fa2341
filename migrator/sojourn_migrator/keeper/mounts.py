"""Builds the pod's view of the file system, in the keeper's own mount namespace. Nothing shows on the host."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sojourn.errors import SojournError, explain
from sojourn.libc import syscall
from sojourn.model import PRIVATE_FOLDERS, TaskSpec, User
from sojourn_migrator import linux
from sojourn_migrator.keeper import protocol

_PLAIN = linux.MS_NOSUID | linux.MS_NODEV
_RECURSIVE_BIND = linux.MS_BIND | linux.MS_REC
_AT_RECURSIVE, _NOSYMFOLLOW = 0x8000, 0x200000


@contextmanager
def in_network(fd: int) -> Iterator[None]:
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        linux.setns(fd, linux.CLONE_NEWNET)
        yield
    finally:
        linux.setns(home, linux.CLONE_NEWNET)
        os.close(home)


def make_areas() -> None:
    """The working folder must be the pod's: paths from it stay good whatever gets mounted over."""
    linux.mount("", "/", flags=linux.MS_SLAVE | linux.MS_REC)
    os.mkdir(protocol.SCRATCH, 0o700)
    linux.mount("sojourn", protocol.SCRATCH, "tmpfs", _PLAIN, "mode=700,size=100%")
    os.mkdir(protocol.IMAGES, 0o700)
    os.mkdir(protocol.STORE, 0o700)
    for area, place in protocol.AREAS.items():
        os.makedirs(area, exist_ok=True)
        os.chmod(area, 0o755 if place == protocol.OWN_FOLDER else 0o1777)


def build(spec: TaskSpec, network_fd: int, names_file: str) -> None:
    names = os.open(names_file, os.O_PATH)
    linux.mount("proc", "/proc", "proc", _PLAIN | linux.MS_NOEXEC)
    # Terminals of its own, so that their numbers are free on every host.
    linux.mount("devpts", "/dev/pts", "devpts", linux.MS_NOSUID | linux.MS_NOEXEC, "ptmxmode=666,mode=600")
    for folder in filter(os.path.isdir, protocol.HIDDEN_FOLDERS):
        linux.mount("hidden", folder, "tmpfs", _PLAIN, "mode=755,size=4k")
    bound = _open_as(spec.user, spec.bound_folder) if spec.bound_folder else None
    os.makedirs(protocol.OWN_FOLDER, exist_ok=True)
    for area, place in protocol.AREAS.items():
        if os.fsencode(place) != spec.bound_folder:  # or binding that would bring the empty one along
            linux.mount(area, place, flags=linux.MS_BIND)
    if bound is not None and spec.bound_folder:
        # The path is the caller's, and root is about to make it: with a link or .. in it, that could be anywhere.
        if os.readlink(b"/proc/self/fd/%d" % bound) != spec.bound_folder:
            raise SojournError("The working folder's path is not its real one.")
        os.makedirs(spec.bound_folder, exist_ok=True)
        linux.mount(f"/proc/self/fd/{bound}", spec.bound_folder, flags=_RECURSIVE_BIND)
        os.close(bound)

    # A sysfs shows the network of whoever mounts it. The cgroups go back on top: runtimes size themselves by them.
    cgroups = os.open("/sys/fs/cgroup", os.O_PATH)
    with in_network(network_fd):
        linux.mount("sysfs", "/sys", "sysfs", _PLAIN | linux.MS_NOEXEC)
    linux.mount(f"/proc/self/fd/{cgroups}", "/sys/fs/cgroup", flags=_RECURSIVE_BIND)
    os.close(cgroups)

    if os.path.exists("/etc/hosts"):
        linux.mount(f"/proc/self/fd/{names}", "/etc/hosts", flags=linux.MS_BIND)
    os.close(names)


@contextmanager
def links_barred() -> Iterator[None]:
    """For a restore. CRIU makes deleted files and sockets again by path, with root's rights, and a folder on such a
    path may since have become a link to anywhere."""
    _change_private_mounts(on=_NOSYMFOLLOW)
    try:
        yield
    finally:
        _change_private_mounts(off=_NOSYMFOLLOW)


def _change_private_mounts(on: int = 0, off: int = 0) -> None:
    change = (ctypes.c_uint64 * 4)(on, off)
    for folder in map(ctypes.create_string_buffer, PRIVATE_FOLDERS):
        addresses = ctypes.addressof(folder), _AT_RECURSIVE, ctypes.addressof(change)
        syscall("mount_setattr", linux.AT_FDCWD, *addresses, ctypes.sizeof(change))


def bar(devices: tuple[str, ...]) -> None:
    """Puts a file that nobody may open over each. Nor can a user namespace of the task's take it away."""
    cover = f"{protocol.SCRATCH}/barred"
    for device in filter(os.path.exists, devices):
        os.close(os.open(cover, os.O_CREAT | os.O_RDONLY, 0))
        linux.mount(cover, device, flags=linux.MS_BIND)


def _open_as(user: User, folder: bytes) -> int:
    """With the user's rights, or binding it would let them into any folder whose path they know."""
    try:
        with linux.acting_as(user):
            return os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        raise SojournError(f"The working folder cannot be used: {explain(error)}.") from None
