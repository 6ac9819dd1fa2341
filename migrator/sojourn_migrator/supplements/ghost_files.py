"""Reads CRIU's ghost images, which hold deleted files, and has CRIU open files of the keeper's in their place."""

import os
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from sojourn_migrator.criu.image_names import REMAPS_FORMAT, REMAPS_IMAGE
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask

CONTENT_FORMAT = "images.ghost_file_pb2"
# native/preload_open_files.c makes CRIU read this image in place of its own, as with `criu_images.AMENDED`.
_AMENDED_REMAPS = "remaps-amended"
_LENGTH = struct.Struct("<I")


def image_of(task: StoppedTask, ghost_id: int) -> Path:
    return task.images / f"ghost-file-{ghost_id:x}.img"


def ghost_ids(task: StoppedTask) -> dict[int, int]:
    """Return the id of the ghost image of each open file that has no name, by the id of the open file."""
    formats, has_remaps = task.criu.module(REMAPS_FORMAT), (task.images / REMAPS_IMAGE).exists()
    remaps = criu_images.read_entries(task, REMAPS_IMAGE, formats.remap_file_path_entry) if has_remaps else []
    return {remap.orig_id: remap.remap_id for remap in remaps if remap.remap_type == formats.GHOST}


def read_record(image: BinaryIO) -> bytes:
    length = image.read(_LENGTH.size)
    return image.read(*_LENGTH.unpack(length)) if length else b""


def read_header(image: BinaryIO, formats: Any) -> Any:
    """Read the record about the file. Then come either all of its bytes, or its extents, each after a record."""
    image.seek(8)  # Skip the magic numbers.
    return formats.ghost_file_entry.FromString(read_record(image))


def set_attributes(fd: int, header: Any) -> None:
    os.fchown(fd, header.uid, header.gid)
    os.fchmod(fd, stat.S_IMODE(header.mode))
    accessed, modified = (time.tv_sec * 10**9 + time.tv_usec * 1000 for time in (header.atim, header.mtim))
    os.utime(fd, ns=(accessed, modified))


def replace(task: StoppedTask, fds: dict[int, int], is_handed: Callable[[int], bool] = lambda _: False) -> None:
    """Have CRIU use the keeper's descriptors, which are given by the ids of the ghost images that they replace.

    This leaves two symbolic links among the images. `handed-ID` holds the keeper's descriptor number, which
    native/preload_open_files.c hands to CRIU for an open file whose flags satisfy `is_handed`. `unnamed-ID` leads to
    the file, which CRIU opens anew for all others.
    """
    for number, fd in fds.items():
        (task.images / f"handed-{number}").symlink_to(str(fd))
        (task.images / f"unnamed-{number}").symlink_to(f"/proc/1/fd/{fd}")  # The keeper is PID 1 of the pod.
    replaced = {file: number for file, number in ghost_ids(task).items() if number in fds}
    with criu_images.edited_files(task, criu_images.AMENDED) as files:
        for file in (file for file in files if file.id in replaced):
            kind = "handed" if is_handed(file.reg.flags) else "unnamed"
            file.reg.name = f"/proc/1/cwd/{task.images}/{kind}-{replaced[file.id]}"
            file.reg.flags &= ~os.O_NOFOLLOW
    remap_entry = task.criu.module(REMAPS_FORMAT).remap_file_path_entry
    source = _AMENDED_REMAPS if (task.images / _AMENDED_REMAPS).exists() else REMAPS_IMAGE
    with criu_images.edited_entries(task, source, remap_entry, _AMENDED_REMAPS) as remaps:
        remaps[:] = [remap for remap in remaps if remap.orig_id not in replaced]
