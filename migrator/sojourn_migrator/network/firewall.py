"""Sojourn's nftables tables. They open nothing that another firewall shuts."""

import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv4Address

from sojourn.config.schema import Network
from sojourn.errors import SojournError, explain
from sojourn.model.record import SEGMENT_BASE
from sojourn_migrator.network.interface_names import BRIDGE_PREFIX, PORT_PREFIX, TUNNEL_PREFIX, mac_of, tunnel_of

_REMOVE = "".join(f"table {family} sojourn\ndelete table {family} sojourn\n" for family in ("ip", "bridge"))
_REMOVE_SHORT_CUTS = "table netdev sojourn\ndelete table netdev sojourn\n"
# 127.0.0.1 is on the wire for `forward`, which reaches a server on a pod's loopback that way.
_RULES = """
table bridge sojourn {{
    set pods {{ type ifname . ether_addr . ipv4_addr; }}
    set members {{ type ipv4_addr; }}
    chain own_address_only {{
        type filter hook prerouting priority -300;
        iifname != "{port}*" accept
        iifname . ether saddr . ip saddr @pods accept
        iifname . ether saddr . arp saddr ip @pods accept
        drop
    }}
    chain to_host {{
        type filter hook input priority filter;
        iifname "{tunnel}*" drop
        iifname "{port}*" ip daddr {network} ip daddr != {gateway} drop
        iifname "{port}*" ip daddr @members {ours} drop
    }}
    chain from_host {{
        type filter hook output priority filter;
        oifname "{tunnel}*" ether saddr {gateway_mac} drop
    }}
}}
table ip sojourn {{
    set members {{ type ipv4_addr; }}
    chain untracked {{
        type filter hook prerouting priority raw;
        ip saddr {{ {network}, 127.0.0.1 }} ip daddr {{ {network}, 127.0.0.1 }} iifname "{bridge}*" \\
            ip saddr != {gateway} ip daddr != {gateway} notrack
    }}
    chain tunnel_in {{
        type filter hook input priority filter;
        {ours} ip saddr != @members drop
    }}
    chain tunnel_out {{
        type filter hook output priority filter;
        {ours} meta skuid != 0 ip daddr @members drop
    }}
    chain forward {{
        type filter hook forward priority filter;
        oifname "{bridge}*" iifname != "{bridge}*" ct state != {{ established, related }} drop
        {transit}
    }}
    chain outward {{
        type nat hook postrouting priority srcnat;
        ip saddr {network} oifname != "{bridge}*" masquerade
    }}
}}
"""
# For a host that was no router. Containers and virtual machines, behind bridges as pods are, keep working.
_NO_TRANSIT = 'meta iifkind "bridge" accept; meta oifkind "bridge" accept; drop'


def install(settings: Network, members: Iterable[str], pods: Mapping[str, IPv4Address], no_transit: bool) -> None:
    """In one transaction, so it disturbs nothing. `pods` is by link."""
    # By its VXLAN number, since the port may serve others too.
    ours = f"udp dport {settings.port} @th,96,4 {SEGMENT_BASE >> 20}"
    gateway = settings.addresses[1]
    prefixes = {"port": PORT_PREFIX, "bridge": BRIDGE_PREFIX, "tunnel": TUNNEL_PREFIX}
    rules = _RULES.format(
        network=settings.addresses,
        gateway=gateway,
        gateway_mac=mac_of(gateway).hex(":"),
        ours=ours,
        transit=_NO_TRANSIT if no_transit else "",
        **prefixes,
    )
    listed = [
        f"add element {family} sojourn members {{ {member} }}\n" for member in members for family in ("ip", "bridge")
    ]
    _nft("".join([_REMOVE, rules, *listed, *(_permit(*pod) for pod in pods.items())]))


def permit(link: str, address: IPv4Address) -> None:
    _nft(_permit(link, address))


def cut_short(gateway: IPv4Address, pods: Mapping[str, tuple[IPv4Address, int]]) -> None:
    """Passes frames straight between a pod and its tunnel. The bridge and its hooks would add a fifth to a round trip.

    `pods` has each link's address and segment, oldest first. Whatever this misses takes the bridge.
    """
    here = ", ".join({mac_of(address).hex(":") for address in (gateway, *(address for address, _ in pods.values()))})
    rules: dict[str, list[str]] = {}
    for link, (address, segment) in reversed(list(pods.items())):
        mac, tunnel = mac_of(address).hex(":"), tunnel_of(segment)
        rules[link] = [f'@ll,0,16 0x0253 ether saddr {mac} ip saddr {address} ether daddr != @here fwd to "{tunnel}"']
        rules.setdefault(tunnel, []).append(f'ether daddr {mac} fwd to "{link}"')
    chains = "".join(
        f'chain c{number} {{ type filter hook ingress device "{link}" priority 0; {"; ".join(lines)}; }}\n'
        for number, (link, lines) in enumerate(rules.items())
    )
    local = f"set here {{ type ether_addr; elements = {{ {here} }} }}"
    _nft(f"{_REMOVE_SHORT_CUTS}table netdev sojourn {{\n{local}\n{chains}}}")


def remove_short_cuts() -> None:
    with suppress(SojournError):  # a kernel that lacks the module has none
        _nft(_REMOVE_SHORT_CUTS)


def remove() -> None:
    _nft(_REMOVE)
    remove_short_cuts()


def _permit(link: str, address: IPv4Address) -> str:
    elements = ", ".join(f'"{link}" . {mac_of(address).hex(":")} . {source}' for source in (address, "127.0.0.1"))
    return f"add element bridge sojourn pods {{ {elements} }}\n"


def _nft(script: str) -> None:
    try:
        subprocess.run(["nft", "-f", "-"], input=script, text=True, capture_output=True, check=True, timeout=30)
    except FileNotFoundError:
        raise SojournError("The migrator needs the `nft` command. Install the package nftables.") from None
    except subprocess.SubprocessError as error:
        raise SojournError(f"nft refused Sojourn's rules: {getattr(error, 'stderr', None) or explain(error)}") from None
