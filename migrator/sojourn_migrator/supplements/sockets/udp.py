"""Carries the unread datagrams and the pending error of UDP sockets. CRIU drops both, so they are sent again."""

import os
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Interface, ip_address
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.model.record import Record
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.sockets import access, peeking
from sojourn_migrator.supplements.sockets.access import SO_LOCK_FILTER, SocketBusy, SocketFd
from sojourn_migrator.supplements.sockets.injection import ICMP_OF, IP_PKTINFO, Datagram, Endpoint, UdpInjector, packed
from sojourn_migrator.supplements.sockets.options import NUMBERS

_V4, _V6 = socket.SOL_IP, socket.IPPROTO_IPV6
_SHOW_IPV4 = {NUMBERS[name]: 1 for name in ("IP_PKTINFO", "IP_RECVTTL", "IP_RECVTOS")}
_SHOW_IPV6 = {(_V6, kind): 1 for kind in (socket.IPV6_RECVPKTINFO, socket.IPV6_RECVHOPLIMIT, socket.IPV6_RECVTCLASS)}
# These control messages come out the same when a datagram is sent again.
_REPRODUCED = {
    *((_V4, kind) for kind in (IP_PKTINFO, socket.IP_TTL, socket.IP_TOS)),
    *((_V6, kind) for kind in (socket.IPV6_PKTINFO, socket.IPV6_HOPLIMIT, socket.IPV6_TCLASS)),
    *(NUMBERS[name] for name in ("IP_RECVORIGDSTADDR", "IPV6_RECVORIGDSTADDR")),
    *(NUMBERS[name] for name in ("IPV6_2292PKTINFO", "IPV6_2292HOPLIMIT")),
}
_QUEUES_ERRORS = ("IP_RECVERR", "IPV6_RECVERR", "SO_TIMESTAMPING", "SO_TXTIME")
_REUSEPORT, _INCOMING_CPU = NUMBERS["SO_REUSEPORT"], NUMBERS["SO_INCOMING_CPU"]
_DROP_ALL = struct.pack("HBBI", 6, 0, 0, 0)
_IP_MTU, _IPV6_MTU, _LOOPBACK = 14, 24, 1
_ARRIVAL_SECONDS = 2.0


class UdpQueue(Record, frozen=True):
    """Records the unread datagrams of one UDP socket."""

    inode: int
    place: SocketFd
    datagrams: list[Datagram]
    same_port: list[SocketFd]  # the task's other UDP sockets on the same port


class UdpError(Record, frozen=True):
    """Records the pending errno of one UDP socket."""

    place: SocketFd
    number: int


class Binding(NamedTuple):
    """Holds the addresses of a UDP socket, which decide what datagrams it receives."""

    local: Endpoint
    peer: Endpoint | None
    family: int
    takes_ipv4: bool
    has_device: bool

    def accepts(self, datagram: Datagram) -> bool:
        """Return whether the datagram was sent to an address of this socket, whoever its peer is."""
        if any(self.local[0]):
            return self.local[0] == datagram.address
        return self.takes_ipv4 if len(datagram.address) == 4 else self.family == socket.AF_INET6

    @property
    def rank(self) -> tuple[bool, int]:
        """Return the socket's rank. Of the sockets that accept a datagram, one with the highest rank gets it."""
        return any(self.local[0]), 8 * bool(self.peer) + 4 * self.has_device + (self.family == socket.AF_INET)


def binding(handle: socket.socket) -> Binding:
    peer = None
    with suppress(OSError):
        peer = _end(handle.getpeername())
    takes_ipv4 = handle.family == socket.AF_INET or not handle.getsockopt(_V6, socket.IPV6_V6ONLY)
    has_device = any(handle.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    return Binding(_end(handle.getsockname()), peer, handle.family, takes_ipv4, has_device)


def _end(name: tuple[str, int]) -> Endpoint:
    return packed(name[0]), name[1]


def take_error(place: SocketFd) -> UdpError:
    """Read a socket's pending error, which clears it. `put_error` brings it back."""
    with access.borrowed(place) as handle:
        peer, queues = binding(handle).peer, any(access.int_option(handle, NUMBERS[name]) for name in _QUEUES_ERRORS)
        if queues or not peer or access.sends_signals(handle):
            raise SocketBusy(place, "has a socket with an error that it has not read yet")
        if (number := handle.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)) not in ICMP_OF[len(peer[0])]:
            raise SocketBusy(place, f"had a UDP socket with the error {os.strerror(number)}")
        return UdpError(place, number)


def put_error(task: StoppedTask, error: UdpError) -> None:
    with ExitStack() as stack:
        handle = stack.enter_context(access.borrowed(error.place))
        local, peer, *_ = binding(handle)
        assert peer
        mtu = handle.getsockopt(*((_V4, _IP_MTU) if handle.family == socket.AF_INET else (_V6, _IPV6_MTU)))
        UdpInjector(task.network_fd, stack).send_error(error.number, local, peer, mtu)
        if not syscalls.poll(handle.fileno(), 0, _ARRIVAL_SECONDS) & select.POLLERR:
            raise SojournError("A UDP socket's pending error could not be put back.")


