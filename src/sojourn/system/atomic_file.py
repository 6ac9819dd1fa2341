"""Replaces small files atomically, and lets their readers notice a change."""

import os
from pathlib import Path


def write(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replace the file atomically, so that it has either its old or its new content, even after a power cut."""
    temporary = path.with_name(f".{path.name}.new")
    with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.rename(path)


def change_stamp(path: Path | None) -> tuple[int, int, int] | None:
    """Return the file's inode, size and change time, which differ after any change, or None if it is missing."""
    try:
        status = os.stat(path) if path else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)
