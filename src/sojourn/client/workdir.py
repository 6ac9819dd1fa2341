"""The working folder of whoever submits a task, and the probe by which a host shows that it shares that folder."""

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


def plant_probe(place: bytes) -> bytes | None:
    """A host that the balancer picks must see this file, or results would land on a disk where nobody looks."""
    if place != b"/" and not within(place, PRIVATE_FOLDERS):
        with suppress(OSError):  # where we cannot write, the task cannot either
            create_probe(os.path.join(place, name := probe_name()))
            return name
    return None


def remove_probe(place: bytes, name: bytes) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(place, name))
