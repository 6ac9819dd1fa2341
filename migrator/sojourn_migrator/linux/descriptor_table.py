"""Reads all of a process's descriptors from /proc. A freeze does that several times, so speed matters."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sojourn_migrator.linux import syscalls

_READ_BYTES = 1 << 12


def targets(pid: int) -> Iterator[tuple[int, bytes]]:
    """Yield the number of each descriptor, and the text of its link. Leave out those that are closed meanwhile."""
    with syscalls.closing_fd(os.open(f"/proc/{pid}/fd", os.O_RDONLY)) as folder:
        for name in os.listdir(folder):
            try:
                yield int(name), os.readlink(name.encode(), dir_fd=folder)
            except (FileNotFoundError, ProcessLookupError, PermissionError):
                continue  # Even root gets EACCES if the process is being reaped at that moment.


def infos(pid: int, numbers: Iterable[int]) -> dict[int, str]:
    """Return the fdinfo of these descriptors, without those that cannot be read."""
    found = {}
    with suppress(OSError), syscalls.closing_fd(os.open(f"/proc/{pid}/fdinfo", os.O_PATH)) as folder:
        for number in numbers:
            try:
                fd = os.open(b"%d" % number, os.O_RDONLY, dir_fd=folder)
            except OSError:
                continue
            try:
                # The kernel makes the whole text at the first read, so a short read is the last.
                parts = [os.read(fd, _READ_BYTES)]
                while len(parts[-1]) == _READ_BYTES:
                    parts.append(os.read(fd, _READ_BYTES))
                found[number] = b"".join(parts).decode(errors="replace")
            except OSError:
                continue
            finally:
                os.close(fd)
    return found
