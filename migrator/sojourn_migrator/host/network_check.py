"""Finds out, by trying, whether a firewall or the wire stops the daemons or the pods, and says how to mend it."""

import asyncio
import os
import secrets
import socket
import struct
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from sojourn.config.schema import Network
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.model.record import Record
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import BALANCER_PORT, MIGRATOR_PORT, Origin, Transport
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.overlay import Overlay, apart, routes
from sojourn_migrator.stream import tcp_connection

MAX_PEERS = 64
_NEAR, _FAR = "169.254.83.1", "169.254.83.2"
_FORWARD_SECONDS = 0.25
_TRIES = 4
_KNOCK_SECONDS = 2.5  # a first packet that is lost is sent again after one
_PORTS = {Role.BALANCER: (BALANCER_PORT,), Role.MIGRATOR: (MIGRATOR_PORT, tcp_connection.PORT)}


class Knocks(Record, frozen=True):
    """What came of trying a host's TCP ports."""

    host: str
    tried: tuple[int, ...]
    closed: tuple[int, ...]


class Findings(Record, frozen=True):
    forwarded: bool  # between a pod and the site
    unreached: tuple[str, ...]  # hosts that this one's tunnel packets do not get to
    unheard: tuple[str, ...]  # and whose do not get here
    outward: tuple[Knocks, ...] = ()
    inward: tuple[Knocks, ...] = ()  # this host's ports, as each other host finds them


class Examine(envelope.Call[Findings], frozen=True):
    """From `doctor`, as root."""


class Echo(envelope.Call[int], frozen=True):
    """How many probes has the other host had? It also sends some."""

    send: bool


class Knock(envelope.Call[Knocks], frozen=True):
    """The other host tries the asker's ports."""


class NetworkCheck:
    def __init__(self, overlay: Overlay, wire: Transport, host: str, meet_peers: Callable[[], Awaitable[None]]) -> None:
        """`meet_peers` lets in the tunnel packets of a host that has only just joined."""
        self._overlay, self._wire, self._host, self._meet_peers = overlay, wire, host, meet_peers
        self._turn = asyncio.Lock()

    async def examine(self) -> Findings:
        hosts, unreached, unheard = self._wire.members.hosts(), [], []
        others = [host for host in hosts if host != self._host][:MAX_PEERS]
        balancers = [one.host for one in self._wire.members.balancers()]
        async with self._turn:
            await self._meet_peers()
            outward, inward = await asyncio.gather(
                asyncio.gather(*map(self._knock, dict.fromkeys([self._host, *balancers, *others]))),
                asyncio.gather(*map(self._be_knocked_at, others)),
            )
            answers = await asyncio.gather(*(self._echo(host, send=False) for host in others))
            for host, theirs in zip(others, answers, strict=True):
                if theirs is not None:
                    ours = _received()
                    await self._send(host)
                    await self._echo(host, send=True)
                    await asyncio.sleep(0.02)
                    unreached += [host] * (await self._echo(host, send=False) == theirs)
                    unheard += [host] * (_received() == ours)
            forwarded = await asyncio.to_thread(self._forwards)
        return Findings(forwarded, tuple(unreached), tuple(unheard), tuple(outward), tuple(filter(None, inward)))

    async def knock(self, origin: Origin, _: Knock) -> Knocks:
        await self._meet_peers()
        return replace(await self._knock(origin.member.host), host=self._host)

    async def _knock(self, host: str) -> Knocks:
        places = [(one, port) for one in self._wire.members.listed(host) for port in _PORTS.get(one.role, ())]
        found = await asyncio.gather(*(is_open(one.address or host, port) for one, port in places))
        ports = [port for _, port in places]
        return Knocks(host, tuple(ports), tuple(port for port, opens in zip(ports, found, strict=True) if not opens))

    async def _be_knocked_at(self, host: str) -> Knocks | None:
        with suppress(SojournError):
            return await self._wire.ask_migrator(host, Knock(), 2 * _KNOCK_SECONDS)
        return None

    async def echo(self, origin: Origin, ask: Echo) -> int:
        if ask.send:
            await self._send(origin.member.host)
        return _received()

    async def _echo(self, host: str, *, send: bool) -> int | None:
        with suppress(SojournError):  # a silent host is another finding
            return await self._wire.ask_migrator(host, Echo(send), 1.0)
        return None

    async def _send(self, host: str) -> None:
        """As large as a pod's largest."""
        settings, peer = self._overlay.settings, self._wire.members.find(host, Role.MIGRATOR)
        packet = (
            struct.pack("!II", 1 << 27, interface_names.PROBE_SEGMENT << 8) + b"\xff" * 6 + b"\x02" * 6 + b"\x88\xb5"
        )
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for _ in range(_TRIES):
                await asyncio.to_thread(
                    sender.sendto, packet + bytes(settings.mtu), (peer.address or host, settings.port)
                )

    def _forwards(self) -> bool:
        """A pod of a segment of its own, and a namespace that plays the site."""
        network, token = self._overlay.settings.addresses, secrets.token_hex(4)
        link, outer = f"{interface_names.PORT_PREFIX}{token}", f"sjx{token}"
        with ExitStack() as stack:
            address = f"{network[-2]}/{network.prefixlen}"
            stack.callback(
                os.close, pod := self._overlay.make_namespace(link, address, interface_names.PROBE_SEGMENT - 1)
            )
            stack.callback(self._overlay.remove_link, link)
            syscalls.set_link(link, up=True)
            stack.callback(self._overlay.remove_link, outer)
            server = stack.enter_context(apart(lambda: _site(outer)))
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
        async with asyncio.timeout(_KNOCK_SECONDS):
            (await asyncio.open_connection(address, port, family=socket.AF_INET))[1].close()
        return True
    return False


