"""The cluster's members: which daemon, on which host, each CURVE key belongs to."""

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
from sojourn.membership.roster_file import LearnedAddress, RosterFile
from sojourn.model.hosts import Roster
from sojourn.model.record import KEY_PATTERN, HostName, PublicKey, Record
from sojourn.system import atomic_file

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
LARGE_POOL_HOSTS = 100  # From this many hosts on, saving the balancer's CPU time matters more than a quick reply.
LOOPBACK = "127.0.0.1"


class Role(StrEnum):
    """Says which daemon a key belongs to, and so which requests the key may send."""

    BALANCER = "balancer"
    MIGRATOR = "migrator"
    MONITOR = "monitor"


class Member(Record, frozen=True, omit_defaults=True):
    """One daemon of the cluster with its public key. It is a [[member]] table of the members file."""

    host: HostName
    role: Role
    key: PublicKey
    # If this is empty, the host's name is used as its address.
    address: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]*\Z")] = ""

    def __str__(self) -> str:
        return f"the {self.role} on {self.host}"


class MembersFile(Record, frozen=True):
    """The contents of members.toml, the list of members that the administrator can edit."""

    version: int = FORMAT_VERSION
    member: tuple[Member, ...] = ()

    def __post_init__(self) -> None:
        seen: set[object] = set()
        for member in self.member:
            if member.key in seen or (member.host, member.role) in seen:
                raise ValueError(f"{member}, or its key, is listed twice")
            seen |= {member.key, (member.host, member.role)}


class Identity(Record, frozen=True):
    """A daemon's own CURVE key pair."""

    public: str
    secret: str

    @classmethod
    def load_or_make(cls, path: Path) -> "Identity":
        try:
            if not path.exists():
                atomic_file.write(path, zmq.curve_keypair()[1] + b"\n", 0o600)
            secret = path.read_bytes().strip()
            if not re.match(KEY_PATTERN.encode(), secret):  # libzmq would accept a key that a NUL cuts short.
                raise ValueError("it is not 40 characters of Z85")
            return cls(zmq.curve_public(secret).decode(), secret.decode())
        except (OSError, ValueError, zmq.ZMQError) as error:
            raise SojournError(f"The key in {path} cannot be used: {explain(error)}.") from None


