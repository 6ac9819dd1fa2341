"""Messages that wait in Unix sockets keep their senders' names and credentials."""

import os
import select
import socket
import struct
from contextlib import suppress

from case import disturbed, expect

FOLDER = f"/tmp/queues-{os.getpid()}"
os.mkdir(FOLDER)


def bound(name):
    handle = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    if name is not None:
        handle.bind(name)
    return handle


def from_child(handle, data, *address):
    """Returns the PID of the sender, which has ended."""
    if not (child := os.fork()):
        handle.sendmsg([data], [], 0, *address)
        os._exit(0)
    return os.waitpid(child, 0)[0]


def received(handle):
    data, control, _, name = handle.recvmsg(1 << 20, 99, socket.MSG_DONTWAIT)
    pid, *ids = struct.unpack("iII", control[0][2])
    expect(ids, [os.getuid(), os.getgid()])
    return data, name, pid


server, me = bound(f"{FOLDER}/server"), os.getpid()
server.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
client, abstract, nameless = bound(f"{FOLDER}/client"), bound(b"\0queues"), bound(None)
gone, gone_abstract = bound(f"{FOLDER}/gone"), bound(b"\0gone")
client.connect(server.getsockname())
wanted = []
for sender, data in ((abstract, b""), (client, b"x" * 150000), (nameless, b""), (gone, b"c"), (gone_abstract, b"d")):
    sender.sendto(data, server.getsockname())
    wanted.append((data, sender.getsockname() or None, me))
wanted.append((b"child", client.getsockname(), from_child(client, b"child", server.getsockname())))
server.sendto(b"answer", client.getsockname())
gone.close(), gone_abstract.close(), os.unlink(f"{FOLDER}/gone")

pairs = [socket.socketpair(type=kind) for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)]
children = []
for near, far in pairs:
    near.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    far.send(b"parent")
    children.append(from_child(far, b"child"))
    far.shutdown(socket.SHUT_WR)
empties = [socket.socketpair(type=kind) for kind in (socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)]
for _, far in empties:
    for data in (b"", b"a", b"", b"", b"b"):
        far.send(data)
orphan, closed = socket.socketpair(type=socket.SOCK_SEQPACKET)
closed.send(b"farewell"), closed.close()
disturbed()
expect([received(server) for _ in wanted], wanted)
expect(client.recvfrom(99, socket.MSG_DONTWAIT), (b"answer", f"{FOLDER}/server"))
expect(sorted(os.listdir(FOLDER)), ["client", "server"])
for (near, far), child in zip(pairs, children, strict=True):
    expect([received(near), received(near)], [(b"parent", None, me), (b"child", None, child)])
    with suppress(BrokenPipeError):
        expect(far.send(b"more"), "EPIPE")
expect(pairs[0][0].recv(9), b"")
for near, _ in empties:
    expect([near.recv(9, socket.MSG_DONTWAIT) for _ in range(5)], [b"", b"a", b"", b"", b"b"])
expect(select.select([server, client, *(near for near, _ in empties)], [], [], 0)[0], [])
expect([orphan.recv(99), orphan.recv(99)], [b"farewell", b""])
