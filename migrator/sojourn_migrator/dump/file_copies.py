"""Files of the host's that travel with a task, because the destination's are missing or different.

Only a file that the task reads or has mapped can. Its copy lives in the pod's own folder from then on, and the
destination's own file is left alone, as after an upgrade under a running program.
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

MAX_CARRIED_BYTES = GIB  # in one move
_NSCD_SIGNS_OF_LIFE = 12, 12  # offset and length of nscd_certainly_running and timestamp, in glibc's nscd-client.h


@dataclass(frozen=True)
class Copy:
    look: FileInfo
    place: tuple[bytes, bytes]

    @property
    def path(self) -> str:
        return os.fsdecode(os.path.join(SUPPORT_FOLDER.encode(), *self.place))

    @property
    def mode(self) -> int:
        return stat.S_IFREG | self.look.mode & 0o777  # the copy is the user's, and never set-uid


class FileCopier:
    def __init__(self, packer: Packer, helper: UserHelper, user: User) -> None:
        self._packer, self._helper, self._user = packer, helper, user
        self._sent: dict[bytes, Copy] = {}

    def pack(self, wanted: dict[bytes, FileInfo]) -> Chunks:
        """Those that have not been sent as they are now. One that has changed since the look is passed over."""
        for path in wanted.keys() - self.copies(wanted).keys():
            with self._helper.opened(path, look := wanted[path]) as fd:
                if fd is not None:
                    self._sent[path] = yield from self._pack(path, fd, look)

    def pack_name_caches(self, caches: dict[bytes, str]) -> Generator[Chunk, None, dict[bytes, Copy]]:
        """nscd lends these to every process, and only root can open them. libc drops a copy that is marked as old."""
        copies = {}
        for path, link in caches.items():
            with open(link, "rb") as file:
                look = FileInfo(mode=0o400, size=os.fstat(file.fileno()).st_size)
                copies[path] = yield from self._pack(path, file.fileno(), look)
            yield (Data(*_NSCD_SIGNS_OF_LIFE),), memoryview(bytes(_NSCD_SIGNS_OF_LIFE[1]))
        return copies

    def _pack(self, path: bytes, fd: int, look: FileInfo) -> Generator[Chunk, None, Copy]:
        name = os.path.basename(path).decode(errors="ignore").encode() or b"file"  # images hold UTF-8
        copy = Copy(look, (b"carried-" + secrets.token_hex(6).encode(), name))
        owner, times = (self._user.uid, self._user.gid), (look.modified_ns, look.modified_ns)
        yield from self._packer.host_file(fd, Node("own", copy.place, copy.mode, *owner, times, look.size))
        return copy

    def copies(self, wanted: dict[bytes, FileInfo]) -> dict[bytes, Copy]:
        return {
            path: copy
            for path, copy in self._sent.items()
            if path in wanted and wanted[path].is_unchanged_since(copy.look)
        }
