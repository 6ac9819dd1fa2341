"""Issues join tokens, and admits the hosts that present one."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress

from sojourn.balancer.hosts.silent_hosts import SilentHosts
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.paths import BUNDLE_FILE
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.addresses import own_address
from sojourn.membership.members import LOOPBACK, Role
from sojourn.messages import commands, joining
from sojourn.model.hosts import JoinedHost
from sojourn.model.selectors import check_root
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import JoiningHost, Origin, Transport
from sojourn.text import MIB, format_duration

log = logging.getLogger(__name__)
MAX_TOKENS, MAX_HOSTS = 100, 2000
_PART_BYTES = MIB
_ROSTER_SECONDS = 5.0


class JoinService:
    """Answers `sojourn token`, and the requests that a new host makes during `sojourn join`."""

    def __init__(
        self, registry: Registry, store: Store, transport: Transport, silent_hosts: SilentHosts, reloader: Reloader
    ) -> None:
        self._registry, self._store, self._transport, self._reloader = registry, store, transport, reloader
        self._silent_hosts, self._members, self._expiries = silent_hosts, transport.members, store.tokens()
        self._router = envelope.Router[JoiningHost]()
        self._router.add(joining.GetJoinTerms, self._apply)
        self._router.add(joining.FetchBundle, lambda _, request: asyncio.to_thread(_bundle_part, request.offset))
        self._router.add(joining.Enrol, self._enrol)

    def router_for(self, key: str) -> envelope.Router[JoiningHost] | None:
        """Return the router for a joining host's requests, or None if its key is not that of a valid token."""
        return self._router if self._is_valid(key) else None

    def _is_valid(self, key: str) -> bool:
        """Return whether the key belongs to a token that has not expired."""
        return time.time() < self._expiries.get(key, 0.0)

    async def create_token(self, origin: Origin, request: commands.CreateToken) -> commands.TokenDetails:
        check_root(origin.caller, "make a token")
        live = {key: expiry for key, expiry in self._expiries.items() if self._is_valid(key)}
        if len(live) >= MAX_TOKENS:
            problem = f"{MAX_TOKENS} tokens have yet to expire, and each serves any number of hosts."
            raise SojournError(f"{problem} `sojourn token --revoke` withdraws them.", ErrorKind.REFUSED)
        self._save_tokens(live | {request.key: time.time() + request.seconds})
        log.info("Root on %s has made a token for %s.", origin.member.host, format_duration(request.seconds))
        me = self._members.find(self._members.own_host or "", Role.BALANCER)
        listed = next((one.address for one in self._members.in_file() if one.key == me.key), "")
        address = listed or own_address() or LOOPBACK
        return commands.TokenDetails(me.host, address, me.key, self._expiries[request.key])

    async def revoke_tokens(self, origin: Origin, _: commands.RevokeTokens) -> int:
        check_root(origin.caller, "withdraw tokens")
        count = sum(map(self._is_valid, self._expiries))
        self._save_tokens({})
        log.info("Root on %s has withdrawn all tokens.", origin.member.host)
        return count

    def _save_tokens(self, expiries: dict[str, float]) -> None:
        self._store.save_tokens(expiries)
        self._expiries = expiries

    async def _apply(self, applicant: JoiningHost, request: joining.GetJoinTerms) -> joining.JoinTerms:
        self._check_may_join(applicant, request.host, request.migrator)
        members, network = self._members, self._reloader.config.network
        listed = tuple(member for member in members.in_file() if not members.is_revoked(member.key))
        digest = await asyncio.to_thread(_bundle_digest)
        host = members.own_host or ""
        return joining.JoinTerms(host, listed, str(network.addresses), network.port, network.mtu, digest)

    async def _enrol(self, applicant: JoiningHost, request: joining.Enrol) -> bool:
        members, keys = self._members, {Role.MIGRATOR: request.migrator, Role.MONITOR: request.monitor}
        self._check_may_join(applicant, request.host, request.migrator)
        if any(map(members.is_revoked, keys.values())):
            return False
        own = {member.role: member.key for member in members.listed(request.host)}
        has_foreign_key = any(members.knows_key(key) and key != own.get(role) for role, key in keys.items())
        if request.migrator == request.monitor or has_foreign_key:
            problem = f"{request.host} has the keys of another member, as after a disk was cloned or a host renamed."
            raise SojournError(f"{problem} Run `sojourn leave --force` there, and join again.", ErrorKind.REFUSED)
        self._silent_hosts.add_joined(request.host, JoinedHost(request.migrator, request.monitor, applicant.address))
        log.info("%s has joined, from %s.", request.host, applicant.address)
        if self._transport.before_call:  # Wait for etcd, or a standby that took over might not know the new host.
            await self._transport.before_call()
        deadline = time.monotonic() + _ROSTER_SECONDS
        while not self._silent_hosts.all_have_roster() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return True

    def _check_may_join(self, applicant: JoiningHost, host: str, migrator: str | None) -> None:
        members = self._members
        holder = next((one for one in members.listed(host) if one.role is Role.MIGRATOR), None)
        if holder and holder.key != migrator and not members.is_revoked(holder.key):
            problem = f"The cluster has a {host} already, with other keys."
            advice = f"run `sojourn forget {host}` on a member first; if not, give this one another local.name."
            raise SojournError(f"{problem} If this host takes its place, {advice}", ErrorKind.REFUSED)
        seen = self._transport.last_seen.get(host)
        if holder and seen and seen.address != applicant.address and self._registry.answers(host, time.monotonic()):
            problem = f"{host} is running at {seen.address}, so this is a copy of it."
            advice = "Run `sojourn leave --force` here, and join by another name."
            raise SojournError(f"{problem} {advice}", ErrorKind.REFUSED)
        if len(hosts := members.hosts()) >= MAX_HOSTS and host not in hosts:
            raise SojournError(f"The cluster has {MAX_HOSTS:,} hosts, which is the limit.", ErrorKind.REFUSED)


def _bundle_digest() -> str | None:
    with suppress(FileNotFoundError), BUNDLE_FILE.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _bundle_part(offset: int) -> bytes:
    with BUNDLE_FILE.open("rb") as file:
        file.seek(min(offset, BUNDLE_FILE.stat().st_size))
        return file.read(_PART_BYTES)
