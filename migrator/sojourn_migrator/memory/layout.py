"""Asks /proc where a process has plain private memory, and which pages of that exist."""

import ctypes
import fcntl
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE

from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn.text import MIB
from sojourn_migrator.linux import process_tree, syscalls
from sojourn_migrator.linux.ranges import Range, Ranges, cut

LEAST_BYTES = 2 * MIB  # a process with less is left to CRIU
# Of a page, as PAGEMAP_SCAN tells them.
WATCHED, WRITTEN, PRESENT, SWAPPED, HUGE, GUARD = 1, 2, 8, 16, 64, 256
HUGE_BYTES = 2 * MIB
_PAGEMAP_SCAN, _PROTECT_MATCHING = 0xC0606610, 1
_SCAN, _REGIONS = struct.Struct("12Q"), 4096
_PLAIN = re.compile(rb"^(\w+)-(\w+) ...p \w+ 00:00 0 *(\[heap\]|\[stack\]|\[anon:.*)?$", re.MULTILINE)
_WIPED = re.compile(rb"^(\w+)-(\w+) .*\n(?:[A-Z]\w+: .*\n)+?VmFlags:.* wf ", re.MULTILINE)
_SMALL_STACK_BYTES = 8 * MIB
_EXISTS = bytes(byte & 0xC0 != 0 and not byte & 4 for byte in range(256))  # by the top byte of a pagemap's entry
_MADV_COLLAPSE = 25
_BUSY_PAUSES_SECONDS = (0.01, 0.05, 0.25)


def sizes(pid: int, file: str = "status") -> dict[str, int]:
    lines = re.findall(r"^(\w+):\s+(\d+) kB", read(f"/proc/{pid}/{file}"), re.MULTILINE)
    return {name: int(kib) << 10 for name, kib in lines}


def can_load_later(pid: int, least_bytes: int = LEAST_BYTES) -> bool:
    """CRIU fills locked memory and shadow stacks at once, and nothing short of smaps says which those are."""
    found = sizes(pid)
    large = "RssAnon" in found and found["RssAnon"] + found["VmSwap"] >= least_bytes
    return large and not found["VmLck"] and "\tshstk" not in read(f"/proc/{pid}/status")


def is_borrowed(pid: int) -> bool:
    """Whether its memory is its parent's, as after vfork. Two trackers would each take the other's news."""
    with suppress(OSError, IndexError):
        return syscall("kcmp", pid, int(process_tree.stat_fields(pid)[1]), syscalls.KCMP_VM, 0, 0) == 0
    return True


def areas(pid: int) -> Ranges:
    return Ranges(mappings(pid))


def mappings(pid: int) -> list[Range]:
    """Private and anonymous. A small first stack is left out, since `ps` reads it and would not wait for a page."""
    with open(f"/proc/{pid}/maps", "rb") as maps:
        found = ((int(start, 16), int(end, 16), name) for start, end, name in _PLAIN.findall(maps.read()))
    return [(start, end) for start, end, name in found if name != b"[stack]" or end - start > _SMALL_STACK_BYTES]


def wiped_on_fork(pid: int) -> Ranges:
    with suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as file:
        if b" wf " in (text := file.read()):
            return Ranges((int(start, 16), int(end, 16)) for start, end in _WIPED.findall(text))
    return Ranges()


@cache
def known_kinds() -> int:
    """None before Linux 6.7, and guard pages only from 6.14."""
    for kinds in (WATCHED | WRITTEN | HUGE | GUARD, WATCHED | WRITTEN | HUGE):
        with suppress(OSError):
            list(scan(os.getpid(), Ranges([(MIB, 2 * MIB)]), kinds))
            return kinds
    return 0


def scan(pid: int, where: Ranges, kinds: int, *, protect: bool = False) -> Iterator[tuple[int, int, int]]:
    """Runs of pages that exist, each with which of the kinds it is. Or it lists and protects the written ones."""
    return _scan(pid, where, _PROTECT_MATCHING * protect, (0, WRITTEN * protect, PRESENT | SWAPPED, kinds))


def unwatched(pid: int, where: Ranges) -> Ranges:
    """Whole mappings, with their holes."""
    return Ranges(found[:2] for found in _scan(pid, where, 0, (WATCHED, WATCHED, 0, WATCHED)))


def _scan(pid: int, where: Ranges, flags: int, masks: tuple[int, int, int, int]) -> Iterator[tuple[int, int, int]]:
    """The masks are of the kinds to invert, that all must apply, that any must, and to report."""
    regions = (ctypes.c_uint64 * (3 * _REGIONS))()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start, end in where:
            at = start
            while at < end:
                ask = bytearray(
                    _SCAN.pack(_SCAN.size, flags, at, end, 0, ctypes.addressof(regions), _REGIONS, 0, *masks)
                )
                words = regions[: 3 * fcntl.ioctl(pagemap, _PAGEMAP_SCAN, ask)]
                yield from zip(words[::3], words[1::3], words[2::3], strict=True)
                at = _SCAN.unpack(ask)[4]


def present(pid: int, where: Ranges) -> Ranges:
    if not known_kinds():
        return present_by_entries(pid, where)
    found = scan(pid, where, PRESENT | known_kinds() & GUARD)
    return Ranges((start, end) for start, end, kind in found if not kind & GUARD)


def present_by_entries(pid: int, where: Ranges) -> Ranges:
    found = Ranges()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start, end in cut(where, 512 * MIB):
            entries = os.pread(pagemap.fileno(), (end - start) // PAGESIZE * 8, start // PAGESIZE * 8)
            for run in re.finditer(b"\1+", entries[7::8].translate(_EXISTS)):
                found.add(start + run.start() * PAGESIZE, start + run.end() * PAGESIZE)
    return found


def huge(pid: int, where: Ranges) -> Ranges:
    return Ranges((start, end) for start, end, kind in (scan(pid, where, HUGE) if known_kinds() else ()) if kind)


def make_huge(pidfd: int, where: Ranges) -> None:
    """One at a time, since the process waits meanwhile. Where it fails, the kernel may still do it later."""
    busy = [part for part in cut(where, HUGE_BYTES) if _is_too_busy_to_collapse(pidfd, *part)]
    for seconds in _BUSY_PAUSES_SECONDS:
        if busy:
            time.sleep(seconds)
            busy = [part for part in busy if _is_too_busy_to_collapse(pidfd, *part)]


def _is_too_busy_to_collapse(pidfd: int, start: int, end: int) -> bool:
    """Tries it. The kernel says EAGAIN while it holds one of the small pages for something else, however briefly."""
    vector = (ctypes.c_size_t * 2)(start, end - start)
    try:
        syscall("process_madvise", pidfd, ctypes.addressof(vector), 1, _MADV_COLLAPSE, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
