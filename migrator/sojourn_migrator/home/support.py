"""Says whether this host can mount the files of other hosts."""

import ctypes
import os
from contextlib import suppress
from functools import cache

from sojourn.errors import explain

_LIBRARIES = ("libfuse3.so.4", "libfuse3.so.3")  # libfuse 3.17 raised the number.


@cache
def library() -> str:
    """Return the name by which this host's libfuse 3 loads. Raise OSError if it has none."""
    for name in _LIBRARIES:
        with suppress(OSError):
            ctypes.CDLL(name)
            return name
    raise OSError("libfuse 3 is missing")


def problem() -> str | None:
    """Return a sentence on why this host cannot mount home files, or None if it can."""
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        return f"FUSE cannot be used: {explain(error)}. Load the kernel's module `fuse`."
    try:
        library()
    except OSError as error:
        return f"{error}. Install the package `fuse3`."
    return None
