"""Carries what the ends of a Unix connection know of each other: getsockname, getpeername and SO_PEERCRED.

CRIU restores each connection as a nameless pair, created by whichever process restores one of its ends. The kernel
records names and credentials only when a connection is made. The destination's keeper therefore makes such a connection
beforehand, and native/preload_descriptors.c hands it to CRIU in place of a new pair.
"""

import os
import socket
from collections import Counter
from contextlib import ExitStack

from msgspec import field

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement
from sojourn_migrator.supplements.sockets import access, impersonate, unix, unix_diag
from sojourn_migrator.supplements.sockets.access import SocketFd
from sojourn_migrator.supplements.sockets.impersonate import Credentials

MAX_CONNECTIONS = 2000
_PREMADE, _FD_BITS, _TYPE_BITS = 1 << 31, 13, 4  # native/preload_descriptors.c decodes a socket's type with these.


class UnixEnd(Record, frozen=True):
    """Records one end of a Unix connection."""

    inode: int  # 0 if this end is closed
    name: bytes
    credentials: Credentials  # as the other end sees them


class UnixConnection(Record, frozen=True):
    """Records a connection between two Unix sockets."""

    kind: int
    server: UnixEnd  # The server has a name, unless the connection is a pair from socketpair().
    client: UnixEnd


class UnixListener(Record, frozen=True):
    """Records who called listen() on a socket. CRIU would call it in another process, whose PID clients would see."""

    place: SocketFd
    credentials: Credentials
    backlog: int


class SavedPeers(Record, frozen=True):
    """Records the task's Unix connections and listeners whose names or credentials CRIU would change."""

    connections: list[UnixConnection]
    # The inode of each end of a socket pair that CRIU restores in the process that created the pair.
    creator_ends: list[int] = field(name="makers")
    listeners: list[UnixListener]


# A connection, with the keeper's descriptors of its server and its client.
_Connected = tuple[UnixConnection, tuple[int, int]]


class _PeerInfo(Record, frozen=True):
    """Holds the names and credentials that one Unix socket shows."""

    place: SocketFd
    kind: int
    name: bytes
    peer_name: bytes | None
    peer_credentials: Credentials  # A listener shows its own credentials.


class UnixPeers(Supplement[SavedPeers]):
    """Makes Unix connections on the destination under their original names, PIDs and ids."""

    name = "unix-peers"

    def __init__(self) -> None:
        self._keeper_fds = ExitStack()

    async def save(self, task: StoppedTask) -> SavedPeers | None:
        names = Counter[bytes]()
        infos = {inode: _read_peer(task, place, names) for inode, place in access.socket_fds(task).items()}
        seen = {inode: info for inode, info in infos.items() if info}
        if not seen:
            return None
        saved = SavedPeers([], [], [])
        with unix_diag.open_netlink(task.pids[0]) as channel:
            for inode, info in seen.items():
                facts, pid = unix_diag.query(channel, inode), info.peer_credentials.pid
                if info.peer_name is not None:
                    _add_connection(saved, inode, facts.peer, facts.is_hung_up, seen)
                elif info.kind != socket.SOCK_DGRAM and pid != info.place.pid:
                    own = (SocketFd(*file[:2]) for file in task.descriptors if file.target == b"socket:[%d]" % inode)
                    place = next((place for place in own if place.pid == pid), info.place)
                    saved.listeners.append(UnixListener(place, info.peer_credentials, facts.sent))
        names.update(pair.client.name for pair in saved.connections if not pair.client.inode)
        saved.connections[:] = [_oriented(pair, names) for pair in saved.connections]
        if len(saved.connections) > MAX_CONNECTIONS:
            problem = f"It has over {MAX_CONNECTIONS} connections between Unix sockets."
            raise Refusal([Reason(ReasonCode.KERNEL_OBJECT, f"{problem} The task can move once it has fewer.")])
        return saved if saved.connections or saved.creator_ends or saved.listeners else None

    def patch(self, task: StoppedTask, saved: SavedPeers) -> None:
        with criu_images.edited_files(task) as files:
            makers, entries = set(saved.creator_ends), criu_images.unix_sockets(files)
            # CRIU creates a pair in the process that has the later of its two ends in the image.
            files.sort(key=lambda file: file.usk.ino in makers)
            # CRIU itself connects a client that is shut down and not accepted yet. In the image, its peer is the
            # listener.
            saved.connections[:] = [
                pair
                for pair in saved.connections
                if (pair.server.inode and pair.client.inode) or not entries[pair.server.inode or pair.client.inode].peer
            ]
            for end in (end for pair in saved.connections for end in (pair.server, pair.client) if end.inode):
                # CRIU would not bind the name, but would remove the file of that name.
                entries[end.inode].name = b""
                for attribute in ("name_dir", "deleted", "file_perms"):
                    entries[end.inode].ClearField(attribute)

    def is_needed(self, saved: SavedPeers) -> bool:
        """Return False. A host without this supplement restores the connections as nameless pairs."""
        return False

    async def before_restore(self, task: StoppedTask, saved: SavedPeers) -> None:
        if not saved.connections:
            return
        made = await _connect(task, saved.connections, self._keeper_fds)
        with criu_images.edited_files(task, criu_images.AMENDED) as files:
            entries = criu_images.unix_sockets(files)
            for pair, fds in made:
                for end, (own, other) in ((pair.server, fds), (pair.client, fds[::-1])):
                    if end.inode and max(fds) >> _FD_BITS == 0:
                        entries[end.inode].type |= _PREMADE | (other << _FD_BITS | own) << _TYPE_BITS

    async def restore(self, task: StoppedTask, saved: SavedPeers) -> None:
        self._keeper_fds.close()
        for listener in saved.listeners:
            if listener.credentials.pid == listener.place.pid and remote_syscalls.SUPPORTED:
                await task.tracer.call(listener.place.pid, "listen", listener.place.fd, listener.backlog)
            elif not os.path.exists(f"/proc/{listener.credentials.pid}"):
                with access.borrowed(listener.place) as handle:
                    await impersonate.listen(task, listener.credentials, handle, listener.backlog)