def _site(link: str) -> socket.socket:
    with routes() as host:
        host.link_lookup(ifname="lo")
        syscalls.unshare(syscalls.CLONE_NEWNET)
        with open("/proc/thread-self/ns/net") as namespace:
            host.link("add", ifname=link, kind="veth", peer={"ifname": "far", "net_ns_fd": namespace.fileno()})
        with routes() as site:
            for handle, name, own in ((site, "far", _FAR), (host, link, _NEAR)):
                handle.addr("add", index=(index := handle.link_lookup(ifname=name)[0]), address=own, prefixlen=30)
                handle.link("set", index=index, state="up")
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((_FAR, 0))
    return server


def _received() -> int:
    return int(Path(f"/sys/class/net/{interface_names.PROBE_TUNNEL}/statistics/rx_packets").read_text())


def remedy(settings: Network, *, forwarding: bool) -> str:
    """The commands for the firewall that this host has: to let pods' traffic be forwarded, or else other hosts' in."""
    rules, pods = "", settings.addresses
    for command in (["nft", "list", "chains"], ["iptables-legacy-save"], ["iptables-nft-save"]):
        with suppress(OSError, subprocess.SubprocessError):
            rules += subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
    commands, culprits = list[str](), []
    if "ufw-before-forward" in rules:
        culprits.append("ufw")
        ports = f"ufw allow {settings.port}/udp", f"ufw allow {BALANCER_PORT}:{tcp_connection.PORT}/tcp"
        commands += [f"ufw route allow from {pods}"] if forwarding else ports
    if "DOCKER-USER" in rules and forwarding:
        culprits.append("Docker")
        commands += [f"iptables -I DOCKER-USER {side} {pods} -j ACCEPT" for side in ("-s", "-d")]
    if not commands:
        what = (
            f"traffic from and to {pods} be forwarded"
            if forwarding
            else f"TCP ports {BALANCER_PORT} to {tcp_connection.PORT} through, "
            f"and UDP port {settings.port}, in fragments too"
        )
        return f"Have the firewalls let {what}."
    return f"The rules of {' and '.join(culprits)} drop it. Run: {'; '.join(commands)}"
