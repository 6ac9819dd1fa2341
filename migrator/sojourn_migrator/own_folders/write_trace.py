"""Learns which parts of a loop device are written, from the kernel's counters and its block layer's tracepoint."""

import ctypes
import fcntl
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn_migrator.linux import detached_mounts, syscalls
from sojourn_migrator.linux.ranges import Range

SECTOR_BYTES = 512
_RING_BYTES = 512 << 10  # One processor's buffer holds about 6,000 requests.
_ATTRIBUTES = struct.Struct("=IIQQQ32x")  # perf_event_attr: type, size, config, sample_period and sample_type
_TRACEPOINT, _SAMPLE_RAW, _CLOSE_ON_EXEC, _RECORD_SAMPLE = 2, 0x400, 0x8, 9
_SET_FILTER = 0x40082406
_POSITION, _HEAD_OFFSET, _TAIL_OFFSET = struct.Struct("=Q"), 1024, 1032
_HEADER, _RAW_OFFSET = struct.Struct("=I2xH"), 12
_SECTOR, _COUNT = struct.Struct("=Q"), struct.Struct("=I")


class Counters(NamedTuple):
    """What /sys says about a block device's requests."""

    changed_sectors: int  # The sectors that have been written or discarded so far.
    in_flight: int


def counters(device: int) -> Counters | None:
    """Return a device's counters, or None if the administrator has turned them off."""
    folder = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    if read(f"{folder}/queue/iostats").strip() != "1":
        return None
    fields = [int(field) for field in read(f"{folder}/stat").split()]
    return Counters(fields[6] + fields[13], fields[8])


@cache
def _tracepoint() -> tuple[int, int, int]:
    """Return the id of `block_rq_complete`, and the offsets of `sector` and `nr_sector` in its records."""
    with syscalls.closing_fd(detached_mounts.create("tracefs")) as mount:
        text = read(f"/proc/self/fd/{mount}/events/block/block_rq_complete/format")
    patterns = (r"^ID: (\d+)", r" sector;\soffset:(\d+);\ssize:8;", r" nr_sector;\soffset:(\d+);\ssize:4;")
    found = [int(match[1]) for pattern in patterns if (match := re.search(pattern, text, re.MULTILINE))]
    if len(found) < len(patterns):
        raise OSError("The kernel has no tracepoint for block requests.")
    return found[0], found[1], found[2]


class WriteTrace:
    """Records a device's completed writes and discards. It raises OSError if the kernel does not allow that.

    The trace may drop records, so a caller must compare it with `counters`. It belongs to descriptors, and so ends with
    the process.
    """

    def __init__(self, device: int) -> None:
        number, self._sector_offset, self._count_offset = _tracepoint()
        packed = _ATTRIBUTES.pack(_TRACEPOINT, _ATTRIBUTES.size, number, 1, _SAMPLE_RAW)
        attributes, self._rings = ctypes.create_string_buffer(packed), list[mmap.mmap]()
        wanted = f'dev == {os.major(device) << 20 | os.minor(device)} && !(rwbs ~ "R*")\0'.encode()
        with ExitStack() as stack:
            for processor in _online_processors():
                fd = syscall("perf_event_open", ctypes.addressof(attributes), -1, processor, -1, _CLOSE_ON_EXEC)
                with syscalls.closing_fd(fd):
                    fcntl.ioctl(fd, _SET_FILTER, wanted)
                    self._rings.append(stack.enter_context(mmap.mmap(fd, mmap.PAGESIZE + _RING_BYTES)))
            self._open = stack.pop_all()

    def drain(self) -> Iterator[Range]:
        """Yield the bytes of each request that has been recorded since the last call."""
        for ring in self._rings:
            (head,), (tail,) = (_POSITION.unpack_from(ring, offset) for offset in (_HEAD_OFFSET, _TAIL_OFFSET))
            start = mmap.PAGESIZE + tail % _RING_BYTES
            data = ring[start : start + head - tail]
            data += ring[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
            _POSITION.pack_into(ring, _TAIL_OFFSET, head)
            at = 0
            while at < len(data):
                kind, size = _HEADER.unpack_from(data, at)
                if kind == _RECORD_SAMPLE:
                    (sector,) = _SECTOR.unpack_from(data, at + _RAW_OFFSET + self._sector_offset)
                    (count,) = _COUNT.unpack_from(data, at + _RAW_OFFSET + self._count_offset)
                    if count:
                        yield sector * SECTOR_BYTES, (sector + count) * SECTOR_BYTES
                at += size or len(data)

    def close(self) -> None:
        """End the trace. This waits some tens of milliseconds for the kernel."""
        self._open.close()


def _online_processors() -> Iterator[int]:
    for span in read("/sys/devices/system/cpu/online").split(","):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)
