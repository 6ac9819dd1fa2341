"""The balancer's store in etcd: a log of its changes, which begins anew now and then with all that it holds.

A log, since one write can be far more than one etcd transaction holds, and must still be all or none. An entry is
sealed, cut into parts, and counts once its last part is there. The balancer works on a copy in memory, and waits for
`settled` before it lets anybody know of a change; so a slow etcd delays only that.
"""

import asyncio
import hashlib
import itertools
import logging
import os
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

from sojourn.background import happens
from sojourn.balancer.storage.election import Election
from sojourn.balancer.storage.etcd_client import Etcd
from sojourn.balancer.storage.sqlite_store import Change, Store
from sojourn.config import schema
from sojourn.errors import ErrorKind, SojournError, explain, too_new
from sojourn.model.hosts import PendingWait

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
SETTLE_SECONDS = 8.0
_PART_BYTES = 512 << 10
_REQUEST_SECONDS, _RETRY_SECONDS = 2.0, 0.1
_NO_SPACE = "database space exceeded"  # as etcd says it
_MOST_ENTRIES = 256
_NONCE_BYTES, _LEAST_SECRET_BYTES = 12, 32
_FIRST, _BEYOND = "log/", "log0"
_LAST_PART = re.compile(r"log/([0-9]{16})/([0-9]{6})\.(whole|changes)")


def _name(number: int) -> str:
    return f"log/{number:016}/"


def read_secret(path: Path) -> bytes:
    advice = "Make it once, with `openssl rand -hex 32`, and give every balancer a copy that only it can read."
    try:
        with open(path, "rb") as file:
            secret, mode = file.read(4096).strip(), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise SojournError(f"The store's secret cannot be read: {explain(error)}. {advice}", ErrorKind.USAGE) from None
    if len(secret) < _LEAST_SECRET_BYTES or mode & 0o007:
        problem = "is open to every user" if mode & 0o007 else f"has fewer than {_LEAST_SECRET_BYTES} bytes"
        raise SojournError(f"The store's secret in {path} {problem}. {advice}", ErrorKind.USAGE)
    return hashlib.sha256(secret).digest()


class _ObservedStore(Store):
    """A store in memory that passes each write on to the etcd log, and has room for as long as etcd has."""

    def __init__(self, replica: "Replica") -> None:
        super().__init__(None)
        self._replica = replica

    def write(self, *changes: Change) -> list[Change]:
        if written := super().write(*changes):
            self._replica.enqueue(written)
        return written

    def shortage(self, waiter: str) -> tuple[PendingWait, ...]:
        if (since := self._replica.full_since) is None:
            return ()
        return (PendingWait(waiter, "the full database of etcd", "room", round(time.monotonic() - since, 1)),)


