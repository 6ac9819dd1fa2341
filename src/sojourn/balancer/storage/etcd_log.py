"""Replicates the balancer's store to etcd, as a log of changes that regularly starts again with a full copy.

A log is used because one write can be far larger than an etcd transaction allows, and must still be atomic. Each entry
is encrypted and cut into parts, and counts only once its last part is there. The balancer works on a copy in memory,
and awaits `flush` before it tells anybody of a change, so a slow etcd delays only its answers and orders.
"""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sojourn.background import wait_event
from sojourn.balancer.storage.election import Election
from sojourn.balancer.storage.etcd_client import EtcdClient
from sojourn.balancer.storage.secret_files import read_secret
from sojourn.balancer.storage.sqlite_store import Change, Store
from sojourn.config import schema
from sojourn.errors import ErrorKind, SojournError, format_too_new
from sojourn.model.hosts import PendingWait

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
SETTLE_SECONDS = 8.0
_PART_BYTES = 512 << 10
_REQUEST_SECONDS, _RETRY_SECONDS = 2.0, 0.1
_NO_SPACE = "database space exceeded"  # etcd's own error text
_MOST_ENTRIES = 256
_NONCE_BYTES = 12
_FIRST, _BEYOND = "log/", "log0"
_LAST_PART = re.compile(r"log/([0-9]{16})/([0-9]{6})\.(whole|changes)")


def _entry_prefix(number: int) -> str:
    return f"log/{number:016}/"


class _ObservedStore(Store):
    """A store in memory that passes each write on to the etcd log, and has room for as long as etcd has."""

    def __init__(self, replica: "EtcdLog") -> None:
        super().__init__(None)
        self._replica = replica

    def write(self, *changes: Change) -> list[Change]:
        if written := super().write(*changes):
            self._replica.enqueue(written)
        return written

    def space_waits(self, waiter: str) -> tuple[PendingWait, ...]:
        if (since := self._replica.full_since) is None:
            return ()
        return (PendingWait(waiter, "the full database of etcd", "room", round(time.monotonic() - since, 1)),)


class EtcdLog:
    """Loads the store from etcd, and appends each later change of `store` to the log in etcd."""

    def __init__(self, settings: schema.EtcdSection, election: Election) -> None:
        self._etcd, self._election = EtcdClient(settings, _REQUEST_SECONDS), election
        self._secret_file = Path(settings.secret_file)
        self._cipher = AESGCM(read_secret(self._secret_file))
        self.store: Store = _ObservedStore(self)
        self.full_since: float | None = None
        self._number = self._entries = 0  # the last entry's number, and how many entries follow the full copy
        self._pending: list[Change] = []
        self._changed = asyncio.Event()
        # `_writing` is set once the batch being written is in etcd, and `_next` once the pending changes are.
        self._writing, self._next = asyncio.Event(), asyncio.Event()
        self._writing.set()

    async def load(self, sqlite_path: Path) -> None:
        """Replay the log into `store`. If etcd has no log, import the SQLite store and then delete that file."""
        parts = await self._etcd.read(_FIRST, _BEYOND)
        self._number = max((int(name[4:20]) for name in parts if name[4:20].isdigit()), default=0)
        ends = [end for name in sorted(parts) if (end := _LAST_PART.fullmatch(name))]
        whole = max((at for at, end in enumerate(ends) if end[3] == "whole"), default=0)
        for end in ends[whole:]:
            body = [parts.get(f"{_entry_prefix(int(end[1]))}{part:06}", b"") for part in range(int(end[2]))]
            self.store.write(*self._decrypt(b"".join([*body, parts[end[0]]]), int(end[1])))
        if imports := (not ends and sqlite_path.exists()):
            self.store.write(*(old := Store(sqlite_path)).contents())
            old.close()
        # The full copy below includes the changes that loading has queued.
        self._pending.clear()
        self._changed.clear()
        await self._append(self.store.contents(), whole=True)
        if imports:
            sqlite_path.unlink()
            log.info("What %s held is now in etcd.", sqlite_path)

    async def flush(self) -> None:
        """Wait until all changes so far are in etcd. Raise if that takes too long, or another balancer leads."""
        awaited, deadline = self._next if self._pending else self._writing, time.monotonic() + SETTLE_SECONDS
        while not awaited.is_set() and self.full_since is None and time.monotonic() < deadline:
            await wait_event(awaited, _RETRY_SECONDS)
        if not awaited.is_set() or not self._election.leads:
            cause = ", whose database is full. Make room there, and disarm its alarm" if self.full_since else ""
            raise SojournError(f"The balancer cannot write to etcd{cause}.", ErrorKind.UNREACHABLE)

    async def run(self) -> None:
        """Write the queued changes to etcd. This ends only by raising, once this balancer no longer leads."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            changes, self._pending, self._writing, self._next = self._pending, [], self._next, asyncio.Event()
            whole = self._entries >= _MOST_ENTRIES
            await self._append(self.store.contents() if whole else changes, whole=whole)
            self._writing.set()

    def enqueue(self, changes: list[Change]) -> None:
        self._pending += changes
        self._changed.set()

    async def _append(self, changes: list[Change], *, whole: bool) -> None:
        self._number, self._entries = self._number + 1, 0 if whole else self._entries + 1
        name, lease = _entry_prefix(self._number), self._election.lease
        encrypted = await asyncio.to_thread(self._encrypt, changes, self._number)
        for part, start in zip(itertools.count(), range(0, len(encrypted), _PART_BYTES)):
            suffix = "" if start + _PART_BYTES < len(encrypted) else ".whole" if whole else ".changes"
            key, value = f"{name}{part:06}{suffix}", encrypted[start : start + _PART_BYTES]
            await self._retry(partial(self._etcd.put, lease, key, value))
        if whole:
            await self._retry(partial(self._etcd.delete, lease, _FIRST, name))

    async def _retry(self, write: Callable[[], Awaitable[bool]]) -> None:
        """Retry the write until it succeeds, or until this balancer no longer leads."""
        last_error = ""
        while self._election.leads:
            try:
                if await write():
                    self.full_since = None
                    return
                break
            except SojournError as error:
                if last_error != (last_error := str(error)):
                    log.warning("Waiting to write to the store. %s", error)
                if _NO_SPACE in last_error:
                    self.full_since = self.full_since or time.monotonic()
                await asyncio.sleep(_RETRY_SECONDS)
        raise SojournError("This balancer no longer leads.", ErrorKind.STANDBY)

    def _encrypt(self, changes: list[Change], number: int) -> bytes:
        nonce, plain = secrets.token_bytes(_NONCE_BYTES), zstandard.compress(msgspec.msgpack.encode(changes), 1)
        return bytes([FORMAT_VERSION]) + nonce + self._cipher.encrypt(nonce, plain, _entry_prefix(number).encode())

    def _decrypt(self, encrypted: bytes, number: int) -> list[Change]:
        where = f"{self._etcd.prefix}{_entry_prefix(number)} in etcd"
        if encrypted[:1] > bytes([FORMAT_VERSION]):
            raise format_too_new(where, encrypted[0], FORMAT_VERSION)
        try:
            nonce, rest = encrypted[1 : 1 + _NONCE_BYTES], encrypted[1 + _NONCE_BYTES :]
            plain = self._cipher.decrypt(nonce, rest, _entry_prefix(number).encode())
            return msgspec.msgpack.decode(zstandard.decompress(plain), type=list[Change])
        except (InvalidTag, ValueError, msgspec.DecodeError, zstandard.ZstdError):
            raise SojournError(f"{where} is damaged, or was not encrypted with {self._secret_file}.") from None
