"""A checkpoint's file: the chunks of the page stream, each compressed, and then a manifest. This module blocks.

"SJCK", format | chunk… | manifest | the manifest's offset | xxh3-128 of all that came before

Format 2 is format 1 with supplements among its images. A Sojourn that reads only format 1 would restore the task
without them, so a checkpoint has format 2 only if it holds one. Format 3 is format 2 with an image of the task's own
folders.
"""

import os
import struct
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
from sojourn_migrator.dump.patch_file_images import Images
from sojourn_migrator.messages.keeper import RuntimeState
from sojourn_migrator.messages.migration import ExpectedProcessState, HostProperties, RequiredFile
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage.journal import sync_folder
from sojourn_migrator.stream.pieces import ChunkHeader, Chunks

FORMAT_VERSION, _WITHOUT_IMAGE, _WITHOUT_SUPPLEMENTS = 3, 2, 1
_MAGIC = b"SJCK"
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


class Writer(Draft):
    """Writes a checkpoint's file."""

    def __init__(self, path: Path, *, has_own_image: bool = False) -> None:
        super().__init__(path)
        self._head = _HEAD.pack(_MAGIC, FORMAT_VERSION if has_own_image else _WITHOUT_IMAGE)
        self._compressor = zstandard.ZstdCompressor(level=1)
        # The format is known only after the dump, when most of the file is written. So both digests are computed.
        self._hash_with_supplements = xxhash.xxh3_128(self._head)

    def write(self, data: bytes | memoryview) -> None:
        self._hash_with_supplements.update(data)
        super().write(data)

    def add(self, chunks: Chunks) -> Span:
        if not self.size_bytes:
            super().write(_HEAD.pack(_MAGIC, _WITHOUT_SUPPLEMENTS))
        start = self.size_bytes
        for pieces, payload in chunks:
            header = self._compressor.compress(envelope.encode(ChunkHeader(pieces)))
            body = self._compressor.compress(payload)
            self.write(_CHUNK.pack(len(header), len(body)) + header + body)
        return start, self.size_bytes

    def finish(self, manifest: Manifest) -> str:
        """Write the manifest and the digest, and return the digest."""
        self.write(self._compressor.compress(msgspec.msgpack.encode(manifest)) + _OFFSET.pack(self.size_bytes))
        if manifest.runtime.supplements or manifest.own_image:
            os.pwrite(self._file.fileno(), self._head, 0)
            self._hash = self._hash_with_supplements.copy()
        return self.append_digest()


class Reader:
    """Verifies a checkpoint's file, and reads its manifest and its chunks."""

    def __init__(self, path: Path, digest: str, host: str) -> None:
        """Read the whole file, and raise a refusal that names it unless it is intact and has the recorded digest."""
        self._name, self._decompressor = f"The checkpoint {path} on {host}", zstandard.ZstdDecompressor()
        try:
            self._file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise self._refusal(ReasonCode.CHECKPOINT_MISSING, f"cannot be opened: {error.strerror}") from None
        try:
            self.manifest = self._verify(digest)
        except (*_PARSE_ERRORS, OSError, msgspec.DecodeError, ValueError, RecursionError) as error:
            self.close()
            raise self._refusal(ReasonCode.CHECKPOINT_DAMAGED, f"is damaged: {explain(error)}") from None
        except Refusal:
            self.close()
            raise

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
            raise self._refusal(ReasonCode.CHECKPOINT_DAMAGED, "is damaged: its checksum is wrong")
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
