"""The kernel does not give out the keys with which a TCP socket signs its segments."""

import socket
import struct

from case import disturbed, expect

TCP_MD5SIG = 14
server = socket.create_server(("127.0.0.1", 0))
peer = struct.pack("H2x4s", socket.AF_INET, socket.inet_aton("127.0.0.1"))
server.setsockopt(socket.SOL_TCP, TCP_MD5SIG, struct.pack("128s2xH4x80s", peer, 3, b"key"))
disturbed()
server.setsockopt(socket.SOL_TCP, TCP_MD5SIG, struct.pack("128s2xH4x80s", peer, 0, b""))  # which needs a key to remove
expect(server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN), 1)
