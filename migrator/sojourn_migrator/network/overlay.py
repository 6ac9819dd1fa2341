"""This host's part of the overlay: for each segment a bridge and a VXLAN tunnel, and for each pod a link.

The kernel's own list of links is the only record: a pod's link has its address as its alias. All of it blocks, so it is
called in threads.
"""

import errno
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import Any, TypeVar

from pyroute2 import IPRoute, NetlinkDumpInterrupted, NetlinkError

from sojourn.config.schema import Network
from sojourn.errors import ErrorKind, SojournError
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import firewall, interface_names

log = logging.getLogger(__name__)
T = TypeVar("T")
_EVERYBODY = "00:00:00:00:00:00"
_LINK_SCOPE = 253
_LISTING_SECONDS = 20.0
_FORWARDING, _WAS_NO_ROUTER = Path("/proc/sys/net/ipv4/ip_forward"), Path("/run/sojourn/was-no-router")
_POD_SETTINGS = {
    f"ipv6/conf/{interface_names.POD_LINK}/disable_ipv6": 1,
    f"ipv4/conf/{interface_names.POD_LINK}/route_localnet": 1,  # for `forward`
    "mptcp/enabled": 0,  # CRIU cannot save such a socket. Go and others that try one fall back to TCP.
    # A frozen pod answers nothing. What is sent to it waits, as does what a restored pod sends before its link is up.
    f"ipv4/neigh/{interface_names.POD_LINK}/mcast_solicit": 120,
    f"ipv4/neigh/{interface_names.POD_LINK}/unres_qlen_bytes": 8 << 20,
    "ipv4/tcp_retries2": 40,  # about an hour
}


@contextmanager
def routes() -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as handle:
            yield handle
    except NetlinkError as error:
        raise SojournError(f"The kernel refused a change to the pods' network: {os.strerror(error.code)}.") from None


