"""A checkpoint's file: compressed chunks of the page stream, and then a manifest. This module blocks.

"SJCK", format | chunk… | manifest | the manifest's offset | xxh3-128 of all that came before

From format 4 on, whole pages are not among the chunks. The manifest has page tables instead, and the digests of the
packs that those refer to. Format 2 added supplements, and format 3 the image of the task's own folders.
"""

import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
import zstandard
from msgspec import field

from sojourn.errors import SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn.model.tasks import TaskSpec
from sojourn.rpc import envelope
from sojourn.text import MIB
from sojourn_migrator.checkpoint import packs, page_tables
from sojourn_migrator.checkpoint.page_tables import PageTable
from sojourn_migrator.dump.patch_file_images import Images
from sojourn_migrator.messages.checkpoints import Pack
from sojourn_migrator.messages.keeper import RuntimeState
from sojourn_migrator.messages.migration import ExpectedProcessState, HostProperties, RequiredFile
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage.journal import sync_folder
from sojourn_migrator.stream.pieces import ChunkHeader, Chunks

FORMAT_VERSION = 4
_MAGIC, _STORED = b"SJCK", b"stored "
_HEAD, _CHUNK, _OFFSET = struct.Struct("!4sH"), struct.Struct("!II"), struct.Struct("!Q")
DIGEST_BYTES = 16
_Offset = Annotated[int, msgspec.Meta(ge=0, lt=1 << 43)]  # Every file system can seek this far.
Span = tuple[_Offset, _Offset]  # The start and the end of some chunks in the file.
# A damaged file can make the unpacking or the decompression of a chunk raise any of these.
_PARSE_ERRORS = (struct.error, zstandard.ZstdError, MemoryError, OverflowError)


class StoredFile(Record, frozen=True):
    """A host's file that the task reads. The checkpoint includes it in case it is different at the restore."""

    span: Span
    path: str  # The path of the copy in the pod.
    mode: int


class Manifest(Record, frozen=True):
    """Describes a checkpoint's task and contents. It has what the pre-flight check of a restore needs."""

    spec: TaskSpec
    host: str
    taken_at: float
    moves: int
    source_host: HostProperties = field(name="traits")
    memory_bytes: int
    disk_bytes: int
    runtime: RuntimeState = field(name="baggage")
    files: tuple[RequiredFile, ...] = field(name="needs")
    expected: ExpectedProcessState = field(name="outline")
    kernel_features: frozenset[str]
    images: Images  # The images that each restore patches anew.
    spans: tuple[Span, ...]  # The chunks that every restore needs, in order.
    stored: dict[bytes, StoredFile]  # The key is the file's path on the host.
    lazy_pages: bool = field(default=False, name="hides")
    own_image: OwnImage | None = None
    tables: dict[bytes, PageTable] = field(default_factory=dict)
    packs: dict[int, Pack] = field(default_factory=dict)  # by serial number


def packs_of(path: Path) -> Path:
    """Return the folder that has the packs of the checkpoint with this file."""
    return path.parent / "packs" / path.name


def stored_key(path: bytes) -> bytes:
    """Return the key of a `StoredFile`'s page table."""
    return _STORED + path


def is_stored_key(key: bytes) -> bool:
    return key.startswith(_STORED)


class Draft:
    """A file that is being written, and that gets its final name only once it is complete and on disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._hash, self.size_bytes = path, xxhash.xxh3_128(), 0
        self._file = open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self.size_bytes += len(data)

    def append_digest(self) -> str:
        digest = self._hash.digest()
        self.write(digest)
        return digest.hex()

    def commit(self, path: Path) -> None:
        os.fsync(self._file.fileno())
        self._path.rename(path)
        sync_folder(path.parent)

    def close(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)


class ChunkWriter:
    """Writes the content of a checkpoint's file."""

    def __init__(self, file: Draft) -> None:
        self._file, self._compressor = file, zstandard.ZstdCompressor(level=1)

    def add(self, chunks: Chunks) -> Span:
        if not (file := self._file).size_bytes:
            file.write(_HEAD.pack(_MAGIC, FORMAT_VERSION))
        start = file.size_bytes
        for pieces, payload in chunks:
            header = self._compressor.compress(envelope.encode(ChunkHeader(pieces)))
            body = self._compressor.compress(payload)
            file.write(_CHUNK.pack(len(header), len(body)) + header + body)
        return start, file.size_bytes

    def finish(self, manifest: Manifest) -> str:
        """Write the manifest and the digest, and return the digest."""
        self._file.write(
            self._compressor.compress(msgspec.msgpack.encode(manifest)) + _OFFSET.pack(self._file.size_bytes)
        )
        return self._file.append_digest()


