"""This host's part of the overlay network: a bridge and a VXLAN tunnel for each segment, and a link for each pod.

The kernel's list of links is the only record, and each pod's link has the pod's address as its alias. The functions
here block, so the migrator calls them in threads.
"""

import errno
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import Any, TypeVar

from pyroute2 import IPRoute, NetlinkDumpInterrupted, NetlinkError

from sojourn.config import schema
from sojourn.config.schema import LocalSection, NetworkSection
from sojourn.errors import ErrorKind, SojournError
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import firewall, interface_names, network_managers

log = logging.getLogger(__name__)
T = TypeVar("T")
_FLOOD_MAC = "00:00:00:00:00:00"
_LINK_SCOPE, _RTMGRP_LINK = 253, 1
_LISTING_SECONDS = 20.0
# Each change of the rules takes longer for each pod on the fast path. It is therefore rebuilt for the newest pods
# whenever it has grown to the second size.
_FAST_PATH_PODS, _MAX_FAST_PATH_PODS = 128, 160
_BRIDGE_IS_FULL = "One user's tasks can have at most 1,022 links on a host, including those of the last 30 s."
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")
_FORWARDING_WAS_OFF = Path("/run/sojourn/was-no-router")  # exists if it was Sojourn that turned forwarding on
_POD_SETTINGS = {
    f"ipv6/conf/{interface_names.POD_LINK}/disable_ipv6": 1,
    f"ipv4/conf/{interface_names.POD_LINK}/route_localnet": 1,  # for `sojourn forward`
    "mptcp/enabled": 0,  # CRIU cannot save an MPTCP socket. Programs that try one, as Go's do, fall back to TCP.
    # A frozen pod answers no ARP request. These two settings make the packets for such a pod wait, and likewise the
    # packets that a restored pod sends before its link is up.
    f"ipv4/neigh/{interface_names.POD_LINK}/mcast_solicit": 120,
    f"ipv4/neigh/{interface_names.POD_LINK}/unres_qlen_bytes": 8 << 20,
    "ipv4/tcp_retries2": 40,  # TCP retransmits for about an hour before it gives up.
}


@contextmanager
def netlink() -> Iterator[Any]:
    """Open a netlink socket in this thread's network namespace, and turn its errors into `SojournError`."""
    try:
        with IPRoute(groups=0) as handle:
            yield handle
    except NetlinkError as error:
        if error.code == errno.EXFULL:
            raise SojournError(_BRIDGE_IS_FULL) from None
        raise SojournError(f"The kernel refused a change to the pods' network: {os.strerror(error.code)}.") from None


