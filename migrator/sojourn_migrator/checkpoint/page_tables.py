"""Says where each page of a checkpoint is stored, and stores only the pages that differ from the last checkpoint's.

A checkpoint has one *page table* for the memory of each process, and one for each file. The tables are complete, so a
restore needs no earlier checkpoint. This module blocks.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from sojourn.model.record import Record
from sojourn_migrator.checkpoint.packs import PACK_PAGES, PAGE_BYTES, PackReader, PackWriter
from sojourn_migrator.linux.ranges import split_aligned
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.checkpoints import Pack
from sojourn_migrator.stream.pieces import (
    CHUNK_BYTES,
    Chunk,
    Chunks,
    Cleared,
    Data,
    Digest,
    LazyData,
    Node,
    Pages,
    Piece,
)

_BLOCK_PAGES = CHUNK_BYTES // PAGE_BYTES
_EMPTY = bytes(8 * _BLOCK_PAGES)
# The packs may hold this much more than the pages that are still needed. Less would make checkpoints store more pages
# again, and more would slow restores.
_MOST_STORED = 1.3
Block = tuple["array[int]", "array[int]"]  # the digest and the location of each page, both 0 for a missing page


class PageTable(Record, frozen=True, array_like=True):
    """The stored form of one table."""

    head: Node | Pages | LazyData  # The file, or a piece that names the process and the kind of its memory.
    blocks: dict[int, tuple[bytes, bytes]]  # by offset, in units of `CHUNK_BYTES`
    starts: frozenset[int] = frozenset()  # A piece of CRIU's pages may not run on into the next mapping.


@dataclass
class _Table:
    head: Node | Pages | LazyData
    blocks: dict[int, Block] = field(default_factory=dict)
    starts: set[int] = field(default_factory=set)


def _load(stored: tuple[bytes, bytes]) -> Block:
    return array("Q", stored[0]), array("Q", stored[1])


def pages_in_use(tables: Iterable[PageTable]) -> Counter[int]:
    """Return how many pages of each pack the tables refer to, by the pack's serial number."""
    counts = Counter[int]()
    for table in tables:
        for _, stored in table.blocks.values():
            locations = array("Q", stored)
            if (serial := min(locations) // PACK_PAGES) == max(locations) // PACK_PAGES:
                counts[serial] += _BLOCK_PAGES
            else:
                counts.update([location // PACK_PAGES for location in locations])
    del counts[0]
    return counts


def worth_sharing(packs: dict[int, Pack], in_use: Counter[int]) -> set[int]:
    """Return the packs that the next checkpoint may share. It stores anew what it needs of the emptiest ones."""
    shared, stored_pages = set(packs), sum(pack.pages for pack in packs.values())
    for serial in sorted(packs, key=lambda serial: in_use[serial] / packs[serial].pages):
        if stored_pages <= _MOST_STORED * in_use.total():
            break
        shared.remove(serial)
        stored_pages -= packs[serial].pages - in_use[serial]
    return shared


class TableBuilder:
    """Takes the whole pages out of the chunks of a page stream."""

    def __init__(self, packs: PackWriter, earlier: dict[bytes, PageTable], shared: set[int]) -> None:
        """Of the `earlier` tables, only pages in the `shared` packs count."""
        self._packs, self._earlier, self._shared = packs, earlier, shared
        self._tables: dict[bytes, _Table] = {}
        self._file: bytes | None = None  # the key of the table that the next Data pieces belong to

    def tables(self) -> dict[bytes, PageTable]:
        def stored(table: _Table) -> PageTable:
            blocks = {at: (bytes(block[0]), bytes(block[1])) for at, block in table.blocks.items() if any(block[1])}
            return PageTable(table.head, blocks, frozenset(table.starts))

        return {key: one for key, table in self._tables.items() if (one := stored(table)).blocks}

    def take(self, chunk: Chunk, file_key: bytes | None = None) -> Chunk:
        """Return the rest of a chunk. `file_key` names the table of a file whose own name differs each time."""
        (pieces, payload), rest, parts = chunk, list[Piece](), list[memoryview]()
        for piece in pieces:
            length = piece.length if isinstance(piece, Data | Pages | LazyData) else 0
            data, payload = payload[:length], payload[length:]
            if isinstance(piece, Pages | LazyData):
                key = b"%s %d" % (b"pages" if isinstance(piece, Pages) else b"lazy", piece.pid)
                self._tables.setdefault(key, _Table(piece)).starts.update([piece.address] * isinstance(piece, Pages))
                self._put(key, piece.address, data)
            elif isinstance(piece, Cleared):
                self._clear(b"lazy %d" % piece.pid, piece.address, piece.address + piece.length)
            elif isinstance(piece, Data) and self._file:
                self._clear(self._file, piece.offset, piece.offset + piece.hole_bytes)
                start = min(-piece.offset % PAGE_BYTES, length)
                end = length - (length - start) % PAGE_BYTES
                self._put(self._file, piece.offset + start, data[start:end])
                for low, high in (one for one in ((0, start), (end, length)) if one[0] < one[1]):
                    rest.append(Data(piece.offset + low, high - low))
                    parts.append(data[low:high])
            elif not isinstance(piece, Digest):  # A restore would meet an audit's digests before their pages.
                if isinstance(piece, Node):
                    self._begin_file(piece, file_key)
                rest.append(piece)
                parts.append(data)
        return tuple(rest), memoryview(b"".join(parts))

    def _begin_file(self, node: Node, key: bytes | None) -> None:
        # The destination reads a pagemap as soon as the first pages of its process arrive.
        if node.area == keeper.IMAGES and node.place[0].startswith(b"pagemap-"):
            self._file = None
            return
        self._file = key or b"/".join((b"file", node.area.encode(), *node.place))
        if node.keep and self._file in self._tables:
            self._tables[self._file].head = node
        else:
            self._tables[self._file] = _Table(node)

    def _put(self, key: bytes, offset: int, data: memoryview) -> None:
        blocks, earlier = self._tables[key].blocks, self._earlier.get(key)
        for start, end in split_aligned([(offset, offset + len(data))], CHUNK_BYTES):
            part, (number, first) = data[start - offset : end - offset], divmod(start // PAGE_BYTES, _BLOCK_PAGES)
            new = array("Q", [xxh3_64_intdigest(part[at : at + PAGE_BYTES]) for at in range(0, len(part), PAGE_BYTES)])
            digests, locations = blocks.get(number) or blocks.setdefault(number, _load((_EMPTY, _EMPTY)))
            old_digests, old_locations = _load((earlier and earlier.blocks.get(number)) or (_EMPTY, _EMPTY))
            changed = list[list[int]]()  # runs of pages, as indexes in `part`
            for index, digest in enumerate(new):
                if digests[page := first + index] == digest:
                    continue
                if old_digests[page] == digest and old_locations[page] // PACK_PAGES in self._shared:
                    locations[page] = old_locations[page]
                elif changed and changed[-1][1] == index:
                    changed[-1][1] += 1
                else:
                    changed.append([index, index + 1])
            digests[first : first + len(new)] = new
            for low, high in changed:
                stored = self._packs.append(part[low * PAGE_BYTES : high * PAGE_BYTES])
                locations[first + low : first + high] = array("Q", stored)

    def _clear(self, key: bytes, start: int, end: int) -> None:
        blocks = self._tables[key].blocks if key in self._tables and start < end else {}
        numbers = range(start // CHUNK_BYTES, -(-end // CHUNK_BYTES))
        for number in [one for one in (numbers if len(numbers) < len(blocks) else blocks) if one in numbers]:
            low, high = (min(max(at // PAGE_BYTES - number * _BLOCK_PAGES, 0), _BLOCK_PAGES) for at in (start, end))
            for column in blocks.get(number, ()):
                column[low:high] = array("Q", _EMPTY[: 8 * (high - low)])


def chunks_of(table: PageTable, packs: PackReader) -> Chunks:
    """Yield a table's pages in the order of their offsets. A file must have been created by then."""
    head = table.head
    for number in sorted(table.blocks):
        pieces: list[Piece] = [replace(head, keep=True)] if isinstance(head, Node) else []
        parts, ranges = list[memoryview](), list[list[int]]()
        for page, location, count in _runs(_load(table.blocks[number])[1]):
            offset = number * CHUNK_BYTES + page * PAGE_BYTES
            if ranges and ranges[-1][1] == offset:
                ranges[-1][1] += count * PAGE_BYTES
            else:
                ranges.append([offset, offset + count * PAGE_BYTES])
            parts += packs.pages(location, count)
        for start, end in ranges:
            edges = (
                [at for at in range(start + PAGE_BYTES, end, PAGE_BYTES) if at in table.starts] if table.starts else []
            )
            for low, high in zip((start, *edges), (*edges, end), strict=True):
                pieces.append(
                    Data(low, high - low) if isinstance(head, Node) else type(head)(head.pid, low, high - low)
                )
        yield tuple(pieces), memoryview(b"".join(parts))


def _runs(locations: "array[int]") -> Iterator[tuple[int, int, int]]:
    """Yield the first page, its location and the length of each run of pages that are stored one after another."""
    first, expected = 0, -1
    for page, location in enumerate((*locations, 0)):
        if location != expected:
            if expected > 0:
                yield first, locations[first], page - first
            first = page
        expected = location + 1 if location else -1
