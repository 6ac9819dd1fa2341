"""Builds the pod's view of the file system in the keeper's own mount namespace. The host sees none of the mounts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sojourn.errors import SojournError, explain
from sojourn.model.record import User
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec, within
from sojourn_migrator.linux import detached_mounts, syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.messages import keeper

_NO_SUID_OR_DEV = syscalls.MS_NOSUID | syscalls.MS_NODEV
_RECURSIVE_BIND = syscalls.MS_BIND | syscalls.MS_REC
_NOSYMFOLLOW = 0x200000


def create_folders() -> None:
    """Create the scratch tmpfs and the folders that travel with the task.

    The working folder must be the pod's folder. Paths relative to it stay valid whatever is mounted later.
    """
    syscalls.mount("", "/", flags=syscalls.MS_SLAVE | syscalls.MS_REC)
    os.mkdir(keeper.SCRATCH, 0o700)
    syscalls.mount("sojourn", keeper.SCRATCH, "tmpfs", _NO_SUID_OR_DEV, "mode=700,size=100%")
    os.mkdir(keeper.IMAGES, 0o700)
    os.mkdir(keeper.LAZY_PAGE_STORE, 0o700)
    for area, place in keeper.AREAS.items():
        os.makedirs(area, exist_ok=True)
        os.chmod(area, 0o755 if place == keeper.SUPPORT_FOLDER else 0o1777)


def mount_pod(spec: TaskSpec, network_fd: int, names_file: str) -> None:
    """Mount the pod's own /proc, /sys, terminals, temporary folders and /etc/hosts."""
    names = os.open(names_file, os.O_PATH)
    syscalls.mount("proc", "/proc", "proc", _NO_SUID_OR_DEV | syscalls.MS_NOEXEC)
    # The pod has its own devpts, so that the numbers of its terminals are free on every host.
    syscalls.mount("devpts", "/dev/pts", "devpts", syscalls.MS_NOSUID | syscalls.MS_NOEXEC, "ptmxmode=666,mode=600")
    for folder in filter(os.path.isdir, keeper.HIDDEN_FOLDERS):
        syscalls.mount("hidden", folder, "tmpfs", _NO_SUID_OR_DEV, "mode=755,size=4k")
    bound = _open_as(spec.user, spec.bound_folder) if spec.bound_folder else None
    os.makedirs(keeper.SUPPORT_FOLDER, exist_ok=True)
    for area, place in keeper.AREAS.items():
        # Otherwise the recursive bind below would bring the pod's empty folder along.
        if os.fsencode(place) != spec.bound_folder:
            syscalls.mount(area, place, flags=syscalls.MS_BIND)
    if bound is not None and spec.bound_folder:
        # The caller chose this path, and root is about to create it. A symbolic link or ".." could lead anywhere.
        if os.readlink(b"/proc/self/fd/%d" % bound) != spec.bound_folder:
            raise SojournError("The working folder's path is not its real one.")
        os.makedirs(spec.bound_folder, exist_ok=True)
        syscalls.mount(f"/proc/self/fd/{bound}", spec.bound_folder, flags=_RECURSIVE_BIND)
        os.close(bound)

    # A sysfs shows the network namespace of whoever mounts it. The cgroup mount goes back on top, because language
    # runtimes read their limits from it.
    cgroups = os.open("/sys/fs/cgroup", os.O_PATH)
    with in_network(network_fd):
        syscalls.mount("sysfs", "/sys", "sysfs", _NO_SUID_OR_DEV | syscalls.MS_NOEXEC)
    syscalls.mount(f"/proc/self/fd/{cgroups}", "/sys/fs/cgroup", flags=_RECURSIVE_BIND)
    os.close(cgroups)

    if os.path.exists("/etc/hosts"):
        syscalls.mount(f"/proc/self/fd/{names}", "/etc/hosts", flags=syscalls.MS_BIND)
    os.close(names)


@contextmanager
def symlinks_disabled(spec: TaskSpec) -> Iterator[None]:
    """Stop symbolic links from being followed in the pod's temporary folders, during a restore.

    CRIU creates deleted files and sockets again by path, with root's rights. The task may have replaced a folder on
    such a path with a link to anywhere.
    """
    _change_private_mounts(spec, on=_NOSYMFOLLOW)
    try:
        yield
    finally:
        _change_private_mounts(spec, off=_NOSYMFOLLOW)


def _is_mount(folder: bytes) -> bool:
    """Return whether an own folder is a mount. A scratch folder inside /tmp and its like is a part of that mount."""
    return folder in PRIVATE_FOLDERS or not within(folder, PRIVATE_FOLDERS)


def _change_private_mounts(spec: TaskSpec, on: int = 0, off: int = 0) -> None:
    for folder in filter(_is_mount, spec.own_folders):
        detached_mounts.change(folder, on=on, off=off, recursive=True)


def hide_devices(devices: tuple[str, ...]) -> None:
    """Mount a file that nobody may open over each device. Not even a user namespace lets the task unmount it."""
    cover = f"{keeper.SCRATCH}/barred"
    for device in filter(os.path.exists, devices):
        os.close(os.open(cover, os.O_CREAT | os.O_RDONLY, 0))
        syscalls.mount(cover, device, flags=syscalls.MS_BIND)


def _open_as(user: User, folder: bytes) -> int:
    """Open a folder with the user's rights, or the bind mount would let users into any folder that they can name."""
    try:
        with syscalls.acting_as(user):
            return os.open(folder, os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        raise SojournError(f"The working folder cannot be used: {explain(error)}.") from None
