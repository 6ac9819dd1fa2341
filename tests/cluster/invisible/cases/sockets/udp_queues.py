"""Unread datagrams keep their order, sizes, senders and control data."""

import select
import socket
import struct

from case import disturbed, expect

IP_PKTINFO, IP_RECVTTL, SO_PEEK_OFF = 8, 12, 42


def udp(address, family=socket.AF_INET):
    handle = socket.socket(family, socket.SOCK_DGRAM)
    handle.bind((address, 0))
    return handle


def unread(handle):
    found = []
    while select.select([handle], [], [], 0)[0]:
        found.append(handle.recvmsg(1 << 16, 256))
    return found


def mixed(family, address, largest):
    receiver, first, closed = (udp(address, family) for _ in range(3))
    for sender, data in ((first, b""), (closed, b"a"), (first, b""), (closed, b""), (first, b"x" * largest)):
        sender.sendto(data, (address, receiver.getsockname()[1]))
    closed.close()
    return receiver


def with_control(family):
    receiver, sender = udp("", family), udp("127.0.0.9")
    for option in (IP_PKTINFO, IP_RECVTTL, socket.IP_RECVTOS):
        receiver.setsockopt(socket.SOL_IP, option, 1)
    sender.setsockopt(socket.SOL_IP, socket.IP_TTL, 7)
    sender.setsockopt(socket.SOL_IP, socket.IP_TOS, 0x28)
    sender.sendto(b"control", ("127.0.0.5", receiver.getsockname()[1]))
    return receiver


def connected_late():
    receiver, stranger, peer = (udp("127.0.0.1") for _ in range(3))
    stranger.sendto(b"before", receiver.getsockname())
    receiver.connect(peer.getsockname())
    peer.sendto(b"after", receiver.getsockname())
    return receiver


def full():
    receiver, sender = udp("127.0.0.1"), udp("127.0.0.1")
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 20000)
    for number in range(200):
        sender.sendto(struct.pack("i", number) * 50, receiver.getsockname())
    return receiver


def queues():
    own = socket.gethostbyname(socket.gethostname())
    plain = mixed(socket.AF_INET, "127.0.0.1", 65507), mixed(socket.AF_INET, own, 9000)
    controlled = with_control(socket.AF_INET), with_control(socket.AF_INET6)
    return *plain, mixed(socket.AF_INET6, "::1", 65527), *controlled, connected_late(), full()


def peeked(handle):
    """A twin's datagrams, with each sender's port replaced by the order in which it first appears."""
    ports = {}
    return [(*one[:3], one[3][0], ports.setdefault(one[3][1], len(ports))) for one in unread(handle)]


# A connection within the task has the loopback shut during a move.
server = socket.create_server(("127.0.0.1", 0))
ends = socket.create_connection(server.getsockname()), server.accept()
wanted, kept = [peeked(handle) for handle in queues()], queues()
expect([len(one) for one in wanted[:6]], [5, 5, 5, 1, 1, 2])
peer = kept[5].getpeername()
asked, asker = udp("127.0.0.1"), udp("127.0.0.1")
asker.sendto(b"question", asked.getsockname())
asked.setsockopt(socket.SOL_SOCKET, SO_PEEK_OFF, 3)
disturbed()
for handle, messages in zip(kept, wanted, strict=True):
    expect(peeked(handle), messages)
expect(kept[5].getpeername(), peer)
expect(kept[6].getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF), 40000)
expect((kept[0].getsockopt(socket.SOL_IP, IP_PKTINFO), kept[0].getsockopt(socket.SOL_SOCKET, SO_PEEK_OFF)), (0, -1))
expect(asked.recv(99, socket.MSG_PEEK | socket.MSG_DONTWAIT), b"stion")
expect(asked.recvfrom(99), (b"question", asker.getsockname()))
