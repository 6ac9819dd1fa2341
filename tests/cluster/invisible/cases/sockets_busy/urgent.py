"""An out-of-band byte would become an ordinary one."""

import socket

from case import disturbed, expect

near, far = socket.socketpair()
far.send(b"ordinary"), far.send(b"!", socket.MSG_OOB)
disturbed()
expect([near.recv(1, socket.MSG_OOB), near.recv(99)], [b"!", b"ordinary"])
