"""A socket's multicast memberships, with their source filters.

The kernel lists the groups of each link, and answers for one socket and one group whether it is a member.
"""

import re
import socket
import struct
from contextlib import suppress

from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.supplements.sockets import handles

_MCAST_JOIN_GROUP, _MCAST_MSFILTER = 42, 48
_ADDRESS_BYTES = 128
_REQUEST, _FILTER = struct.Struct(f"I0L{_ADDRESS_BYTES}s"), struct.Struct(f"I0L{_ADDRESS_BYTES}sII")
_EXCLUDE = 0


class Membership(Record, frozen=True):
    link: int
    group: bytes
    mode: int = _EXCLUDE
    sources: bytes = b""  # each as a `sockaddr_storage`


def of_links(pid: int) -> list[Membership]:
    """Returns every group that a link in this process's network has joined."""
    found, link = [], 0
    for index, group in re.findall(r"^(\d+)\t|^\t+([0-9A-F]{8}) ", read(f"/proc/{pid}/net/igmp"), re.MULTILINE):
        link = int(index or link)
        found += [Membership(link, struct.pack("I", int(group, 16)))] if group else []
    for index, group in re.findall(r"^(\d+) +\S+ +(\w{32}) ", read(f"/proc/{pid}/net/igmp6"), re.MULTILINE):
        found.append(Membership(int(index), bytes.fromhex(group)))
    return found


def of_socket(handle: socket.socket, candidates: list[Membership]) -> list[Membership]:
    found = []
    for one in candidates:
        level, address = _named(one.group)
        with suppress(OSError):  # the socket is no member
            question = _FILTER.pack(one.link, address, 0, 0)
            count = _FILTER.unpack(handles.ask(handle, (level, _MCAST_MSFILTER), question, len(question))[0])[3]
            question = _FILTER.pack(one.link, address, 0, count) + bytes(count * _ADDRESS_BYTES)
            answer, _ = handles.ask(handle, (level, _MCAST_MSFILTER), question, len(question))
            found.append(Membership(one.link, one.group, _FILTER.unpack_from(answer)[2], answer[_FILTER.size :]))
    return found


def join(handle: socket.socket, one: Membership) -> None:
    level, address = _named(one.group)
    handle.setsockopt(level, _MCAST_JOIN_GROUP, _REQUEST.pack(one.link, address))
    if one.sources:
        header = _FILTER.pack(one.link, address, one.mode, len(one.sources) // _ADDRESS_BYTES)
        handle.setsockopt(level, _MCAST_MSFILTER, header + one.sources)


def _named(group: bytes) -> tuple[int, bytes]:
    """Returns the level of the group's options, and its socket address."""
    if len(group) == 4:
        return socket.SOL_IP, struct.pack("H2x", socket.AF_INET) + group
    return socket.IPPROTO_IPV6, struct.pack("H6x", socket.AF_INET6) + group
