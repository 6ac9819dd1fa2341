"""Sends checkpoints to other hosts, and receives theirs. Only the packs that a host lacks are sent to it."""

import asyncio
import logging
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import orders
from sojourn.model.tasks import Checkpoint
from sojourn.rpc.polling import PolledOperations
from sojourn.rpc.versions import PAGE_STREAM
from sojourn.text import format_size
from sojourn_migrator.checkpoint import archive, packs
from sojourn_migrator.checkpoint.file_store import CheckpointStore
from sojourn_migrator.checkpoint.writer import PackedDraft
from sojourn_migrator.cluster.copy_streams import CopyStreams
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.messages import checkpoints
from sojourn_migrator.preflight.host_checks import SPARE_DISK_BYTES
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage import spool
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Data, Node, Piece
from sojourn_migrator.tasks.manager import TaskManager

log = logging.getLogger(__name__)
_PACK_AREA, _FILE_AREA = "pack", "checkpoint"
_CHECK_BYTES_PER_SECOND = 20e6  # The receiver may first have to verify the packs that it has, on a slow disk.


class Replicas:
    """Does both ends' parts in copying a checkpoint."""

    def __init__(self, store: CheckpointStore, streams: CopyStreams, tasks: TaskManager) -> None:
        self._store, self._streams, self._tasks = store, streams, tasks
        self._sending: dict[str, asyncio.Future[str]] = {}  # by digest
        self._operations = PolledOperations(f"The migrator on {store.host}")

    async def copy(self, _: object, order: orders.CopyCheckpoint) -> bool | None:
        async def work() -> bool:
            host = await self.send(order.task, order.checkpoint, order.destination)
            await self._note_second_copy(order.task, order.checkpoint.digest, host)
            if host != order.destination:
                raise SojournError(f"A copy was already on its way to {host}.")
            return True

        return await self._operations.poll(order.operation.token, order.operation.is_repeat, work)

    async def _note_second_copy(self, task_id: str, digest: str, host: str) -> None:
        """If the task is here and knows of only one copy of the checkpoint, tell it of the second."""
        if task := self._tasks.admitted.get(task_id):
            for one in task.state.checkpoints:
                if one.digest == digest and len(one.hosts) < 2 and host not in one.hosts:
                    await self._tasks.apply(task, lifecycle.CheckpointReplicated(one.with_hosts([host])))

    async def replicate(self, task: str, checkpoint: Checkpoint) -> str:
        """Copy a checkpoint to the best host that accepts it, and return that host. The error says why none did."""
        problems = []
        for host in await self._streams.best_hosts(task):
            try:
                return await self.send(task, checkpoint, host)
            except SojournError as error:
                log.warning("%s took no copy of the checkpoint of %s: %s.", host, task, explain(error))
                problems.append(f"{host} took none: {explain(error)}.")
        raise SojournError(" ".join(problems) or "No other host answers.")

    async def send(self, task: str, checkpoint: Checkpoint, host: str) -> str:
        """Return the host that got the copy. That may be another one, if a transfer was already under way."""

        async def transfer() -> str:
            try:
                await self._transfer(task, checkpoint, host)
            finally:
                del self._sending[checkpoint.digest]
            return host

        while under_way := self._sending.get(checkpoint.digest):
            with suppress(SojournError):
                return await asyncio.shield(under_way)
        self._sending[checkpoint.digest] = under_way = asyncio.ensure_future(transfer())
        return await asyncio.shield(under_way)

    async def _transfer(self, task: str, checkpoint: Checkpoint, host: str) -> None:
        path = self._store.path(task, checkpoint)
        try:
            (reader := await asyncio.to_thread(archive.Reader, path, checkpoint.digest, self._store.host)).close()
        except Refusal as refusal:
            raise SojournError(refusal.reasons[0].message) from None

        def chunks(missing: tuple[str, ...]) -> Chunks:
            for digest in missing:
                yield from _chunks_of(archive.packs_of(path) / digest, _PACK_AREA)
            yield from _chunks_of(path, _FILE_AREA, archive.DIGEST_BYTES)

        needed = tuple({pack.digest: pack.size_bytes for pack in reader.manifest.packs.values()}.items())
        await self._streams.send(
            host,
            lambda transfer, key: checkpoints.StoreCheckpoint(transfer, task, checkpoint, key, needed),
            chunks,
            checkpoint.size_bytes / _CHECK_BYTES_PER_SECOND,
        )

    async def store_checkpoint(self, _: object, request: checkpoints.StoreCheckpoint) -> tuple[str, ...]:
        replica = _Replica(self._store, request.task, request.checkpoint)
        try:
            missing = await asyncio.to_thread(replica.share_packs, request.packs)
        except BaseException:
            replica.close()
            raise
        self._streams.expect(request.transfer, request.stream_key, replica)
        return missing

    async def store_replica(self, origin: object, request: checkpoints.StoreReplica) -> None:
        if rejection := PAGE_STREAM.rejection(request.stream_version):
            raise SojournError(rejection, ErrorKind.REFUSED)
        arguments = request.transfer, request.task, request.checkpoint, request.stream_key
        await self.store_checkpoint(origin, checkpoints.StoreCheckpoint(*arguments, ()))


