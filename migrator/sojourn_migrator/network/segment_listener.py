"""Gives a program on this host a listening socket on its user's segment, so that tasks can connect and still move.

No relay process is involved. Only the socket keeps its network namespace alive, so the address disappears when the
program exits.
"""

import os
import socket
from ipaddress import IPv4Interface

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.linux import syscalls
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.overlay import Overlay, in_new_thread

_CALLBACK_SECONDS = 1.0


def create_listener(overlay: Overlay, caller_pid: int, spec: TaskSpec, request: commands.ListenOnSegment) -> int:
    """Create the listening socket, pass it to the caller over the caller's Unix socket, and return the segment.

    This function blocks.
    """
    address = IPv4Interface(spec.address).ip
    with socket.socket(socket.AF_UNIX) as callback:
        callback.settimeout(_CALLBACK_SECONDS)
        callback.connect(request.callback_socket)
        credentials = callback.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, syscalls.UCRED.size)
        pid, uid, _ = syscalls.UCRED.unpack(credentials)
        if (pid, uid) != (caller_pid, spec.user.uid):
            raise SojournError("The socket that is to receive the listener is not the caller's.", ErrorKind.REFUSED)
        network_fd = overlay.make_namespace(interface_names.forwarder_link_of(address), spec.address, spec.segment)

        def listen() -> socket.socket:
            syscalls.setns(network_fd, syscalls.CLONE_NEWNET)
            return socket.create_server((str(address), 0), backlog=socket.SOMAXCONN)

        try:
            with in_new_thread(listen) as listener:
                os.fchown(listener.fileno(), uid, spec.user.gid)
                syscalls.set_link(interface_names.forwarder_link_of(address), up=True)
                socket.send_fds(callback, [b"."], [listener.fileno()], socket.MSG_NOSIGNAL)
        finally:
            os.close(network_fd)
    return spec.segment
