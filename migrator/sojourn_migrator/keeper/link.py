"""The pod's network link. It is down while the task is frozen, and the frames that arrive then are replayed later."""

import asyncio
import ctypes
import re
import socket
import struct
from contextlib import suppress
from functools import cached_property
from ipaddress import IPv4Address, IPv4Interface

from sojourn.background import spawn
from sojourn.errors import SojournError
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.network import interface_names

MAX_CAPTURED_BYTES = 32 * MIB  # Further frames are dropped, and TCP retransmits them.
_DROP_INPUT = (
    "table inet sojourn { chain input { type filter hook input priority 0; policy drop; "
    f"meta mark {interface_names.RESTORE_MARK} accept; }}; }}"
)
_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _SO_RCVBUFFORCE = 3, 263, 15, 33
# The virtio header before each frame says how to segment it, and whether its checksum is still to be computed.
_OFFLOAD_BYTES = 10
_UNUSED_MAC = interface_names.mac_of(IPv4Address(0))
_ANNOUNCE_AGAIN_SECONDS = (0.05, 0.25, 1.0, 4.0)
_CLOSE_SECONDS = 0.5  # Closing a packet socket blocks for longer than a peer should wait, so it is put off.


class PodLink:
    """Keeps a frozen copy of a task off the network, and spares the task's peers a wait for retransmissions.

    Only the host's end of the veth pair goes down, so the pod keeps its address and routes.
    """

    def __init__(self, config: KeeperConfig, children: ChildProcesses) -> None:
        self._name, self._network_fd, self._children = config.link, config.network_fd, children
        self._segment, self._address = config.spec.segment, IPv4Interface(config.spec.address).ip
        self._drops_input = False
        self._capture: socket.socket | None = None

    async def close(self, *, loopback: bool, capture_frames: bool = False) -> None:
        """Take the link down. With `loopback`, also drop the packets that the pod sends to itself.

        CRIU handles the two ends of a connection within the pod one after the other. With the loopback open, a TCP
        segment could slip between them in a dump, or meet a missing end in a restore and cause a reset.
        """
        if capture_frames and self._capture is None:
            with suppress(OSError):  # The pod of CRIU's self-test has no tunnel.
                self._capture = self._start_capture()
        syscalls.set_link(self._name, up=False)
        if loopback:
            self._drops_input = True
            await self._nft(_DROP_INPUT)

    async def open(self) -> None:
        syscalls.set_link(self._name, up=True)
        if self._drops_input:
            await self._nft("add table inet sojourn; delete table inet sojourn")
            self._drops_input = False

    async def announce(self) -> None:
        """Tell every host where the pod is now, and release the packets that wait in the pod's ARP queue."""
        for _ in range(200):  # The kernel activates a link a moment after the link has come up.
            with in_network(self._network_fd):
                inside = syscalls.is_link_running(interface_names.POD_LINK)
            if inside and syscalls.is_link_running(self._name):
                break
            await asyncio.sleep(0.001)
        with suppress(OSError):
            syscalls.set_link(self._name, up=True)  # This call waits until the activation is complete.
            self._send_gratuitous_arp()
            with in_network(self._network_fd), open("/proc/thread-self/net/arp") as table:
                unresolved = re.findall(r"^([\d.]+) +\w+ +0x0 ", table.read(), re.MULTILINE)
            for peer in map(IPv4Address, unresolved):  # The pod would repeat its ARP request only after a second.
                reply = _arp_reply(peer, self._address, interface_names.mac_of(self._address))
                self._outside.sendto(bytes(_OFFLOAD_BYTES) + reply, (self._name, 0))
        spawn(self._announce_again())

    def replay(self) -> None:
        """Send the frames that were captured during the freeze to the pod, on whichever host it is now."""
        capture, self._capture = self._capture, None
        if capture is None:
            return
        frames = []
        with suppress(OSError):
            while True:
                frames.append(capture.recv(1 << 17))
        with suppress(OSError):
            bridge = interface_names.bridge_of(self._segment)
            for frame in frames:
                # Replace the source address, or the other hosts would learn that the frame's sender is on this host.
                at = _OFFLOAD_BYTES + 6
                self._outside.sendto(frame[:at] + _UNUSED_MAC + frame[at + 6 :], (bridge, 0))
        asyncio.get_running_loop().call_later(_CLOSE_SECONDS, capture.close)

    @cached_property
    def _outside(self) -> socket.socket:
        """A socket that sends on the host's links. Like `_inside`, it stays open, since closing it would block."""
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        handle.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        handle.settimeout(0.1)
        return handle

    @cached_property
    def _inside(self) -> socket.socket:
        with in_network(self._network_fd):
            return socket.socket(socket.AF_PACKET, socket.SOCK_RAW)

    def _start_capture(self) -> socket.socket:
        """Return a socket that collects the pod's frames at the tunnel.

        While the pod's port is down, the bridge also floods the frames of local pods to the tunnel.
        """
        capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        high, low = struct.unpack("!HI", interface_names.mac_of(self._address))
        # This BPF program accepts only the frames whose destination is the pod's MAC address.
        steps = [
            (0x20, 0, 0, 2),
            (0x15, 0, 3, low),
            (0x28, 0, 0, 0),
            (0x15, 0, 1, high),
            (6, 0, 0, 1 << 17),
            (6, 0, 0, 0),
        ]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        sock_fprog = struct.pack("HP", len(steps), ctypes.addressof(program))
        capture.setsockopt(socket.SOL_SOCKET, syscalls.SO_ATTACH_FILTER, sock_fprog)
        capture.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, MAX_CAPTURED_BYTES // 2)  # the kernel doubles it
        capture.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        capture.bind((interface_names.tunnel_of(self._segment), _ALL_PROTOCOLS))
        return capture

    def _send_gratuitous_arp(self) -> None:
        self._inside.sendto(_arp_reply(self._address, self._address, b"\xff" * 6), (interface_names.POD_LINK, 0))

    async def _announce_again(self) -> None:
        for seconds in _ANNOUNCE_AGAIN_SECONDS:
            await asyncio.sleep(seconds)
            with suppress(OSError):
                self._send_gratuitous_arp()

    async def _nft(self, script: str) -> None:
        if await self._children.run(["nft", script], lambda: syscalls.setns(self._network_fd, syscalls.CLONE_NEWNET)):
            raise SojournError("nft failed inside the pod; the keeper's log has its message.")


def _arp_reply(sender: IPv4Address, target: IPv4Address, to: bytes) -> bytes:
    mac = interface_names.mac_of(sender)
    header = struct.pack("!HHBBH", 1, 0x800, 6, 4, 2)
    return to + mac + b"\x08\x06" + header + mac + sender.packed + interface_names.mac_of(target) + target.packed
