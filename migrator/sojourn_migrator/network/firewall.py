"""Installs Sojourn's nftables tables. They never let through what another firewall blocks."""

import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv4Address

from sojourn.config.schema import NetworkSection
from sojourn.errors import SojournError, explain
from sojourn.model.record import SEGMENT_BASE
from sojourn_migrator.network.interface_names import BRIDGE_PREFIX, PORT_PREFIX, TUNNEL_PREFIX, mac_of, tunnel_of

_REMOVE = "".join(f"table {family} sojourn\ndelete table {family} sojourn\n" for family in ("ip", "bridge"))
_REMOVE_FAST_PATH = "table netdev sojourn\ndelete table netdev sojourn\n"
# The rules allow 127.0.0.1 on a segment, because that is how `sojourn forward` reaches a server on a pod's loopback.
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
# The rule for a host that did not forward packets before Sojourn turned forwarding on, and must not become a router.
# Containers and virtual machines keep working, because they are behind bridges as pods are.
_NO_TRANSIT = 'meta iifkind "bridge" accept; meta oifkind "bridge" accept; drop'


def install(
    settings: NetworkSection, members: Iterable[str], pods: Mapping[str, IPv4Address], no_transit: bool
) -> None:
    """Replace the ip and bridge tables in one transaction, so that no traffic is disturbed.

    `members` are the other hosts' addresses, and `pods` has each pod's address by the name of its link. With
    `no_transit`, the host forwards only traffic that enters or leaves through a bridge.
    """
    # Sojourn's tunnel packets are recognised by their VXLAN number, since other tunnels may use the same port.
    our_vxlan = f"udp dport {settings.port} @th,96,4 {SEGMENT_BASE >> 20}"
    gateway = settings.addresses[1]
    prefixes = {"port": PORT_PREFIX, "bridge": BRIDGE_PREFIX, "tunnel": TUNNEL_PREFIX}
    addresses = {"network": settings.addresses, "gateway": gateway, "gateway_mac": mac_of(gateway).hex(":")}
    rules = _RULES.format(**prefixes, **addresses, ours=our_vxlan, transit=_NO_TRANSIT if no_transit else "")
    peers = [f"add element {family} sojourn members {{ {peer} }}\n" for peer in members for family in ("ip", "bridge")]
    _nft("".join([_REMOVE, rules, *peers, *(_allow_command(*pod) for pod in pods.items())]))


def allow_pod(link: str, address: IPv4Address) -> None:
    """Let a pod's link send frames, but only with the pod's own MAC and IP address, or with 127.0.0.1."""
    _nft(_allow_command(link, address))


def install_fast_path(gateway: IPv4Address, pods: Mapping[str, tuple[IPv4Address, int]]) -> None:
    """Install rules that pass frames directly between each pod's link and its tunnel, bypassing the bridge.

    The bridge and its hooks would add a fifth to a round trip. A frame that these rules miss still takes the bridge.
    `pods` has the address and segment of each link, with the oldest link first.
    """
    local_macs = ", ".join({mac_of(ip).hex(":") for ip in (gateway, *(address for address, _ in pods.values()))})
    rules: dict[str, list[str]] = {}
    for link, (address, segment) in reversed(list(pods.items())):
        mac, tunnel = mac_of(address).hex(":"), tunnel_of(segment)
        rules[link] = [f'@ll,0,16 0x0253 ether saddr {mac} ip saddr {address} ether daddr != @here fwd to "{tunnel}"']
        rules.setdefault(tunnel, []).append(f'ether daddr {mac} fwd to "{link}"')
    chains = "".join(
        f'chain c{number} {{ type filter hook ingress device "{link}" priority 0; {"; ".join(lines)}; }}\n'
        for number, (link, lines) in enumerate(rules.items())
    )
    local_set = f"set here {{ type ether_addr; elements = {{ {local_macs} }} }}"
    _nft(f"{_REMOVE_FAST_PATH}table netdev sojourn {{\n{local_set}\n{chains}}}")


def remove_fast_path() -> None:
    with suppress(SojournError):  # A kernel without nftables' netdev family has no such rules.
        _nft(_REMOVE_FAST_PATH)


def remove() -> None:
    _nft(_REMOVE)
    remove_fast_path()


def _allow_command(link: str, address: IPv4Address) -> str:
    elements = ", ".join(f'"{link}" . {mac_of(address).hex(":")} . {source}' for source in (address, "127.0.0.1"))
    return f"add element bridge sojourn pods {{ {elements} }}\n"


def _nft(script: str) -> None:
    try:
        subprocess.run(["nft", "-f", "-"], input=script, text=True, capture_output=True, check=True, timeout=30)
    except FileNotFoundError:
        raise SojournError("The migrator needs the `nft` command. Install the package nftables.") from None
    except subprocess.SubprocessError as error:
        raise SojournError(f"nft refused Sojourn's rules: {getattr(error, 'stderr', None) or explain(error)}") from None
