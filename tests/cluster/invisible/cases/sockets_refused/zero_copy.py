"""The kernel numbers the sends of such a socket, and would begin again at 0."""

import socket

from case import disturbed, expect

SO_ZEROCOPY = 60
handle = socket.socket()
handle.setsockopt(socket.SOL_SOCKET, SO_ZEROCOPY, 1)
disturbed()
expect(handle.getsockopt(socket.SOL_SOCKET, SO_ZEROCOPY), 1)
