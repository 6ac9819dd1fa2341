"""CRIU's list of a task's open files, for supplements that change it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sojourn_migrator.criu import image
from sojourn_migrator.criu.repairs import FILES_FORMAT, FILES_IMAGE
from sojourn_migrator.supplements.base import Stopped

# The guise has CRIU read this one instead. The destination checks the original for damage, so that must not change.
AMENDED = "files-amended"


@contextmanager
def edited(task: Stopped, into: str = FILES_IMAGE) -> Iterator[list[Any]]:
    path, entry = task.images / into, task.criu.module(FILES_FORMAT).file_entry
    saved = (path if path.exists() else task.images / FILES_IMAGE).read_bytes()
    files = [entry.FromString(record) for record in image.records(saved)]
    yield files
    path.write_bytes(image.refilled(saved, (file.SerializeToString() for file in files)))


def unix_sockets(files: list[Any]) -> dict[int, Any]:
    """Returns their entries by inode."""
    return {file.usk.ino: file.usk for file in files if file.HasField("usk")}
