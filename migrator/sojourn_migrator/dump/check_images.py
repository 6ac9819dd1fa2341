"""Refuses a dump whose restore would have CRIU, with root's rights, do what the task's user may not.

It goes by the image. That is what CRIU will act on, and unlike /proc it has the descriptors that wait in a socket.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import PRIVATE_FOLDERS, within
from sojourn_migrator.refusal import Refusal, display_path


def check(files: Iterable[Any], deleted: set[int]) -> None:
    """`files` are CRIU's entries, and `deleted` the ids of those that it would make again."""
    if reasons := list(_obstacles(files, deleted)):
        raise Refusal(reasons)


def _obstacles(files: Iterable[Any], deleted: set[int]) -> Iterator[Reason]:
    for file in files:
        if file.id in deleted and stat.S_IFMT(file.reg.mode) in (stat.S_IFCHR, stat.S_IFBLK):
            problem = f"It has the deleted device {display_path(os.fsencode(file.reg.name))} open."
            yield Reason(ReasonCode.DEVICE, f"{problem} The task can move once that is closed.")
        if file.HasField("usk") and (name := file.usk.name.partition(b"\0")[0]):
            # CRIU moves away whatever has the name, and binds the socket there.
            path = os.path.join(b"/", os.fsencode(file.usk.name_dir), name)
            if b".." in path.split(b"/") or not within(path, PRIVATE_FOLDERS):
                problem = f"Its socket is named {display_path(path)}, which could lead out of the task's own folders."
                yield Reason(ReasonCode.HOST_SOCKET, f"{problem} The task can move once that is closed.")
