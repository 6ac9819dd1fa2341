"""Nothing can read what a caller has sent before it is accepted."""

import socket

from case import disturbed, expect

server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("/tmp/unaccepted"), server.listen(), client.connect("/tmp/unaccepted"), client.send(b"early")
disturbed()
expect(server.accept()[0].recv(9), b"early")
