"""A datagram's time of arrival cannot be set."""

import socket

from case import disturbed, expect

SO_TIMESTAMP = 29
handle = socket.socket(type=socket.SOCK_DGRAM)
handle.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1), handle.bind(("127.0.0.1", 0))
for data in (b"first", b""):
    handle.sendto(data, handle.getsockname())
first = handle.recvmsg(9, 99, socket.MSG_PEEK)
disturbed()
expect([handle.recvmsg(9, 99), handle.recv(9, socket.MSG_DONTWAIT)], [first, b""])
