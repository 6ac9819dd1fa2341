"""Gives CRIU the shared memory objects that pre-copy has filled on the destination.

The destination's keeper creates a memfd for each, and its migrator fills it. native/preload_shared_memory.c keeps a
dump from reading such an object, and makes a restore use the memfd. It leaves evidence of both among the images, so
that the move fails if one side has skipped an object and the other has not taken it.

An unlinked file of /dev/shm becomes a memfd too, because the kernel lets nobody open the copy in the task's image.
"""

import errno
import os
from typing import Any

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn_migrator.memory import shared_objects
from sojourn_migrator.messages import keeper
from sojourn_migrator.supplements import ghost_files
from sojourn_migrator.supplements.base import StoppedTask, Supplement

_SKIPPED, _HANDED = "skipped-", "shared-"
_MINOR_BITS = 20  # CRIU records a device number as the kernel does internally.


class Skipped(Record, frozen=True):
    """An object whose content CRIU's images lack."""

    number: int  # as in `memory.shared_objects`
    ghost_id: int | None = None  # An unlinked file has a ghost image, which holds only its attributes.


class SharedMemory(Supplement[list[Skipped]]):
    """Saves which objects CRIU has skipped."""

    name = "shared-memory"

    def __init__(self) -> None:
        self._memfds: dict[int, int] = {}  # by the object's number on the source

    def create(self, names: dict[int, bytes]) -> dict[int, int]:
        """Return the descriptor of a memfd for each of these objects. Create those that do not exist yet."""
        for number in names.keys() - self._memfds.keys():
            sealing = os.MFD_ALLOW_SEALING if number < shared_objects.UNLINKED else 0
            self._memfds[number] = os.memfd_create(os.fsdecode(names[number]), os.MFD_CLOEXEC | sealing)
        return {number: self._memfds[number] for number in names}

    async def save(self, task: StoppedTask) -> list[Skipped] | None:
        return [] if any(name.startswith(keeper.PRECOPIED_PREFIX) for name in os.listdir(task.images)) else None

    def patch(self, task: StoppedTask, saved: list[Skipped]) -> None:
        for name in os.listdir(task.images):
            if name.startswith(_SKIPPED):
                device, inode = map(int, name.removeprefix(_SKIPPED).split("-"))
                is_file = device != shared_objects.device()
                saved.append(_skipped_file(task, device, inode) if is_file else Skipped(inode))
            if name.startswith((_SKIPPED, keeper.PRECOPIED_PREFIX)):
                (task.images / name).unlink()

    async def before_restore(self, task: StoppedTask, saved: list[Skipped]) -> None:
        files: dict[int, int] = {}
        for one in saved:
            if (fd := self._memfds.get(one.number)) is None:
                raise OSError(errno.ENOENT, "an object has not arrived")
            if one.ghost_id is None:
                (task.images / f"{_HANDED}{one.number}").symlink_to(str(fd))
            else:
                os.ftruncate(fd, (header := _header(task, one.ghost_id)).size)
                ghost_files.set_attributes(files.setdefault(one.ghost_id, fd), header)
        if files:
            ghost_files.replace(task, files)

    async def restore(self, task: StoppedTask, saved: list[Skipped]) -> None:
        if any((task.images / f"{_HANDED}{one.number}").is_symlink() for one in saved):
            raise OSError(errno.ENOENT, "CRIU has not used an object that was pre-copied")

    def close(self) -> None:
        """Close the keeper's descriptors, so that the task alone decides how long its objects live."""
        while self._memfds:
            os.close(self._memfds.popitem()[1])


def _header(task: StoppedTask, ghost_id: int) -> Any:
    with ghost_files.image_of(task, ghost_id).open("rb") as image:
        return ghost_files.read_header(image, task.criu.module(ghost_files.CONTENT_FORMAT))


def _skipped_file(task: StoppedTask, device: int, inode: int) -> Skipped:
    for ghost_id in set(ghost_files.ghost_ids(task).values()):
        header = _header(task, ghost_id)
        if header.chunks and (header.dev, header.ino) == (os.major(device) << _MINOR_BITS | os.minor(device), inode):
            return Skipped(shared_objects.UNLINKED + inode, ghost_id)
    raise SojournError("CRIU has left out the content of a deleted file, and has no record of that file.")