class Reader:
    """Verifies a checkpoint's file, and reads its manifest and its chunks."""

    def __init__(self, path: Path, digest: str, host: str) -> None:
        """Read the whole file, and raise a refusal that names it unless it is intact and has the recorded digest."""
        self._name, self._decompressor = f"The checkpoint {path} on {host}", zstandard.ZstdDecompressor()
        self._packs = packs_of(path)
        try:
            self._file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise self._refusal(ReasonCode.CHECKPOINT_MISSING, f"cannot be opened: {error.strerror}") from None
        try:
            self.manifest = self._verify(digest)
        except (*_PARSE_ERRORS, OSError, msgspec.DecodeError, ValueError, RecursionError) as error:
            self.close()
            raise self.damaged(explain(error)) from None
        except Refusal:
            self.close()
            raise

    def verify_packs(self, damage: Callable[[Path], str | None] = packs.damage) -> None:
        for pack in self.manifest.packs.values():
            if problem := damage(self._packs / pack.digest):
                raise self.damaged(problem)

    def damaged(self, problem: str) -> Refusal:
        return self._refusal(ReasonCode.CHECKPOINT_DAMAGED, f"is damaged: {problem}")

    def stream(self, stored_paths: Iterable[bytes]) -> Chunks:
        """Yield the task's page stream, with those of the stored files that are wanted."""
        manifest, reader = self.manifest, packs.PackReader(self._packs, self.manifest.packs)
        wanted = {stored_key(path): manifest.stored[path].span for path in stored_paths}
        for span in (*manifest.spans, *wanted.values()):
            yield from self.chunks(span)
        for key, table in manifest.tables.items():
            if key in wanted or not is_stored_key(key):
                yield from page_tables.chunks_of(table, reader)

    def chunks(self, span: Span) -> Chunks:
        self._file.seek(span[0])
        while self._file.tell() < span[1]:
            try:
                sizes = _CHUNK.unpack(self._file.read(_CHUNK.size))
                header, body = (self._decompressor.decompress(self._file.read(size)) for size in sizes)
            except _PARSE_ERRORS as error:
                raise SojournError(f"{self._name} changed while it was being read: {explain(error)}.") from None
            yield envelope.decode(header, ChunkHeader).pieces, memoryview(body)

    def close(self) -> None:
        self._file.close()

    def _verify(self, digest: str) -> Manifest:
        file, end = self._file, os.fstat(self._file.fileno()).st_size - DIGEST_BYTES
        magic, version = _HEAD.unpack(file.read(_HEAD.size))
        if magic != _MAGIC:
            raise self._refusal(ReasonCode.CHECKPOINT_FOREIGN, "is no checkpoint of Sojourn's")
        if version > FORMAT_VERSION:
            problem = f"is of format {version}, and this Sojourn reads {FORMAT_VERSION}"
            raise self._refusal(ReasonCode.CHECKPOINT_FOREIGN, problem)
        file.seek(0)
        checksum = xxhash.xxh3_128()
        while block := file.read(max(0, min(MIB, end - file.tell()))):
            checksum.update(block)
        if checksum.digest() != file.read():
            raise self.damaged("its checksum is wrong")
        file.seek(end - _OFFSET.size)
        (start,) = _OFFSET.unpack(file.read(_OFFSET.size))
        file.seek(start)
        data = self._decompressor.decompress(file.read(end - _OFFSET.size - start))
        manifest = msgspec.msgpack.decode(data, type=Manifest)
        if checksum.hexdigest() != digest:
            problem = f"is not the one on record, but another, of {manifest.spec.task}"
            raise self._refusal(ReasonCode.CHECKPOINT_FOREIGN, problem)
        return manifest

    def _refusal(self, code: ReasonCode, predicate: str) -> Refusal:
        return Refusal([Reason(code, f"{self._name} {predicate}.")])
