"""Restores an O_TMPFILE file in the task's own folders as such a file, so that it can still be given a name.

CRIU creates the file under a name and unlinks it, and the kernel never links such a file again. The destination's
keeper therefore creates the file beforehand from CRIU's ghost image, and leaves two symbolic links among the images.
`handed-ID` holds the keeper's descriptor number, which native/preload_open_files.c hands to CRIU. `unnamed-ID` leads to
the file, for descriptors that have opened it anew.

The kernel does not show whether O_EXCL has ruled out a name, so that is not restored. Files in other folders are left
to CRIU, because the destination rejects a copy that has an unchecked file of the host's open.
"""

import os
import socket
import stat
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sojourn.model.record import Record
from sojourn.text import GIB
from sojourn_migrator.criu.image_names import REMAPS_FORMAT, REMAPS_IMAGE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement

# One message can pass this many descriptors to the keeper, and its child has time to copy this many bytes. CRIU
# restores the remaining files.
MAX_FILES, MAX_BYTES = 250, GIB
# native/preload_open_files.c makes CRIU read this image in place of its own, as with `criu_images.AMENDED`.
_AMENDED_REMAPS = "remaps-amended"
_CONTENT_FORMAT = "images.ghost_file_pb2"
_LENGTH = struct.Struct("<I")


class UnnamedFile(Record, frozen=True):
    """Records where and how to create one unnamed file."""

    id: int  # the id of CRIU's ghost image, which has the file's content
    folder: str
    flags: int


class UnnamedFiles(Supplement[list[UnnamedFile]]):
    """Creates the task's O_TMPFILE files on the destination, and makes CRIU use them."""

    name = "unnamed-files"

    def __init__(self) -> None:
        self._keeper_fds = ExitStack()

    async def save(self, task: StoppedTask) -> list[UnnamedFile] | None:
        deleted = (file for file in task.descriptors if file.target.endswith(syscalls.DELETED))
        has_unnamed = any(task.spec.is_own(file.target) and _is_unnamed(file.flags()) for file in deleted)
        return [] if has_unnamed else None

    def patch(self, task: StoppedTask, saved: list[UnnamedFile]) -> None:
        """List the files to create. Their folders are recorded now, because the migrator may change CRIU's paths."""
        contents, found = _content_ids(task), {}
        for file in criu_images.read_files(task):
            is_own = task.spec.is_own(os.fsencode(file.reg.name))
            if file.id in contents and is_own and _is_unnamed(file.reg.flags):
                ghost_id = contents[file.id]
                found[ghost_id] = UnnamedFile(ghost_id, os.path.dirname(file.reg.name), file.reg.flags)
        budget_bytes = MAX_BYTES
        for unnamed in found.values():
            if len(saved) < MAX_FILES and (size := _content_image(task, unnamed).stat().st_size) <= budget_bytes:
                saved.append(unnamed)
                budget_bytes -= size

    def is_needed(self, saved: list[UnnamedFile]) -> bool:
        """Return False. A host without this supplement restores deleted files, which is all that `tmpfile` needs."""
        return False

    async def before_restore(self, task: StoppedTask, saved: list[UnnamedFile]) -> None:
        if not saved or not (created := await self._create_all(task, saved)):
            return
        for number, fd in created.items():
            (task.images / f"handed-{number}").symlink_to(str(fd))
            # The keeper is PID 1 of the pod.
            (task.images / f"unnamed-{number}").symlink_to(f"/proc/1/fd/{fd}")
        ghost_ids = {file: number for file, number in _content_ids(task).items() if number in created}
        with criu_images.edited_files(task, criu_images.AMENDED) as files:
            for file in (file for file in files if file.id in ghost_ids):
                kind = "handed" if _is_unnamed(file.reg.flags) else "unnamed"
                file.reg.name = f"/proc/1/cwd/{task.images}/{kind}-{ghost_ids[file.id]}"
                file.reg.flags &= ~os.O_NOFOLLOW
        remap_entry = task.criu.module(REMAPS_FORMAT).remap_file_path_entry
        with criu_images.edited_entries(task, REMAPS_IMAGE, remap_entry, _AMENDED_REMAPS) as remaps:
            remaps[:] = [remap for remap in remaps if remap.orig_id not in ghost_ids]

    async def restore(self, task: StoppedTask, saved: list[UnnamedFile]) -> None:
        self._keeper_fds.close()

    async def _create_all(self, task: StoppedTask, saved: list[UnnamedFile]) -> dict[int, int]:
        """Create the files, and return the keeper's descriptors by id. Skip a file that the user cannot create here."""
        formats = task.criu.module(_CONTENT_FORMAT)

        def make() -> list[int]:
            contents = [_content_image(task, file).open("rb", buffering=0) for file in saved]
            syscalls.become_user(task.spec.user)
            fds = {}
            for file, content in zip(saved, contents, strict=True):
                with suppress(OSError):
                    fds[file.id] = _create(file, content, formats)
            socket.send_fds(theirs, [b"."], list(fds.values()))
            return list(fds)

        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            numbers = await task.children.evaluate(make, list[int], "Restoring the task's unnamed files")
            fds = socket.recv_fds(ours, 1, MAX_FILES)[1]
        for fd in fds:
            self._keeper_fds.callback(os.close, fd)
            os.set_inheritable(fd, False)
        return dict(zip(numbers, fds, strict=False))


def _is_unnamed(flags: int) -> bool:
    return flags & os.O_TMPFILE == os.O_TMPFILE


def _content_image(task: StoppedTask, file: UnnamedFile) -> Path:
    return task.images / f"ghost-file-{file.id:x}.img"


def _content_ids(task: StoppedTask) -> dict[int, int]:
    """Return the id of the ghost image of each open file that has no name, by the id of the open file."""
    formats, has_remaps = task.criu.module(REMAPS_FORMAT), (task.images / REMAPS_IMAGE).exists()
    remaps = criu_images.read_entries(task, REMAPS_IMAGE, formats.remap_file_path_entry) if has_remaps else []
    return {remap.orig_id: remap.remap_id for remap in remaps if remap.remap_type == formats.GHOST}


def _create(file: UnnamedFile, content: BinaryIO, formats: Any) -> int:
    """Create a file from its ghost image, and return its descriptor.

    The image has a record about the file. Then come either all of its bytes, or its extents, each after a record.
    """

    def record() -> bytes:
        length = content.read(_LENGTH.size)
        return content.read(*_LENGTH.unpack(length)) if length else b""

    content.seek(8)  # Skip the magic numbers.
    header = formats.ghost_file_entry.FromString(record())
    fd = os.open(file.folder, file.flags, 0o600)
    try:
        os.fchmod(fd, 0o600)
        # This descriptor has neither O_APPEND nor O_DIRECT.
        with open(f"/proc/self/fd/{fd}", "wb", buffering=0) as plain:
            if header.chunks:
                plain.truncate(header.size)
                for extent in map(formats.ghost_chunk_entry.FromString, iter(record, b"")):
                    plain.seek(extent.off)
                    _copy(content, plain, extent.len)
            else:
                _copy(content, plain, os.fstat(content.fileno()).st_size - content.tell())
        os.fchown(fd, header.uid, header.gid)
        os.fchmod(fd, stat.S_IMODE(header.mode))
        accessed, modified = (time.tv_sec * 10**9 + time.tv_usec * 1000 for time in (header.atim, header.mtim))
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
