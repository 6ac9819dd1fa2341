"""Where workers call their main program: an address on the pods' network, so that the call pins neither of them."""

import fcntl
import os
import socket
import struct
from dataclasses import dataclass

from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands

_SIOCGIFADDR = 0x8915
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class ListenAddress:
    address: str
    port: int
    segment: int | None  # None in a task, whose workers join its job and so its segment


def moor(client: Client) -> tuple[socket.socket, ListenAddress]:
    """A task listens on its own address. A plain process is given a socket by the migrator."""
    ask, segment = commands.ListenOnSegment(int.from_bytes(os.urandom(7))), None
    with socket.socket(socket.AF_UNIX) as hatch:
        hatch.bind(ask.callback_socket)
        hatch.listen()
        try:
            segment = client.call(ask, TASK_SECONDS)
        except SojournError as error:
            if error.kind is not ErrorKind.USAGE:
                raise
        listener = _in_pod() if segment is None else _from_migrator(hatch)
    address, port = listener.getsockname()
    return listener, ListenAddress(address, port, segment)


def _from_migrator(hatch: socket.socket) -> socket.socket:
    hatch.setblocking(False)  # it has called before it answered
    while True:
        with hatch.accept()[0] as caller:
            credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == 0:
                if not (fds := socket.recv_fds(caller, 1, 1)[1]):
                    problem = "This program has too many open files to take a socket for its workers."
                    raise SojournError(f"{problem} Close some, or raise `ulimit -n`.")
                os.set_inheritable(fds[0], False)
                return socket.socket(fileno=fds[0])


def _in_pod() -> socket.socket:
    with socket.socket() as handle:
        address = socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", b"eth0"))[20:24])
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
