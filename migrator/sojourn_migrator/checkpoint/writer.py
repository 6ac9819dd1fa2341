"""Writes one checkpoint's file and packs, sharing what it can with the task's last checkpoint. This module blocks."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sojourn_migrator.checkpoint import archive, page_tables
from sojourn_migrator.checkpoint.packs import FRAME_PAGES, PackChecker, PackWriter
from sojourn_migrator.messages.checkpoints import Pack
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage.journal import sync_folder
from sojourn_migrator.stream.pieces import Chunks


class PackedDraft:
    """A checkpoint's file and folder of packs, which get their final names only once both are complete and on disk."""

    def __init__(self, draft: Path, checker: PackChecker) -> None:
        self.file, self.folder, self._checker = archive.Draft(draft), archive.packs_of(draft), checker
        self.folder.mkdir(0o700)
        self._shared: set[str] = set()

    def share(self, pack: Path) -> str | None:
        """Link to another checkpoint's pack if it is intact. Otherwise return what is wrong with it."""
        with suppress(OSError):
            os.link(pack, self.folder / pack.name)
        if self._checker.damage(self.folder / pack.name) is None:
            self._shared.add(pack.name)
            return None
        (self.folder / pack.name).unlink(missing_ok=True)
        return self._checker.damage(pack) or "it was being deleted"

    def commit(self, path: Path) -> None:
        for pack in (one for one in self.folder.iterdir() if one.name not in self._shared):
            with open(pack, "rb") as file:
                os.fsync(file.fileno())
            self._checker.trust(pack)
        sync_folder(self.folder)
        shutil.rmtree(archive.packs_of(path), ignore_errors=True)  # This may replace a damaged copy.
        sync_folder(self.folder.rename(archive.packs_of(path)).parent)
        self.file.commit(path)

    def close(self) -> None:
        self.file.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Writer(PackedDraft):
    """`damage` describes what was found wrong with the earlier checkpoint, whose damaged parts are stored anew."""

    def __init__(self, draft: Path, checker: PackChecker) -> None:
        super().__init__(draft, checker)
        self._chunks = archive.ChunkWriter(self.file)
        self._earlier: dict[int, Pack] = {}
        self._packs = PackWriter(self.folder, 1)
        self._tables = page_tables.TableBuilder(self._packs, {}, set())
        self.damage: str | None = None
        self.size_bytes = self.new_bytes = 0

    def build_on(self, path: Path, digest: str, host: str) -> None:
        """Share the packs of an earlier checkpoint. Call this first."""
        try:
            (reader := archive.Reader(path, digest, host)).close()
        except Refusal as refusal:
            self.damage = refusal.reasons[0].message
            return
        packs, tables = reader.manifest.packs, reader.manifest.tables
        for serial in page_tables.worth_sharing(packs, page_tables.pages_in_use(tables.values())):
            if problem := self.share(archive.packs_of(path) / packs[serial].digest):
                self.damage = reader.damaged(problem).reasons[0].message
            else:
                self._earlier[serial] = packs[serial]
        self._packs = PackWriter(self.folder, 1 + max(packs, default=0))
        self._tables = page_tables.TableBuilder(self._packs, tables, set(self._earlier))

    def add(self, chunks: Chunks, file_key: bytes | None = None) -> archive.Span:
        # Pages that a later round replaces then fill whole packs, which can be dropped.
        self._packs.end_pack(least_pages=4 * FRAME_PAGES)
        rest = (self._tables.take(chunk, file_key) for chunk in chunks)
        return self._chunks.add(chunk for chunk in rest if chunk[0])

    def finish(self, manifest: archive.Manifest) -> str:
        """Complete the manifest with the tables and the packs, write it, and return the checkpoint's digest."""
        self._packs.end_pack()
        stored = {archive.stored_key(path) for path in manifest.stored}
        tables = self._tables.tables()
        tables = {key: table for key, table in tables.items() if key in stored or not archive.is_stored_key(key)}
        every = self._earlier | self._packs.packs
        packs = {serial: every[serial] for serial in page_tables.pages_in_use(tables.values())}
        sizes = {pack.digest: pack.size_bytes for pack in packs.values()}
        for unused in {pack.digest for pack in every.values()} - sizes.keys():
            (self.folder / unused).unlink()
        self._shared -= {pack.digest for pack in self._packs.packs.values()}
        digest = self._chunks.finish(replace(manifest, tables=tables, packs=packs))
        self.size_bytes = self.file.size_bytes + sum(sizes.values())
        self.new_bytes = self.size_bytes - sum(size for name, size in sizes.items() if name in self._shared)
        return digest
