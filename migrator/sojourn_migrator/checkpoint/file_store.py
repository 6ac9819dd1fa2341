"""The checkpoints on this host: those of its own tasks, and the replicas that it keeps for other hosts."""

import asyncio
import logging
import re
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sojourn.background import best_effort, spawn
from sojourn.errors import SojournError
from sojourn.messages import reports
from sojourn.model.tasks import Checkpoint
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.checkpoint.packs import PackChecker
from sojourn_migrator.messages import checkpoints
from sojourn_migrator.refusal import Refusal

log = logging.getLogger(__name__)
_ANSWER_SECONDS = 2.0
_NAME = re.compile(r"([a-z][a-z0-9]{1,15}\.[0-9]{1,6})-[0-9]+-([0-9a-f]{32})")
_ORPHAN_SECONDS = 600.0  # A folder of packs gets its name a moment before its checkpoint's file.
_LOOK_SECONDS, _VERIFY_SECONDS = 20.0, 3600.0


class CheckpointStore:
    """Names, verifies and deletes the checkpoints in this host's folder."""

    def __init__(self, folder: Path, host: str, transport: Transport) -> None:
        self._folder, self.host, self._transport, self.checker = folder, host, transport, PackChecker()
        self._packs = archive.packs_of(folder / "any").parent
        self._verified: dict[Path, tuple[float, object]] = {}  # when each checkpoint was verified, and its files then
        folder.mkdir(0o700, exist_ok=True)
        for draft in folder.glob(".*"):
            draft.unlink()
        for draft in self._packs.glob(".*"):
            shutil.rmtree(draft)

    def path(self, task: str, checkpoint: Checkpoint) -> Path:
        return self._folder / f"{task}-{checkpoint.number}-{checkpoint.digest}"

    def draft_path(self) -> Path:
        self._packs.mkdir(0o700, exist_ok=True)
        return self._folder / f".{secrets.token_hex(8)}"

    def pack_folders(self, task: str) -> list[Path]:
        return list(self._packs.glob(f"{task}-*"))

    def discard_everywhere(self, task: str, checkpoint: Checkpoint) -> None:
        """Ask each host that has a copy to delete it. A host that misses the request deletes it in `prune`."""
        for host in checkpoint.hosts:
            call = self._transport.ask_migrator(host, checkpoints.DiscardReplica(task, checkpoint), _ANSWER_SECONDS)
            spawn(best_effort(call, SojournError))

    async def discard_replica(self, _: object, request: checkpoints.DiscardReplica) -> None:
        await asyncio.to_thread(_delete, self.path(request.task, request.checkpoint))

    async def report_damage(self, task: str, digest: str, message: str) -> None:
        """Tell the balancer, which has the copy replaced from another host."""
        log.warning("%s", message)
        report = reports.ReportDamage(task, digest, message[:1000])
        await best_effort(self._transport.ask_balancer(report, _ANSWER_SECONDS), SojournError)

    async def prune(self) -> None:
        """Delete the checkpoints that the balancer says no restore can need any more.

        The balancer also learns from the list which copies have vanished, so even an empty list is sent.
        """
        files = {}
        for path, task, digest in self._listed():
            with suppress(FileNotFoundError):
                files[path] = task, digest, time.time() - path.stat().st_mtime
        with suppress(SojournError):
            request = reports.FindObsoleteCheckpoints(tuple(files.values()))
            answers = await self._transport.ask_balancer(request, 5.0)
            for path, obsolete in zip(files, answers, strict=True):
                if obsolete:
                    await asyncio.to_thread(_delete, path)
        for folder in self._packs.glob("[!.]*"):
            with suppress(FileNotFoundError):
                if self._folder / folder.name not in files and folder.stat().st_ctime < time.time() - _ORPHAN_SECONDS:
                    await asyncio.to_thread(shutil.rmtree, folder)

    async def run_verifier(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self._verify()

    async def _verify(self) -> None:
        """Look for damage in each checkpoint that has not been read for an hour, or whose files have been touched."""
        self.checker.forget_old()
        listed, verified = self._listed(), self._verified
        self._verified = {path: verified[path] for path, *_ in listed if path in verified}
        for path, task, digest in listed:
            if (problem := await asyncio.to_thread(self._damage, path, digest)) and path.exists():
                await self.report_damage(task, digest, problem)

    def _damage(self, path: Path, digest: str) -> str | None:
        try:
            files = {(one.name, one.stat().st_mtime_ns) for one in (path, *archive.packs_of(path).glob("*"))}
            at, earlier = self._verified.get(path, (0.0, None))
            if earlier != hash(frozenset(files)) or time.monotonic() - at > _VERIFY_SECONDS:
                (reader := archive.Reader(path, digest, self.host)).close()
                reader.verify_packs(self.checker.damage)
                self._verified[path] = time.monotonic(), hash(frozenset(files))
        except Refusal as refusal:
            return refusal.reasons[0].message
        except FileNotFoundError:  # It is being deleted.
            pass
        return None

    def _listed(self) -> list[tuple[Path, str, str]]:
        return [(path, named[1], named[2]) for path in self._folder.iterdir() if (named := _NAME.fullmatch(path.name))]


def _delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(archive.packs_of(path), ignore_errors=True)
