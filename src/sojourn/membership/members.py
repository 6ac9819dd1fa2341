"""The list of keys: which daemon, on which host, each CURVE key belongs to."""

import logging
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import zmq
from msgspec import Meta
from msgspec.structs import replace

from sojourn.config import tomlfile
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.membership import roster_file
from sojourn.membership.roster_file import Moved, RosterFile
from sojourn.model.hosts import Roster
from sojourn.model.record import KEY_PATTERN, HostName, PublicKey, Record
from sojourn.system import atomic_file

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
MANY_HOSTS = 100  # from which on a balancer's time is worth more than a quick answer
LOOPBACK = "127.0.0.1"


class Role(StrEnum):
    BALANCER = "balancer"
    MIGRATOR = "migrator"
    MONITOR = "monitor"


class Member(Record, frozen=True, omit_defaults=True):
    host: HostName
    role: Role
    key: PublicKey
    address: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]*\Z")] = ""  # the host's name, when empty

    def __str__(self) -> str:
        return f"the {self.role} on {self.host}"


class MembersFile(Record, frozen=True):
    version: int = FORMAT_VERSION
    member: tuple[Member, ...] = ()

    def __post_init__(self) -> None:
        seen: set[object] = set()
        for member in self.member:
            if member.key in seen or (member.host, member.role) in seen:
                raise ValueError(f"{member}, or its key, is listed twice")
            seen |= {member.key, (member.host, member.role)}


class Identity(Record, frozen=True):
    """A daemon's own key pair."""

    public: str
    secret: str

    @classmethod
    def load_or_make(cls, path: Path) -> "Identity":
        try:
            if not path.exists():
                atomic_file.put(path, zmq.curve_keypair()[1] + b"\n", 0o600)
            secret = path.read_bytes().strip()
            if not re.match(KEY_PATTERN.encode(), secret):  # libzmq would take one that a NUL cuts short
                raise ValueError("it is not 40 characters of Z85")
            return cls(zmq.curve_public(secret).decode(), secret.decode())
        except (OSError, ValueError, zmq.ZMQError) as error:
            raise SojournError(f"The key in {path} cannot be used: {explain(error)}.") from None


