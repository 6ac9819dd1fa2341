"""Reads many ranges of another process's memory at once."""

import ctypes
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from sojourn.system.libc import libc
from sojourn_migrator.linux.ranges import Range
from sojourn_migrator.memory import layout

_IOV_MAX = 1024
_MAX_SPAN_BYTES = 4 << 20
# Maps the top byte of a pagemap entry to 1 if the page is present and not mapped exclusively.
_SHARED = bytes(byte & 0x81 == 0x80 for byte in range(256))


def batches(ranges: Iterable[Range], max_bytes: int) -> Iterator[list[Range]]:
    """Group ranges into batches that `read_into` can read at once. No range may be longer than `max_bytes`."""
    batch: list[Range] = []
    size = 0
    for start, end in ranges:
        if size + end - start > max_bytes or len(batch) == _IOV_MAX:
            yield batch
            batch, size = [], 0
        batch.append((start, end))
        size += end - start
    if batch:
        yield batch


def read_into(pid: int, batch: Sequence[Range], buffer: memoryview) -> list[Range]:
    """Read ranges, which must be in ascending order, into a buffer. Return those that could be read whole.

    The returned ranges follow each other in the buffer, without gaps.
    """
    read_ranges, at = [], 0
    with suppress(OSError):
        if not _any_shared(pid, batch) and _read_vectored(pid, batch, buffer):
            return list(batch)
        # This file is slower, but can also read pages that the process itself may not read.
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for start, end in batch:
                with suppress(OSError):
                    if os.preadv(memory.fileno(), [buffer[at : at + end - start]], start) == end - start:
                        read_ranges.append((start, end))
                        at += end - start
    return read_ranges


def _any_shared(pid: int, batch: Sequence[Range]) -> bool:
    """Return whether any page in or near these ranges is shared with another process.

    process_vm_readv pins pages, and so would give the process its own copy of each page that it has shared since a
    fork.
    """
    span = batch[0][0], batch[-1][1]
    spans = [span] if span[1] - span[0] <= _MAX_SPAN_BYTES else batch
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        return any(1 in layout.page_flags(pagemap.fileno(), *one).translate(_SHARED) for one in spans)


def _read_vectored(pid: int, batch: Sequence[Range], buffer: memoryview) -> bool:
    remote = array("L", [word for start, end in batch for word in (start, end - start)])
    local = array("L", [ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer)])
    read_bytes = libc.process_vm_readv(pid, local.buffer_info()[0], 1, remote.buffer_info()[0], len(batch), 0)
    return bool(read_bytes == sum(remote[1::2]))
