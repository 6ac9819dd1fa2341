"""Reads and restores a socket's multicast memberships, with their source filters.

The kernel does not list a socket's groups. It lists the groups of each link, and says for one socket and one group
whether the socket is a member.
"""

import re
import socket
import struct
from contextlib import suppress

from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.supplements.sockets import access

_MCAST_JOIN_GROUP, _MCAST_MSFILTER = 42, 48
_ADDRESS_BYTES = 128
_REQUEST, _FILTER = struct.Struct(f"I0L{_ADDRESS_BYTES}s"), struct.Struct(f"I0L{_ADDRESS_BYTES}sII")
_EXCLUDE = 0


class Membership(Record, frozen=True):
    """Records that a socket has joined a multicast group on one link."""

    link: int
    group: bytes
    mode: int = _EXCLUDE
    sources: bytes = b""  # each as a `sockaddr_storage`


def of_links(pid: int) -> list[Membership]:
    """Return every group that a link in a process's network namespace has joined."""
    joined, link = [], 0
    for index, group in re.findall(r"^(\d+)\t|^\t+([0-9A-F]{8}) ", read(f"/proc/{pid}/net/igmp"), re.MULTILINE):
        link = int(index or link)
        joined += [Membership(link, struct.pack("I", int(group, 16)))] if group else []
    for index, group in re.findall(r"^(\d+) +\S+ +(\w{32}) ", read(f"/proc/{pid}/net/igmp6"), re.MULTILINE):
        joined.append(Membership(int(index), bytes.fromhex(group)))
    return joined


def of_socket(handle: socket.socket, candidates: list[Membership]) -> list[Membership]:
    """Return those of the candidate groups that a socket has joined, with their source filters."""
    joined = []
    for entry in candidates:
        level, address = _level_and_address(entry.group)
        with suppress(OSError):  # The socket is not a member.
            query = _FILTER.pack(entry.link, address, 0, 0)
            count = _FILTER.unpack(access.query_option(handle, (level, _MCAST_MSFILTER), query, len(query))[0])[3]
            query = _FILTER.pack(entry.link, address, 0, count) + bytes(count * _ADDRESS_BYTES)
            answer, _ = access.query_option(handle, (level, _MCAST_MSFILTER), query, len(query))
            joined.append(Membership(entry.link, entry.group, _FILTER.unpack_from(answer)[2], answer[_FILTER.size :]))
    return joined


def join(handle: socket.socket, membership: Membership) -> None:
    level, address = _level_and_address(membership.group)
    handle.setsockopt(level, _MCAST_JOIN_GROUP, _REQUEST.pack(membership.link, address))
    if membership.sources:
        header = _FILTER.pack(membership.link, address, membership.mode, len(membership.sources) // _ADDRESS_BYTES)
        handle.setsockopt(level, _MCAST_MSFILTER, header + membership.sources)


def _level_and_address(group: bytes) -> tuple[int, bytes]:
    """Return the level of the group's socket options, and its socket address."""
    if len(group) == 4:
        return socket.SOL_IP, struct.pack("H2x", socket.AF_INET) + group
    return socket.IPPROTO_IPV6, struct.pack("H6x", socket.AF_INET6) + group
