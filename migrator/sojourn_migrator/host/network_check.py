"""Tests for `sojourn doctor` whether a firewall or the network blocks the daemons or the pods."""

import asyncio
import os
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.model.record import Record
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import BALANCER_PORT, MIGRATOR_PORT, Origin, Transport
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.overlay import Overlay, in_new_thread, netlink
from sojourn_migrator.stream import tcp_connection

MAX_PEERS = 64
_HOST_ADDRESS, _OUTSIDE_ADDRESS = "169.254.83.1", "169.254.83.2"
_FORWARD_SECONDS = 0.25
_TRIES = 4
_CONNECT_SECONDS = 2.5  # long enough for a lost SYN to be sent again, which happens after 1 s
_PORTS = {Role.BALANCER: (BALANCER_PORT,), Role.MIGRATOR: (MIGRATOR_PORT, tcp_connection.PORT)}


class PortResults(Record, frozen=True):
    """The result of connecting to each TCP port of one host's daemons."""

    host: str  # the other host of the test, whichever side made the connections
    tried: tuple[int, ...]
    closed: tuple[int, ...]


class NetworkFindings(Record, frozen=True):
    """The migrator's reply to `CheckNetwork`, which tells doctor what traffic gets through."""

    forwarded: bool  # whether this host forwards traffic between a pod and the outside
    unreached: tuple[str, ...]  # the hosts that this host's tunnel packets do not reach
    unheard: tuple[str, ...]  # the hosts whose tunnel packets do not reach this host
    outbound: tuple[PortResults, ...] = field(default=(), name="outward")  # each host's ports, as this host finds them
    inbound: tuple[PortResults, ...] = field(default=(), name="inward")  # this host's ports, as the others find them


class CheckNetwork(envelope.Call[NetworkFindings], frozen=True):
    """`sojourn doctor`, run by root, asks its host's migrator to test the network. The reply has the findings."""

    wire_name = "Examine"


class CountProbes(envelope.Call[int], frozen=True):
    """A migrator asks another how many test packets its probe tunnel has received so far. The reply is that count.

    With `send`, the other migrator first sends some test packets to the caller.
    """

    wire_name = "Echo"

    send: bool


class TryPorts(envelope.Call[PortResults], frozen=True):
    """A migrator asks another to connect to the caller's TCP ports. The reply says which ports did not open."""

    wire_name = "Knock"


