"""Pre-copies a task's shared memory objects into the memfds that replace them on the destination. Every call blocks.

Changes are found by hashes of the object itself. Write-protection belongs to one mapping, and so would miss a `write`
call, or a child that is forked, stores a byte and exits between two rounds.
"""

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn_migrator.linux.ranges import EVERYWHERE, Range, Ranges, split_aligned
from sojourn_migrator.memory import remote_read, shared_objects
from sojourn_migrator.memory.dirty_tracking import BLOCK_BYTES, HASH_THREADS
from sojourn_migrator.memory.shared_memory_worker import Worker
from sojourn_migrator.memory.shared_objects import SharedObject
from sojourn_migrator.messages import keeper
from sojourn_migrator.stream.memory_sender import no_payload, without_zeros
from sojourn_migrator.stream.pieces import CHUNK_BYTES, SHARED_OBJECT, Chunks, Cleared, Digest, Piece


@dataclass
class _Tracked:
    source: SharedObject
    present: Ranges = field(default_factory=Ranges)
    dirty: Ranges = field(default_factory=Ranges)
    sent: dict[Range, int] = field(default_factory=dict)  # the digest of each block as the destination has it


class SharedMemorySender:
    """Keeps the destination's copies equal to the tracked objects, by sending the blocks that differ."""

    def __init__(self, *, with_files: bool) -> None:
        """`with_files` says whether unlinked files of /dev/shm count as objects."""
        self._mapped_by = partial(shared_objects.mapped_by, with_files=with_files)
        self._objects: dict[int, _Tracked] = {}  # by number
        self._cleared: list[Piece] = []
        self._workers: list[Worker] = []
        self._seed, self._buffer = secrets.randbits(64), bytearray(CHUNK_BYTES)
        self._lock, self._closed = threading.Lock(), False

    def __bool__(self) -> bool:
        return bool(self._objects)

    @property
    def dirty_bytes(self) -> int:
        return sum(one.dirty.size_bytes for one in self._objects.values())

    @property
    def size_bytes(self) -> int:
        return sum(one.present.size_bytes for one in self._objects.values())

    def track(self, host_pids: Iterable[int]) -> dict[int, bytes]:
        """Track the large objects that these processes have mapped, and no others. Return the names of the new ones."""
        links = self._mapped_by(host_pids).links
        with self._lock:
            self._check_open()
            for number in self._objects.keys() - links.keys():
                self._objects.pop(number).source.close()
                self._cleared.append(Cleared(SHARED_OBJECT + number, *EVERYWHERE))
                self._end_workers()  # Their mappings would keep the object's memory allocated.
            others = {number: link for number, link in links.items() if number not in self._objects}
            new = shared_objects.open_large(others, shared_objects.MAX_OBJECTS - len(self._objects))
            self._objects |= {number: _Tracked(source) for number, source in new.items()}
        return {number: source.name for number, source in new.items()}

    def hide_from_criu(self, images: Path) -> None:
        """Have the coming dump skip the content of the tracked objects. native/preload_shared_memory.c does that."""
        for status in (os.fstat(one.source.fd) for one in self._objects.values()):
            (images / f"{keeper.PRECOPIED_PREFIX}{status.st_dev}-{status.st_ino}").touch()

    def may_hold_code(self, host_pids: Iterable[int]) -> bool:
        """Return whether a tracked object is executable. CRIU may put instructions there for a moment."""
        return bool(self._objects and self._objects.keys() & self._mapped_by(host_pids).executable)

    def scan(self) -> None:
        """Find the blocks that differ from the destination's."""
        with self._lock:
            self._check_open()
            for number, one in self._objects.items():
                present, sent = one.source.present(), one.sent
                self._cleared += [
                    Cleared(SHARED_OBJECT + number, low, high - low) for low, high in one.present - present
                ]
                blocks = list(split_aligned(present, BLOCK_BYTES))
                digests = self._digests(one.source, [block for block in blocks if block in sent])
                one.present, one.sent = present, {block: digest for block, digest in digests if sent[block] == digest}
                one.dirty = Ranges(block for block in blocks if block not in one.sent)

    def changes(self) -> Chunks:
        """Yield the changes that the last scan found."""
        cleared, self._cleared = self._cleared, []
        yield from no_payload(cleared)
        for number, one in list(self._objects.items()):
            for batch in remote_read.batches(split_aligned(one.dirty, CHUNK_BYTES), CHUNK_BYTES):
                self._read(one, batch)
                blocks = list(split_aligned(batch, BLOCK_BYTES))
                one.sent.update(zip(blocks, self._hash_buffer(blocks, self._seed), strict=True))
                yield without_zeros(SHARED_OBJECT + number, batch, self._buffer)
            one.dirty = Ranges()

    def audit(self) -> Chunks:
        """Yield a digest of all of each object, for the destination to compare. This uses no earlier digest."""
        for number, one in list(self._objects.items()):
            with self._lock:
                self._check_open()
                present = one.source.present()
            for batch in remote_read.batches(split_aligned(present, CHUNK_BYTES), CHUNK_BYTES):
                self._read(one, batch)
                pairs = zip(batch, self._hash_buffer(batch, 0), strict=True)
                yield from no_payload(Digest(SHARED_OBJECT + number, low, high - low, it) for (low, high), it in pairs)

    def close(self) -> None:
        with self._lock:
            objects, self._objects, self._closed = self._objects, {}, True
            self._end_workers()
            for one in objects.values():
                one.source.close()

    def _check_open(self) -> None:
        if self._closed:
            raise SojournError("The move was given up.")

    def _read(self, one: _Tracked, batch: Sequence[Range]) -> None:
        with self._lock:
            self._check_open()
            one.source.read_into(batch, memoryview(self._buffer))

    def _hash_buffer(self, ranges: Sequence[Range], seed: int) -> Iterator[int]:
        view, at = memoryview(self._buffer), 0
        for start, end in ranges:
            yield xxh3_64_intdigest(view[at : (at := at + end - start)], seed)

    def _digests(self, source: SharedObject, blocks: list[Range]) -> list[tuple[Range, int]]:
        """Return each block with its digest. If a worker fails, return none, so that all count as changed."""
        while len(self._workers) < HASH_THREADS:  # The workers start during the first round, which hashes nothing.
            self._workers.append(Worker())
        if not blocks:
            return []
        size = -(-len(blocks) // HASH_THREADS)
        shares = [(worker, blocks[number * size :][:size]) for number, worker in enumerate(self._workers)]
        with suppress(OSError):
            for worker, share in shares:
                worker.begin_hashing(source.fd, share, self._seed)
            return [pair for worker, share in shares for pair in zip(share, worker.digests(len(share)), strict=True)]
        self._end_workers()
        return []

    def _end_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()
