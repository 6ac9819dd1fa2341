"""Finds and releases the TCP connections that CRIU left in the kernel's repair mode when it was killed in a dump."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sojourn_migrator.criu import image
from sojourn_migrator.criu.image_names import FILES_FORMAT, FILES_IMAGE
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux import syscalls


def any_in_repair(pids: list[int]) -> bool:
    return bool(list(_in_repair(pids)))


def end_repair(pids: list[int], criu: CriuInstallation, images: Path) -> None:
    """Take the connections out of repair mode.

    Repair mode overwrites SO_REUSEADDR, so that option is set from CRIU's image, if the image had been written.
    """
    reusing = set[int]()
    with suppress(Exception):  # A killed CRIU may have written any part of the image.
        records = image.records((images / FILES_IMAGE).read_bytes())
        files = map(criu.module(FILES_FORMAT).file_entry.FromString, records)
        reusing.update(file.isk.ino for file in files if file.isk.opts.reuseaddr)
    for connection in _in_repair(pids):
        connection.setsockopt(socket.IPPROTO_TCP, syscalls.TCP_REPAIR, 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.fstat(connection.fileno()).st_ino in reusing)


def _in_repair(pids: list[int]) -> Iterator[socket.socket]:
    """Yield each socket that is in repair mode. A socket is valid only until the next one is yielded."""
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):  # The descriptor is not a TCP socket, or has been closed.
                    if os.readlink(f"/proc/{pid}/fd/{fd}").startswith("socket:"):
                        with syscalls.borrowed_fd(pid, int(fd)) as ours, socket.socket(fileno=os.dup(ours)) as handle:
                            if handle.getsockopt(socket.IPPROTO_TCP, syscalls.TCP_REPAIR):
                                yield handle
