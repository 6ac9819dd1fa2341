"""Restores an O_TMPFILE file in the task's own folders as such a file, so that it can still be given a name.

CRIU makes it by name and unlinks it, and the kernel never links such a file again. So the destination's keeper makes
the file from CRIU's image beforehand, and leaves two links among the images: `handed-ID` holds its descriptor, which
the preload library takes, and `unnamed-ID` leads to the file, for descriptors that have opened it anew.

The kernel does not show whether O_EXCL has ruled a name out, so that is not restored. Files in other folders are left
to CRIU, since the destination rejects a copy that has a file of the host's open which it has not checked.
"""

import os
import socket
import stat
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sojourn.model.record import Record
from sojourn.model.tasks import PRIVATE_FOLDERS, within
from sojourn.text import GIB
from sojourn_migrator.criu.image_names import REMAPS_FORMAT, REMAPS_IMAGE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements import files_image
from sojourn_migrator.supplements.base import Stopped, Supplement

# One message can pass so many to the keeper, and its child has time to copy so much. CRIU restores the rest.
MOST_FILES, MOST_BYTES = 250, GIB
_AMENDED_REMAPS = "remaps-amended"  # the preload library has CRIU read it, as it does `files_image.AMENDED`
_CONTENT_FORMAT = "images.ghost_file_pb2"
_LENGTH = struct.Struct("<I")


class File(Record, frozen=True):
    id: int  # CRIU's, of its content
    folder: str
    flags: int


class UnnamedFiles(Supplement[list[File]]):
    name = "unnamed-files"

    def __init__(self) -> None:
        self._made = ExitStack()

    async def save(self, task: Stopped) -> list[File] | None:
        deleted = (one for one in task.descriptors if one.target.endswith(syscalls.DELETED))
        return [] if any(within(one.target, PRIVATE_FOLDERS) and _is_unnamed(one.flags()) for one in deleted) else None

    def mend(self, task: Stopped, saved: list[File]) -> None:
        """The folder is noted here, since the migrator may put another path into CRIU's entry."""
        contents, found = _content_ids(task), {}
        for file in files_image.entries(task):
            is_own = within(os.fsencode(file.reg.name), PRIVATE_FOLDERS)
            if file.id in contents and is_own and _is_unnamed(file.reg.flags):
                found[contents[file.id]] = File(contents[file.id], os.path.dirname(file.reg.name), file.reg.flags)
        room = MOST_BYTES
        for one in found.values():
            if len(saved) < MOST_FILES and (size := _content_image(task, one).stat().st_size) <= room:
                saved.append(one)
                room -= size

    def is_needed(self, saved: list[File]) -> bool:
        """A host that lacks this restores them as deleted files, which is all that `tmpfile` needs."""
        return False

    async def precede(self, task: Stopped, saved: list[File]) -> None:
        if not saved or not (made := await self._make_all(task, saved)):
            return
        for number, fd in made.items():
            (task.images / f"handed-{number}").symlink_to(str(fd))
            (task.images / f"unnamed-{number}").symlink_to(f"/proc/1/fd/{fd}")  # the keeper is the pod's first process
        ours = {file: number for file, number in _content_ids(task).items() if number in made}
        with files_image.edited(task, files_image.AMENDED) as files:
            for file in (file for file in files if file.id in ours):
                kind = "handed" if _is_unnamed(file.reg.flags) else "unnamed"
                file.reg.name = f"/proc/1/cwd/{task.images}/{kind}-{ours[file.id]}"
                file.reg.flags &= ~os.O_NOFOLLOW
        remap_entry = task.criu.module(REMAPS_FORMAT).remap_file_path_entry
        with files_image.edited_entries(task, REMAPS_IMAGE, remap_entry, _AMENDED_REMAPS) as remaps:
            remaps[:] = [remap for remap in remaps if remap.orig_id not in ours]

    async def restore(self, task: Stopped, saved: list[File]) -> None:
        self._made.close()

    async def _make_all(self, task: Stopped, saved: list[File]) -> dict[int, int]:
        """Returns the keeper's descriptors by id. It leaves out a file that the user cannot make in its folder here."""
        formats = task.criu.module(_CONTENT_FORMAT)

        def make() -> list[int]:
            contents = [_content_image(task, file).open("rb", buffering=0) for file in saved]
            syscalls.become_user(task.spec.user)
            fds = {}
            for file, content in zip(saved, contents, strict=True):
                with suppress(OSError):
                    fds[file.id] = _make(file, content, formats)
            socket.send_fds(theirs, [b"."], list(fds.values()))
            return list(fds)

        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            numbers = await task.children.evaluate(make, list[int], "Restoring the task's unnamed files")
            fds = socket.recv_fds(ours, 1, MOST_FILES)[1]
        for fd in fds:
            self._made.callback(os.close, fd)
            os.set_inheritable(fd, False)
        return dict(zip(numbers, fds, strict=False))


def _is_unnamed(flags: int) -> bool:
    return flags & os.O_TMPFILE == os.O_TMPFILE


def _content_image(task: Stopped, file: File) -> Path:
    return task.images / f"ghost-file-{file.id:x}.img"


def _content_ids(task: Stopped) -> dict[int, int]:
    """Return the id of the ghost image of each open file that has no name, by the id of the open file."""
    formats, has_remaps = task.criu.module(REMAPS_FORMAT), (task.images / REMAPS_IMAGE).exists()
    remaps = files_image.read_entries(task, REMAPS_IMAGE, formats.remap_file_path_entry) if has_remaps else []
    return {remap.orig_id: remap.remap_id for remap in remaps if remap.remap_type == formats.GHOST}


def _make(file: File, content: BinaryIO, formats: Any) -> int:
    """The image has a record about the file, and then all of its bytes, or its extents, each after a record."""

    def record() -> bytes:
        length = content.read(_LENGTH.size)
        return content.read(*_LENGTH.unpack(length)) if length else b""

    content.seek(8)  # past the magic numbers
    about = formats.ghost_file_entry.FromString(record())
    fd = os.open(file.folder, file.flags, 0o600)
    try:
        os.fchmod(fd, 0o600)
        with open(f"/proc/self/fd/{fd}", "wb", buffering=0) as plain:  # which has neither O_APPEND nor O_DIRECT
            if about.chunks:
                plain.truncate(about.size)
                for extent in map(formats.ghost_chunk_entry.FromString, iter(record, b"")):
                    plain.seek(extent.off)
                    _copy(content, plain, extent.len)
            else:
                _copy(content, plain, os.fstat(content.fileno()).st_size - content.tell())
        os.fchown(fd, about.uid, about.gid)
        os.fchmod(fd, stat.S_IMODE(about.mode))
        accessed, modified = (time.tv_sec * 10**9 + time.tv_usec * 1000 for time in (about.atim, about.mtim))
        os.utime(fd, ns=(accessed, modified))
    except OSError:
        os.close(fd)
        raise
    return fd


def _copy(source: BinaryIO, target: BinaryIO, count: int) -> None:
    while count:
        if not (copied := os.sendfile(target.fileno(), source.fileno(), None, count)):
            raise OSError("The image of a file ends early.")
        count -= copied