def _read_peer(task: StoppedTask, place: SocketFd, names: Counter[bytes]) -> _PeerInfo | None:
    """Count a Unix socket's name, and return what it shows if a process of the task connected its peer or listened."""
    if not os.getxattr(f"/proc/{place.pid}/fd/{place.fd}", "system.sockprotoname").startswith(b"UNIX"):
        return None
    with access.borrowed(place) as handle:
        credentials = impersonate.peer_credentials(handle)
        name, peer_name = unix.name_of(handle), unix.peer_name_of(handle)
        names[name] += 1
        if not task.isolation.is_member(credentials.pid, task.pids):
            return None
        return _PeerInfo(place, handle.type, name, peer_name, credentials)


def _add_connection(saved: SavedPeers, inode: int, peer: int, is_hung_up: bool, seen: dict[int, _PeerInfo]) -> None:
    info = seen[inode]
    # Skip a connection that is added from its other end, or that has not been accepted yet.
    if (peer not in seen or peer > inode) if peer else not is_hung_up:
        return
    near = UnixEnd(inode, info.name, seen[peer if peer else inode].peer_credentials)
    far = UnixEnd(peer, info.peer_name or b"", info.peer_credentials)
    makers = [end.inode for end in (near, far) if end.inode and seen[end.inode].place.pid == end.credentials.pid]
    if makers and (info.kind == socket.SOCK_DGRAM or not (near.name or far.name)):
        saved.creator_ends.extend(makers if len(makers) == 1 and peer else ())
    elif info.kind != socket.SOCK_DGRAM:
        saved.connections.append(UnixConnection(info.kind, near, far))


def _oriented(pair: UnixConnection, names: Counter[bytes]) -> UnixConnection:
    """Decide which end is the server. Only an accepted socket shares its name; if neither does, either end will do."""
    client, server = sorted((pair.client, pair.server), key=lambda end: names[end.name] if end.name else 0)
    # The client is closed, and another socket has taken its name.
    if client.name.startswith(b"\0") and names[client.name] > 1:
        client = UnixEnd(client.inode, b"", client.credentials)
    return UnixConnection(pair.kind, server, client)


async def _connect(task: StoppedTask, connections: list[UnixConnection], stack: ExitStack) -> list[_Connected]:
    """Make the connections. Their descriptors stay open until `stack` closes."""
    by_server: dict[tuple[int, bytes, Credentials], dict[Credentials, list[UnixConnection]]] = {}
    for pair in connections:
        key = pair.kind, pair.server.name, pair.server.credentials
        by_server.setdefault(key, {}).setdefault(pair.client.credentials, []).append(pair)
    made: list[_Connected] = []
    for (kind, name, server), by_client in by_server.items():
        with ExitStack() as while_listening:
            if name:
                listener = while_listening.enter_context(impersonate.new_socket(task.network_fd, name, kind))
                await impersonate.listen(task, server, listener, MAX_CONNECTIONS)
            for client, group in by_client.items():
                if name:
                    sockets = (impersonate.new_socket(task.network_fd, pair.client.name, kind) for pair in group)
                    clients = list(map(stack.enter_context, sockets))
                    await impersonate.connect(task, client, clients, listener)
                    ends = [(stack.enter_context(listener.accept()[0]).fileno(), end.fileno()) for end in clients]
                else:
                    ends = await impersonate.pairs(task, client, kind, len(group), stack)
                made += zip(group, ends, strict=True)
    for fd in (fd for _, fds in made for fd in fds):
        os.fchown(fd, task.spec.user.uid, task.spec.user.gid)
    return made
