"""Notices when another program changes or deletes one of Sojourn's nftables tables."""

import asyncio
import errno
import socket
import struct

from sojourn_migrator.network.firewall import OWNED_TABLE, TABLE

_NETLINK_NETFILTER, _NFNLGRP_NFTABLES, _SO_RCVBUFFORCE = 12, 7, 33
_BUFFER_BYTES = 8 << 20  # This holds the events of several installations of the rules for the largest cluster.
# The netlink header's length and sender, and then the length of the first attribute. In an event about a table or
# anything in it, that attribute is the table's name.
_EVENT = struct.Struct("=I8xI4xH2x")


class TableWatch:
    """Reads the kernel's nftables events. Create it before the rules are first installed."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_NETFILTER)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        self._socket.bind((0, 1 << _NFNLGRP_NFTABLES - 1))
        self._owner = 0  # the netlink port of the table owner

    async def foreign_change(self) -> None:
        """Wait until another program has changed a table, or may have, and then discard the events that are queued."""
        try:
            while not self._has_foreign_change(await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)):
                await asyncio.sleep(0)
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # This error says that events were lost.
                raise
        while True:
            try:
                self._socket.recv(1)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return

    def _has_foreign_change(self, events: bytes) -> bool:
        at = 0
        while TABLE.encode() in events and at + _EVENT.size <= len(events):
            length, sender, name_length = _EVENT.unpack_from(events, at)
            name = events[at + _EVENT.size :][: name_length - 5]  # The length includes a header and a NUL.
            if name == OWNED_TABLE.encode():
                self._owner = sender
            elif name == TABLE.encode() and sender not in (self._owner, 0):  # The kernel itself is 0.
                return True
            at += (length + 3) & ~3
        return False
