"""Sends the network packets that put a datagram or an error back into a UDP socket.

The packets are sent inside the pod's network while its link is down, to the pod's own addresses, so none leaves the
pod.
"""

import errno
import socket
import struct
from contextlib import ExitStack
from ipaddress import ip_address

from sojourn.model.record import Record
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names
from sojourn_migrator.supplements.sockets import multicast

IP_PKTINFO = 8
_IP_MTU_DISCOVER, _IPV6_TRANSPARENT = 10, 75
_UDP = struct.Struct("!HHHH")
_UDP_CHECKSUM_AT = 6
# The type and code of an ICMP message that leaves each error in a connected socket, by the length of an address.
ICMP_OF = {
    4: {
        errno.ENOPROTOOPT: (3, 2),
        errno.ECONNREFUSED: (3, 3),
        errno.EMSGSIZE: (3, 4),
        errno.ENETUNREACH: (3, 6),
        errno.EHOSTDOWN: (3, 7),
        errno.ENONET: (3, 8),
        errno.EHOSTUNREACH: (3, 10),
        errno.EPROTO: (12, 0),
    },
    16: {errno.EACCES: (1, 1), errno.ECONNREFUSED: (1, 4), errno.EMSGSIZE: (2, 0), errno.EPROTO: (4, 0)},
}
Endpoint = tuple[bytes, int]  # An address and a port. An IPv4 address has 4 bytes, even on an IPv6 socket.


class Datagram(Record, frozen=True):
    """Records an unread UDP datagram, with the fields of its IP header that the task can see."""

    data: bytes
    sender: Endpoint
    address: bytes  # the address that it was sent to
    hops: int
    traffic_class: int
    link: int = 0  # for a multicast or broadcast, the index of the link that it arrived on


def packed(address: str | bytes) -> bytes:
    """Return an IP address as bytes. An IPv4-mapped address becomes a plain IPv4 address."""
    raw = ip_address(address).packed
    return raw.removeprefix(bytes(10) + b"\xff\xff")


class UdpInjector:
    """Sends packets through raw sockets, which stay open until the given `ExitStack` closes."""

    def __init__(self, network_fd: int, stack: ExitStack) -> None:
        self._network_fd, self._stack = network_fd, stack
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        self._joined: set[multicast.Membership] = set()

    def send_datagram(self, datagram: Datagram, port: int) -> None:
        (source, source_port), level = datagram.sender, socket.IPPROTO_IPV6
        if len(source) == 4:
            level, origin = socket.SOL_IP, (IP_PKTINFO, struct.pack("i4s4x", datagram.link, source))
            numbers = {socket.IP_TTL: max(datagram.hops, 1), socket.IP_TOS: datagram.traffic_class}
        else:
            origin = socket.IPV6_PKTINFO, struct.pack("16si", source, datagram.link)
            numbers = {socket.IPV6_HOPLIMIT: datagram.hops, socket.IPV6_TCLASS: datagram.traffic_class}
        control = [(level, *origin), *((level, kind, struct.pack("i", number)) for kind, number in numbers.items())]
        if ip_address(datagram.address).is_multicast:
            self._join(multicast.Membership(datagram.link, datagram.address))
        header = _UDP.pack(source_port, port, _UDP.size + len(datagram.data), 0)
        raw = self._raw(len(source), socket.IPPROTO_UDP)
        raw.sendmsg([header, datagram.data], control, 0, (str(ip_address(datagram.address)), 0))

    def send_error(self, number: int, local: Endpoint, peer: Endpoint, mtu: int) -> None:
        """Send the ICMP message that causes the errno `number`. It quotes a datagram from `local` to `peer`."""
        kind, quoted = ICMP_OF[len(peer[0])][number], _UDP.pack(local[1], peer[1], _UDP.size, 0)
        if len(peer[0]) == 4:
            protocol, header = socket.IPPROTO_ICMP, struct.pack("!BxH4xBB2x", 0x45, 28, 64, socket.IPPROTO_UDP)
        else:
            protocol, header = socket.IPPROTO_ICMPV6, struct.pack("!B3xHBB", 0x60, _UDP.size, socket.IPPROTO_UDP, 64)
        rest = struct.pack("!I", mtu if number == errno.EMSGSIZE else 0) + header + local[0] + peer[0] + quoted
        # For IPv6, the kernel replaces the checksum.
        message = bytes(kind) + _checksum(bytes(kind) + rest) + rest
        self._raw(len(peer[0]), protocol).sendto(message, (str(ip_address(local[0])), 0))

    def _join(self, membership: multicast.Membership) -> None:
        """Join a group, because a link accepts a multicast only while some socket is in its group."""
        if membership not in self._joined:
            self._joined.add(membership)
            multicast.join(self._new(len(membership.group), socket.SOCK_DGRAM, 0), membership)

    def _new(self, address_bytes: int, kind: int, protocol: int) -> socket.socket:
        with in_network(self._network_fd):
            family = socket.AF_INET if address_bytes == 4 else socket.AF_INET6
            return self._stack.enter_context(socket.socket(family, kind, protocol))

    def _raw(self, address_bytes: int, protocol: int) -> socket.socket:
        if (address_bytes, protocol) not in self._sockets:
            raw = self._sockets[address_bytes, protocol] = self._new(address_bytes, socket.SOCK_RAW, protocol)
            raw.setblocking(False)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, interface_names.RESTORE_MARK)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            raw.setsockopt(socket.SOL_SOCKET, 32, 1 << 29)  # SO_SNDBUFFORCE
            if address_bytes == 4:
                raw.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)  # This allows any source address.
                raw.setsockopt(socket.SOL_IP, _IP_MTU_DISCOVER, 0)
            else:
                raw.setsockopt(socket.IPPROTO_IPV6, _IPV6_TRANSPARENT, 1)
                if protocol == socket.IPPROTO_UDP:
                    raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_CHECKSUM, _UDP_CHECKSUM_AT)
        return self._sockets[address_bytes, protocol]


def _checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)
