"""Reads many pieces of another process's memory at once."""

import ctypes
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from mmap import PAGESIZE

from sojourn.system.libc import libc
from sojourn_migrator.linux.ranges import Range

_MOST_PIECES = 1024  # IOV_MAX
_HULL_BYTES = 4 << 20
_SHARED = bytes(byte & 0x81 == 0x80 for byte in range(256))  # by an entry's top byte: present, and not exclusive


def batches(ranges: Iterable[Range], most_bytes: int) -> Iterator[list[Range]]:
    """None of the ranges may be longer than a batch."""
    batch: list[Range] = []
    size = 0
    for start, end in ranges:
        if size + end - start > most_bytes or len(batch) == _MOST_PIECES:
            yield batch
            batch, size = [], 0
        batch.append((start, end))
        size += end - start
    if batch:
        yield batch


def gather(pid: int, batch: Sequence[Range], buffer: memoryview) -> list[Range]:
    """Returns those that could be read whole, which then follow each other in the buffer. They must be in order."""
    found, at = [], 0
    with suppress(OSError):
        if not _are_shared(pid, batch) and _quickly(pid, batch, buffer):
            return list(batch)
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:  # which also reads what the process itself may not
            for start, end in batch:
                with suppress(OSError):
                    if os.preadv(memory.fileno(), [buffer[at : at + end - start]], start) == end - start:
                        found.append((start, end))
                        at += end - start
    return found


def _are_shared(pid: int, batch: Sequence[Range]) -> bool:
    """The quick way pins pages, and so would give the process a copy of each that it has shared since a fork."""
    hull = batch[0][0], batch[-1][1]
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        return any(
            1
            in os.pread(pagemap.fileno(), (end - start) // PAGESIZE * 8, start // PAGESIZE * 8)[7::8].translate(_SHARED)
            for start, end in ([hull] if hull[1] - hull[0] <= _HULL_BYTES else batch)
        )


def _quickly(pid: int, batch: Sequence[Range], buffer: memoryview) -> bool:
    remote = array("L", [word for start, end in batch for word in (start, end - start)])
    local = array("L", [ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer)])
    read_bytes = libc.process_vm_readv(pid, local.buffer_info()[0], 1, remote.buffer_info()[0], len(batch), 0)
    return bool(read_bytes == sum(remote[1::2]))
