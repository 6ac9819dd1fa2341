"""Reads and edits CRIU's images, above all the image that lists the task's open files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sojourn_migrator.criu import image
from sojourn_migrator.criu.image_names import FILES_FORMAT, FILES_IMAGE
from sojourn_migrator.supplements.base import StoppedTask

# native/preload_open_files.c makes CRIU read an image of this name in place of the image of open files.
# The destination checks the original for damage, so the original must not change there.
AMENDED = "files-amended"


def read_entries(task: StoppedTask, name: str, message_type: Any) -> list[Any]:
    """Return the entries of one of CRIU's images, parsed as protobuf messages of the given type."""
    return [message_type.FromString(record) for record in image.records((task.images / name).read_bytes())]


@contextmanager
def edited_entries(task: StoppedTask, name: str, message_type: Any, into: str = "") -> Iterator[list[Any]]:
    """Yield an image's entries, and write them back when the block ends, or to the image `into` if that is given."""
    yield (messages := read_entries(task, name, message_type))
    records = (message.SerializeToString() for message in messages)
    (task.images / (into or name)).write_bytes(image.with_records((task.images / name).read_bytes(), records))


def read_files(task: StoppedTask) -> list[Any]:
    return read_entries(task, FILES_IMAGE, task.criu.module(FILES_FORMAT).file_entry)


def edited_files(task: StoppedTask, into: str = FILES_IMAGE) -> AbstractContextManager[list[Any]]:
    """Edit the image of open files. An image `into` that does not exist yet starts as a copy of CRIU's original."""
    source = into if (task.images / into).exists() else FILES_IMAGE
    return edited_entries(task, source, task.criu.module(FILES_FORMAT).file_entry, into)


def unix_sockets(files: list[Any]) -> dict[int, Any]:
    """Return the entries of the Unix sockets among these files, by inode."""
    return {file.usk.ino: file.usk for file in files if file.HasField("usk")}
