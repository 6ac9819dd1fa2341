"""`sojourn init` and `sojourn join`.

Every step can be repeated, so both commands can be run twice, or again after an interruption.
"""

import getpass
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from sojourn.cli.token import issue
from sojourn.client.connection import Client
from sojourn.config import paths, schema, tomlfile
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership import tokens
from sojourn.membership.members import Member, Members, MembersFile, Role
from sojourn.messages import commands, joining
from sojourn.model.hosts import HostState
from sojourn.system.atomic_file import write
from sojourn.text import printable
from sojourn_migrator.admin import (
    criu_bundle,
    criu_select,
    doctor,
    join_client,
    keys,
    power_settings,
    programs,
    selinux_module,
    services,
    setup,
)
from sojourn_migrator.admin.installed_files import HostInventory, MembershipStage
from sojourn_migrator.criu import installation

_HOST_ROLES = (Role.MIGRATOR, Role.MONITOR)
# This is long, because a forgotten host must wait for the balancer's next call, and then for its pods to end.
_UP_SECONDS = 75.0


@click.command()
@setup.mirror_option
@setup.bundle_option
def init(mirror: str | None, bundle_file: Path | None) -> None:
    """Start a cluster, with the balancer on this host. Needs root.

    Gets CRIU as `setup` does, creates the daemons' users and keys, starts the daemons, runs `doctor`, and prints the
    command that other hosts join with. You can run it again at any time.

    \b
        sudo /opt/sojourn/bin/sojourn init
    """
    inventory, host = _prepare("Starting a cluster")
    if (balancers := _balancers(Members(paths.MEMBERS_FILE).in_file())) and host not in balancers:
        problem = f"This host is in the cluster of {balancers[0]}."
        raise SojournError(f"{problem} To start another, run `sojourn leave` first.", ErrorKind.REFUSED)
    inventory.record()
    selinux_module.install(inventory)
    setup.install_criu(mirror, bundle_file)
    _add_members([Member(host, role, keys.ensure_key(role, inventory)) for role in Role])
    status, is_up = _start_and_check(host, inventory)
    if is_up:
        issued = issue()
        click.echo(f"\n{host} is a working cluster. To add a host, install Sojourn there, and run as root:\n")
        click.echo(printable(f"    {programs.folder() / 'sojourn'} join {issued.token}"))
        click.echo(f"\n{issued.caution}")
    else:
        click.echo("\nOnce the daemons run, `sojourn token` makes the token that other hosts join with.")
    raise click.exceptions.Exit(status)


@click.command()
@click.argument("token", required=False)
def join(token: str | None) -> None:
    """Make this host a member of the cluster that TOKEN is from. Needs root.

    Gets the cluster's CRIU, creates the daemons' users and keys, starts the daemons, and runs `doctor`. Other users can
    see a command line, so you may leave TOKEN out or give `-`: the token is then prompted for, or read from standard
    input. A host that is a member already needs no token. Run this command there after each upgrade.

    \b
        sudo /opt/sojourn/bin/sojourn join
    """
    setup.require_root("Joining a cluster")
    parsed = tokens.parse(token) if token not in (None, "-") else None
    inventory, host = _prepare("Joining a cluster")
    members = _members()
    is_member = all(members.by_key(keys.public_key(role) or "") for role in _HOST_ROLES) and bool(members.listed(host))
    if token or not is_member:
        parsed = parsed or tokens.parse(_read_token())
        if (balancers := _balancers(members.in_file())) and not members.knows_key(parsed.balancer_key):
            problem = f"This host is in the cluster of {balancers[0]}, and the token is for another cluster."
            raise SojournError(f"{problem} Run `sojourn leave` first.", ErrorKind.REFUSED)
        try:
            _enrol(parsed, host, inventory)
        except join_client.TokenRejected as error:
            if not is_member:
                raise
            click.echo(printable(f"{host} is a member already, and keeps its CRIU. {error}"))
    raise click.exceptions.Exit(_start_and_check(host, inventory)[0])


def _prepare(action: str) -> tuple[HostInventory, str]:
    """Make every check that is possible before anything is changed. Return the inventory and this host's name."""
    setup.require_root(action)
    host = schema.load().local.name
    if host == "localhost":
        raise SojournError(f"This host is named localhost. Rename it, or set local.name in {paths.CONFIG_FILE}.")
    doctor.require_supported_system()
    programs.require_usable_by_all()
    keys.require_matching_name(host)
    if (inventory := HostInventory()).added.stage in (MembershipStage.LEAVING, MembershipStage.REVOKED):
        raise SojournError("`sojourn leave` was interrupted here. Run it again first.", ErrorKind.REFUSED)
    return inventory, host


def _members() -> Members:
    return Members(paths.MEMBERS_FILE, paths.ROSTER_FILE, writes_roster=False)


def _read_token() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(tokens.MAX_CHARACTERS).decode(errors="replace")
    with suppress(EOFError):
        return getpass.getpass("Paste the token (it is not shown): ")
    return ""