class Replica:
    def __init__(self, settings: schema.Etcd, election: Election) -> None:
        self._etcd, self._election = Etcd(settings, _REQUEST_SECONDS), election
        self._secret_file = Path(settings.secret_file)
        self._cipher = AESGCM(read_secret(self._secret_file))
        self.store: Store = _ObservedStore(self)
        self.full_since: float | None = None
        self._number = self._entries = 0  # of the last entry; how many follow the whole one
        self._pending: list[Change] = []
        self._stirred = asyncio.Event()
        self._writing, self._next = asyncio.Event(), asyncio.Event()  # each is set once its changes are in etcd
        self._writing.set()

    async def load(self, earlier: Path) -> None:
        """If etcd has nothing, it gets what the SQLite store at `earlier` has, which then goes."""
        parts = await self._etcd.read(_FIRST, _BEYOND)
        self._number = max((int(name[4:20]) for name in parts if name[4:20].isdigit()), default=0)
        ends = [end for name in sorted(parts) if (end := _LAST_PART.fullmatch(name))]
        whole = max((at for at, end in enumerate(ends) if end[3] == "whole"), default=0)
        for end in ends[whole:]:
            body = [parts.get(f"{_name(int(end[1]))}{part:06}", b"") for part in range(int(end[2]))]
            self.store.write(*self._opened(b"".join([*body, parts[end[0]]]), int(end[1])))
        if moves_in := (not ends and earlier.exists()):
            self.store.write(*(old := Store(earlier)).contents())
            old.close()
        # The full copy below includes the changes that loading has queued.
        self._pending.clear()
        self._stirred.clear()
        await self._append(self.store.contents(), whole=True)
        if moves_in:
            earlier.unlink()
            log.info("What %s held is now in etcd.", earlier)

    async def settled(self) -> None:
        """Returns once all changes so far are in etcd, if this balancer still leads."""
        awaited, deadline = self._next if self._pending else self._writing, time.monotonic() + SETTLE_SECONDS
        while not awaited.is_set() and self.full_since is None and time.monotonic() < deadline:
            await happens(awaited, _RETRY_SECONDS)
        if not awaited.is_set() or not self._election.leads:
            cause = ", whose database is full. Make room there, and disarm its alarm" if self.full_since else ""
            raise SojournError(f"The balancer cannot write to etcd{cause}.", ErrorKind.UNREACHABLE)

    async def run(self) -> None:
        """Ends only with an error, once another balancer leads."""
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            changes, self._pending, self._writing, self._next = self._pending, [], self._next, asyncio.Event()
            whole = self._entries >= _MOST_ENTRIES
            await self._append(self.store.contents() if whole else changes, whole=whole)
            self._writing.set()

    def enqueue(self, changes: list[Change]) -> None:
        self._pending += changes
        self._stirred.set()

    async def _append(self, changes: list[Change], *, whole: bool) -> None:
        self._number, self._entries = self._number + 1, 0 if whole else self._entries + 1
        name, lease = _name(self._number), self._election.lease
        sealed = await asyncio.to_thread(self._sealed, changes, self._number)
        for part, start in zip(itertools.count(), range(0, len(sealed), _PART_BYTES)):
            mark = "" if start + _PART_BYTES < len(sealed) else ".whole" if whole else ".changes"
            await self._insist(
                partial(self._etcd.put, lease, f"{name}{part:06}{mark}", sealed[start : start + _PART_BYTES])
            )
        if whole:
            await self._insist(partial(self._etcd.delete, lease, _FIRST, name))

    async def _insist(self, write: Callable[[], Awaitable[bool]]) -> None:
        complaint = ""
        while self._election.leads:
            try:
                if await write():
                    self.full_since = None
                    return
                break
            except SojournError as error:
                if complaint != (complaint := str(error)):
                    log.warning("Waiting to write to the store. %s", error)
                if _NO_SPACE in complaint:
                    self.full_since = self.full_since or time.monotonic()
                await asyncio.sleep(_RETRY_SECONDS)
        raise SojournError("This balancer no longer leads.", ErrorKind.STANDBY)

    def _sealed(self, changes: list[Change], number: int) -> bytes:
        nonce, plain = secrets.token_bytes(_NONCE_BYTES), zstandard.compress(msgspec.msgpack.encode(changes), 1)
        return bytes([FORMAT_VERSION]) + nonce + self._cipher.encrypt(nonce, plain, _name(number).encode())

    def _opened(self, sealed: bytes, number: int) -> list[Change]:
        where = f"{self._etcd.prefix}{_name(number)} in etcd"
        if sealed[:1] > bytes([FORMAT_VERSION]):
            raise too_new(where, sealed[0], FORMAT_VERSION)
        try:
            nonce, rest = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
            plain = self._cipher.decrypt(nonce, rest, _name(number).encode())
            return msgspec.msgpack.decode(zstandard.decompress(plain), type=list[Change])
        except (InvalidTag, ValueError, msgspec.DecodeError, zstandard.ZstdError):
            raise SojournError(f"{where} is damaged, or was not sealed with {self._secret_file}.") from None