class _Replica(PackedDraft):
    """Receives another host's checkpoint. The digest is not sent: the replica computes it, and so verifies itself."""

    def __init__(self, store: CheckpointStore, task: str, checkpoint: Checkpoint) -> None:
        super().__init__(store.draft_path(), store.checker)
        self._store, self._task, self._checkpoint = store, task, checkpoint
        self._missing: set[str] = set()
        self._pack: Path | None = None  # This is None while the checkpoint's own file arrives.
        self._room_bytes = checkpoint.size_bytes

    def share_packs(self, needed: tuple[tuple[str, int], ...]) -> tuple[str, ...]:
        """Link to the packs that this host has, and return the names of the others."""
        folders = self._store.pack_folders(self._task)
        for digest, size_bytes in needed:
            found = (folder / digest for folder in folders if (folder / digest).exists())
            if any(self.share(path) is None for path in found):
                self._room_bytes -= size_bytes
            else:
                self._missing.add(digest)
        free = shutil.disk_usage(self.folder).free
        if min(free - SPARE_DISK_BYTES, spool.room_bytes(self.folder)) < self._room_bytes:
            raise SojournError(f"It has only {format_size(free)} free.", ErrorKind.REFUSED)
        return tuple(self._missing)

    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None:
        if isinstance(node := pieces[0], Node):
            name = os.fsdecode(node.place[0]) if node.place else ""
            if node.area == _PACK_AREA and name not in self._missing:
                raise SojournError("The copy has a pack that was not announced.")
            self._pack = self.folder / name if node.area == _PACK_AREA else None
        self._room_bytes -= len(payload)
        if self._room_bytes < 0:
            raise SojournError("The copy is longer than was announced.")
        if self._pack is None:
            self.file.write(payload)
        else:
            with open(self._pack, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(payload)

    def finish(self) -> None:
        is_damaged = any(packs.damage(self.folder / digest) for digest in self._missing)
        if is_damaged or self.file.append_digest() != self._checkpoint.digest:
            raise SojournError("The copy's checksum is wrong.")
        self.commit(self._store.path(self._task, self._checkpoint))


def _chunks_of(path: Path, area: str, left_out_bytes: int = 0) -> Chunks:
    with open(path, "rb") as file:
        yield (Node(area, (os.fsencode(path.name),), stat.S_IFREG),), memoryview(b"")
        end = path.stat().st_size - left_out_bytes
        while data := file.read(max(0, min(CHUNK_BYTES, end - file.tell()))):
            yield (Data(file.tell() - len(data), len(data)),), memoryview(data)
