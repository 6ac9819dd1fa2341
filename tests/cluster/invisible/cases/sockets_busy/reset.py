"""Inspecting a connection that has been reset leaves its error in it."""

import errno
import socket

from case import disturbed, expect

server = socket.create_server(("127.0.0.1", 0))
client, (accepted, _) = socket.create_connection(server.getsockname()), server.accept()
client.send(b"never read"), accepted.recv(1), accepted.close()
disturbed()
expect(client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), errno.ECONNRESET)
