"""Goes through a task's sockets: refuses those that cannot be carried, and reads the rest without changing them."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal
from sojourn_migrator.supplements.base import Processes
from sojourn_migrator.supplements.sockets import diagnostics, groups, handles, kinds, options
from sojourn_migrator.supplements.sockets.handles import INTERNET, Place

_SO_NETNS_COOKIE = 71


class Found(NamedTuple):
    inode: int
    place: Place
    handle: socket.socket  # it is valid until the next socket is yielded
    events: int
    options: options.Values
    groups: list[groups.Membership]


def _network(handle: socket.socket) -> bytes:
    with suppress(OSError):  # before Linux 5.14
        return handle.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
    return b""


def _has_unreachable_peer(place: Place, inode: int, handle: socket.socket) -> bool:
    """A peer that has no name can be given to a socket only by making the two as a pair."""
    with suppress(OSError):  # it has no peer, or one of the two has been closed
        if handle.family == socket.AF_UNIX and handle.type == socket.SOCK_DGRAM and not handle.getpeername():
            with diagnostics.channel(place.pid) as channel:
                peer = diagnostics.facts(channel, inode).peer
                return bool(peer) and diagnostics.facts(channel, peer).peer != inode
    return False


class Inventory:
    def __init__(self, task: Processes, *, running: bool) -> None:
        self._task, self._running = task, running
        self._usual: dict[tuple[int, int, int, options.Stage | None], options.Usual] = {}
        self._network = b""
        self._groups: list[groups.Membership] | None = None
        self._reasons: list[Reason] = []

    def __iter__(self) -> Iterator[Found]:
        """Raises a refusal at the end, with every socket that is in the way."""
        for inode, place in handles.places(self._task).items():
            try:
                with handles.borrowed(place) as handle:
                    if found := self._read(inode, place, handle):
                        yield found
            except OSError as error:
                if error.errno == errno.EOPNOTSUPP:  # the socket has not even a name, like those of AF_ALG
                    self._refuse(place, "a socket of a family that Sojourn does not know")
                elif not self._running:  # or else the descriptor has been closed, or become another, meanwhile
                    raise
        if self._reasons:
            raise Refusal(self._reasons)

    def _read(self, inode: int, place: Place, handle: socket.socket) -> Found | None:
        if handle.family != socket.AF_UNIX and not self._task.isolation.has_own_network:  # refused for its address
            return None
        what = kinds.unknown_kind(handle)
        if what or (what := kinds.unreadable_state(handle, (usual := self._like(place, handle)).option_bytes)):
            self._refuse(place, what)
            return None
        if _network(handle) != self._network:
            predicate = f"holds a socket that was made outside the task's network. {REMEDY_CLOSE}"
            self._reasons.append(self._task.reason(ReasonCode.HOST_SOCKET, place.pid, predicate))
            return None
        if self._running and _has_unreachable_peer(place, inode, handle):  # in the freeze, CRIU fails and does no harm
            self._refuse(place, "one end of a Unix datagram pair whose other end has connected elsewhere")
            return None
        joined = []
        if handle.family in INTERNET and handle.type != socket.SOCK_STREAM and handles.memory(handle).options:
            self._groups = groups.of_links(place.pid) if self._groups is None else self._groups
            joined = groups.of_socket(handle, self._groups)
        return Found(inode, place, handle, handles.events(handle), options.changed(handle, usual), joined)

    def _like(self, place: Place, handle: socket.socket) -> options.Usual:
        """A new socket's options depend on its network's settings."""
        protocol = 0 if handle.family == socket.AF_PACKET else handle.proto
        kind = handle.family, handle.type, protocol, options.stage_of(handle) if kinds.is_tcp(handle) else None
        if kind not in self._usual:
            with handles.in_network_of(self._task.shepherd or place.pid), socket.socket(*kind[:3]) as new:
                self._usual[kind], self._network = options.measure(new, kind[3]), _network(new)
        return self._usual[kind]

    def _refuse(self, place: Place, what: str) -> None:
        predicate = f"holds {what}, which cannot be saved. {REMEDY_CLOSE}"
        self._reasons.append(self._task.reason(ReasonCode.KERNEL_OBJECT, place.pid, predicate))
