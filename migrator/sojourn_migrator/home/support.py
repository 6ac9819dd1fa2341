"""Says whether this host can mount the files of other hosts."""

import ctypes
import os

from sojourn.errors import explain

LIBRARY = "libfuse3.so.3"


def problem() -> str | None:
    """Return a sentence on why this host cannot mount home files, or None if it can."""
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        return f"FUSE cannot be used: {explain(error)}. Load the kernel's module `fuse`."
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return f"{LIBRARY} is missing. Install the package `fuse3`."
    return None
