"""Refuses a dump whose restore would make CRIU, which has root's rights, do something that the task's user may not.

The check reads CRIU's image and not /proc. The image is what CRIU will act on, and it also lists the descriptors that
are in flight in a Unix socket.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal, display_path


def check(files: Iterable[Any], deleted: set[int], spec: TaskSpec) -> None:
    """Check CRIU's file entries. `deleted` has the ids of the deleted files, which CRIU would create again."""
    if reasons := list(_obstacles(files, deleted, spec)):
        raise Refusal(reasons)


def _obstacles(files: Iterable[Any], deleted: set[int], spec: TaskSpec) -> Iterator[Reason]:
    for file in files:
        if file.id in deleted and stat.S_IFMT(file.reg.mode) in (stat.S_IFCHR, stat.S_IFBLK):
            problem = f"It has the deleted device {display_path(os.fsencode(file.reg.name))} open."
            yield Reason(ReasonCode.DEVICE, f"{problem} {REMEDY_CLOSE}")
        if file.HasField("usk") and (name := file.usk.name.partition(b"\0")[0]):
            # CRIU moves away whatever has the name, and binds the socket there.
            path = os.path.join(b"/", os.fsencode(file.usk.name_dir), name)
            if b".." in path.split(b"/") or not spec.is_own(path):
                problem = f"Its socket is named {display_path(path)}, which could lead out of the task's own folders."
                yield Reason(ReasonCode.HOST_SOCKET, f"{problem} {REMEDY_CLOSE}")