class Members:
    """Looks up the current members: those in the members file and those that have joined, less the forgotten ones.

    Each member is returned with its latest known address. The members file is read again whenever it changes. If it has
    become invalid, the error is logged and the last valid list stays in force.
    """

    def __init__(self, path: Path, roster_path: Path | None = None, *, writes_roster: bool = True) -> None:
        """If `writes_roster` is false, another daemon writes the roster file, and this object only reads it."""
        self.path, self._roster_path, self._writes_roster = path, roster_path, writes_roster
        self.own_host: str | None = None  # This daemon's host, which is known after `require`.
        self._roster = roster_file.load(roster_path) if roster_path else RosterFile()
        self._stamp, self._roster_stamp = atomic_file.change_stamp(path), atomic_file.change_stamp(roster_path)
        self._load()

    @property
    def term(self) -> int:
        """Return the highest leadership term that this host has heard of."""
        return self._roster.term

    def by_key(self, key: str) -> Member | None:
        self._refresh()
        return self._by_key.get(key)

    def find(self, host: str, role: Role) -> Member:
        self._refresh()
        if member := self._by_daemon.get((host, role)):
            return member
        if self.is_forgotten(host):
            raise SojournError(f"{host} has been forgotten.", ErrorKind.UNREACHABLE)
        raise SojournError(f"{self.path} lists no {role} on {host}.", ErrorKind.UNREACHABLE)

    def balancers(self) -> list[Member]:
        self._refresh()
        if self._balancers:
            return self._balancers
        raise SojournError(f"{self.path} lists no balancer.", ErrorKind.UNREACHABLE)

    def hosts(self) -> list[str]:
        self._refresh()
        return [host for host, role in self._by_daemon if role is Role.MIGRATOR]

    def is_large_pool(self) -> bool:
        return self._host_count >= LARGE_POOL_HOSTS

    def listed(self, host: str) -> list[Member]:
        """Return the host's members, even if the host is forgotten."""
        self._refresh()
        return [self._located(member) for member in self._listed if member.host == host]

    def in_file(self) -> tuple[Member, ...]:
        """Return the entries of the members file, as they are written there."""
        self._refresh()
        return self._in_file

    def knows_key(self, key: str) -> bool:
        """Return whether the key is a member's, or has been revoked."""
        self._refresh()
        return key in self._addresses or self.is_revoked(key)

    def listed_address(self, member: Member) -> str:
        """Return the address under which the member was listed or joined, and not one that was learned since."""
        return self._addresses.get(member.key) or member.address or member.host

    def is_forgotten(self, host: str) -> bool:
        return host in self._forgotten

    def is_revoked(self, key: str) -> bool:
        return key in self._roster.revoked

    def require(self, me: Member, key_path: Path) -> None:
        """Raise an error unless this daemon is a member, and record its host as the local host."""
        if self.is_revoked(me.key):
            problem = f"The key of {me} was revoked by `sojourn forget`."
            raise SojournError(f"{problem} Run `sojourn join`, or remove {key_path} for a new one.", ErrorKind.REFUSED)
        if not any((member.key, member.role) == (me.key, me.role) for member in self.listed(me.host)):
            entry = msgspec.toml.encode(me).decode().strip().replace("\n", ", ")
            advice = f"Run `sojourn init` or `sojourn join`, or on every host add a [[member]] table with {entry}"
            raise SojournError(f"{self.path} does not list {me}. {advice}", ErrorKind.USAGE)
        self.own_host = me.host
        self._index()

    def roster(self) -> Roster:
        self._refresh()
        listed = {(member.host, member.address or member.host) for member in self._listed}
        addresses = {host: one.address for host, one in self._roster.addresses.items() if (host, one.listed) in listed}
        return Roster(addresses, self._roster.revoked, self._roster.blocked, self._roster.joined)

    def learn_roster(self, roster: Roster) -> None:
        """Merge a roster into what is known.

        Joined hosts and revoked keys are only ever added, so that they survive if the balancer loses its store.
        """
        self._update(replace(self._roster, joined=self._roster.joined | roster.joined))
        learned = self._roster.addresses | {
            member.host: LearnedAddress(member.address or member.host, roster.addresses[member.host])
            for member in self._listed
            if member.role is Role.MIGRATOR and member.host in roster.addresses
        }
        revoked = self._roster.revoked | roster.revoked
        self._update(replace(self._roster, addresses=learned, revoked=revoked, blocked=roster.blocked))

    def learn_address(self, member: Member, address: str) -> None:
        learned = {member.host: LearnedAddress(self.listed_address(member), address)}
        self._update(replace(self._roster, addresses=self._roster.addresses | learned))

    def learn_term(self, term: int) -> None:
        if term > self.term:
            self._update(replace(self._roster, term=term))

    def _update(self, changed: RosterFile) -> None:
        if changed == self._roster:
            return
        for host, one in changed.addresses.items():
            if one != self._roster.addresses.get(host):
                log.info("%s is now at %s.", host, one.address)
        self._roster = changed
        self._index()
        if self._roster_path and self._writes_roster:
            roster_file.save(self._roster_path, changed)

    def _refresh(self) -> None:
        try:
            if (stamp := atomic_file.change_stamp(self.path)) != self._stamp:
                self._stamp = stamp
                self._load()
            path = None if self._writes_roster else self._roster_path
            if path and (stamp := atomic_file.change_stamp(path)) != self._roster_stamp:
                self._roster_stamp = stamp
                self._roster = roster_file.load(path)
                self._index()
        except SojournError as error:
            log.error("%s The earlier list stays in force.", error)

    def _load(self) -> None:
        table = tomlfile.read_table(self.path) if self._stamp else {}
        tomlfile.check_version(table, FORMAT_VERSION, self.path)
        self._in_file = tomlfile.convert(table, MembersFile, self.path).member
        self._index()

    def _index(self) -> None:
        revoked, blocked = self._roster.revoked, self._roster.blocked
        self._listed = self._with_joined()
        migrators = (one for one in self._listed if one.role is Role.MIGRATOR)
        self._forgotten = blocked | {one.host for one in migrators if one.key in revoked}
        admitted = [self._located(one) for one in self._listed if one.key not in revoked and one.host not in blocked]
        self._addresses = {member.key: member.address or member.host for member in self._listed}
        self._by_key = {member.key: member for member in admitted}
        self._by_daemon = {(member.host, member.role): member for member in admitted}
        self._host_count = sum(member.role is Role.MIGRATOR for member in admitted)
        self._balancers = [member for member in admitted if member.role is Role.BALANCER]

    def _with_joined(self) -> list[Member]:
        """Return the file's members and the joined hosts' daemons. The file's entry wins, unless its key is revoked."""
        listed, keys = {(one.host, one.role): one for one in self._in_file}, {one.key for one in self._in_file}
        for host, joined in self._roster.joined.items():
            for role, key in ((Role.MIGRATOR, joined.migrator), (Role.MONITOR, joined.monitor)):
                if key not in keys and ((host, role) not in listed or listed[host, role].key in self._roster.revoked):
                    listed[host, role] = Member(host, role, key, joined.address)
        return list(listed.values())

    def _located(self, member: Member) -> Member:
        """Return the member with its current address. A learned address counts until the listed address changes."""
        if member.host == self.own_host:
            return replace(member, address=LOOPBACK)
        learned = self._roster.addresses.get(member.host)
        applies = learned and learned.listed == (member.address or member.host)
        return replace(member, address=learned.address) if learned and applies else member
