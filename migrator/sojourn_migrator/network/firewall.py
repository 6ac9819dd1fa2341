"""Installs Sojourn's nftables tables. They never let through what another firewall blocks.

The rules exist twice, so that no single event leaves the host without them. No other program can flush or change the
owned tables, but they vanish if the table owner is killed. The ordinary tables need no process, but anyone with root's
rights can flush them.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv4Address

from sojourn.config.schema import LocalSection, NetworkSection
from sojourn.errors import SojournError
from sojourn.model.record import SEGMENT_BASE
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.network import table_owner
from sojourn_migrator.network.interface_names import BRIDGE_PREFIX, PORT_PREFIX, TUNNEL_PREFIX, mac_of, tunnel_of

TABLE, OWNED_TABLE = "sojourn", "sojourn_owned"
# The owned tables come first, because `TableWatch` learns from their events which other events are Sojourn's own.
_FLAGS = {OWNED_TABLE: "flags owner;", TABLE: ""}
_FAMILIES = ("ip", "bridge")
# Declaring a table before it is deleted makes the deletion succeed whether or not the table exists.
_REMOVE = "".join(
    f"table {family} {table} {{ {flags} }}\ndelete table {family} {table}\n"
    for table, flags in _FLAGS.items()
    for family in _FAMILIES
)
_REMOVE_FAST_PATH = "table netdev sojourn\ndelete table netdev sojourn\n"
# The rules allow 127.0.0.1 on a segment, because that is how `sojourn forward` reaches a server on a pod's loopback.
_RULES = """
table bridge {table} {{
    {flags}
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
table ip {table} {{
    {flags}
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


def owner_cgroup(local: LocalSection) -> Cgroup:
    """Return the table owner's cgroup, which is outside the migrator's and beside that of the keepers."""
    return Cgroup(f"{local.keeper_cgroup}-firewall")


def ensure_owner(cgroup: Cgroup) -> None:
    if not table_owner.is_running():
        cgroup.create()
        table_owner.start(cgroup.procs_files())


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
    values = {**prefixes, **addresses, "ours": our_vxlan, "transit": _NO_TRANSIT if no_transit else ""}
    script = [_REMOVE, *(_RULES.format(**values, table=table, flags=flags) for table, flags in _FLAGS.items())]
    if peers := ", ".join(members):
        script += [f"add element {family} {table} members {{ {peers} }}\n" for table in _FLAGS for family in _FAMILIES]
    table_owner.run("".join([*script, *(_elements_command("add", *pod) for pod in pods.items())]))


def allow_pod(link: str, address: IPv4Address) -> None:
    """Let a pod's link send frames, but only with the pod's own MAC and IP address, or with 127.0.0.1."""
    table_owner.run(_elements_command("add", link, address))


def forget_pods(pods: Mapping[str, IPv4Address]) -> None:
    table_owner.run("".join(_elements_command("delete", *pod) for pod in pods.items()))


def install_fast_path(local: Iterable[IPv4Address], pods: Mapping[str, tuple[IPv4Address, int]]) -> None:
    """Install rules that pass frames directly between each pod's link and its tunnel, bypassing the bridge.

    The bridge and its hooks would add a fifth to a round trip. A frame that these rules miss still takes the bridge.
    `local` has all the addresses on this host. `pods` has the address and segment of each link that gets such rules,
    with the oldest link first.
    """
    local_macs = ", ".join({mac_of(address).hex(":") for address in local})
    table = f"table netdev sojourn {{ set here {{ type ether_addr; elements = {{ {local_macs} }} }}; }}\n"
    tunnels = (_ingress_chain(tunnel_of(segment)) for segment in {segment for _, segment in pods.values()})
    rules = (_fast_path_rules(link, *pod) for link, pod in pods.items())
    table_owner.run("".join((_REMOVE_FAST_PATH, table, *tunnels, *rules)))


def allow_pod_on_fast_path(link: str, address: IPv4Address, segment: int) -> None:
    """Like `allow_pod`, and also add the pod to the fast path, which must have another pod of the segment."""
    local = f"add element netdev sojourn here {{ {mac_of(address).hex(':')} }}\n"
    table_owner.run(_elements_command("add", link, address) + local + _fast_path_rules(link, address, segment))


def _ingress_chain(link: str) -> str:
    return f'add chain netdev sojourn {link} {{ type filter hook ingress device "{link}" priority 0; }}\n'


def _fast_path_rules(link: str, address: IPv4Address, segment: int) -> str:
    """Return the commands for one pod. Its tunnel's rule goes first, as an older link may have the same address."""
    mac, tunnel = mac_of(address).hex(":"), tunnel_of(segment)
    outward = f'@ll,0,16 0x0253 ether saddr {mac} ip saddr {address} ether daddr != @here fwd to "{tunnel}"'
    inward = f'ether daddr {mac} fwd to "{link}"'
    rules = f"add rule netdev sojourn {link} {outward}\ninsert rule netdev sojourn {tunnel} {inward}\n"
    return _ingress_chain(link) + rules


def remove_fast_path() -> None:
    with suppress(SojournError):  # A kernel without nftables' netdev family has no such rules.
        table_owner.run(_REMOVE_FAST_PATH)


def remove(cgroup: Cgroup) -> None:
    """Remove all the tables, and then the table owner with its cgroup."""
    ensure_owner(cgroup)
    table_owner.run(_REMOVE)
    remove_fast_path()
    cgroup.kill_and_wait()
    cgroup.remove()
    table_owner.remove_socket()


def _elements_command(verb: str, link: str, address: IPv4Address) -> str:
    elements = ", ".join(f'"{link}" . {mac_of(address).hex(":")} . {source}' for source in (address, "127.0.0.1"))
    return "".join(f"{verb} element bridge {table} pods {{ {elements} }}\n" for table in _FLAGS)
