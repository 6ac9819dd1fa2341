"""Removes from a task's netlink sockets the events that the freeze has caused by taking the pod's link down.

CRIU refuses a netlink socket that has a message in it, and a program that watches its links would believe that it is
offline.
"""

import socket
import struct
import time
from contextlib import suppress

from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.network import interface_names

_NEW_LINK, _NEW_NEIGHBOUR, _DELETED_NEIGHBOUR = 16, 28, 29
_START = struct.Struct("4xH14xi")  # a message's type and, for these three types, the index of its link
_DOWN_SECONDS = 1.5  # The kernel may take a second to notice a lost carrier.


def is_listener(handle: socket.socket) -> bool:
    return handle.family == socket.AF_NETLINK and handle.proto == socket.NETLINK_ROUTE and bool(handle.getsockname()[1])


def discard(handle: socket.socket, network_fd: int) -> None:
    """Discard the messages about the pod's link, up to the first message about anything else."""
    with in_network(network_fd):
        deadline = time.monotonic() + _DOWN_SECONDS
        while syscalls.is_link_running(interface_names.POD_LINK) and time.monotonic() < deadline:
            time.sleep(0.0005)
        # This changes nothing, but it returns only after the kernel has sent its events about the link.
        syscalls.set_link(interface_names.POD_LINK, up=True)
        link = socket.if_nametoindex(interface_names.POD_LINK)
    link_events = {(kind, link) for kind in (_NEW_LINK, _NEW_NEIGHBOUR, _DELETED_NEIGHBOUR)}
    with suppress(BlockingIOError):
        while True:
            start, (sender, groups) = handle.recvfrom(_START.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if sender or not groups or len(start) < _START.size or _START.unpack(start) not in link_events:
                return
            handle.recv(1, socket.MSG_DONTWAIT)