def complete_dump(dump: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Return the complete result of a netlink dump, repeating the dump until it is not interrupted.

    The kernel marks a dump as interrupted if the list changes meanwhile, as it does whenever a pod comes or goes.
    """
    deadline = time.monotonic() + _LISTING_SECONDS
    while time.monotonic() < deadline:
        with netlink() as host, suppress(NetlinkDumpInterrupted):
            return list(dump(host))
    raise SojournError(f"The host's links kept changing for {_LISTING_SECONDS:g} s, so they could not be listed.")


def in_new_thread(work: Callable[[], T]) -> T:
    """Run `work` in a new thread that ends with it, and return the result.

    pyroute2 needs a thread without an event loop, and a thread that has entered a namespace must not be reused.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _links(prefix: str) -> dict[str, int]:
    """Return the index of each link whose name begins with `prefix`, by name."""
    return {name: index for index, name in socket.if_nameindex() if name.startswith(prefix)}


def _exists(link: str) -> bool:
    with suppress(OSError):
        return bool(socket.if_nametoindex(link))
    return False


def forwarder_addresses(known_links: Iterable[str] | None = None) -> tuple[str, ...]:
    """Return the addresses of this host's forwarders and segment listeners, which their links' names encode."""
    prefix = interface_names.FORWARDER_PREFIX
    names = (name for name in (_links(prefix) if known_links is None else known_links) if name.startswith(prefix))
    return tuple(str(IPv4Address(int(name[-8:], 16))) for name in names if _exists(name))


def remove_all() -> None:
    """Remove Sojourn's links and firewall rules, and restore IP forwarding. Refuse if the host still has a pod."""

    def remove() -> None:
        with netlink() as host:
            for prefix in (interface_names.TUNNEL_PREFIX, interface_names.BRIDGE_PREFIX, interface_names.PROBE_TUNNEL):
                for name, index in _links(prefix).items():
                    if name == interface_names.PROBE_TUNNEL or re.fullmatch("sj[bv][0-9a-f]{6}", name):
                        host.link("del", index=index)

    if _links(interface_names.PORT_PREFIX):
        raise SojournError("Tasks still use this host's network. Move or cancel them first.", ErrorKind.REFUSED)
    owner_cgroup = firewall.owner_cgroup(schema.load().local)
    in_new_thread(remove)
    network_managers.remove_files()
    if _FORWARDING_WAS_OFF.exists():
        _FORWARDING.write_text("0")
        _FORWARDING_WAS_OFF.unlink()
    firewall.remove(owner_cgroup)


class Overlay:
    """Creates and removes the bridges, tunnels, links and firewall rules that connect this host's pods."""

    def __init__(self, settings: NetworkSection, local: LocalSection, *, connected: bool = True) -> None:
        """With `connected=False`, pods' links are attached to no bridge, as CRIU's self-test needs."""
        self.settings, self._connected = settings, connected
        self._owner_cgroup = firewall.owner_cgroup(local)
        self._peers: frozenset[str] = frozenset()
        self._addresses: dict[str, IPv4Address] = {}  # by link
        self._segments: dict[str, int] = {}  # by link
        self._gone: set[IPv4Address] = set()  # the pods whose rules have been removed, but not yet their routes
        self._fast_path: dict[str, int] = {}  # the segment of each link that is on the fast path
        self._link_events: socket.socket | None = None
        self._needs_sweep = False
        self._lock = threading.Lock()

    @property
    def links(self) -> list[str]:
        """The links of the pods, and some that have just gone. Asking the kernel takes long if there are many."""
        return list(self._addresses)

    def prepare(self, peers: frozenset[str]) -> None:
        """Set up the firewall and the tunnels for `peers`, the other hosts' addresses, and turn IP forwarding on.

        This can be repeated at any time, and disturbs no pod.
        """

        def work() -> None:
            with netlink() as host:
                self._check_range(peers)
                self._peers = peers
                if interface_names.PROBE_TUNNEL not in _links(interface_names.PROBE_TUNNEL):
                    self._make_tunnel(host, interface_names.PROBE_TUNNEL, interface_names.PROBE_SEGMENT)
                self._install_rules()  # This comes first, so that the tunnels learn nothing more from a former peer.
                for index in _links(interface_names.TUNNEL_PREFIX).values():
                    self._update_flooding(host, index)

        if _FORWARDING.read_text().strip() == "0":
            _FORWARDING_WAS_OFF.parent.mkdir(exist_ok=True)
            _FORWARDING_WAS_OFF.touch()
        with self._lock:
            network_managers.exclude_links()
            in_new_thread(work)
        _FORWARDING.write_text("1")

    def restore_rules(self) -> None:
        """Install all the firewall rules again, after another program has changed them or killed their owner."""
        with self._lock:
            in_new_thread(self._install_rules)

    def make_namespace(self, link: str, address: str, segment: int) -> int:
        """Create a network namespace on a segment, and return its descriptor. The host's end of `link` is left down."""
        fd = new_namespace()
        try:
            self.connect(fd, link, address, segment)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def connect(self, fd: int, link: str, address: str, segment: int) -> None:
        """Put a namespace from `new_namespace` on a segment. The host's end of `link` is left down."""
        interface = IPv4Interface(address)

        def work() -> None:
            with netlink() as host:
                bridge = self._ensure_segment(host, segment) if self._connected else 0
                mac, mtu = interface_names.mac_of(interface.ip).hex(":"), self.settings.mtu
                peer = {"ifname": interface_names.POD_LINK, "net_ns_fd": fd, "address": mac, "mtu": mtu}
                host.link("add", ifname=link, kind="veth", peer=peer, mtu=mtu, master=bridge)
                host.link("set", index=socket.if_nametoindex(link), ifalias=str(interface.ip))
                _disable_ipv6(link)
                if self._connected:
                    host.route("replace", dst=f"{interface.ip}/32", oif=bridge, scope=_LINK_SCOPE)
                    self._allow_pod(link, interface.ip, segment)

        with self._lock:
            in_new_thread(work)
        in_new_thread(lambda: _configure_pod(fd, interface))

    def remove_link(self, link: str) -> None:
        """Remove a link now. It would go with its namespace, but only after the last socket there has timed out."""

        def remove() -> None:
            with netlink() as host, suppress(NetlinkError):
                host.link("del", ifname=link)

        if _exists(link):
            in_new_thread(remove)

    def remove_unused(self) -> None:
        """Remove the routes, rules and segments of pods that have gone."""

        def work() -> None:
            with netlink() as host:
                self._remove_rules(present)
                gone, self._gone = self._gone, set()
                for address in gone - set(self._addresses.values()):
                    with suppress(NetlinkError):
                        host.route("del", dst=f"{address}/32", scope=_LINK_SCOPE)
                for name in _links(interface_names.BRIDGE_PREFIX):
                    if int(name[-6:], 16) not in self._segments.values():
                        for link in (interface_names.tunnel_of(int(name[-6:], 16)), name):
                            with suppress(NetlinkError):
                                host.link("del", ifname=link)

        with self._lock:
            self._needs_sweep |= self._have_links_changed()
            if not self._needs_sweep:
                return
            present = _links(interface_names.PORT_PREFIX)
            has_gone = self._gone or self._addresses.keys() - present.keys()
            if has_gone or (not present and _links(interface_names.BRIDGE_PREFIX)):
                in_new_thread(work)
            self._needs_sweep = False

    def _have_links_changed(self) -> bool:
        """Return whether the kernel has announced a change of a link since the last call. Listing links takes long."""
        if self._link_events is None:
            self._link_events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
            self._link_events.bind((0, _RTMGRP_LINK))
            return True
        has_changed = False
        with suppress(BlockingIOError):
            while True:
                try:
                    self._link_events.recv(1)
                except OSError as error:
                    if error.errno != errno.ENOBUFS:  # That error says that events were lost.
                        raise
                has_changed = True
        return has_changed

    def _allow_pod(self, link: str, address: IPv4Address, segment: int) -> None:
        fast_path = self._fast_path
        can_add = segment in fast_path.values() and link not in fast_path and len(fast_path) < _MAX_FAST_PATH_PODS
        try:
            firewall.allow_pod_on_fast_path(link, address, segment) if can_add else firewall.allow_pod(link, address)
        except SojournError:  # The tables may have been flushed a moment ago.
            self._install_rules()
        else:
            self._addresses[link], self._segments[link], fast_path[link] = address, segment, segment
            if not can_add:
                self._update_fast_path()

    def _remove_rules(self, present: Mapping[str, int]) -> None:
        """Remove the rules of the links that are not present. If anything is not as expected, rebuild all rules."""
        gone = {link: address for link, address in self._addresses.items() if link not in present}
        if gone and present.keys() <= self._segments.keys():
            with suppress(SojournError):
                firewall.forget_pods(gone)
                self._gone.update(gone.values())
                self._addresses = {link: address for link, address in self._addresses.items() if link in present}
                self._segments = {link: segment for link, segment in self._segments.items() if link in present}
                return self._update_fast_path()
        return self._install_rules()

    def _install_rules(self) -> None:
        """Rebuild the firewall rules from the kernel's list of links."""
        links = {link.get("ifname"): link for link in complete_dump(lambda host: host.get_links())}
        ports = {name: link for name, link in links.items() if name.startswith(interface_names.PORT_PREFIX)}
        self._gone |= {address for link, address in self._addresses.items() if link not in ports}
        self._addresses = {name: IPv4Address(alias) for name, port in ports.items() if (alias := port.get("ifalias"))}
        firewall.ensure_owner(self._owner_cgroup)
        firewall.install(self.settings, self._peers, self._addresses, _FORWARDING_WAS_OFF.exists())
        bridges = {index: int(name[-6:], 16) for name, index in _links(interface_names.BRIDGE_PREFIX).items()}
        masters = {name: port.get("master") for name, port in ports.items()}
        self._segments = {name: bridges[master] for name, master in masters.items() if master in bridges}
        self._update_fast_path()

    def _update_fast_path(self) -> None:
        present = _links(interface_names.PORT_PREFIX)
        links = sorted(present.keys() & self._addresses.keys() & self._segments.keys(), key=lambda link: present[link])
        pods = {link: (self._addresses[link], self._segments[link]) for link in links[-_FAST_PATH_PODS:]}
        self._fast_path = {}
        try:
            firewall.install_fast_path((self.settings.addresses[1], *(self._addresses[link] for link in links)), pods)
            self._fast_path = {link: segment for link, (_, segment) in pods.items()}
        except SojournError as error:
            # A link can vanish with its namespace at any moment. If one just has, try again without it.
            if pods.keys() - _links(interface_names.PORT_PREFIX).keys():
                self._update_fast_path()
            else:
                log.warning("Pods' frames go through the bridge for now, which is slower. %s", error)
                firewall.remove_fast_path()

    def _ensure_segment(self, host: Any, segment: int) -> int:
        """Create a segment's bridge and tunnel if they are missing, and return the bridge's index."""
        bridge, tunnel = interface_names.bridge_of(segment), interface_names.tunnel_of(segment)
        gateway = self.settings.addresses[1]
        if not _exists(tunnel):
            if not _exists(bridge):
                mac = interface_names.mac_of(gateway).hex(":")
                host.link("add", ifname=bridge, kind="bridge", address=mac, mtu=self.settings.mtu, br_mcast_snooping=0)
            _disable_ipv6(bridge)
            host.addr("replace", index=(index := socket.if_nametoindex(bridge)), address=str(gateway), prefixlen=32)
            host.link("set", index=index, state="up")
            self._update_flooding(host, self._make_tunnel(host, tunnel, segment, master=index))
        return socket.if_nametoindex(bridge)

    def _make_tunnel(self, host: Any, name: str, segment: int, **more: int) -> int:
        port = self.settings.port
        vxlan = {"vxlan_id": segment, "vxlan_port": port, "vxlan_learning": 1}
        try:
            host.link("add", ifname=name, kind="vxlan", **vxlan, mtu=self.settings.mtu, **more)
            _disable_ipv6(name)
            host.link("set", index=socket.if_nametoindex(name), state="up")
        except NetlinkError as error:
            with suppress(NetlinkError):
                host.link("del", ifname=name)
            problem = f"No VXLAN tunnel can be made on UDP port {port}: {os.strerror(error.code)}."
            raise SojournError(f"{problem} Load the module vxlan, or choose another network.port.") from None
        return socket.if_nametoindex(name)

    def _update_flooding(self, host: Any, index: int) -> None:
        """Make a tunnel send each frame for an unknown pod to every peer, which needs no multicast.

        Also delete the learned entries that point at a host which is no longer a peer. A pod that only listens sends no
        frame that would correct such an entry.
        """
        entries = complete_dump(lambda host: host.fdb("dump"))
        targets = {(one.get("lladdr"), one.get("dst")) for one in entries if one["ifindex"] == index and one.get("dst")}
        for peer in self._peers - {target for mac, target in targets if mac == _FLOOD_MAC}:
            host.fdb("append", ifindex=index, lladdr=_FLOOD_MAC, dst=peer)
        for mac, target in targets:
            if target not in self._peers:
                try:
                    host.fdb("del", ifindex=index, lladdr=mac, dst=target)
                except NetlinkError as error:
                    if error.code != errno.ENOENT:  # The entry may have been learned anew since the dump.
                        raise

    def _check_range(self, peers: frozenset[str]) -> None:
        """Refuse a network.range that overlaps a peer, a name server or a network that this host already reaches."""
        network, our_bridges = self.settings.addresses, _links(interface_names.BRIDGE_PREFIX).values()
        clashes = {f"the host {peer}": IPv4Network(peer) for peer in peers}
        for server in re.findall(r"^nameserver\s+(\d+(?:\.\d+){3})\s*$", read("/etc/resolv.conf"), re.MULTILINE):
            clashes[f"the name server {server}"] = IPv4Network(server)
        for route in complete_dump(lambda host: host.get_routes(family=socket.AF_INET)):
            # A wider route through a gateway, such as one to 10.0.0.0/8, does not show that this range is in use.
            is_wider_route = route["dst_len"] < network.prefixlen and route.get("gateway")
            if route["dst_len"] and not is_wider_route and route.get("oif") not in our_bridges:
                reached = IPv4Network(f"{route.get('dst')}/{route['dst_len']}")
                clashes[f"{reached}, which this host reaches without it"] = reached
        for description, other in clashes.items():
            if other.overlaps(network):
                problem = f"network.range {network} collides with {description}."
                raise SojournError(f"{problem} Choose a range that the site does not use.", ErrorKind.USAGE)


def new_namespace() -> int:
    """Create a network namespace that has only its loopback, and return its descriptor."""

    def create() -> int:
        syscalls.unshare(syscalls.CLONE_NEWNET)
        syscalls.set_link("lo", up=True)
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    return in_new_thread(create)


def _disable_ipv6(link: str) -> None:
    with suppress(FileNotFoundError):
        Path(f"/proc/sys/net/ipv6/conf/{link}/disable_ipv6").write_text("1")


def _configure_pod(fd: int, interface: IPv4Interface) -> None:
    """Enter a new pod's network namespace, and set its sysctls, address and default route."""
    syscalls.setns(fd, syscalls.CLONE_NEWNET)
    for name, value in _POD_SETTINGS.items():
        with suppress(FileNotFoundError):  # The kernel may lack IPv6 or MPTCP.
            Path("/proc/sys/net", name).write_text(str(value))
    with netlink() as pod:
        index = socket.if_nametoindex(interface_names.POD_LINK)
        pod.addr("add", index=index, address=str(interface.ip), prefixlen=interface.network.prefixlen)
        pod.link("set", index=index, state="up")
        pod.route("add", gateway=str(interface.network[1]), oif=index)