def whole_list(dump: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The kernel disowns a list that changed while it was being read, as it does whenever a pod comes or goes."""
    deadline = time.monotonic() + _LISTING_SECONDS
    while time.monotonic() < deadline:
        with routes() as host, suppress(NetlinkDumpInterrupted):
            return list(dump(host))
    raise SojournError(f"The host's links kept changing for {_LISTING_SECONDS:g} s, so they could not be listed.")


def apart(work: Callable[[], T]) -> T:
    """In a thread that ends with it: pyroute2 wants one without an event loop, and a thread keeps its namespace."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _links(prefix: str) -> dict[str, int]:
    return {name: index for index, name in socket.if_nameindex() if name.startswith(prefix)}


def docked_addresses() -> tuple[str, ...]:
    return tuple(str(IPv4Address(int(name[-8:], 16))) for name in _links(interface_names.DOCK_PREFIX))


def remove_all() -> None:
    """Of a host that has no pod."""

    def remove() -> None:
        with routes() as host:
            for prefix in (interface_names.TUNNEL_PREFIX, interface_names.BRIDGE_PREFIX, interface_names.PROBE_TUNNEL):
                for name, index in _links(prefix).items():
                    if name == interface_names.PROBE_TUNNEL or re.fullmatch("sj[bv][0-9a-f]{6}", name):
                        host.link("del", index=index)

    if _links(interface_names.PORT_PREFIX):
        raise SojournError("Tasks still use this host's network. Move or cancel them first.", ErrorKind.REFUSED)
    apart(remove)
    if _WAS_NO_ROUTER.exists():
        _FORWARDING.write_text("0")
        _WAS_NO_ROUTER.unlink()
    firewall.remove()


class Overlay:
    def __init__(self, settings: Network, *, connected: bool = True) -> None:
        """Unless `connected`, a pod's link leads nowhere."""
        self.settings, self._connected = settings, connected
        self._peers: frozenset[str] = frozenset()
        self._permitted: dict[str, IPv4Address] = {}
        self._segments: dict[str, int] = {}  # by link
        self._turn = threading.Lock()

    def prepare(self, peers: frozenset[str]) -> None:
        """Can be repeated, and disturbs no pod. `peers` are the other hosts' addresses."""

        def work() -> None:
            with routes() as host:
                self._check_range(peers)
                self._peers = peers
                if interface_names.PROBE_TUNNEL not in _links(interface_names.PROBE_TUNNEL):
                    self._make_tunnel(host, interface_names.PROBE_TUNNEL, interface_names.PROBE_SEGMENT)
                self._install()  # first, so that a former peer teaches the tunnels nothing more
                for index in _links(interface_names.TUNNEL_PREFIX).values():
                    self._flood(host, index)

        if _FORWARDING.read_text().strip() == "0":
            _WAS_NO_ROUTER.parent.mkdir(exist_ok=True)
            _WAS_NO_ROUTER.touch()
        with self._turn:
            apart(work)
        _FORWARDING.write_text("1")

    def make_namespace(self, link: str, address: str, segment: int) -> int:
        """Returns a descriptor of a new network namespace. The host's end of its link is down."""
        interface = IPv4Interface(address)

        def make() -> int:
            with routes() as host:
                host.link_lookup(ifname="lo")  # opens the socket, which then stays in the host's namespace
                bridge = self._segment(host, segment) if self._connected else 0
                fd = apart(_new_namespace)
                try:
                    mac, mtu = interface_names.mac_of(interface.ip).hex(":"), self.settings.mtu
                    peer = {"ifname": interface_names.POD_LINK, "net_ns_fd": fd, "address": mac, "mtu": mtu}
                    host.link("add", ifname=link, kind="veth", peer=peer, mtu=mtu, master=bridge)
                    host.link("set", index=socket.if_nametoindex(link), ifalias=str(interface.ip))
                    _without_ipv6(link)
                    if self._connected:
                        host.route("replace", dst=f"{interface.ip}/32", oif=bridge, scope=_LINK_SCOPE)
                        firewall.permit(link, interface.ip)
                        self._permitted[link], self._segments[link] = interface.ip, segment
                        self._cut_short()
                    apart(lambda: _furnish(fd, interface))
                except BaseException:
                    os.close(fd)
                    raise
            return fd

        with self._turn:
            return apart(make)

    def remove_link(self, link: str) -> None:
        """A namespace takes its link with it, but not before its last socket has timed out."""

        def remove() -> None:
            with routes() as host, suppress(NetlinkError):
                host.link("del", ifname=link)

        if link in _links(link):
            apart(remove)

    def sweep(self) -> None:
        """Takes away the routes, rules and segments of pods that have gone."""

        def work() -> None:
            with routes() as host:
                before = set(self._permitted.values())
                ports = self._install()
                for address in before - set(self._permitted.values()):
                    with suppress(NetlinkError):
                        host.route("del", dst=f"{address}/32", scope=_LINK_SCOPE)
                for name, index in _links(interface_names.BRIDGE_PREFIX).items():
                    if all(port.get("master") != index for port in ports):
                        for link in (interface_names.tunnel_of(int(name[-6:], 16)), name):
                            with suppress(NetlinkError):
                                host.link("del", ifname=link)

        with self._turn:
            present = _links(interface_names.PORT_PREFIX)
            if self._permitted.keys() - present.keys() or (not present and _links(interface_names.BRIDGE_PREFIX)):
                apart(work)

    def _install(self) -> list[Any]:
        ports = [
            link
            for link in whole_list(lambda host: host.get_links())
            if link.get("ifname").startswith(interface_names.PORT_PREFIX)
        ]
        self._permitted = {
            port.get("ifname"): IPv4Address(port.get("ifalias")) for port in ports if port.get("ifalias")
        }
        firewall.install(self.settings, self._peers, self._permitted, _WAS_NO_ROUTER.exists())
        bridges = {index: int(name[-6:], 16) for name, index in _links(interface_names.BRIDGE_PREFIX).items()}
        self._segments = {
            port.get("ifname"): bridges[port.get("master")] for port in ports if port.get("master") in bridges
        }
        self._cut_short()
        return ports

    def _cut_short(self) -> None:
        present = _links(interface_names.PORT_PREFIX)
        links = sorted(present.keys() & self._permitted.keys() & self._segments.keys(), key=lambda link: present[link])
        pods = {link: (self._permitted[link], self._segments[link]) for link in links}
        try:
            firewall.cut_short(self.settings.addresses[1], pods)
        except SojournError as error:
            if (
                pods.keys() - _links(interface_names.PORT_PREFIX).keys()
            ):  # a link goes with its namespace, at any moment
                self._cut_short()
            else:
                log.warning("Pods' frames take the longer way for now. %s", error)
                firewall.remove_short_cuts()

    def _segment(self, host: Any, segment: int) -> int:
        bridge, tunnel, gateway = (
            interface_names.bridge_of(segment),
            interface_names.tunnel_of(segment),
            self.settings.addresses[1],
        )
        if tunnel not in _links(tunnel):
            if bridge not in _links(bridge):
                mac = interface_names.mac_of(gateway).hex(":")
                host.link("add", ifname=bridge, kind="bridge", address=mac, mtu=self.settings.mtu, br_mcast_snooping=0)
            _without_ipv6(bridge)
            host.addr("replace", index=(index := socket.if_nametoindex(bridge)), address=str(gateway), prefixlen=32)
            host.link("set", index=index, state="up")
            self._flood(host, self._make_tunnel(host, tunnel, segment, master=index))
        return socket.if_nametoindex(bridge)

    def _make_tunnel(self, host: Any, name: str, segment: int, **more: int) -> int:
        port, mtu = self.settings.port, self.settings.mtu
        try:
            host.link(
                "add", ifname=name, kind="vxlan", vxlan_id=segment, vxlan_port=port, vxlan_learning=1, mtu=mtu, **more
            )
            _without_ipv6(name)
            host.link("set", index=socket.if_nametoindex(name), state="up")
        except NetlinkError as error:
            with suppress(NetlinkError):
                host.link("del", ifname=name)
            problem = f"No VXLAN tunnel can be made on UDP port {port}: {os.strerror(error.code)}."
            raise SojournError(f"{problem} Load the module vxlan, or choose another network.port.") from None
        return socket.if_nametoindex(name)

    def _flood(self, host: Any, index: int) -> None:
        """A frame for a pod whose place is not known goes to every other host. That needs no multicast.

        A place that is no longer a peer's address is unlearnt: a pod that only listens would never correct it.
        """
        entries = whole_list(lambda host: host.fdb("dump"))
        places = {(one.get("lladdr"), one.get("dst")) for one in entries if one["ifindex"] == index and one.get("dst")}
        for peer in self._peers - {place for mac, place in places if mac == _EVERYBODY}:
            host.fdb("append", ifindex=index, lladdr=_EVERYBODY, dst=peer)
        for mac, place in places:
            if place not in self._peers:
                try:
                    host.fdb("del", ifindex=index, lladdr=mac, dst=place)
                except NetlinkError as error:
                    if error.code != errno.ENOENT:  # it may have been learnt anew since the list was read
                        raise

    def _check_range(self, peers: frozenset[str]) -> None:
        network, ours = self.settings.addresses, _links(interface_names.BRIDGE_PREFIX).values()
        clashes = {f"the host {peer}": IPv4Network(peer) for peer in peers}
        for server in re.findall(r"^nameserver\s+(\d+(?:\.\d+){3})\s*$", read("/etc/resolv.conf"), re.MULTILINE):
            clashes[f"the name server {server}"] = IPv4Network(server)
        for route in whole_list(lambda host: host.get_routes(family=socket.AF_INET)):
            # A wider route, like one to all of 10.0.0.0/8, says nothing of whether this part of it is in use.
            if (
                route.get("oif") not in ours
                and route["dst_len"]
                and (route["dst_len"] >= network.prefixlen or not route.get("gateway"))
            ):
                reached = IPv4Network(f"{route.get('dst')}/{route['dst_len']}")
                clashes[f"{reached}, which this host reaches without it"] = reached
        for words in (words for words, theirs in clashes.items() if theirs.overlaps(network)):
            raise SojournError(
                f"network.range {network} collides with {words}. Choose a range that the site does not use.",
                ErrorKind.USAGE,
            )


def _new_namespace() -> int:
    syscalls.unshare(syscalls.CLONE_NEWNET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _without_ipv6(link: str) -> None:
    with suppress(FileNotFoundError):
        Path(f"/proc/sys/net/ipv6/conf/{link}/disable_ipv6").write_text("1")


def _furnish(fd: int, interface: IPv4Interface) -> None:
    syscalls.setns(fd, syscalls.CLONE_NEWNET)
    for name, value in _POD_SETTINGS.items():
        with suppress(FileNotFoundError):  # the kernel may have no IPv6
            Path("/proc/sys/net", name).write_text(str(value))
    with routes() as pod:
        pod.link("set", index=1, state="up")
        index = socket.if_nametoindex(interface_names.POD_LINK)
        pod.addr("add", index=index, address=str(interface.ip), prefixlen=interface.network.prefixlen)
        pod.link("set", index=index, state="up")
        pod.route("add", gateway=str(interface.network[1]), oif=index)
