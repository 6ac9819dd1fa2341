"""Recognises the kinds and states of sockets that cannot be carried. Nothing here changes a socket."""

import errno
import select
import socket

from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.sockets import access
from sojourn_migrator.supplements.sockets.access import INTERNET

SOL_NETLINK = 270
_TCP_ULP, _SO_TIMESTAMPING, _SO_ZEROCOPY, _NETLINK_LIST_MEMBERSHIPS = 31, 37, 60, 9
_SO_RXQ_OVFL = 40
_NUMBERED_STAMPS = 1 << 7
_IPPROTO_MPTCP = 262
_DATAGRAM_PROTOCOLS = (socket.IPPROTO_UDP, socket.IPPROTO_UDPLITE, socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)


def is_tcp(handle: socket.socket) -> bool:
    return handle.proto == socket.IPPROTO_TCP and handle.family in INTERNET and handle.type == socket.SOCK_STREAM


def is_udp(handle: socket.socket) -> bool:
    return handle.proto == socket.IPPROTO_UDP and handle.family in INTERNET and handle.type == socket.SOCK_DGRAM


def unknown_kind(handle: socket.socket) -> str | None:
    """Return a description of the socket if CRIU cannot create one of its kind, and otherwise None."""
    if handle.family in (socket.AF_UNIX, socket.AF_NETLINK, socket.AF_PACKET) or is_tcp(handle):
        return None
    if handle.family not in INTERNET:
        names = {family.value: family.name for family in socket.AddressFamily}
        return f"a socket of the family {names.get(handle.family, handle.family)}"
    if handle.type == socket.SOCK_RAW or (handle.type == socket.SOCK_DGRAM and handle.proto in _DATAGRAM_PROTOCOLS):
        return None
    return "a Multipath TCP socket" if handle.proto == _IPPROTO_MPTCP else f"a socket of IP protocol {handle.proto}"


def unreadable_state(handle: socket.socket, default_option_bytes: int) -> str | None:
    """Return a description of the socket if it has lasting state that the kernel does not reveal, or else None."""
    memory = access.memory(handle)
    if memory.drops and handle.type != socket.SOCK_STREAM and handle.getsockopt(socket.SOL_SOCKET, _SO_RXQ_OVFL):
        return "a socket that has counted dropped packets for SO_RXQ_OVFL"
    if memory.options > default_option_bytes:
        try:
            if not access.filter_of(handle) and is_tcp(handle):
                return "a TCP socket with signing keys or other options that cannot be read"
        except PermissionError:
            return "a socket with an eBPF filter"
    if handle.family == socket.AF_NETLINK and any(handle.getsockopt(SOL_NETLINK, _NETLINK_LIST_MEMBERSHIPS, 64)[4:]):
        return "a netlink socket in a group above 32"
    if handle.family in INTERNET and (
        access.int_option(handle, (socket.SOL_SOCKET, _SO_ZEROCOPY))
        or handle.getsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING) & _NUMBERED_STAMPS
    ):
        return "a socket whose sends the kernel numbers, for SO_ZEROCOPY or SO_TIMESTAMPING"
    if is_tcp(handle):
        if layer := handle.getsockopt(socket.SOL_TCP, _TCP_ULP, 16).rstrip(b"\0"):
            return f"a TCP socket with the kernel's {layer.decode()} layer"
        if handle.getsockopt(socket.SOL_TCP, syscalls.TCP_REPAIR):
            return "a TCP socket in repair mode"
    return None


def transient_state(handle: socket.socket, events: int) -> str | None:
    """Return what a stopped process must first read or finish before its socket can be saved, or None."""
    if events & select.POLLPRI and handle.type == socket.SOCK_STREAM:
        return "has out-of-band data that it has not read yet"
    if is_udp(handle):
        return "has begun a UDP datagram and not sent it yet" if _is_corked(handle) else None
    if events & select.POLLERR:
        return "has a socket with an error that it has not read yet"
    if events & select.POLLIN and handle.family != socket.AF_UNIX and not is_tcp(handle):
        kind = "netlink" if handle.family == socket.AF_NETLINK else "raw"
        return f"has unread messages in a {kind} socket" if access.memory(handle).received else None
    return None


def _is_corked(handle: socket.socket) -> bool:
    """Return whether a UDP datagram has been begun and not sent.

    The socket's send memory does not tell, because it also counts datagrams that wait for a neighbour's address. So
    this appends no bytes, addressed to port 0. The kernel checks the address only if no datagram has been begun, and
    then rejects that port.
    """
    if not access.memory(handle).sent:
        return False
    nowhere = ("127.0.0.1" if handle.family == socket.AF_INET else "::1", 0)
    try:
        handle.sendto(b"", socket.MSG_MORE | socket.MSG_DONTWAIT, nowhere)
    except OSError as error:
        return error.errno != errno.EINVAL
    return True
