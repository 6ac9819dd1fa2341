"""Checks the firewall, the hosts' addresses, the daemons' ports and the overlay network."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from sojourn.client.connection import Client
from sojourn.config import paths, schema
from sojourn.errors import SojournError
from sojourn.membership import addresses
from sojourn.membership.members import Members, Role
from sojourn.messages import commands
from sojourn.model.hosts import HostState
from sojourn.rpc.zmq_transport import BALANCER_PORT
from sojourn_migrator.admin.doctor import firewall_advice
from sojourn_migrator.admin.doctor.note import Note
from sojourn_migrator.host import network_check
from sojourn_migrator.stream import tcp_connection


def _firewall() -> str:
    if not (nft := shutil.which("nft", path="/usr/sbin:/usr/bin:/sbin:/bin")):
        raise SojournError("There is no `nft` command. Install the package nftables.")
    command = [nft, "list", "tables"]
    if os.geteuid() == 0 and subprocess.run(command, capture_output=True, timeout=30, check=False).returncode:
        raise SojournError("`nft list tables` fails. Load the module nf_tables.")
    return "nftables is installed."


@cache
def _peers() -> dict[str, str | SojournError]:
    """Return the IPv4 address of each other host, or the reason why this host cannot reach it."""

    def locate(name: str) -> str | SojournError:
        try:
            return addresses.resolve_with_route(name)
        except SojournError as error:
            return error

    members, own = Members(paths.MEMBERS_FILE, paths.ROSTER_FILE, writes_roster=False), schema.load().local.name
    hosts = {*members.hosts(), *(one.host for one in members.in_file() if one.role is Role.BALANCER)} - {own}
    names = {host: members.listed(host)[0].address or host for host in sorted(hosts)}
    with ThreadPoolExecutor(32) as threads:
        return dict(zip(names, threads.map(locate, names.values()), strict=True))


def _peer_addresses() -> list[str]:
    """Return the other hosts' addresses. Without any, return one on the default route, where new hosts may be."""
    return [address for address in _peers().values() if isinstance(address, str)] or [addresses.OUTSIDE_ADDRESS]


def _addresses() -> str:
    failed = {host: error for host, error in _peers().items() if isinstance(error, SojournError)}
    lines = [f"{host} cannot be reached. {error}" for host, error in failed.items()][:10]
    if addresses.own_address() is None:
        lines.insert(0, f"This host has no IPv4 address, and {addresses.IPV4_ONLY} Give it one.")
        if _peers():
            raise SojournError("\n".join(lines))
    if any(isinstance(error, addresses.OnlyIPv6) for error in failed.values()):
        raise SojournError("\n".join(lines))
    if lines:  # A host that is switched off may have no address until it is back.
        raise Note("\n".join(lines))
    return "Every host has an IPv4 address."


@cache
def _network_findings() -> tuple[network_check.NetworkFindings, schema.Config]:
    """Have the migrator test the network. The checks of the ports and of the overlay share the result."""
    if os.geteuid() != 0:
        raise Note("Not checked. Run `sojourn doctor` as root.")
    try:
        return Client().call(network_check.CheckNetwork(), 90.0), schema.load()
    except SojournError as error:
        raise Note(f"Not checked. {error}") from None


def _ports() -> str:
    findings, settings = _network_findings()
    live = {host.host for host in Client().call(commands.ListHosts()).hosts if host.state is not HostState.UNKNOWN}
    problems, balancers = [], [one for one in findings.outbound if BALANCER_PORT in one.tried]
    if all(BALANCER_PORT in one.closed for one in balancers):
        hosts = " or ".join(one.host for one in balancers)
        advice = "Start the balancer; if it will not run, its log says why"
        problems.append(f"TCP port {BALANCER_PORT} of {hosts} does not open. {advice}.")
    blocked = [one for one in findings.outbound if one.host in live and set(one.closed) - {BALANCER_PORT}]
    problems += [f"{_port_list(one.closed)} of {one.host} cannot be reached. Run doctor there." for one in blocked[:10]]
    if blocked_from := [one for one in findings.inbound if one.closed]:
        hosts, ports = ", ".join(one.host for one in blocked_from[:10]), _port_list(blocked_from[0].closed)
        fix = firewall_advice.advice(settings.network, _peer_addresses(), forwarding=False)
        problems.append(f"{ports} of this host cannot be reached from {hosts}. {fix}")
    if problems:
        raise SojournError("\n".join(problems))
    if others := len(findings.inbound):
        ports = f"{BALANCER_PORT} to {tcp_connection.PORT}"
        return f"TCP ports {ports} open both ways with each other host that answers ({others})."
    if firewall_advice.firewalld_lacks_ports(settings.network, _peer_addresses()):
        fix = "; ".join(firewall_advice.firewalld_commands(settings.network, _peer_addresses()))
        raise Note(f"firewalld does not list Sojourn's ports, which other hosts need in order to join. Run: {fix}")
    return "This host's ports open from here. No other host answers, so none tested them from outside."


def _port_list(ports: tuple[int, ...]) -> str:
    return f"TCP port{'s' * (len(ports) > 1)} {' and '.join(map(str, sorted(ports)))}"


def _overlay() -> str:
    findings, config = _network_findings()
    settings, problems = config.network, []
    if not findings.forwarded:
        advice = firewall_advice.advice(settings, _peer_addresses(), forwarding=True)
        problems.append(f"Pods' traffic is not forwarded. {advice}")
    if findings.unheard:
        advice = firewall_advice.advice(settings, _peer_addresses(), forwarding=False)
        problems.append(f"No tunnel packet from {', '.join(findings.unheard[:10])} gets here. {advice}")
    if unreached := [host for host in findings.unreached if host not in findings.unheard]:
        hosts = ", ".join(unreached[:10])
        problems.append(f"No tunnel packet gets to UDP port {settings.port} of {hosts}. Run doctor there.")
    if problems:
        raise SojournError("\n".join(problems))
    return "Pods' traffic is forwarded, and full-size tunnel packets pass to and from every host that answers."


CHECKS = {"firewall": _firewall, "addresses": _addresses, "ports": _ports, "overlay": _overlay}
