"""Measures a running task for the estimate of its move, without stopping or changing it. These functions block."""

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
from sojourn_migrator.linux import file_watches, process_info
from sojourn_migrator.linux.ranges import Range
from sojourn_migrator.memory import layout, remote_read, userfaultfd
from sojourn_migrator.memory.dirty_tracking import has_pinned_pages
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.stream.rate_control import COMPRESSION_LEVEL

MAX_UNSHARED_BYTES = GIB  # The most extra memory that forked processes may need once they no longer share pages.
SMALL_BYTES = 8 * MIB  # For a task of at most this size, neither its writes nor the link are worth measuring.
_SAMPLES, _FIRST_SECONDS, _SECOND_SECONDS = 2048, 0.04, 0.08
# The time that CRIU takes for each of these things, on both hosts together.
_TASK_SECONDS, _PROCESS_SECONDS, _THREAD_SECONDS, _MAPPING_SECONDS, _GIB_SECONDS = 0.045, 0.008, 0.001, 35e-6, 0.035
_RANGE_SECONDS = 2e-6
_FILE_BYTES = 32 << 10  # Handling one file takes as long as sending this many bytes.


@dataclass(frozen=True)
class Measurements:
    """What `measure` has found out about a task."""

    profile: move_estimate.TaskProfile
    freeze_seconds: float  # The freeze on a typical host, if there were nothing to send.
    compression_ratio: float = 1.0  # The compressed size of the task's memory, as a share of its full size.


def lazy_pages_allowed(host_pids: Sequence[int], limit_bytes: int | None) -> bool:
    """Return whether the task's memory may travel as lazy pages.

    The page loader gives each process its own pages, whereas CRIU restores the sharing between forked processes. The
    extra memory must be modest, and must fit the task's limit.
    """
    if not userfaultfd.supports_lazy_pages():
        return False
    large = [pid for pid in host_pids if layout.can_use_lazy_pages(pid)]
    if len(large) < 2:
        return True
    rollups = [layout.sizes(pid, "smaps_rollup") for pid in large]
    unshared, shared = (
        sum(rollup.get(name, 0) for rollup in rollups for name in names)
        for names in (("Anonymous", "Swap"), ("Pss_Anon", "SwapPss"))
    )
    fits_limit = limit_bytes is None or unshared < 0.9 * limit_bytes or unshared - shared < MIB
    return fits_limit and unshared - shared <= MAX_UNSHARED_BYTES


def measure(
    host_pids: Sequence[int],
    folders: Path | None,
    image: OwnImage | None,
    memory_bytes: int,
    lazy_pages: bool,
    write_protect: bool,
) -> Measurements:
    """Measure the task's memory, and its own files, which are in its `image` or else in its private `folders`."""
    pages: list[tuple[int, Range]] = []
    hashed, seconds = 0, _TASK_SECONDS
    for pid in host_pids:
        with suppress(OSError):
            seconds += _PROCESS_SECONDS + _THREAD_SECONDS * len(process_info.threads(pid))
            seconds += _MAPPING_SECONDS * read(f"/proc/{pid}/maps").count("\n")
            if lazy_pages and layout.can_use_lazy_pages(pid):
                present = layout.present(pid, layout.areas(pid))
                pages += [(pid, one) for one in present]
                is_protected = write_protect and userfaultfd.has_no_seccomp(pid) and not has_pinned_pages(pid)
                hashed += 0 if is_protected else present.size_bytes
    private = sum(end - start for _, (start, end) in pages)
    image_bytes, freeze_only = image.used_bytes if image else 0, 0
    read_watched = file_watches.watched_by(host_pids).read_watched if folders and not image else set()
    for area in (area for area in keeper.AREAS if area != "own") if folders and not image else ():
        for *_, status in file_watches.walk(Path(folders or "", area), read_watched):
            freeze_only += _FILE_BYTES + status.st_blocks * 512 * (not area.endswith("shm"))  # That one is memory.
    used, hot, spread, packed = _sample(pages) if private > SMALL_BYTES else (1.0, 1.0, 0.0, 1.0)
    freeze_only += max(0, memory_bytes - private)
    precopied = private * used + image_bytes
    profile = move_estimate.TaskProfile(precopied, freeze_only, hashed, private * hot, _FIRST_SECONDS, private * spread)
    return Measurements(profile, seconds + _GIB_SECONDS * private / GIB + _RANGE_SECONDS * len(pages), packed)


def _sample(pages: Sequence[tuple[int, Range]]) -> tuple[float, float, float, float]:
    """Hash a random sample of the pages three times, and return four shares of the memory.

    They are the share that is not zeros, the share that is written within `_FIRST_SECONDS`, the further share that is
    written each second after that, and the share that is left after compression.
    """
    edges, chosen = list(accumulate(end - start for _, (start, end) in pages)), dict[int, list[Range]]()
    step = edges[-1] / _SAMPLES
    for offset in (int((number + random.random()) * step) // PAGESIZE * PAGESIZE for number in range(_SAMPLES)):
        pid, (_, end) = pages[index := bisect_right(edges, offset)]
        chosen.setdefault(pid, []).append((address := end - edges[index] + offset, address + PAGESIZE))
    buffer, zeros, sample = memoryview(bytearray(MIB)), xxh3_64_intdigest(bytes(PAGESIZE)), bytearray()

    def hash_pages(after_seconds: float) -> tuple[float, dict[tuple[int, Range], int]]:
        time.sleep(after_seconds)
        began, digests = time.monotonic(), {}
        for pid, ranges in chosen.items():
            for batch in remote_read.batches(ranges, len(buffer)):
                for number, one in enumerate(remote_read.read_into(pid, batch, buffer)):
                    digests[pid, one] = digest = xxh3_64_intdigest(page := buffer[number * PAGESIZE :][:PAGESIZE])
                    sample.extend(page if not after_seconds and number % 16 == 0 and digest != zeros else b"")
        return began, digests

    (_, first), (then, second), (now, third) = hash_pages(0), hash_pages(_FIRST_SECONDS), hash_pages(_SECOND_SECONDS)
    hot = {page for page in first if second.get(page) != first[page]}
    later = {page for page in second if third.get(page) != second[page]} - hot
    count = max(1, len(first))
    packed = len(zstandard.compress(sample, COMPRESSION_LEVEL)) / len(sample) if sample else 1.0
    used = sum(digest != zeros for digest in third.values()) / count
    return used, len(hot) / count, len(later) / count / (now - then), min(1.0, packed)
