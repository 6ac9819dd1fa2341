"""A datagram that is begun stays whole."""

import socket

from case import disturbed, expect

handle = socket.socket(type=socket.SOCK_DGRAM)
handle.bind(("127.0.0.1", 0)), handle.connect(handle.getsockname()), handle.send(b"begun, ", socket.MSG_MORE)
disturbed()
handle.send(b"and whole")
expect(handle.recv(99), b"begun, and whole")
