"""Measures a running task for the estimate of its move, without stopping or changing it. These functions block."""

import os
import random
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple

import zstandard
from xxhash import xxh3_64_intdigest

from sojourn.model import move_estimate
from sojourn.system.procfs import read
from sojourn.text import GIB, MIB
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import file_watches, process_info
from sojourn_migrator.linux.ranges import Range
from sojourn_migrator.memory import layout, remote_read, shared_objects, userfaultfd
from sojourn_migrator.memory.dirty_tracking import has_pinned_pages
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.stream.rate_control import COMPRESSION_LEVEL

MAX_UNSHARED_BYTES = GIB  # The most extra memory that forked processes may need once they no longer share pages.
_SAMPLES, _FIRST_SECONDS, _SECOND_SECONDS = 2048, 0.04, 0.08
# The time that CRIU takes for each of these things, on both hosts together.
_TASK_SECONDS, _PROCESS_SECONDS, _THREAD_SECONDS, _MAPPING_SECONDS, _GIB_SECONDS = 0.045, 0.008, 0.0013, 35e-6, 0.035
_RANGE_SECONDS, _DESCRIPTOR_SECONDS, _SOCKET_SECONDS, _COPIED_GIB_SECONDS = 2e-6, 200e-6, 600e-6, 1.5
SHARED_HASH_COST = 0.25  # Hashing shared memory takes this share of the time that private memory would.
_FILE_BYTES = 32 << 10  # Handling one file takes as long as sending this many bytes.
_Reader = Callable[[Sequence[Range], memoryview], list[Range]]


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


class Means(NamedTuple):
    """Says which ways of moving memory a move can use."""

    lazy_pages: bool
    write_protection: bool
    shared_objects: dict[int, str]  # the links of those that can be pre-copied, as in `memory.shared_objects`


def measure(
    resources: OpenResources, folders: Path | None, image: OwnImage | None, memory_bytes: int, means: Means
) -> Measurements:
    """Measure the task's memory, and its own files, which are in its `image` or else in its private `folders`."""
    host_pids, pages, hashed = list(resources.host_pids.values()), list[tuple[_Reader, Range]](), 0.0
    for pid in host_pids if means.lazy_pages else ():
        with suppress(OSError):
            if layout.can_use_lazy_pages(pid):
                present, reader = layout.present(pid, layout.areas(pid)), partial(remote_read.read_into, pid)
                pages += [(reader, one) for one in present]
                is_protected = means.write_protection and userfaultfd.has_no_seccomp(pid) and not has_pinned_pages(pid)
                hashed += 0 if is_protected else present.size_bytes
    private = sum(end - start for _, (start, end) in pages)
    with ExitStack() as stack:
        for one in shared_objects.open_large(means.shared_objects).values():
            reader = partial(stack.enter_context(closing(one)).read_into)
            pages += [(reader, extent) for extent in one.present()]
        total = sum(end - start for _, (start, end) in pages)
        used, hot, spread, packed = _sample(pages) if total > move_estimate.SMALL_BYTES else (1.0, 1.0, 0.0, 1.0)
    hashed += SHARED_HASH_COST * (total - private)
    # CRIU copies shared memory and deleted files into its images, and out of them again.
    by_criu = max(0, memory_bytes - resources.private_bytes - (total - private)) + sum(resources.deleted_bytes.values())
    freeze_only = max(0, memory_bytes - total) + sum(resources.deleted_bytes.values())
    read_watched = file_watches.watched_by(host_pids).read_watched if folders and not image else set()
    for area in (area for area in keeper.AREAS if area != "own") if folders and not image else ():
        for *_, status in file_watches.walk(Path(folders or "", area), read_watched):
            freeze_only += _FILE_BYTES + status.st_blocks * 512 * (not area.endswith("shm"))  # That one is memory.
    precopied = total * used + (image.used_bytes if image else 0)
    profile = move_estimate.TaskProfile(precopied, freeze_only, hashed, total * hot, _FIRST_SECONDS, total * spread)
    seconds = _handling_seconds(resources) + _RANGE_SECONDS * len(pages)
    return Measurements(profile, seconds + (_GIB_SECONDS * total + _COPIED_GIB_SECONDS * by_criu) / GIB, packed)


def _handling_seconds(resources: OpenResources) -> float:
    """Return how long both hosts take over the task's processes, threads, mappings, descriptors and sockets."""
    seconds = _TASK_SECONDS + _SOCKET_SECONDS * len(resources.open_sockets)
    for pid in resources.host_pids.values():
        with suppress(OSError):
            seconds += _PROCESS_SECONDS + _THREAD_SECONDS * len(process_info.threads(pid))
            seconds += _MAPPING_SECONDS * read(f"/proc/{pid}/maps").count("\n")
            seconds += _DESCRIPTOR_SECONDS * len(os.listdir(f"/proc/{pid}/fd"))
    return seconds


def _sample(pages: Sequence[tuple[_Reader, Range]]) -> tuple[float, float, float, float]:
    """Hash a random sample of the pages three times, and return four shares of the memory.

    They are the share that is not zeros, the share that is written within `_FIRST_SECONDS`, the further share that is
    written each second after that, and the share that is left after compression.
    """
    edges, chosen = list(accumulate(end - start for _, (start, end) in pages)), dict[_Reader, list[Range]]()
    step = edges[-1] / _SAMPLES
    for offset in (int((number + random.random()) * step) // PAGESIZE * PAGESIZE for number in range(_SAMPLES)):
        reader, (_, end) = pages[index := bisect_right(edges, offset)]
        chosen.setdefault(reader, []).append((address := end - edges[index] + offset, address + PAGESIZE))
    buffer, zeros, sample = memoryview(bytearray(MIB)), xxh3_64_intdigest(bytes(PAGESIZE)), bytearray()

    def hash_pages(after_seconds: float) -> tuple[float, dict[tuple[_Reader, Range], int]]:
        time.sleep(after_seconds)
        began, digests = time.monotonic(), {}
        for reader, ranges in chosen.items():
            for batch in remote_read.batches(ranges, len(buffer)):
                for number, one in enumerate(reader(batch, buffer)):
                    digests[reader, one] = digest = xxh3_64_intdigest(page := buffer[number * PAGESIZE :][:PAGESIZE])
                    sample.extend(page if not after_seconds and number % 16 == 0 and digest != zeros else b"")
        return began, digests

    (_, first), (then, second), (now, third) = hash_pages(0), hash_pages(_FIRST_SECONDS), hash_pages(_SECOND_SECONDS)
    hot = {page for page in first if second.get(page) != first[page]}
    later = {page for page in second if third.get(page) != second[page]} - hot
    count = max(1, len(first))
    packed = len(zstandard.compress(sample, COMPRESSION_LEVEL)) / len(sample) if sample else 1.0
    used = sum(digest != zeros for digest in third.values()) / count
    return used, len(hot) / count, len(later) / count / (now - then), min(1.0, packed)
