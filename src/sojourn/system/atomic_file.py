"""Small files that one process replaces while others read them."""

import os
from pathlib import Path


def put(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Whole or not at all, even after a power cut."""
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)


def stamp(path: Path | None) -> tuple[int, int, int] | None:
    """It differs after any change to the file, and is None if there is none."""
    try:
        status = os.stat(path) if path else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)
