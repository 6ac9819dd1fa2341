"""Opens the socket that workers connect to.

Its address is on the pods' network, so that the connection does not keep either end from moving.
"""

import fcntl
import os
import socket
import struct

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.record import Record

_SIOCGIFADDR = 0x8915
_CREDENTIALS = struct.Struct("iII")


class ListenAddress(Record, frozen=True):
    """Says where a main program listens for its workers."""

    address: str
    port: int
    segment: int | None  # None in a task, whose workers join its job and therefore its segment


def open_listener(client: Client) -> tuple[socket.socket, ListenAddress]:
    """Return a listening socket and its address.

    A task listens on its own address. A plain process gets a socket from the migrator.
    """
    request, segment = commands.ListenOnSegment(int.from_bytes(os.urandom(7))), None
    with socket.socket(socket.AF_UNIX) as callback:
        callback.bind(request.callback_socket)
        callback.listen()
        try:
            segment = client.call(request, TASK_SECONDS)
        except SojournError as error:
            if error.kind is not ErrorKind.USAGE:
                raise
        listener = _listen_in_pod() if segment is None else _receive_listener(callback)
    address, port = listener.getsockname()
    return listener, ListenAddress(address, port, segment)


def _receive_listener(callback: socket.socket) -> socket.socket:
    callback.setblocking(False)  # The migrator connected before it replied, so `accept` need not wait.
    while True:
        with callback.accept()[0] as peer:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == 0:
                if not (fds := socket.recv_fds(peer, 1, 1)[1]):
                    problem = "This program has too many open files to take a socket for its workers."
                    raise SojournError(f"{problem} Close some, or raise `ulimit -n`.")
                os.set_inheritable(fds[0], False)
                return socket.socket(fileno=fds[0])


def _listen_in_pod() -> socket.socket:
    with socket.socket() as handle:
        address = socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", b"eth0"))[20:24])
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
