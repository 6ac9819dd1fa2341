"""CRIU would bind this socket under its former name."""

import os
import socket

from case import disturbed, expect

server = socket.socket(socket.AF_UNIX)
server.bind("/tmp/unfinished"), server.listen(), os.rename("/tmp/unfinished", "/tmp/service")
disturbed()
expect(socket.socket(socket.AF_UNIX).connect_ex("/tmp/service"), 0)
