"""Nothing can connect the first socket to the second again, since that has no name."""

import socket

from case import disturbed, expect

first, second = socket.socketpair(type=socket.SOCK_DGRAM)
third = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
third.bind("/tmp/third"), second.connect("/tmp/third")
disturbed()
second.send(b"x")
expect(third.recv(9), b"x")
