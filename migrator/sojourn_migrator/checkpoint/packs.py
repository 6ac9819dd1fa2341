"""Packs hold the pages of checkpoints. Successive checkpoints share a pack through hard links. This module blocks.

A pack is a series of zstd frames with `FRAME_PAGES` pages each, and its name is the xxh3-128 of its content.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import xxhash
import zstandard

from sojourn.errors import SojournError, explain
from sojourn.text import MIB
from sojourn_migrator.linux.ranges import split_aligned
from sojourn_migrator.messages.checkpoints import Pack

PAGE_BYTES, FRAME_PAGES, PACK_PAGES = 4096, 64, 4096
_FRAME_BYTES = FRAME_PAGES * PAGE_BYTES
# A restore reads pages in the order of their addresses, and so needs one frame at a time from each earlier checkpoint.
_CACHED_FRAMES = 512
_TRUSTED_SECONDS = 3600.0


class PackWriter:
    """Writes pages into packs. A page's *location* is its pack's serial number times `PACK_PAGES`, plus its index."""

    def __init__(self, folder: Path, first_serial: int) -> None:
        self._folder, self._serial = folder, first_serial
        self.packs: dict[int, Pack] = {}  # the finished ones, by serial number
        self._compressor, self._frames = zstandard.ZstdCompressor(level=1), list[bytes]()
        self._frame, self._pages = bytearray(), 0

    def append(self, data: memoryview) -> list[int]:
        """Store whole pages, and return their locations."""
        locations = list[int]()
        while data:
            part, data = data[: (room := _FRAME_BYTES - len(self._frame))], data[room:]
            first, count = self._serial * PACK_PAGES + self._pages, len(part) // PAGE_BYTES
            locations += range(first, first + count)
            self._frame += part
            self._pages += count
            if len(self._frame) == _FRAME_BYTES:
                self._end_frame()
            if self._pages == PACK_PAGES:
                self.end_pack()
        return locations

    def end_pack(self, least_pages: int = 1) -> None:
        if self._pages >= least_pages:
            self._end_frame()
            data, sizes = b"".join(self._frames), tuple(map(len, self._frames))
            pack = self.packs[self._serial] = Pack(xxhash.xxh3_128_hexdigest(data), self._pages, sizes)
            # An earlier checkpoint may have a pack with the same content, and a link to that must not be written to.
            (self._folder / pack.digest).unlink(missing_ok=True)
            with open(self._folder / pack.digest, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
            self._serial, self._frames, self._pages = self._serial + 1, [], 0

    def _end_frame(self) -> None:
        if self._frame:
            self._frames.append(self._compressor.compress(self._frame))
            self._frame = bytearray()


class PackReader:
    """Reads pages by their locations."""

    def __init__(self, folder: Path, packs: dict[int, Pack]) -> None:
        self._folder, self._packs = folder, packs
        self._decompressor, self._cache = zstandard.ZstdDecompressor(), OrderedDict[int, memoryview]()

    def pages(self, location: int, count: int) -> Iterator[memoryview]:
        """Yield a run of pages, in one part for each frame."""
        for start, end in split_aligned([(location, location + count)], FRAME_PAGES):
            number, index = divmod(start, FRAME_PAGES)
            frame = self._cache.pop(number, None) or self._read_frame(number)
            if (offset := (index + end - start) * PAGE_BYTES) < len(frame):
                self._cache[number] = frame
                if len(self._cache) > _CACHED_FRAMES:
                    self._cache.popitem(last=False)
            yield frame[index * PAGE_BYTES : offset]

    def _read_frame(self, number: int) -> memoryview:
        serial, index = divmod(number, PACK_PAGES // FRAME_PAGES)
        pack = self._packs[serial]
        try:
            with open(self._folder / pack.digest, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), pack.frame_bytes[index], sum(pack.frame_bytes[:index]))
            return memoryview(self._decompressor.decompress(data))
        except (OSError, zstandard.ZstdError) as error:
            raise SojournError(f"{self._folder / pack.digest} changed while it was read: {explain(error)}.") from None


def damage(path: Path) -> str | None:
    """Read a pack, and return what is wrong with it as the end of a sentence, or None if it is intact."""
    checksum = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(MIB):
                checksum.update(block)
    except OSError as error:
        return f"its pack {path} cannot be read: {error.strerror}"
    return None if checksum.hexdigest() == path.name else f"the checksum of its pack {path} is wrong"


class PackChecker:
    """Remembers for an hour which packs were intact, so that not every checkpoint reads all those that it shares."""

    def __init__(self) -> None:
        self._intact_at: dict[tuple[str, int, int, int], float] = {}

    def damage(self, path: Path) -> str | None:
        if self._intact_at.get(key := _identity(path), -_TRUSTED_SECONDS) + _TRUSTED_SECONDS > time.monotonic():
            return None
        if (problem := damage(path)) is None:
            self._intact_at[key] = time.monotonic()
        return problem

    def trust(self, path: Path) -> None:
        """Take a pack that has just been written for intact."""
        self._intact_at[_identity(path)] = time.monotonic()

    def forget_old(self) -> None:
        since = time.monotonic() - _TRUSTED_SECONDS
        self._intact_at = {key: at for key, at in list(self._intact_at.items()) if at > since}


def _identity(path: Path) -> tuple[str, int, int, int]:
    try:
        status = path.stat()
    except OSError:
        return path.name, 0, 0, 0
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns
