"""Measures what a move's estimate needs of a running task, without touching it. It blocks."""

import random
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from mmap import PAGESIZE
from pathlib import Path

import zstandard
from xxhash import xxh3_64_intdigest

from sojourn.model import move_estimate
from sojourn.system.procfs import read
from sojourn.text import GIB, MIB
from sojourn_migrator.linux import process_info
from sojourn_migrator.linux.file_watches import watched_by
from sojourn_migrator.linux.ranges import Range
from sojourn_migrator.memory import layout, remote_read, userfaultfd
from sojourn_migrator.memory.dirty_tracking import has_pinned_pages
from sojourn_migrator.stream import file_precopy
from sojourn_migrator.stream.rate_control import COMPRESSION_LEVEL

MOST_UNSHARED_BYTES = GIB  # that processes which share pages since a fork may come to need more
SMALL_BYTES = 8 * MIB  # with no more than this, nothing is worth timing
_SAMPLES, _FIRST_SECONDS, _SECOND_SECONDS = 2048, 0.04, 0.08
# What CRIU takes for each, on both hosts together.
_TASK_SECONDS, _PROCESS_SECONDS, _THREAD_SECONDS, _MAPPING_SECONDS, _GIB_SECONDS = 0.045, 0.008, 0.001, 35e-6, 0.035
_RANGE_SECONDS = 2e-6
_FILE_BYTES = 32 << 10  # what handling one is worth


@dataclass(frozen=True)
class Measures:
    traits: move_estimate.TaskProfile
    freeze_seconds: float  # with nothing to send, on a usual host
    packed: float = 1.0  # the share of its memory that compression leaves


def can_hide(host_pids: Sequence[int], limit_bytes: int | None) -> bool:
    """The filler gives each process its own pages, and only CRIU makes them share again."""
    if not userfaultfd.supports_lazy_pages():
        return False
    large = [pid for pid in host_pids if layout.can_use_lazy_pages(pid)]
    if len(large) < 2:
        return True
    rollups = [layout.sizes(pid, "smaps_rollup") for pid in large]
    apart, shared = (sum(rollup.get(name, 0) for rollup in rollups) for name in ("Anonymous", "Pss_Anon"))
    return apart - shared <= MOST_UNSHARED_BYTES and (
        limit_bytes is None or apart < 0.9 * limit_bytes or apart - shared < MIB
    )


def measure(
    host_pids: Sequence[int], inside: Path | None, memory_bytes: int, *, hides: bool, watches: bool
) -> Measures:
    pages: list[tuple[int, Range]] = []
    hashed, seconds = 0, _TASK_SECONDS
    for pid in host_pids:
        with suppress(OSError):
            seconds += _PROCESS_SECONDS + _THREAD_SECONDS * len(process_info.threads(pid))
            seconds += _MAPPING_SECONDS * read(f"/proc/{pid}/maps").count("\n")
            if hides and layout.can_use_lazy_pages(pid):
                present = layout.present(pid, layout.areas(pid))
                pages += [(pid, one) for one in present]
                is_watched = watches and userfaultfd.has_no_seccomp(pid) and not has_pinned_pages(pid)
                hashed += 0 if is_watched else present.size_bytes
    private = sum(end - start for _, (start, end) in pages)
    large_files = late = 0
    written, heard = file_precopy.writable_inodes(host_pids), watched_by(host_pids).read_watched
    for area in file_precopy.AREAS if inside else ():
        for _, _, status in file_precopy.regular_files(inside or Path(), area, heard):
            size = status.st_blocks * 512
            large_files += size * (is_large := size >= file_precopy.MIN_FILE_BYTES)
            hashed += size * (is_large and status.st_ino in written)
            late += _FILE_BYTES + size * (not is_large)
            memory_bytes -= size * area.endswith("shm")
    used, hot, spread, packed = _sample(pages) if private > SMALL_BYTES else (1.0, 1.0, 0.0, 1.0)
    late += max(0, memory_bytes - private)
    traits = move_estimate.TaskProfile(
        private * used + large_files, late, hashed, private * hot, _FIRST_SECONDS, private * spread
    )
    return Measures(traits, seconds + _GIB_SECONDS * private / GIB + _RANGE_SECONDS * len(pages), packed)


def _sample(pages: Sequence[tuple[int, Range]]) -> tuple[float, float, float, float]:
    """The shares that are not zeros, are written at once, are reached each second, and stay if compressed."""
    edges, chosen = list(accumulate(end - start for _, (start, end) in pages)), dict[int, list[Range]]()
    step = edges[-1] / _SAMPLES
    for offset in (int((number + random.random()) * step) // PAGESIZE * PAGESIZE for number in range(_SAMPLES)):
        pid, (_, end) = pages[index := bisect_right(edges, offset)]
        chosen.setdefault(pid, []).append((address := end - edges[index] + offset, address + PAGESIZE))
    buffer, zeros, taste = memoryview(bytearray(MIB)), xxh3_64_intdigest(bytes(PAGESIZE)), bytearray()

    def look(after_seconds: float) -> tuple[float, dict[tuple[int, Range], int]]:
        time.sleep(after_seconds)
        began, digests = time.monotonic(), {}
        for pid, ranges in chosen.items():
            for batch in remote_read.batches(ranges, len(buffer)):
                for number, one in enumerate(remote_read.read_into(pid, batch, buffer)):
                    digests[pid, one] = digest = xxh3_64_intdigest(page := buffer[number * PAGESIZE :][:PAGESIZE])
                    taste.extend(page if not after_seconds and number % 16 == 0 and digest != zeros else b"")
        return began, digests

    (_, first), (then, second), (now, third) = look(0), look(_FIRST_SECONDS), look(_SECOND_SECONDS)
    hot = {page for page in first if second.get(page) != first[page]}
    later = {page for page in second if third.get(page) != second[page]} - hot
    count = max(1, len(first))
    packed = len(zstandard.compress(taste, COMPRESSION_LEVEL)) / len(taste) if taste else 1.0
    used = sum(digest != zeros for digest in third.values()) / count
    return used, len(hot) / count, len(later) / count / (now - then), min(1.0, packed)