def _enrol(token: tokens.Token, host: str, inventory: HostInventory) -> None:
    """Get the cluster's CRIU and network settings, create this host's keys, and register them with the balancer.

    The balancer learns of the host last, so that a host that cannot run tasks is not left among its members.
    """
    terms = join_client.call(token, joining.GetJoinTerms(host, keys.public_key(Role.MIGRATOR)))
    settings = _missing_settings(terms)
    inventory.record()
    selinux_module.install(inventory)
    _get_criu(token, terms)
    if settings:
        inventory.record(settings=settings)
        paths.CONFIG_FILE.parent.mkdir(exist_ok=True)
        with paths.CONFIG_FILE.open("a") as file:
            file.write(settings)
    public_keys = [keys.ensure_key(role, inventory) for role in _HOST_ROLES]
    inventory.record(stage=MembershipStage.ENROLLING)
    if not join_client.call(token, joining.Enrol(host, *public_keys)):
        click.echo(f"{host} had been forgotten, so it gets new keys.")
        services.stop(_HOST_ROLES)
        for role in _HOST_ROLES:
            keys.delete_key(role)
        public_keys = [keys.ensure_key(role, inventory) for role in _HOST_ROLES]
        join_client.call(token, joining.Enrol(host, *public_keys))
    # List the balancer under the address that has just worked. Its name may resolve only on its own host.
    known = [replace(one, address=token.address) if one.host == terms.balancer != host else one for one in terms.listed]
    _add_members([*known, *(Member(host, role, key) for role, key in zip(_HOST_ROLES, public_keys, strict=True))])
    inventory.record(stage=MembershipStage.SETTLED)
    click.echo(f"{host} is a member of the cluster of {terms.balancer}.")


def _get_criu(token: tokens.Token, terms: joining.JoinTerms) -> None:
    """Fetch and select the cluster's CRIU, unless this host has it already."""
    if terms.bundle_digest is None:
        problem = f"{terms.balancer} has no bundle of its CRIU."
        raise SojournError(f"{problem} Run `sojourn setup` there, and this command again.")
    with suppress(SojournError):
        if criu_bundle.own_digest() == terms.bundle_digest and installation.chosen():
            return
    criu_select.select_bundle(join_client.fetch_bundle(token, terms.bundle_digest), terms.balancer)


def _missing_settings(terms: joining.JoinTerms) -> str:
    """Return the text to add to the configuration so that this host's pods share the cluster's network."""
    network = schema.NetworkSection(terms.range, terms.port, terms.mtu)
    if schema.load().network.summary == network.summary:
        return ""
    if paths.CONFIG_FILE.exists() and "network" in tomlfile.read_table(paths.CONFIG_FILE):
        problem = f"The cluster's [network] is {network.summary}."
        raise SojournError(f"{problem} Set the same in {paths.CONFIG_FILE}, or remove that table.", ErrorKind.REFUSED)
    return f'\n[network]\nrange = "{network.addresses}"\nport = {network.port}\nmtu = {network.mtu}\n'


def _balancers(listed: Sequence[Member]) -> list[str]:
    return [member.host for member in listed if member.role is Role.BALANCER]


def _add_members(members: Sequence[Member]) -> None:
    """Add members to the members file, or replace their entries.

    If nothing changes, the file is not rewritten, and so stays as the administrator typed it.
    """
    before = Members(paths.MEMBERS_FILE).in_file()
    wanted = {(member.host, member.role): member for member in before}
    for member in members:
        earlier = wanted.get((member.host, member.role), member)
        wanted[member.host, member.role] = replace(member, address=member.address or earlier.address)
    if (after := tuple(wanted.values())) != before:
        paths.MEMBERS_FILE.parent.mkdir(exist_ok=True)
        write(paths.MEMBERS_FILE, msgspec.toml.encode(MembersFile(member=after)))


def _start_and_check(host: str, inventory: HostInventory) -> tuple[int, bool]:
    """Start this host's daemons and run doctor. Return doctor's exit code, and whether the host is up."""
    own_roles = {member.role for member in Members(paths.MEMBERS_FILE).listed(host)}
    roles = [role for role in Role if role in own_roles]
    for role in roles:
        keys.ensure_key(role, inventory)
    programs.create_links(inventory)
    selinux_module.install(inventory)
    power_settings.install(inventory)
    is_started = services.start(roles, inventory)
    is_up = is_started and _await_up(host)
    status = doctor.report()
    if is_started and not is_up:
        raise SojournError(f"The balancer does not hear from {host}. Fix what doctor has found.", ErrorKind.UNREACHABLE)
    return status, is_up


def _await_up(host: str) -> bool:
    """Wait until the balancer hears from the host. Return False if it does not in time."""
    deadline, key = time.monotonic() + _UP_SECONDS, keys.public_key(Role.MIGRATOR) or ""
    while time.monotonic() < deadline:
        if _members().is_revoked(key):  # A host that was forgotten while it was off learns of that only now.
            problem = f"{host} has been forgotten."
            raise SojournError(f"{problem} To bring it back, give `sojourn join` a token.", ErrorKind.REFUSED)
        with suppress(SojournError), Client() as client:
            rows = client.call(commands.ListHosts()).hosts
            if any(row.host == host and row.cpus and row.state is not HostState.UNKNOWN for row in rows):
                return True
        time.sleep(0.2)
    return False
