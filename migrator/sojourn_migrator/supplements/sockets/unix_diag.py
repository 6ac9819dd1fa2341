"""Reads the facts about a Unix socket that only the kernel's sock_diag interface shows."""

import os
import socket
import struct
from typing import NamedTuple

from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.sockets.access import in_network_of

_NLM_F_REQUEST = 1
_SHOW_CLIENTS, _SHOW_LENGTHS = 0x8, 0x10
_CLIENTS, _LENGTHS, _SHUTDOWN = 3, 4, 6
_HEADER, _DIAG_REQUEST, _ATTRIBUTE = map(struct.Struct, ("IHHII", "BxxxIIIii", "HH"))
_ANSWER_BYTES = 16


class UnixDiag(NamedTuple):
    """Holds what sock_diag reports about one Unix socket."""

    peer: int  # the peer's inode, or 0 if the peer is closed or not accepted yet
    # For a listener, the inodes of the clients that wait to be accepted, with 0 for a closed client.
    clients: tuple[int, ...]
    sent: int  # The memory that its sent and unread messages occupy. For a listener, this is the backlog.
    shutdown: int  # 1 for reading, plus 2 for writing

    @property
    def is_hung_up(self) -> bool:
        return self.shutdown == 3


def open_netlink(pid: int) -> socket.socket:
    """Return a netlink socket that answers for the sockets in the network namespace of this process."""
    with in_network_of(pid):
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, syscalls.NETLINK_SOCK_DIAG)


def query(netlink: socket.socket, inode: int) -> UnixDiag:
    wanted = syscalls.UDIAG_SHOW_PEER | _SHOW_CLIENTS | _SHOW_LENGTHS
    header = _HEADER.pack(_HEADER.size + _DIAG_REQUEST.size, syscalls.SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    netlink.send(header + _DIAG_REQUEST.pack(socket.AF_UNIX, 0, inode, wanted, -1, -1))
    answer = netlink.recv(1 << 16, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != syscalls.SOCK_DIAG_BY_FAMILY:
        (number,) = struct.unpack_from("i", answer, _HEADER.size)
        raise OSError(-number, os.strerror(-number), "a Unix socket's diagnostics")
    attributes, at = {}, _HEADER.size + _ANSWER_BYTES
    while at < len(answer):
        length, kind = _ATTRIBUTE.unpack_from(answer, at)
        attributes[kind] = answer[at + _ATTRIBUTE.size : at + length]
        at += length + -length % 4
    kinds = syscalls.UNIX_DIAG_PEER, _CLIENTS, _LENGTHS
    peer, clients, lengths = (memoryview(attributes.get(kind, b"")).cast("I") for kind in kinds)
    return UnixDiag(peer[0] if peer else 0, tuple(clients), lengths[1], attributes[_SHUTDOWN][0])
