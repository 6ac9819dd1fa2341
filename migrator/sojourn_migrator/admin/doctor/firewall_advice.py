"""Says how to let Sojourn's traffic through this host's firewall, with exact commands for firewalld, ufw and Docker."""

import re
import shlex
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv4Network

from pyroute2 import IPRoute, NetlinkError

from sojourn.config.schema import NetworkSection
from sojourn.rpc.zmq_transport import BALANCER_PORT
from sojourn_migrator.network.interface_names import BRIDGE_PREFIX
from sojourn_migrator.stream import tcp_connection

_ANSWER_SECONDS = 30.0


def advice(settings: NetworkSection, peers: Iterable[str], *, forwarding: bool) -> str:
    """Return the advice. If it has commands, they follow `Run: ` to its end, as one line for the shell.

    With `forwarding`, the advice lets the pods' traffic be forwarded. Otherwise it lets the traffic of `peers` in,
    which are the other hosts' addresses. The commands for firewalld always do both.
    """
    listings = (("nft", "list", "chains"), ("iptables-legacy-save",), ("iptables-nft-save",))
    rules, pods = "".join(_output(*command) or "" for command in listings), settings.addresses
    commands, firewalls = list[str](), []
    if _firewalld_zones() is not None:
        firewalls.append("firewalld")
        commands += firewalld_commands(settings, peers)
    if "ufw-before-forward" in rules:
        firewalls.append("ufw")
        ports = f"ufw allow {settings.port}/udp", f"ufw allow {BALANCER_PORT}:{tcp_connection.PORT}/tcp"
        commands += [f"ufw route allow from {pods}"] if forwarding else ports
    if "DOCKER-USER" in rules and forwarding:
        firewalls.append("Docker")
        commands += [f"iptables -I DOCKER-USER {side} {pods} -j ACCEPT" for side in ("-s", "-d")]
    if commands:
        return f"The rules of {' and '.join(firewalls)} drop it. Run: {'; '.join(commands)}"
    if forwarding:
        return f"Have the firewalls let traffic from and to {pods} be forwarded."
    tcp_ports = f"TCP ports {BALANCER_PORT} to {tcp_connection.PORT}"
    return f"Have the firewalls let {tcp_ports} through, and UDP port {settings.port}, in fragments too."


def firewalld_commands(settings: NetworkSection, peers: Iterable[str]) -> list[str]:
    """Return the commands that open the ports in the peers' zones, and accept what comes from the pods' bridges.

    The bridges are trusted by name and not by the pods' addresses, which a machine on the site's network could forge.
    Each change is made twice, because `--reload` would discard the administrator's other runtime changes.
    """
    ports = " ".join(f"--add-port={port}" for port in _ports(settings))
    changes = [f"{shlex.join(zone)} {ports}".lstrip() for zone in _zone_options(peers)]
    changes.append(f"--zone=trusted --add-interface={BRIDGE_PREFIX}+")
    return [f"firewall-cmd {when}{change}" for change in changes for when in ("", "--permanent ")]


def firewalld_lacks_ports(settings: NetworkSection, peers: Iterable[str]) -> bool:
    """Return whether firewalld runs, and does not list Sojourn's ports in the peers' zones."""
    if _firewalld_zones() is None:
        return False
    queries = ((*zone, f"--query-port={port}") for zone in _zone_options(peers) for port in _ports(settings))
    return any(_output("firewall-cmd", *query) is None for query in queries)


def _ports(settings: NetworkSection) -> tuple[str, str]:
    return f"{BALANCER_PORT}-{tcp_connection.PORT}/tcp", f"{settings.port}/udp"


def _zone_options(peers: Iterable[str]) -> list[tuple[str, ...]]:
    """Return the options that select each zone in which a peer's packets arrive. The default zone needs none."""
    return [(f"--zone={zone}",) if zone else () for zone in sorted({_zone_of(peer) for peer in peers} or {""})]


def _zone_of(peer: str) -> str:
    """Return the zone that has the peer as a source, or else the one with the link that leads to it, or else ''."""
    zones = _firewalld_zones() or {}
    for (kind, name), zone in zones.items():
        with suppress(ValueError):  # A source can also be an IPv6 network, a MAC address or an ipset.
            if kind == "sources" and IPv4Address(peer) in IPv4Network(name, strict=False):
                return zone
    with suppress(NetlinkError, OSError), IPRoute(groups=0) as host:
        link = socket.if_indextoname(host.route("get", dst=peer)[0].get("oif"))
        for (kind, name), zone in zones.items():
            if kind == "interfaces" and (name == link or (name.endswith("+") and link.startswith(name[:-1]))):
                return zone
    return ""


@cache
def _firewalld_zones() -> dict[tuple[str, str], str] | None:
    """Return the zone of each binding, such as ("interfaces", "eth0"), or None if firewalld is not running."""
    if (listing := _output("firewall-cmd", "--get-active-zones")) is None:
        return None
    return {
        (kind, name): zone
        for zone, lines in re.findall(r"^(\S+).*\n((?: .*\n)*)", listing, re.MULTILINE)
        for kind, names in re.findall(r"(\w+): (.*)", lines)
        for name in names.split()
    }


def _output(*command: str) -> str | None:
    """Return what a command prints, or None if it fails or is not installed."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True).stdout
    return None
