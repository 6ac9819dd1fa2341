"""The pod's link: the fence that keeps a frozen copy silent, and what spares its peers a wait for retransmissions."""

import asyncio
import ctypes
import re
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface

from sojourn.background import spawn
from sojourn.errors import SojournError
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.children import Children
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.network import interface_names

HELD_BYTES = 32 * MIB  # beyond that frames are dropped, and sent again by TCP
_SHUT = (
    "table inet sojourn { chain input { type filter hook input priority 0; policy drop; "
    f"meta mark {interface_names.RESTORE_MARK} accept; }}; }}"
)
_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _SO_RCVBUFFORCE = 3, 263, 15, 33
_OFFLOAD_BYTES = 10  # before each frame: how to cut it up, and whether its checksum is still to be made
_NOBODY = interface_names.mac_of(IPv4Address(0))
_ANNOUNCE_AGAIN_SECONDS = (0.05, 0.25, 1.0, 4.0)


class Link:
    """Only the host's end of its veth pair goes down, so the pod keeps its address and routes."""

    def __init__(self, charter: KeeperConfig, children: Children) -> None:
        self._name, self._network_fd, self._children = charter.link, charter.network_fd, children
        self._segment, self._address = charter.spec.segment, IPv4Interface(charter.spec.address).ip
        self._shuttered = False
        self._held: socket.socket | None = None

    async def close(self, *, loopback: bool, hold_frames: bool = False) -> None:
        """CRIU handles the two ends of a connection within the pod one after the other. With the loopback open, a
        segment could slip between them in a dump, or meet a missing end in a restore and draw a reset."""
        if hold_frames and self._held is None:
            with suppress(OSError):  # a trial's pod has no tunnel
                self._held = self._trap()
        syscalls.set_link(self._name, up=False)
        if loopback:
            self._shuttered = True
            await self._nft(_SHUT)

    async def open(self) -> None:
        syscalls.set_link(self._name, up=True)
        if self._shuttered:
            await self._nft("add table inet sojourn; delete table inet sojourn")
            self._shuttered = False

    async def announce(self) -> None:
        """Tells every host where the pod is now, and lets out what it has sent so far."""
        for _ in range(200):  # the kernel puts a link to work a moment after it has come up
            with in_network(self._network_fd):
                inside = syscalls.is_running(interface_names.POD_LINK)
            if inside and syscalls.is_running(self._name):
                break
            await asyncio.sleep(0.001)
        with suppress(OSError):
            syscalls.set_link(self._name, up=True)  # which waits for that to be finished
            self._tell_everybody()
            with in_network(self._network_fd), open("/proc/thread-self/net/arp") as table:
                awaited = re.findall(r"^([\d.]+) +\w+ +0x0 ", table.read(), re.MULTILINE)
            port = _packet_socket()
            for peer in map(IPv4Address, awaited):  # it would ask again only in a second
                port.sendto(_arp_reply(peer, self._address, interface_names.mac_of(self._address)), (self._name, 0))
        spawn(self._announce_again())

    def replay(self) -> None:
        """Sends the frames that came during the freeze to wherever the pod is now."""
        held, self._held = self._held, None
        if held is None:
            return
        frames = []
        with suppress(OSError):
            while True:
                frames.append(held.recv(1 << 17))
        with suppress(OSError):
            bridge = _packet_socket()
            bridge.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
            bridge.settimeout(0.1)
            for frame in frames:
                at = _OFFLOAD_BYTES + 6  # with its sender's own, the hosts would learn that the sender is here
                bridge.sendto(frame[:at] + _NOBODY + frame[at + 6 :], (interface_names.bridge_of(self._segment), 0))
        _close_soon(held)

    def _trap(self) -> socket.socket:
        """With the pod's port down, the bridge sends its neighbours' frames to the tunnel too."""
        trap, mac = (
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK),
            interface_names.mac_of(self._address),
        )
        high, low = struct.unpack("!HI", mac)
        steps = [
            (0x20, 0, 0, 2),
            (0x15, 0, 3, low),
            (0x28, 0, 0, 0),
            (0x15, 0, 1, high),
            (6, 0, 0, 1 << 17),
            (6, 0, 0, 0),
        ]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        trap.setsockopt(
            socket.SOL_SOCKET, syscalls.SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program))
        )
        trap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, HELD_BYTES // 2)  # the kernel doubles it
        trap.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        trap.bind((interface_names.tunnel_of(self._segment), _ALL_PROTOCOLS))
        return trap

    def _tell_everybody(self) -> None:
        with in_network(self._network_fd):
            inside = _packet_socket()
        inside.sendto(_arp_reply(self._address, self._address, b"\xff" * 6), (interface_names.POD_LINK, 0))

    async def _announce_again(self) -> None:
        for seconds in _ANNOUNCE_AGAIN_SECONDS:
            await asyncio.sleep(seconds)
            with suppress(OSError):
                self._tell_everybody()

    async def _nft(self, script: str) -> None:
        if await self._children.run(["nft", script], lambda: syscalls.setns(self._network_fd, syscalls.CLONE_NEWNET)):
            raise SojournError("nft failed inside the pod; the keeper's log has its message.")


def _packet_socket() -> socket.socket:
    _close_soon(handle := socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
    return handle


def _close_soon(handle: socket.socket) -> None:
    """Closing a packet socket waits for the kernel, for longer than a peer should."""
    asyncio.get_running_loop().call_later(0.5, handle.close)


def _arp_reply(sender: IPv4Address, target: IPv4Address, to: bytes) -> bytes:
    mac = interface_names.mac_of(sender)
    body = (
        struct.pack("!HHBBH", 1, 0x800, 6, 4, 2) + mac + sender.packed + interface_names.mac_of(target) + target.packed
    )
    return to + mac + b"\x08\x06" + body