def save(
    task: StoppedTask, peeker: peeking.Peeker, inode: int, place: SocketFd, bindings: dict[SocketFd, Binding]
) -> UdpQueue:
    own, port = bindings[place], bindings[place].local[1]
    same_port = {other: bound for other, bound in bindings.items() if other != place and bound.local[1] == port}
    with access.borrowed(place) as handle:
        if access.sends_signals(handle):
            raise SocketBusy(place, "has unread UDP datagrams in a socket that would signal them again")
        with access.overridden(handle, _SHOW_IPV4 | (_SHOW_IPV6 if own.family == socket.AF_INET6 else {})):
            found = peeker.peek_all(inode, place, handle, _REPRODUCED)
    datagrams = [_datagram(task, peeked) for peeked in found]
    for datagram in datagrams:
        rivals = (udp for udp in same_port.values() if udp.accepts(datagram) and udp.peer in (None, datagram.sender))
        is_outranked = not datagram.link and any(rival.rank > own.rank for rival in rivals)
        if not own.accepts(datagram) or not any(datagram.sender[0]) or is_outranked:
            raise SocketBusy(place, "has unread UDP datagrams that their socket would no longer receive")
    return UdpQueue(inode, place, datagrams, list(same_port))


def _datagram(task: StoppedTask, peeked: peeking.Peeked) -> Datagram:
    sender, control = _end(peeked.sender), peeked.control
    if len(sender[0]) == 4:
        link, address = struct.unpack("i4x4s", control[_V4, IP_PKTINFO])
        (hops,), traffic_class = struct.unpack("i", control[_V4, socket.IP_TTL]), control[_V4, socket.IP_TOS][0]
    else:
        address, link = struct.unpack("16si", control[_V6, socket.IPV6_PKTINFO])
        hops, traffic_class = struct.unpack("ii", control[_V6, socket.IPV6_HOPLIMIT] + control[_V6, socket.IPV6_TCLASS])
    broadcasts = (b"\xff" * 4, b"\x7f\xff\xff\xff", IPv4Interface(task.spec.address).network.broadcast_address.packed)
    if address not in broadcasts and not ip_address(address).is_multicast:
        link = 0
    elif not link:  # The kernel records the link only while the task asks for it.
        with in_network(task.network_fd):
            link = _LOOPBACK if 127 in (sender[0][0], address[0]) else socket.if_nametoindex(interface_names.POD_LINK)
    return Datagram(peeked.data, sender, address, hops, traffic_class, link)


def refill(task: StoppedTask, queue: UdpQueue) -> bool:
    """Replace the datagrams with copies that no peek has marked. Return whether that was possible."""
    for place in (queue.place, *queue.same_port):
        with access.borrowed(place) as handle:
            if handle.getsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER):
                return False
    put(task, queue)
    with access.borrowed(queue.place) as handle:
        peeking.discard(handle, len(queue.datagrams))
    return True


def put(task: StoppedTask, queue: UdpQueue) -> None:
    with ExitStack() as stack:
        handle, *same_port = (stack.enter_context(access.borrowed(place)) for place in (queue.place, *queue.same_port))
        stack.enter_context(access.enlarged(handle, socket.SO_RCVBUF))
        stack.enter_context(access.filtered(handle, b""))
        stack.enter_context(access.overridden(handle, {NUMBERS["IP_MULTICAST_ALL"]: 1}))
        if same_port:
            stack.enter_context(_preferred(handle, same_port))
        injector, own = UdpInjector(task.network_fd, stack), binding(handle)
        for datagram in queue.datagrams:
            charged = access.memory(handle).received
            with _connected(handle, datagram.sender if own.peer not in (None, datagram.sender) else None):
                injector.send_datagram(datagram, own.local[1])
                deadline = time.monotonic() + _ARRIVAL_SECONDS
                # The kernel nearly always delivers the datagram at once.
                while access.memory(handle).received == charged:
                    if time.monotonic() > deadline:
                        raise SojournError(f"An unread UDP datagram for port {own.local[1]} could not be put back.")
                    time.sleep(0.001)


@contextmanager
def _connected(handle: socket.socket, peer: Endpoint | None) -> Iterator[None]:
    """Connect a socket to another peer for the block.

    A connected socket can still hold datagrams that other peers sent to it before it connected.
    """
    if peer is None:
        yield
        return
    original, prefix = handle.getpeername(), "::ffff:" if handle.family == socket.AF_INET6 and len(peer[0]) == 4 else ""
    handle.connect((f"{prefix}{ip_address(peer[0])}", peer[1]))
    try:
        yield
    finally:
        handle.connect(original)


@contextmanager
def _preferred(handle: socket.socket, same_port: list[socket.socket]) -> Iterator[None]:
    """Make the kernel deliver datagrams to this socket, and not to the others on its port, during the block.

    Of equal sockets outside an SO_REUSEPORT group, the kernel chooses the one whose SO_INCOMING_CPU is the current
    processor. A multicast goes to all of them, so the other sockets also get a filter that drops everything.
    """
    allowed = os.sched_getaffinity(0)
    with ExitStack() as stack:
        os.sched_setaffinity(0, {min(allowed)})
        stack.callback(os.sched_setaffinity, 0, allowed)
        stack.enter_context(access.overridden(handle, {_REUSEPORT: 0, _INCOMING_CPU: min(allowed)}))
        for other in same_port:
            stack.enter_context(access.overridden(other, {_REUSEPORT: 0, _INCOMING_CPU: -1}))
            stack.enter_context(access.filtered(other, _DROP_ALL))
        yield
