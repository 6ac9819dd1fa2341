"""Finds a process's private anonymous memory in /proc, and which of its pages exist or are huge."""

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
from sojourn_migrator.linux import process_info, syscalls, vdso_proxy
from sojourn_migrator.linux.ranges import Range, Ranges, split_aligned

MIN_LAZY_BYTES = 2 * MIB  # CRIU itself dumps and restores the memory of a smaller process.
# The categories of a page, as PAGEMAP_SCAN reports them.
WP_ALLOWED, WRITTEN, PRESENT, SWAPPED, HUGE, GUARD = 1, 2, 8, 16, 64, 256
HUGE_BYTES = 2 * MIB
_PAGEMAP_SCAN, _PROTECT_MATCHING = 0xC0606610, 1
_SCAN, _REGIONS = struct.Struct("12Q"), 4096
_PRIVATE_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) ...p \w+ 00:00 0 *(\[heap\]|\[stack\]|\[anon:.*)?$", re.MULTILINE)
_WIPED = re.compile(rb"^(\w+)-(\w+) .*\n(?:[A-Z]\w+: .*\n)+?VmFlags:.* wf ", re.MULTILINE)
_SMALL_STACK_BYTES = 8 * MIB
# Maps the top byte of a pagemap entry to 1 if the page is present or swapped, and is not a guard page.
_EXISTS = bytes(byte & 0xC0 != 0 and not byte & 4 for byte in range(256))
_MADV_COLLAPSE = 25
_BUSY_PAUSES_SECONDS = (0.01, 0.05, 0.25)


def sizes(pid: int, file: str = "status") -> dict[str, int]:
    """Return the sizes that a file in /proc/PID lists in kB, by name and in bytes."""
    lines = re.findall(r"^(\w+):\s+(\d+) kB", read(f"/proc/{pid}/{file}"), re.MULTILINE)
    return {name: int(kib) << 10 for name, kib in lines}


def can_use_lazy_pages(pid: int, least_bytes: int = MIN_LAZY_BYTES) -> bool:
    """Return whether a process is large enough for lazy pages, and has no memory that rules them out.

    CRIU fills locked memory and shadow stacks during the restore, and only the slow smaps says which areas those are.
    """
    size = sizes(pid)
    large = "RssAnon" in size and size["RssAnon"] + size["VmSwap"] >= least_bytes
    return large and not size["VmLck"] and "\tshstk" not in read(f"/proc/{pid}/status")


def shares_parent_memory(pid: int) -> bool:
    """Return whether a process may share its parent's address space, as after vfork.

    With a tracker for each of the two processes, each tracker would clear the writes that the other has to see.
    """
    with suppress(OSError, IndexError):
        return syscall("kcmp", pid, int(process_info.stat_fields(pid)[1]), syscalls.KCMP_VM, 0, 0) == 0
    return True


def areas(pid: int) -> Ranges:
    return Ranges(mappings(pid))


def mappings(pid: int) -> list[Range]:
    """Return a process's private anonymous mappings.

    A small main stack is left out, because `ps` reads that stack and would not wait for a lazy page. So is a proxy of
    the vDSO, which CRIU reads during the restore.
    """
    with open(f"/proc/{pid}/maps", "rb") as file:
        maps = file.read()
    proxy = vdso_proxy.find(pid, vdso_proxy.vdso_in(maps)) or ()
    parsed = ((int(start, 16), int(end, 16), name) for start, end, name in _PRIVATE_ANONYMOUS.findall(maps))
    wanted = ((start, end) for start, end, name in parsed if name != b"[stack]" or end - start > _SMALL_STACK_BYTES)
    return [(start, end) for start, end in wanted if start not in proxy]


def wiped_on_fork(pid: int) -> Ranges:
    """Return the areas with MADV_WIPEONFORK, which a child gets as zeros."""
    with suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as file:
        if b" wf " in (text := file.read()):
            return Ranges((int(start, 16), int(end, 16)) for start, end in _WIPED.findall(text))
    return Ranges()


@cache
def supported_categories() -> int:
    """Return the page categories that PAGEMAP_SCAN supports: none before Linux 6.7, and GUARD only from 6.14."""
    for kinds in (WP_ALLOWED | WRITTEN | HUGE | GUARD, WP_ALLOWED | WRITTEN | HUGE):
        with suppress(OSError):
            list(scan(os.getpid(), Ranges([(MIB, 2 * MIB)]), kinds))
            return kinds
    return 0


def scan(pid: int, where: Ranges, kinds: int, *, protect: bool = False) -> Iterator[tuple[int, int, int]]:
    """Yield the start and end of each run of existing pages, and which of the categories in `kinds` it has.

    With `protect`, yield only the written pages, and write-protect them again.
    """
    return _scan(pid, where, _PROTECT_MATCHING * protect, (0, WRITTEN * protect, PRESENT | SWAPPED, kinds))


def unregistered(pid: int, where: Ranges) -> Ranges:
    """Return the mappings that are not registered for write-protection, including their holes."""
    return Ranges(run[:2] for run in _scan(pid, where, 0, (WP_ALLOWED, WP_ALLOWED, 0, WP_ALLOWED)))


def _scan(pid: int, where: Ranges, flags: int, masks: tuple[int, int, int, int]) -> Iterator[tuple[int, int, int]]:
    """Yield the runs of pages that PAGEMAP_SCAN finds.

    The four masks are the categories to invert, those that must all apply, those of which one must apply, and those to
    report.
    """
    regions = (ctypes.c_uint64 * (3 * _REGIONS))()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start, end in where:
            at = start
            while at < end:
                packed = _SCAN.pack(_SCAN.size, flags, at, end, 0, ctypes.addressof(regions), _REGIONS, 0, *masks)
                request = bytearray(packed)  # The kernel writes into it where the scan stopped.
                words = regions[: 3 * fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request)]
                yield from zip(words[::3], words[1::3], words[2::3], strict=True)
                at = _SCAN.unpack(request)[4]


