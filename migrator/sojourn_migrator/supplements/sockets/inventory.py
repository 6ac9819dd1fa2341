"""Goes through a task's sockets, refuses those that cannot be carried, and reads the rest without changing them."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.refusal import REMEDY_CLOSE, Refusal
from sojourn_migrator.supplements.base import TaskProcesses
from sojourn_migrator.supplements.sockets import access, checks, multicast, options, unix_diag
from sojourn_migrator.supplements.sockets.access import INTERNET, SocketFd

_SO_NETNS_COOKIE = 71


class SocketInfo(NamedTuple):
    """Holds what has been read from one of the task's sockets."""

    inode: int
    place: SocketFd
    handle: socket.socket  # valid only until the next socket is yielded
    events: int
    options: options.Values
    groups: list[multicast.Membership]


def _network_cookie(handle: socket.socket) -> bytes:
    with suppress(OSError):  # The option is missing before Linux 5.14.
        return handle.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
    return b""


def _has_unreachable_peer(place: SocketFd, inode: int, handle: socket.socket) -> bool:
    """Return whether a Unix datagram socket has a nameless peer that is connected to another socket.

    A socket can be given a nameless peer only by creating the two as a pair.
    """
    with suppress(OSError):  # The socket has no peer, or one of the two has been closed.
        if handle.family == socket.AF_UNIX and handle.type == socket.SOCK_DGRAM and not handle.getpeername():
            with unix_diag.open_netlink(place.pid) as channel:
                peer = unix_diag.query(channel, inode).peer
                return bool(peer) and unix_diag.query(channel, peer).peer != inode
    return False


class SocketInventory:
    """Iterates over the sockets of a task that can be carried."""

    def __init__(self, task: TaskProcesses, *, running: bool) -> None:
        self._task, self._running = task, running
        self._defaults: dict[tuple[int, int, int, options.TcpStage | None], options.Defaults] = {}
        self._network_cookie = b""
        self._groups: list[multicast.Membership] | None = None
        self._reasons: list[Reason] = []

    def __iter__(self) -> Iterator[SocketInfo]:
        """Yield each socket. At the end, raise one `Refusal` for all the sockets that cannot be carried."""
        for inode, place in access.socket_fds(self._task).items():
            try:
                with access.borrowed(place) as handle:
                    if found := self._read(inode, place, handle):
                        yield found
            except OSError as error:
                if error.errno == errno.EOPNOTSUPP:  # The socket does not even have a name, as with AF_ALG.
                    self._refuse(place, "a socket of a family that Sojourn does not know")
                elif not self._running:  # A running task may have closed or reused the descriptor meanwhile.
                    raise
        if self._reasons:
            raise Refusal(self._reasons)

    def _read(self, inode: int, place: SocketFd, handle: socket.socket) -> SocketInfo | None:
        # Another check refuses such a socket, because its address is the host's.
        if handle.family != socket.AF_UNIX and not self._task.isolation.has_own_network:
            return None
        if what := checks.unknown_kind(handle):
            self._refuse(place, what)
            return None
        defaults = self._defaults_for(place, handle)
        if what := checks.unreadable_state(handle, defaults.option_bytes):
            self._refuse(place, what)
            return None
        if _network_cookie(handle) != self._network_cookie:
            predicate = f"holds a socket that was made outside the task's network. {REMEDY_CLOSE}"
            self._reasons.append(self._task.reason(ReasonCode.HOST_SOCKET, place.pid, predicate))
            return None
        # During the freeze, CRIU itself fails harmlessly on such a socket.
        if self._running and _has_unreachable_peer(place, inode, handle):
            self._refuse(place, "one end of a Unix datagram pair whose other end has connected elsewhere")
            return None
        joined = []
        if handle.family in INTERNET and handle.type != socket.SOCK_STREAM and access.memory(handle).options:
            self._groups = multicast.of_links(place.pid) if self._groups is None else self._groups
            joined = multicast.of_socket(handle, self._groups)
        return SocketInfo(inode, place, handle, access.poll(handle), options.changed(handle, defaults), joined)

    def _defaults_for(self, place: SocketFd, handle: socket.socket) -> options.Defaults:
        """Return the options of a new socket of the same kind, which depend on the settings of the task's network."""
        protocol = 0 if handle.family == socket.AF_PACKET else handle.proto
        kind = handle.family, handle.type, protocol, options.stage_of(handle) if checks.is_tcp(handle) else None
        if kind not in self._defaults:
            with access.in_network_of(self._task.shepherd or place.pid), socket.socket(*kind[:3]) as new:
                self._defaults[kind], self._network_cookie = options.read_defaults(new, kind[3]), _network_cookie(new)
        return self._defaults[kind]

    def _refuse(self, place: SocketFd, what: str) -> None:
        predicate = f"holds {what}, which cannot be saved. {REMEDY_CLOSE}"
        self._reasons.append(self._task.reason(ReasonCode.KERNEL_OBJECT, place.pid, predicate))
