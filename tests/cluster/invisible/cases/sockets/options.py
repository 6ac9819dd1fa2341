"""Every option that a socket shows is the same afterwards, whether it was set or not."""

import errno
import socket
import struct
from contextlib import suppress

from case import disturbed, expect

SOCKET, IP, TCP, UDP, IPV6, NETLINK = 1, 0, 6, 17, 41, 270
SO_PEERNAME = 28
SETTINGS = {
    SOCKET: {13: struct.pack("ii", 1, 0), 15: 1, 29: 1, 40: 1, 42: 2, 44: 1, 45: 1, 47: 123456789, 76: 1, 12: 3},
    IP: {1: 0x10, 2: 9, 10: 0, 11: 1, 12: 1, 20: 1, 21: 2, 24: 1, 33: 4, 34: 0, 49: 0, 4: b"\1\1\1\1"},
    IPV6: {16: 8, 18: 3, 19: 0, 25: 1, 51: 1, 62: 1, 66: 1, 67: 0x20},
    TCP: {1: 1, 7: 3, 8: 20, 9: 5, 13: b"reno", 16: 1, 18: 900000, 23: 5, 25: 4096, 36: 1},
    UDP: {1: 1, 103: 1200, 104: 1},
    NETLINK: {3: 1, 5: 1, 10: 1, 11: 1, 12: 1},
}
# These are counters, identities and estimates of the kernel's, or reading them has an effect.
UNSTEADY = {
    SOCKET: {4, 17, 31, 49, 55, 56, 57, 71, 77},
    IP: {9, 14, 52},
    IPV6: {6, 24, 61},
    TCP: {2, 10, 11, 12, 14, 24, 26, 28, 35},
}


def configured(handle):
    for level, values in SETTINGS.items():
        for number, value in values.items():
            with suppress(OSError):  # it is not for this kind of socket
                handle.setsockopt(level, number, value)
    return handle


def shown(handle):
    found = {}
    for level in SETTINGS:
        for number in set(range(1, 110)) - UNSTEADY.get(level, set()):
            with suppress(OSError):
                found[level, number] = handle.getsockopt(level, number, 16)
    if handle.type == socket.SOCK_STREAM:  # an accepted connection shows its peer's hop limit and link in these
        found.pop((IPV6, socket.IPV6_MULTICAST_IF), None)
        found.pop((IP, socket.IP_MULTICAST_TTL), None), found.pop((IPV6, socket.IPV6_MULTICAST_HOPS), None)
        if (SOCKET, SO_PEERNAME) in found:
            found.pop((IPV6, socket.IPV6_V6ONLY), None)  # a restore binds it, which sets this to no effect
    return found


def kinds():
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        yield (server := socket.create_server((address, 0), family=family))
        yield socket.create_connection(server.getsockname()[:2])
        yield server.accept()[0]
        yield from (socket.socket(family), socket.socket(family, socket.SOCK_DGRAM))
    refused, closed = socket.socket(), socket.socket()
    closed.bind(("127.0.0.1", 0))
    expect(refused.connect_ex(closed.getsockname()), errno.ECONNREFUSED)
    yield from (refused, closed, *socket.socketpair())
    yield socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)


plain, changed = list(kinds()), [configured(handle) for handle in list(kinds())]
changed[1].send(b"0123456789")
expect(changed[2].recv(1, socket.MSG_PEEK) in (b"0", b"2"), True)
expect(changed[1].getsockopt(TCP, 18, 4), struct.pack("i", 900000))
before = [shown(handle) for handle in plain + changed]
disturbed()
for handle, wanted in zip(plain + changed, before, strict=True):
    now = shown(handle)
    expect(
        (handle, {key: (now.get(key), value) for key, value in wanted.items() if now.get(key) != value}), (handle, {})
    )
expect(changed[2].recv(99), b"0123456789")
