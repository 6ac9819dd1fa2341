"""Writes what `run --copy-in` sends into a pod whose command has not begun, so that nothing can race with it."""

import os
import stat

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import task_requests
from sojourn.model.limits import MAX_COPIED_BYTES, MAX_COPIED_FILES
from sojourn.model.tasks import within
from sojourn.text import format_size
from sojourn_migrator.messages.keeper import AREAS
from sojourn_migrator.refusal import shown
from sojourn_migrator.stream.pieces import Data, Node
from sojourn_migrator.stream.unpacker import Unpacker
from sojourn_migrator.tasks.pod import Yard
from sojourn_migrator.tasks.task import Task


class CopyInWriter:
    """Blocks, so it is driven from a thread."""

    def __init__(self, task: Task, yard: Yard) -> None:
        self._user, self._unpacker = task.spec.user, Unpacker(task.pod.inside, yard.criu)
        self._files = self._bytes = 0

    def take(self, ask: task_requests.CopyIn) -> None:
        area = next((area for area, at in AREAS.items() if area != "own" and within(ask.path, (at.encode(),))), None)
        kind = stat.S_IFMT(ask.mode)
        if area is None or kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            raise SojournError(
                f"{shown(ask.path)} is not a file, folder or link in the task's own folders.", ErrorKind.USAGE
            )
        self._files, self._bytes = self._files + (ask.offset == 0), self._bytes + len(ask.data)
        if self._files > MAX_COPIED_FILES or self._bytes > MAX_COPIED_BYTES:
            limits = f"{MAX_COPIED_FILES} files and {format_size(MAX_COPIED_BYTES)}"
            raise SojournError(
                f"At most {limits} can be copied in. Put the rest in a shared folder.", ErrorKind.REFUSED
            )
        place = tuple(ask.path.removeprefix(os.fsencode(AREAS[area]) + b"/").split(b"/"))
        target, data = (b"", ask.data) if kind == stat.S_IFREG else (ask.data, b"")
        times, owner = (ask.modified_ns, ask.modified_ns), (self._user.uid, self._user.gid)
        node = Node(area, place, kind | ask.mode & 0o777, *owner, times, ask.size, target, keep=ask.offset > 0)
        try:
            self._unpacker.take((node, *([Data(ask.offset, len(data))] if data else [])), memoryview(data))
            self._unpacker.finish_file()
        finally:
            self._unpacker.close()

    def finish(self) -> None:
        self._unpacker.finish()
