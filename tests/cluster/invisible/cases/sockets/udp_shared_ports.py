"""Each of several sockets on one port keeps its own datagrams, and stays in its groups."""

import select
import socket

from case import disturbed, expect

IP_ADD_SOURCE_MEMBERSHIP, IP_MULTICAST_ALL = 39, 49
OWN, GROUP = socket.gethostbyname(socket.gethostname()), "239.1.2.3"


def udp(port, option=socket.SO_REUSEADDR, address=""):
    handle = socket.socket(type=socket.SOCK_DGRAM)
    handle.setsockopt(socket.SOL_SOCKET, option, 1)
    handle.bind((address, port))
    return handle


def unread(handle):
    found = []
    while select.select([handle], [], [], 0)[0]:
        found.append(handle.recv(99))
    return found


def spread():
    for number, sender in enumerate(senders):
        sender.sendto(b"%d" % number, ("127.0.0.1", 7101))
        sender.sendto(b"", ("127.0.0.1", 7101))


workers, senders = [udp(7101, socket.SO_REUSEPORT) for _ in range(3)], [udp(0) for _ in range(30)]
spread()
shares = [unread(worker) for worker in workers]
spread()

sender, members = udp(0, socket.SO_BROADCAST, "127.0.0.1"), [udp(7102), udp(7102), udp(7102)]
sender.setsockopt(socket.SOL_IP, socket.IP_MULTICAST_IF, socket.inet_aton("127.0.0.1"))
membership = socket.inet_aton(GROUP) + socket.inet_aton("127.0.0.1")
for member in members[:2]:
    member.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, membership)
members[2].setsockopt(socket.SOL_IP, IP_ADD_SOURCE_MEMBERSHIP, membership + socket.inet_aton("127.0.0.7"))
sender.sendto(b"first", (GROUP, 7102))
expect(members[0].recv(99), b"first")
sender.sendto(b"second", (GROUP, 7102))
sender.sendto(b"all", ("127.255.255.255", 7102))

# With a hop limit of 0, a multicast on the task's own link stays inside the task.
on_link = udp(7103)
on_link.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(GROUP) + socket.inet_aton(OWN))
on_link.setsockopt(socket.SOL_IP, socket.IP_MULTICAST_TTL, 0)
on_link.sendto(b"looped", (GROUP, 7103))
disturbed()
expect([unread(worker) for worker in workers], shares)
spread()
expect(all(unread(worker) for worker in workers), True)
sender.sendto(b"third", (GROUP, 7102))
expect(unread(members[0]), [b"second", b"all", b"third"])
expect(unread(members[1]), [b"first", b"second", b"all", b"third"])
expect(unread(members[2]), [b"all"])
expect(on_link.recvfrom(99, socket.MSG_DONTWAIT), (b"looped", (OWN, 7103)))
on_link.setsockopt(socket.SOL_IP, socket.IP_DROP_MEMBERSHIP, socket.inet_aton(GROUP) + socket.inet_aton(OWN))
