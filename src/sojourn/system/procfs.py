"""Reads the small files of /proc and /sys, which can vanish at any moment."""

import os


def read(path: str) -> str:
    """A kernel file, or '' if it has gone or never was. The monitor's budget has no room for pathlib or open()."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 65536), b"")).decode(errors="replace")
        finally:
            os.close(fd)
    except OSError:
        return ""
