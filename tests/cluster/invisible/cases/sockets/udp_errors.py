"""A refusal that a connected socket has not read yet is still there, in front of its datagrams."""

import errno
import select
import socket

from case import disturbed, expect


def refused(family, address):
    handle, peer = socket.socket(family, socket.SOCK_DGRAM), socket.socket(family, socket.SOCK_DGRAM)
    peer.bind((address, 0))
    handle.connect(peer.getsockname())
    for data in (b"last words", b""):
        peer.sendto(data, handle.getsockname())
    peer.close()
    handle.send(b"anybody?")
    watch = select.poll()
    watch.register(handle, 0)
    watch.poll()
    return handle


kept = refused(socket.AF_INET, "127.0.0.1"), refused(socket.AF_INET6, "::1")
disturbed()
for handle in kept:
    expect(handle.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), errno.ECONNREFUSED)
    expect([handle.recv(99, socket.MSG_DONTWAIT) for _ in range(2)], [b"last words", b""])