class NetworkCheck:
    """Tests the network between this host and the others, and answers the other hosts' tests."""

    def __init__(
        self, overlay: Overlay, transport: Transport, host: str, sync_peers: Callable[[], Awaitable[None]]
    ) -> None:
        """`sync_peers` updates the overlay's peers, so that a host that has only just joined is not blocked."""
        self._overlay, self._transport, self._host, self._sync_peers = overlay, transport, host, sync_peers
        self._lock = asyncio.Lock()

    async def check(self) -> NetworkFindings:
        """Test the TCP ports and the tunnels in both directions, and whether this host forwards its pods' traffic."""
        hosts, unreached, unheard = self._transport.members.hosts(), [], []
        others = [host for host in hosts if host != self._host][:MAX_PEERS]
        balancers = [one.host for one in self._transport.members.balancers()]
        async with self._lock:
            await self._sync_peers()
            outbound, inbound = await asyncio.gather(
                asyncio.gather(*map(self._try_ports, dict.fromkeys([self._host, *balancers, *others]))),
                asyncio.gather(*map(self._request_port_test, others)),
            )
            counts = await asyncio.gather(*(self._remote_count(host, send=False) for host in others))
            for host, their_count in zip(others, counts, strict=True):
                if their_count is not None:
                    our_count = _received_count()
                    await self._send_probes(host)
                    await self._remote_count(host, send=True)
                    await asyncio.sleep(0.02)
                    unreached += [host] * (await self._remote_count(host, send=False) == their_count)
                    unheard += [host] * (_received_count() == our_count)
            forwarded = await asyncio.to_thread(self._forwards)
        answered = tuple(filter(None, inbound))
        return NetworkFindings(forwarded, tuple(unreached), tuple(unheard), tuple(outbound), answered)

    async def try_caller_ports(self, origin: Origin, _: TryPorts) -> PortResults:
        await self._sync_peers()
        return replace(await self._try_ports(origin.member.host), host=self._host)

    async def _try_ports(self, host: str) -> PortResults:
        endpoints = [(one, port) for one in self._transport.members.listed(host) for port in _PORTS.get(one.role, ())]
        results = await asyncio.gather(*(is_open(one.address or host, port) for one, port in endpoints))
        ports = [port for _, port in endpoints]
        return PortResults(host, tuple(ports), tuple(port for port, ok in zip(ports, results, strict=True) if not ok))

    async def _request_port_test(self, host: str) -> PortResults | None:
        """Ask another host to try this host's ports. Return None if it does not answer."""
        with suppress(SojournError):
            return await self._transport.ask_migrator(host, TryPorts(), 2 * _CONNECT_SECONDS)
        return None

    async def count_probes(self, origin: Origin, request: CountProbes) -> int:
        if request.send:
            await self._send_probes(origin.member.host)
        return _received_count()

    async def _remote_count(self, host: str, *, send: bool) -> int | None:
        """Return how many test packets another host has received, or None if it does not answer."""
        with suppress(SojournError):  # Another of doctor's checks reports silent hosts.
            return await self._transport.ask_migrator(host, CountProbes(send), 1.0)
        return None

    async def _send_probes(self, host: str) -> None:
        """Send VXLAN packets to a host's probe tunnel. They are as large as the largest that a pod can send."""
        settings, peer = self._overlay.settings, self._transport.members.find(host, Role.MIGRATOR)
        vxlan_header = struct.pack("!II", 1 << 27, interface_names.PROBE_SEGMENT << 8)
        # The frame is a broadcast, with the EtherType that is reserved for experiments.
        packet = vxlan_header + b"\xff" * 6 + b"\x02" * 6 + b"\x88\xb5" + bytes(settings.mtu)
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for _ in range(_TRIES):
                await asyncio.to_thread(sender.sendto, packet, (peer.address or host, settings.port))

    def _forwards(self) -> bool:
        """Return whether this host forwards traffic between a pod and the outside.

        The test uses a pod's namespace on a segment of its own, and a second namespace that stands in for the outside.
        """
        network, token = self._overlay.settings.addresses, secrets.token_hex(4)
        link, outer = f"{interface_names.PORT_PREFIX}{token}", f"{interface_names.OUTSIDE_PREFIX}{token}"
        with ExitStack() as stack:
            address = f"{network[-2]}/{network.prefixlen}"
            pod = self._overlay.make_namespace(link, address, interface_names.PROBE_SEGMENT - 1)
            stack.callback(os.close, pod)
            stack.callback(self._overlay.remove_link, link)
            syscalls.set_link(link, up=True)
            stack.callback(self._overlay.remove_link, outer)
            server = stack.enter_context(in_new_thread(lambda: _outside_socket(outer)))
            with in_network(pod):
                client = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            for end in (client, server):
                end.settimeout(_FORWARD_SECONDS)
            for _ in range(2 * _TRIES):
                with suppress(OSError):
                    client.sendto(b"there?", server.getsockname())
                    server.sendto(*server.recvfrom(16))
                    return bool(client.recv(16))
        return False


async def is_open(address: str, port: int) -> bool:
    with suppress(OSError, UnicodeError):
        async with asyncio.timeout(_CONNECT_SECONDS):
            (await asyncio.open_connection(address, port, family=socket.AF_INET))[1].close()
        return True
    return False


def _outside_socket(link: str) -> socket.socket:
    """Move this thread to a new network namespace, linked to the host by `link`. Return a UDP socket bound there."""
    with netlink() as host:
        host.link_lookup(ifname="lo")
        syscalls.unshare(syscalls.CLONE_NEWNET)
        with open("/proc/thread-self/ns/net") as namespace:
            host.link("add", ifname=link, kind="veth", peer={"ifname": "far", "net_ns_fd": namespace.fileno()})
        with netlink() as outside:
            for handle, name, own in ((outside, "far", _OUTSIDE_ADDRESS), (host, link, _HOST_ADDRESS)):
                handle.addr("add", index=(index := handle.link_lookup(ifname=name)[0]), address=own, prefixlen=30)
                handle.link("set", index=index, state="up")
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((_OUTSIDE_ADDRESS, 0))
    return server


def _received_count() -> int:
    return int(Path(f"/sys/class/net/{interface_names.PROBE_TUNNEL}/statistics/rx_packets").read_text())
