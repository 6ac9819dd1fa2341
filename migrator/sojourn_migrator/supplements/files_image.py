"""CRIU's list of a task's open files, for supplements that change it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sojourn_migrator.criu import image
from sojourn_migrator.criu.image_names import FILES_FORMAT, FILES_IMAGE
from sojourn_migrator.supplements.base import Stopped

# The preload library has CRIU read this one instead.
# The destination checks the original for damage, so that must not change.
AMENDED = "files-amended"


def entries(task: Stopped) -> list[Any]:
    return _parsed(task, (task.images / FILES_IMAGE).read_bytes())


def _parsed(task: Stopped, saved: bytes) -> list[Any]:
    return list(map(task.criu.module(FILES_FORMAT).file_entry.FromString, image.records(saved)))


@contextmanager
def edited(task: Stopped, into: str = FILES_IMAGE) -> Iterator[list[Any]]:
    path = task.images / into
    saved = (path if path.exists() else task.images / FILES_IMAGE).read_bytes()
    files = _parsed(task, saved)
    yield files
    path.write_bytes(image.with_records(saved, (file.SerializeToString() for file in files)))


def unix_sockets(files: list[Any]) -> dict[int, Any]:
    """Returns their entries by inode."""
    return {file.usk.ino: file.usk for file in files if file.HasField("usk")}
