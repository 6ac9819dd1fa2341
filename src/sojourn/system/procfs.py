"""Reads the small files of /proc and /sys, which can vanish at any moment."""

import os


def read(path: str) -> str:
    """Return the text of a kernel file, or '' if it cannot be read.

    This uses plain system calls, because pathlib and open() would exceed the monitor's CPU budget.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            parts = []
            while part := os.read(fd, 65536):
                parts.append(part)
            return b"".join(parts).decode(errors="replace")
        finally:
            os.close(fd)
    except OSError:
        return ""
