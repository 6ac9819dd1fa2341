"""Sends a pod's image in rounds while the task runs, and the rest once it is frozen.

The file system is never frozen with FIFREEZE, because it would stay so if Sojourn were killed. Instead the last pass is
repeated until no write has reached the image during it. The copy is then the image at one instant, which the journal
makes consistent.
"""

import os
import stat
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.text import KIB, MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import Range, Ranges, split_aligned
from sojourn_migrator.messages import keeper
from sojourn_migrator.own_folders import write_trace
from sojourn_migrator.own_folders.write_trace import SECTOR_BYTES, WriteTrace
from sojourn_migrator.stream.pieces import CHUNK_BYTES, MAX_PIECES, Chunk, Chunks, Data, Node, Piece

_BLOCK_BYTES = 32 * KIB
_ZEROS = xxh3_64_intdigest(bytes(_BLOCK_BYTES))
_MIN_TRACED_BYTES = 8 * MIB  # Reading a smaller image again takes less time than starting a trace.
_SETTLE_SECONDS = 10.0
_POLL_SECONDS, _IDLE_POLLS = 0.0005, 200


class ImageSender:
    """Tracks which blocks of an image the destination has. It blocks, so it is driven from one thread at a time."""

    def __init__(self, inside: Path) -> None:
        self._path, self._mount = inside / keeper.OWN_IMAGE, inside / keeper.OWN_MOUNT
        self._device, size_bytes = self._mount.stat().st_dev, self._path.stat().st_size
        place = (os.fsencode(self._path.name),)
        self._node = Node(keeper.OWN_IMAGE_AREA, place, stat.S_IFREG | 0o600, size=size_bytes, keep=True)
        self._digests: dict[int, int] = {}  # The digest of each of the destination's blocks that is not zeros.
        self._trace: WriteTrace | None = None
        self._tracing = threading.Lock()  # After an abort, a thread may still be reading the trace.
        self._may_trace = True
        self._written: list[Range] = []
        # The device's count of changed sectors, as far as those changes are known. With None, any block may differ.
        self._known_sectors: int | None = None
        self._buffer = memoryview(bytearray(CHUNK_BYTES))

    @property
    def hashed_bytes(self) -> int:
        """How much would have to be read again in the freeze, if the task wrote to its files."""
        return 0 if self._trace else len(self._digests) * _BLOCK_BYTES

    def write_back(self) -> None:
        """Have the kernel write the task's changes to the image. The keeper is the one to report a failure."""
        with suppress(OSError):
            syscalls.sync_file_system_of(self._mount)

    def round(self) -> Chunks:
        """Yield the blocks that have changed since the last round."""
        self.write_back()
        self._start_trace()
        yield from self._pass(self._take_changes())

    def last_round(self, *, audit: bool) -> Chunks:
        """Yield the rest, once the task is frozen and `write_back` is done. With `audit`, read every block again."""
        if audit:
            self._known_sectors = None
        deadline = None
        while True:
            has_changed = yield from self._pass(self._take_changes())
            deadline = deadline or time.monotonic() + _SETTLE_SECONDS
            now = write_trace.counters(self._device)
            if (now == (self._known_sectors, 0) and not self._written) if now else not has_changed:
                return
            if time.monotonic() > deadline:
                raise SojournError("Something outside the task keeps writing to its own folders. Try again.")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        with self._tracing:
            if self._trace:
                self._trace.close()
            self._trace, self._may_trace, self._known_sectors = None, False, None

    def _start_trace(self) -> None:
        with self._tracing:
            if self._may_trace and self._path.stat().st_blocks * 512 > _MIN_TRACED_BYTES:
                self._may_trace, self._known_sectors = False, None
                with suppress(OSError):  # Without a trace, any write makes the whole image be read again.
                    self._trace = WriteTrace(self._device)

    def _drain(self) -> None:
        with self._tracing:
            for start, end in self._trace.drain() if self._trace else ():
                self._written.append((start, end))
                if self._known_sectors is not None:
                    self._known_sectors += (end - start) // SECTOR_BYTES

    def _take_changes(self) -> Ranges | None:
        """Return the blocks that have been written since the last call, or None if that is not known.

        The trace is trusted only if it accounts for every sector that the kernel has counted. The two can be compared
        only at a moment when no request is under way. If none comes soon, the comparison is left to the next call.
        """
        is_known = self._known_sectors is not None
        for _ in range(_IDLE_POLLS):
            before = write_trace.counters(self._device)
            self._drain()
            if before is None:
                is_known = False
                break
            if not before.in_flight and before == write_trace.counters(self._device):
                is_known, self._known_sectors = self._known_sectors == before.changed_sectors, before.changed_sectors
                break
            time.sleep(_POLL_SECONDS)
        written, self._written = self._written, []
        return _whole_blocks(written) if is_known else None

    def _pass(self, changes: Ranges | None) -> Generator[Chunk, None, bool]:
        """Yield those of these blocks, or of all blocks, that differ on the destination. Return whether any did."""
        has_changed = False
        with syscalls.closing_fd(os.open(self._path, os.O_RDONLY)) as fd:
            if changes is None:
                sent = ((at, at + _BLOCK_BYTES) for at in self._digests)
                changes = _whole_blocks([*sent, *syscalls.extents(fd, self._node.size)])
            pieces, used = list[Piece](), 0
            for start, end in split_aligned(changes.within(0, self._node.size), CHUNK_BYTES):
                if used + end - start > CHUNK_BYTES or len(pieces) > MAX_PIECES - 2 * CHUNK_BYTES // _BLOCK_BYTES:
                    yield (self._node, *pieces), self._buffer[:used]
                    pieces, used, has_changed = [], 0, True
                    self._drain()
                used = self._read_changed(fd, start, end, pieces, used)
            if pieces:
                yield (self._node, *pieces), self._buffer[:used]
        return has_changed or bool(pieces)

    def _read_changed(self, fd: int, start: int, end: int, pieces: list[Piece], used: int) -> int:
        """Add the changed blocks of a range to the pieces and to the buffer, and return how much of it is used."""
        buffer, first = self._buffer, used
        if os.preadv(fd, [buffer[first : first + end - start]], start) < end - start:
            raise SojournError("The image of the task's own folders could not be read.")
        for at in range(start, end, _BLOCK_BYTES):
            block = buffer[first + at - start :][: min(_BLOCK_BYTES, end - at)]
            if (digest := xxh3_64_intdigest(block)) == self._digests.get(at, _ZEROS):
                continue
            if digest == _ZEROS:
                del self._digests[at]
                pieces.append(Data(at, 0, hole_bytes=len(block)))
                continue
            self._digests[at] = digest
            if used != first + at - start:
                buffer[used : used + len(block)] = block
            used += len(block)
            if pieces and isinstance(last := pieces[-1], Data) and last.offset + last.length == at:
                pieces[-1] = Data(last.offset, last.length + len(block))
            else:
                pieces.append(Data(at, len(block)))
        return used


def _whole_blocks(ranges: list[Range]) -> Ranges:
    return Ranges((start - start % _BLOCK_BYTES, end + -end % _BLOCK_BYTES) for start, end in sorted(ranges))