def present(pid: int, where: Ranges) -> Ranges:
    """Return the pages in `where` that exist, in memory or in swap."""
    if not supported_categories():
        return present_by_entries(pid, where)
    runs = scan(pid, where, PRESENT | supported_categories() & GUARD)
    return Ranges((start, end) for start, end, kind in runs if not kind & GUARD)


def page_flags(pagemap_fd: int, start: int, end: int) -> bytes:
    """Return the top byte of each page's entry in /proc/PID/pagemap, which holds the page's flags."""
    return os.pread(pagemap_fd, (end - start) // PAGESIZE * 8, start // PAGESIZE * 8)[7::8]


def present_by_entries(pid: int, where: Ranges) -> Ranges:
    """Find the existing pages by reading each page's pagemap entry, for kernels without PAGEMAP_SCAN."""
    pages = Ranges()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for start, end in split_aligned(where, 512 * MIB):
            for run in re.finditer(b"\1+", page_flags(pagemap.fileno(), start, end).translate(_EXISTS)):
                pages.add(start + run.start() * PAGESIZE, start + run.end() * PAGESIZE)
    return pages


def huge(pid: int, where: Ranges) -> Ranges:
    runs = scan(pid, where, HUGE) if supported_categories() else ()
    return Ranges((start, end) for start, end, kind in runs if kind)


def collapse_huge_pages(pidfd: int, where: Ranges) -> None:
    """Collapse these ranges into huge pages, one at a time because the process waits meanwhile.

    Where that fails, the kernel may still collapse the pages later.
    """
    busy = [part for part in split_aligned(where, HUGE_BYTES) if _collapse_is_busy(pidfd, *part)]
    for seconds in _BUSY_PAUSES_SECONDS:
        if busy:
            time.sleep(seconds)
            busy = [part for part in busy if _collapse_is_busy(pidfd, *part)]


def _collapse_is_busy(pidfd: int, start: int, end: int) -> bool:
    """Try to collapse a range, and return whether that is worth another try.

    The kernel returns EAGAIN while it holds one of the small pages for something else, however briefly.
    """
    vector = (ctypes.c_size_t * 2)(start, end - start)
    try:
        syscall("process_madvise", pidfd, ctypes.addressof(vector), 1, _MADV_COLLAPSE, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
