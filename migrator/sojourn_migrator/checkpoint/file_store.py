"""The checkpoint files on this host: those of its own tasks, and the replicas that it keeps for other hosts."""

import asyncio
import logging
import re
import secrets
import shutil
import socket
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from sojourn.background import best_effort, spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import reports
from sojourn.model.tasks import Checkpoint
from sojourn.rpc.versions import PAGE_STREAM
from sojourn.rpc.zmq_transport import Transport
from sojourn.text import format_size
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.messages import checkpoints, migration
from sojourn_migrator.preflight.host_checks import SPARE_DISK_BYTES
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Data, Piece
from sojourn_migrator.supplements import features

log = logging.getLogger(__name__)
_ANSWER_SECONDS = 2.0
_HOSTS_TRIED = 8


class CheckpointStore:
    """Names, replicates and deletes the checkpoint files in this host's folder."""

    def __init__(self, folder: Path, host: str, transport: Transport) -> None:
        self._folder, self._host, self._transport = folder, host, transport
        self._expected: dict[str, tuple[tcp_connection.StreamReceiver, _Replica]] = {}
        folder.mkdir(0o700, exist_ok=True)
        for draft in folder.glob(".*"):
            draft.unlink()

    def path(self, task: str, checkpoint: Checkpoint) -> Path:
        return self._folder / f"{task}-{checkpoint.number}-{checkpoint.digest}"

    def draft_path(self) -> Path:
        return self._folder / f".{secrets.token_hex(8)}"

    async def replicate(self, task: str, checkpoint: Checkpoint, needs: features.FeatureSet) -> str | None:
        """Copy a checkpoint to the next host in the list that accepts it, and return that host.

        A host that has the features to restore the checkpoint is preferred.
        """
        hosts = self._transport.members.hosts()
        if self._host not in hosts:  # This host has just been forgotten.
            return None
        at = hosts.index(self._host)
        async for host in self._capable_first((hosts[at + 1 :] + hosts[:at])[:_HOSTS_TRIED], needs):
            transfer, key = secrets.token_hex(6), secrets.token_bytes(tcp_connection.KEY_BYTES)
            # The stream carries only plain bytes, so its oldest version will do.
            request = checkpoints.StoreReplica(transfer, task, checkpoint, key, PAGE_STREAM.oldest)
            try:
                await self._transport.ask_migrator(host, request, _ANSWER_SECONDS)
                sender = await tcp_connection.connect(self._transport, host, transfer, key)
                try:
                    await asyncio.to_thread(sender.send, _chunks_of(self.path(task, checkpoint)), last=True)
                finally:
                    sender.close()
                return host
            except (SojournError, OSError) as error:
                log.warning("%s took no copy of the checkpoint of %s: %s.", host, task, explain(error))
        return None

    async def _capable_first(self, hosts: list[str], needs: features.FeatureSet) -> AsyncIterator[str]:
        """Yield the hosts. Those that lack a needed feature come last, and any that fails the query is left out."""
        older = []
        for host in hosts:
            try:
                if needs and not needs <= await self._features_of(host):
                    older.append(host)
                    continue
            except SojournError as error:
                log.warning("%s takes no copy of a checkpoint: %s.", host, explain(error))
                continue
            yield host
        for host in older:
            yield host

    async def _features_of(self, host: str) -> features.FeatureSet:
        call = self._transport.ask_migrator(host, migration.GetCapabilities(), _ANSWER_SECONDS)
        return (await features.query(call, migration.Capabilities())).features

    def discard_everywhere(self, task: str, checkpoint: Checkpoint) -> None:
        """Ask each host that has the file to delete it. A host that misses the request deletes it in `prune`."""
        for host in checkpoint.hosts:
            call = self._transport.ask_migrator(host, checkpoints.DiscardReplica(task, checkpoint), _ANSWER_SECONDS)
            spawn(best_effort(call, SojournError))

    async def discard_replica(self, _: object, request: checkpoints.DiscardReplica) -> None:
        await asyncio.to_thread(self.path(request.task, request.checkpoint).unlink, missing_ok=True)

    async def store_replica(self, _: object, request: checkpoints.StoreReplica) -> None:
        """Agree to store a replica, and expect its page stream for a while."""
        if rejection := PAGE_STREAM.rejection(request.stream_version):
            raise SojournError(rejection, ErrorKind.REFUSED)
        if (free := shutil.disk_usage(self._folder).free) < request.checkpoint.size_bytes + SPARE_DISK_BYTES:
            raise SojournError(f"It has only {format_size(free)} free.", ErrorKind.REFUSED)
        copy = _Replica(self.draft_path(), self.path(request.task, request.checkpoint), request.checkpoint)
        self._expected[request.transfer] = tcp_connection.StreamReceiver(request.stream_key, copy), copy
        asyncio.get_running_loop().call_later(5 * tcp_connection.GREETING_SECONDS, self._give_up, request.transfer)

    def admit_stream(self, transfer: str, connection: socket.socket, proof: bytes) -> bool:
        if transfer not in self._expected or not self._expected[transfer][0].accept(connection, proof):
            return False
        spawn(asyncio.to_thread(self._expected.pop(transfer)[0].run))
        return True

    async def prune(self) -> None:
        """Delete the files that the balancer says no restore can need any more."""
        files = {}
        for path in self._folder.iterdir():
            if named := re.fullmatch(r"([a-z][a-z0-9]{1,15}\.[0-9]{1,6})-[0-9]+-([0-9a-f]{32})", path.name):
                with suppress(FileNotFoundError):
                    files[path] = named[1], named[2], time.time() - path.stat().st_mtime
        with suppress(SojournError):
            request = reports.FindObsoleteCheckpoints(tuple(files.values()))
            answers = await self._transport.ask_balancer(request, 5.0) if files else ()
            for path, obsolete in zip(files, answers, strict=True):
                if obsolete:
                    await asyncio.to_thread(path.unlink, missing_ok=True)

    def _give_up(self, transfer: str) -> None:
        if expected := self._expected.pop(transfer, None):
            expected[1].close()


class _Replica(archive.Draft):
    """Receives another host's checkpoint. The digest is not sent: the replica computes it, and so verifies itself."""

    def __init__(self, draft: Path, path: Path, checkpoint: Checkpoint) -> None:
        super().__init__(draft)
        self._final, self._checkpoint = path, checkpoint

    def take(self, pieces: tuple[Piece, ...], payload: memoryview) -> None:
        if self.size_bytes + len(payload) > self._checkpoint.size_bytes:
            raise SojournError("The copy is longer than was announced.")
        self.write(payload)

    def finish(self) -> None:
        if self.append_digest() != self._checkpoint.digest:
            raise SojournError("The copy's checksum is wrong.")
        self.commit(self._final)


def _chunks_of(path: Path) -> Chunks:
    with open(path, "rb") as file:
        end = path.stat().st_size - archive.DIGEST_BYTES
        while data := file.read(max(0, min(CHUNK_BYTES, end - file.tell()))):
            yield (Data(file.tell() - len(data), len(data)),), memoryview(data)