class Members:
    """The list as it is on disk now and the hosts that have joined, less what is forgotten, at their present addresses.

    A list that turns wrong is reported, and the last right one stays.
    """

    def __init__(self, path: Path, lore_path: Path | None = None, *, keeps_lore: bool = True) -> None:
        """Unless it `keeps_lore`, another daemon writes that file."""
        self.path, self._lore_path, self._keeps_lore = path, lore_path, keeps_lore
        self.home: str | None = None  # this daemon's host
        self._lore = roster_file.load(lore_path) if lore_path else RosterFile()
        self._stamp, self._lore_stamp = atomic_file.stamp(path), atomic_file.stamp(lore_path)
        self._load()

    @property
    def term(self) -> int:
        """The highest that a balancer has been heard to have."""
        return self._lore.term

    def by_key(self, key: str) -> Member | None:
        self._refresh()
        return self._by_key.get(key)

    def find(self, host: str, role: Role) -> Member:
        self._refresh()
        if member := self._by_place.get((host, role)):
            return member
        problem = (
            f"{host} has been forgotten." if self.is_forgotten(host) else f"{self.path} lists no {role} on {host}."
        )
        raise SojournError(problem, ErrorKind.UNREACHABLE)

    def balancers(self) -> list[Member]:
        self._refresh()
        if self._balancers:
            return self._balancers
        raise SojournError(f"{self.path} lists no balancer.", ErrorKind.UNREACHABLE)

    def hosts(self) -> list[str]:
        self._refresh()
        return [host for host, role in self._by_place if role is Role.MIGRATOR]

    def are_many(self) -> bool:
        return self._hosts >= MANY_HOSTS

    def listed(self, host: str) -> list[Member]:
        """Even if it is forgotten."""
        self._refresh()
        return [self._now(member) for member in self._listed if member.host == host]

    def in_file(self) -> tuple[Member, ...]:
        self._refresh()
        return self._in_file

    def has_listed(self, key: str) -> bool:
        """Even if it is revoked."""
        self._refresh()
        return key in self._addresses or self.is_revoked(key)

    def listed_address(self, member: Member) -> str:
        return self._addresses.get(member.key) or member.address or member.host

    def is_forgotten(self, host: str) -> bool:
        return host in self._forgotten

    def is_revoked(self, key: str) -> bool:
        return key in self._lore.revoked

    def require(self, me: Member, key_path: Path) -> None:
        if self.is_revoked(me.key):
            problem = f"The key of {me} was revoked by `sojourn forget`."
            raise SojournError(f"{problem} Run `sojourn join`, or remove {key_path} for a new one.", ErrorKind.REFUSED)
        if not any((member.key, member.role) == (me.key, me.role) for member in self.listed(me.host)):
            entry = msgspec.toml.encode(me).decode().strip().replace("\n", ", ")
            advice = f"Run `sojourn init` or `sojourn join`, or on every host add a [[member]] table with {entry}"
            raise SojournError(f"{self.path} does not list {me}. {advice}", ErrorKind.USAGE)
        self.home = me.host
        self._index()

    def roster(self) -> Roster:
        self._refresh()
        listed = {(member.host, member.address or member.host) for member in self._listed}
        addresses = {host: one.address for host, one in self._lore.moved.items() if (host, one.listed) in listed}
        return Roster(addresses, self._lore.revoked, self._lore.barred, self._lore.joined)

    def learn(self, roster: Roster) -> None:
        """A host stays joined, and a key revoked, even if the balancer has lost its store."""
        self._amend(joined=self._lore.joined | roster.joined)
        moved = self._lore.moved | {
            member.host: Moved(member.address or member.host, roster.addresses[member.host])
            for member in self._listed
            if member.role is Role.MIGRATOR and member.host in roster.addresses
        }
        self._amend(moved=moved, revoked=self._lore.revoked | roster.revoked, barred=roster.barred)

    def learn_address(self, member: Member, address: str) -> None:
        self._amend(moved=self._lore.moved | {member.host: Moved(self.listed_address(member), address)})

    def learn_term(self, term: int) -> None:
        if term > self.term:
            self._amend(term=term)

    def _amend(self, **changes: object) -> None:
        if (changed := replace(self._lore, **changes)) == self._lore:
            return
        for host, one in changed.moved.items():
            if one != self._lore.moved.get(host):
                log.info("%s is now at %s.", host, one.address)
        self._lore = changed
        self._index()
        if self._lore_path and self._keeps_lore:
            roster_file.save(self._lore_path, changed)

    def _refresh(self) -> None:
        try:
            if (stamp := atomic_file.stamp(self.path)) != self._stamp:
                self._stamp = stamp
                self._load()
            if (
                self._lore_path
                and not self._keeps_lore
                and (stamp := atomic_file.stamp(self._lore_path)) != self._lore_stamp
            ):
                self._lore_stamp = stamp
                self._lore = roster_file.load(self._lore_path)
                self._index()
        except SojournError as error:
            log.error("%s The earlier list stays in force.", error)

    def _load(self) -> None:
        table = tomlfile.read_table(self.path) if self._stamp else {}
        tomlfile.check_version(table, FORMAT_VERSION, self.path)
        self._in_file = tomlfile.convert(table, MembersFile, self.path).member
        self._index()

    def _index(self) -> None:
        revoked, barred = self._lore.revoked, self._lore.barred
        self._listed = self._with_joined()
        self._forgotten = barred | {
            one.host for one in self._listed if one.role is Role.MIGRATOR and one.key in revoked
        }
        admitted = [self._now(one) for one in self._listed if one.key not in revoked and one.host not in barred]
        self._addresses = {member.key: member.address or member.host for member in self._listed}
        self._by_key = {member.key: member for member in admitted}
        self._by_place = {(member.host, member.role): member for member in admitted}
        self._hosts = sum(member.role is Role.MIGRATOR for member in admitted)
        self._balancers = [member for member in admitted if member.role is Role.BALANCER]

    def _with_joined(self) -> list[Member]:
        """The file has the last word, unless its key for that daemon is revoked."""
        listed, keys = {(one.host, one.role): one for one in self._in_file}, {one.key for one in self._in_file}
        for host, joined in self._lore.joined.items():
            for role, key in ((Role.MIGRATOR, joined.migrator), (Role.MONITOR, joined.monitor)):
                if key not in keys and ((host, role) not in listed or listed[host, role].key in self._lore.revoked):
                    listed[host, role] = Member(host, role, key, joined.address)
        return list(listed.values())

    def _now(self, member: Member) -> Member:
        if member.host == self.home:
            return replace(member, address=LOOPBACK)
        moved = self._lore.moved.get(member.host)
        is_news = moved and moved.listed == (member.address or member.host)
        return replace(member, address=moved.address) if moved and is_news else member
