"""Copies the host's files that must travel with a task, because they are missing or different on the destination.

Only a file that the task reads or has mapped can travel. From then on the copy lives in the pod's own folder, and the
destination's file is left alone, much as when a package is upgraded under a running program.
"""

import os
import secrets
import stat
from collections.abc import Generator
from dataclasses import dataclass

from sojourn.model.record import User
from sojourn.text import GIB
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.messages.files import FileInfo
from sojourn_migrator.messages.keeper import SUPPORT_FOLDER
from sojourn_migrator.stream.packer import Packer
from sojourn_migrator.stream.pieces import Chunk, Chunks, Data, Node

MAX_FILE_COPY_BYTES = GIB  # The limit for all the files of one move or checkpoint.
# The offset and length of nscd_certainly_running and timestamp, in glibc's nscd-client.h.
_NSCD_LIVENESS_FIELDS = 12, 12


@dataclass(frozen=True)
class FileCopy:
    """The copy of one of the host's files in a pod."""

    info: FileInfo  # The original file, as it was when it was copied.
    place: tuple[bytes, bytes]  # The copy's folder and name, in the pod's support folder.

    @property
    def path(self) -> str:
        return os.fsdecode(os.path.join(SUPPORT_FOLDER.encode(), *self.place))

    @property
    def mode(self) -> int:
        return stat.S_IFREG | self.info.mode & 0o777  # The copy belongs to the user, and is never set-uid.


class FileCopier:
    """Packs the host's files into the page stream, reading them as the task's user, and remembers what it has sent."""

    def __init__(self, packer: Packer, helper: UserHelper, user: User) -> None:
        self._packer, self._helper, self._user = packer, helper, user
        self._sent: dict[bytes, FileCopy] = {}

    def pack(self, wanted: dict[bytes, FileInfo]) -> Chunks:
        """Yield the files whose wanted version has not been sent. Skip a file that no longer matches its `FileInfo`."""
        for path in wanted.keys() - self.copies(wanted).keys():
            with self._helper.opened(path, info := wanted[path]) as fd:
                if fd is not None:
                    self._sent[path] = yield from self._pack(path, fd, info)

    def pack_name_caches(self, caches: dict[bytes, str]) -> Generator[Chunk, None, dict[bytes, FileCopy]]:
        """Yield nscd's caches, marked as outdated so that libc drops them, and return their copies.

        nscd passes these files to every process, but only root can open them.
        """
        copies = {}
        for path, link in caches.items():
            with open(link, "rb") as file:
                info = FileInfo(mode=0o400, size=os.fstat(file.fileno()).st_size)
                copies[path] = yield from self._pack(path, file.fileno(), info)
            yield (Data(*_NSCD_LIVENESS_FIELDS),), memoryview(bytes(_NSCD_LIVENESS_FIELDS[1]))
        return copies

    def _pack(self, path: bytes, fd: int, info: FileInfo) -> Generator[Chunk, None, FileCopy]:
        name = os.path.basename(path).decode(errors="ignore").encode() or b"file"  # CRIU's images hold UTF-8.
        copy = FileCopy(info, (b"carried-" + secrets.token_hex(6).encode(), name))
        owner, times = (self._user.uid, self._user.gid), (info.modified_ns, info.modified_ns)
        yield from self._packer.host_file(fd, Node("own", copy.place, copy.mode, *owner, times, info.size))
        return copy

    def copies(self, wanted: dict[bytes, FileInfo]) -> dict[bytes, FileCopy]:
        """Return the copies that have been sent of the wanted files, and that are still up to date."""
        sent = ((path, copy) for path, copy in self._sent.items() if path in wanted)
        return {path: copy for path, copy in sent if wanted[path].is_unchanged_since(copy.info)}
