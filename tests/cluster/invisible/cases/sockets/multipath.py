"""A server that prefers Multipath TCP, as Go's do, gets plain TCP and moves."""

import socket

from case import disturbed, expect

try:
    server = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP)
except OSError:
    server = socket.socket()
server.bind(("127.0.0.1", 0)), server.listen()
disturbed()
expect(socket.socket().connect_ex(server.getsockname()), 0)
