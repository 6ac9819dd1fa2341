"""The submitter's working folder, and the probe file by which another host checks that it shares that folder."""

import os
from contextlib import suppress

from sojourn.errors import SojournError, explain
from sojourn.model.tasks import PRIVATE_FOLDERS, within

PROBE_PREFIX = b".sojourn-probe-"


def folder() -> bytes:
    try:
        return os.getcwdb()
    except OSError as error:
        raise SojournError(f"The working folder cannot be used: {explain(error)}. Change to another.") from None


def probe_name() -> bytes:
    return PROBE_PREFIX + os.urandom(8).hex().encode()


def create_probe(path: bytes) -> None:
    """Create the empty file that another host looks for, before a start or a move."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def try_create_probe(workdir: bytes) -> bytes | None:
    """Create a probe in the folder and return its name, or return None if the folder needs no probe.

    The host that the balancer picks must see the probe. Otherwise the task would write its results to that host's own
    disk, where the user would not look for them.
    """
    if workdir != b"/" and not within(workdir, PRIVATE_FOLDERS):
        with suppress(OSError):  # If the user cannot write to the folder, the task cannot either.
            create_probe(os.path.join(workdir, name := probe_name()))
            return name
    return None


def remove_probe(workdir: bytes, name: bytes) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(workdir, name))
