"""Gives CRIU the shared memory objects that pre-copy has filled on the destination.

The destination's keeper creates a memfd for each, and its migrator fills it. native/preload_shared_memory.c keeps a
dump from reading such an object, and makes a restore use the memfd. It leaves evidence of both among the images, so
that the move fails if one side has skipped an object and the other has not taken it.
"""

import errno
import os

from sojourn_migrator.messages import keeper
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_SKIPPED, _HANDED = "skipped-", "shared-"


class SharedMemory(Supplement[list[int]]):
    """Saves the inode numbers of the objects whose content CRIU's images lack."""

    name = "shared-memory"

    def __init__(self) -> None:
        self._memfds: dict[int, int] = {}  # by the inode number on the source

    def create(self, names: dict[int, bytes]) -> dict[int, int]:
        """Return the descriptor of a memfd for each of these objects. Create those that do not exist yet."""
        for inode in names.keys() - self._memfds.keys():
            self._memfds[inode] = os.memfd_create(os.fsdecode(names[inode]), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        return {inode: self._memfds[inode] for inode in names}

    async def save(self, task: StoppedTask) -> list[int] | None:
        return [] if any(name.startswith(keeper.PRECOPIED_PREFIX) for name in os.listdir(task.images)) else None

    def patch(self, task: StoppedTask, saved: list[int]) -> None:
        for name in os.listdir(task.images):
            if name.startswith((_SKIPPED, keeper.PRECOPIED_PREFIX)):
                saved += [int(name.removeprefix(_SKIPPED))] if name.startswith(_SKIPPED) else []
                (task.images / name).unlink()

    async def before_restore(self, task: StoppedTask, saved: list[int]) -> None:
        if not self._memfds.keys() >= set(saved):
            raise OSError(errno.ENOENT, "an object has not arrived")
        for inode in saved:
            (task.images / f"{_HANDED}{inode}").symlink_to(str(self._memfds[inode]))

    async def restore(self, task: StoppedTask, saved: list[int]) -> None:
        if any((task.images / f"{_HANDED}{inode}").is_symlink() for inode in saved):
            raise OSError(errno.ENOENT, "CRIU has not used an object that was pre-copied")

    def close(self) -> None:
        """Close the keeper's descriptors, so that the task alone decides how long its objects live."""
        while self._memfds:
            os.close(self._memfds.popitem()[1])
