"""Sockets with relative names in the task's own /tmp move, wherever its processes work by then."""

import os
import socket

from case import disturbed, expect

home, folder = os.getcwd(), f"/tmp/relative-{os.getpid()}"
os.makedirs(f"{folder}/below")
os.chdir(folder)
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("below/stream"), server.listen(), client.connect("below/stream")
accepted, _ = server.accept()
receiver, sender = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
receiver.bind("./receiver"), sender.bind("sender"), sender.connect("receiver"), sender.send(b"waiting")
os.chdir(home)
disturbed()
expect((server.getsockname(), receiver.recvfrom(9, socket.MSG_DONTWAIT)), ("below/stream", (b"waiting", "sender")))
client.send(b"old")
expect(accepted.recv(9), b"old")
with socket.socket(socket.AF_UNIX) as another:
    another.connect(f"{folder}/below/stream"), another.send(b"new")
expect(server.accept()[0].recv(9), b"new")
