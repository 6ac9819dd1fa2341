"""Restores an O_TMPFILE file in the task's own folders as such a file, so that it can still be given a name.

CRIU creates the file under a name and unlinks it, and the kernel never links such a file again. The destination's
keeper therefore creates the file beforehand from CRIU's ghost image.

The kernel does not show whether O_EXCL has ruled out a name, so that is not restored. Files in other folders are left
to CRIU, because the destination rejects a copy that has an unchecked file of the host's open.
"""

import os
import socket
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, BinaryIO

from sojourn.model.record import Record
from sojourn.text import GIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements import criu_images, ghost_files
from sojourn_migrator.supplements.base import StoppedTask, Supplement

# One message can pass this many descriptors to the keeper, and its child has time to copy this many bytes. CRIU
# restores the remaining files.
MAX_FILES, MAX_BYTES = 250, GIB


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
        contents, found = ghost_files.ghost_ids(task), {}
        for file in criu_images.read_files(task):
            is_own = task.spec.is_own(os.fsencode(file.reg.name))
            if file.id in contents and is_own and _is_unnamed(file.reg.flags):
                ghost_id = contents[file.id]
                found[ghost_id] = UnnamedFile(ghost_id, os.path.dirname(file.reg.name), file.reg.flags)
        budget_bytes = MAX_BYTES
        for unnamed in found.values():
            size = ghost_files.image_of(task, unnamed.id).stat().st_size
            if len(saved) < MAX_FILES and size <= budget_bytes:
                saved.append(unnamed)
                budget_bytes -= size

    def is_needed(self, saved: list[UnnamedFile]) -> bool:
        """Return False. A host without this supplement restores deleted files, which is all that `tmpfile` needs."""
        return False

    async def before_restore(self, task: StoppedTask, saved: list[UnnamedFile]) -> None:
        if saved and (created := await self._create_all(task, saved)):
            ghost_files.replace(task, created, _is_unnamed)

    async def restore(self, task: StoppedTask, saved: list[UnnamedFile]) -> None:
        self._keeper_fds.close()

    async def _create_all(self, task: StoppedTask, saved: list[UnnamedFile]) -> dict[int, int]:
        """Create the files, and return the keeper's descriptors by id. Skip a file that the user cannot create here."""
        formats = task.criu.module(ghost_files.CONTENT_FORMAT)

        def make() -> list[int]:
            contents = [ghost_files.image_of(task, file.id).open("rb", buffering=0) for file in saved]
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


def _create(file: UnnamedFile, content: BinaryIO, formats: Any) -> int:
    """Create a file from its ghost image, and return its descriptor."""
    header = ghost_files.read_header(content, formats)
    fd = os.open(file.folder, file.flags, 0o600)
    try:
        os.fchmod(fd, 0o600)
        # This descriptor has neither O_APPEND nor O_DIRECT.
        with open(f"/proc/self/fd/{fd}", "wb", buffering=0) as plain:
            if header.chunks:
                plain.truncate(header.size)
                for extent in map(
                    formats.ghost_chunk_entry.FromString, iter(partial(ghost_files.read_record, content), b"")
                ):
                    plain.seek(extent.off)
                    _copy(content, plain, extent.len)
            else:
                _copy(content, plain, os.fstat(content.fileno()).st_size - content.tell())
        ghost_files.set_attributes(fd, header)
    except OSError:
        os.close(fd)
        raise
    return fd


def _copy(source: BinaryIO, target: BinaryIO, count: int) -> None:
    while count:
        if not (copied := os.sendfile(target.fileno(), source.fileno(), None, count)):
            raise OSError("The image of a file ends early.")
        count -= copied
