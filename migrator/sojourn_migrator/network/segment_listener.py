"""Gives a program on this host a listening socket on its user's segment, so that tasks can call it and still move.

No process stands between them. The socket is all that holds its namespace, so the address goes when the program does.
"""

import os
import socket
from ipaddress import IPv4Interface

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.overlay import Overlay, apart

_HATCH_SECONDS = 1.0


def moor(overlay: Overlay, caller_pid: int, allotted: TaskSpec, ask: commands.ListenOnSegment) -> int:
    """Blocks. Returns the segment."""
    address = IPv4Interface(allotted.address).ip
    with socket.socket(socket.AF_UNIX) as hatch:
        hatch.settimeout(_HATCH_SECONDS)
        hatch.connect(ask.callback_socket)
        pid, uid, _ = syscalls.UCRED.unpack(
            hatch.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, syscalls.UCRED.size)
        )
        if (pid, uid) != (caller_pid, allotted.user.uid):
            raise SojournError("The socket that is to receive the mooring is not the caller's.", ErrorKind.REFUSED)
        network = overlay.make_namespace(interface_names.dock_of(address), allotted.address, allotted.segment)

        def listen() -> socket.socket:
            syscalls.setns(network, syscalls.CLONE_NEWNET)
            return socket.create_server((str(address), 0), backlog=socket.SOMAXCONN)

        try:
            with apart(listen) as listener:
                os.fchown(listener.fileno(), uid, allotted.user.gid)
                syscalls.set_link(interface_names.dock_of(address), up=True)
                socket.send_fds(hatch, [b"."], [listener.fileno()], socket.MSG_NOSIGNAL)
        finally:
            os.close(network)
    return allotted.segment
