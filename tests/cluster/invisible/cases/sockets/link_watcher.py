"""A program that watches its links, as Chromium does, moves and is never told that one is down."""

import select
import socket
import struct

from case import disturbed, expect

LINKS, ADDRESSES, IFF_RUNNING = 0x1, 0x10, 0x40
watcher = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
watcher.bind((0, LINKS | ADDRESSES))
name = watcher.getsockname()
disturbed()
expect(watcher.getsockname(), name)
while select.select([watcher], [], [], 0)[0]:
    expect(struct.unpack_from("24xI", watcher.recv(1 << 16))[0] & IFF_RUNNING, IFF_RUNNING)
