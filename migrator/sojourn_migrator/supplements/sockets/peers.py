"""What the ends of a Unix connection know of each other: getsockname, getpeername and SO_PEERCRED.

CRIU restores each connection as a nameless pair, made by whichever process restores one of its ends. The kernel notes
names and credentials only when a connection is made. So the destination's keeper makes such a connection beforehand,
and the preload library hands it to CRIU in place of a new pair.
"""

import os
import socket
from collections import Counter
from contextlib import ExitStack

from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.supplements import files_image
from sojourn_migrator.supplements.base import Stopped, Supplement
from sojourn_migrator.supplements.sockets import diagnostics, handles, stand_ins, unix
from sojourn_migrator.supplements.sockets.handles import Place
from sojourn_migrator.supplements.sockets.stand_ins import Credentials

MOST_CONNECTIONS = 2000
_MADE, _FD_BITS, _TYPE_BITS = 1 << 31, 13, 4  # as the preload library reads a socket's type


class End(Record, frozen=True):
    inode: int  # or 0 if this end is closed
    name: bytes
    credentials: Credentials  # as the other end sees them


class Connection(Record, frozen=True):
    kind: int
    server: End  # which has a name, unless the connection is a pair from socketpair()
    client: End


class Listener(Record, frozen=True):
    """CRIU would call listen() in another process than the task did, and clients would be told that one's PID."""

    place: Place
    credentials: Credentials
    backlog: int


class Saved(Record, frozen=True):
    connections: list[Connection]
    makers: list[int]  # the inodes of pairs' ends whose first holder made the pair
    listeners: list[Listener]


_Made = tuple[Connection, tuple[int, int]]  # a connection, with the keeper's descriptors of its server and client


class _Seen(Record, frozen=True):
    place: Place
    kind: int
    name: bytes
    peer_name: bytes | None
    peer_credentials: Credentials  # a listener shows its own


class UnixPeers(Supplement[Saved]):
    name = "unix-peers"

    def __init__(self) -> None:
        self._made = ExitStack()

    async def save(self, task: Stopped) -> Saved | None:
        names = Counter[bytes]()
        seen = {inode: one for inode, place in handles.places(task).items() if (one := _see(task, place, names))}
        if not seen:
            return None
        saved = Saved([], [], [])
        with diagnostics.channel(task.pids[0]) as channel:
            for inode, one in seen.items():
                facts, pid = diagnostics.facts(channel, inode), one.peer_credentials.pid
                if one.peer_name is not None:
                    _add_connection(saved, inode, facts.peer, facts.is_hung_up, seen)
                elif one.kind != socket.SOCK_DGRAM and pid != one.place.pid:
                    own = (Place(*held[:2]) for held in task.descriptors if held.target == b"socket:[%d]" % inode)
                    place = next((place for place in own if place.pid == pid), one.place)
                    saved.listeners.append(Listener(place, one.peer_credentials, facts.sent))
        names.update(one.client.name for one in saved.connections if not one.client.inode)
        saved.connections[:] = [_oriented(one, names) for one in saved.connections]
        if len(saved.connections) > MOST_CONNECTIONS:
            problem = f"It has over {MOST_CONNECTIONS} connections between Unix sockets."
            raise Refusal([Reason(ReasonCode.KERNEL_OBJECT, f"{problem} The task can move once it has fewer.")])
        return saved if saved.connections or saved.makers or saved.listeners else None

    def mend(self, task: Stopped, saved: Saved) -> None:
        with files_image.edited(task) as files:
            makers, entries = set(saved.makers), files_image.unix_sockets(files)
            files.sort(key=lambda file: file.usk.ino in makers)  # CRIU makes a pair where its later end is restored
            # CRIU itself connects a client that is shut down and not accepted yet. Its peer there is the listener.
            saved.connections[:] = [
                one
                for one in saved.connections
                if (one.server.inode and one.client.inode) or not entries[one.server.inode or one.client.inode].peer
            ]
            for end in (end for one in saved.connections for end in (one.server, one.client) if end.inode):
                entries[end.inode].name = b""  # CRIU would not bind the name, but remove the file that has it
                for field in ("name_dir", "deleted", "file_perms"):
                    entries[end.inode].ClearField(field)

    def is_needed(self, saved: Saved) -> bool:
        """A host that lacks this restores the connections as it always has."""
        return False

    async def precede(self, task: Stopped, saved: Saved) -> None:
        if not saved.connections:
            return
        made = await _connect(task, saved.connections, self._made)
        with files_image.edited(task, files_image.AMENDED) as files:
            entries = files_image.unix_sockets(files)
            for one, fds in made:
                for end, (own, other) in ((one.server, fds), (one.client, fds[::-1])):
                    if end.inode and max(fds) >> _FD_BITS == 0:
                        entries[end.inode].type |= _MADE | (other << _FD_BITS | own) << _TYPE_BITS

    async def restore(self, task: Stopped, saved: Saved) -> None:
        self._made.close()
        for one in saved.listeners:
            if one.credentials.pid == one.place.pid and remote_syscalls.SUPPORTED:
                await task.tracer.call(one.place.pid, "listen", one.place.fd, one.backlog)
            elif not os.path.exists(f"/proc/{one.credentials.pid}"):
                with handles.borrowed(one.place) as handle:
                    await stand_ins.listen(task, one.credentials, handle, one.backlog)


def _see(task: Stopped, place: Place, names: Counter[bytes]) -> _Seen | None:
    """Returns None unless a process of the task has made the socket's peer, or had it listen. Counts its name."""
    if not os.getxattr(f"/proc/{place.pid}/fd/{place.fd}", "system.sockprotoname").startswith(b"UNIX"):
        return None
    with handles.borrowed(place) as handle:
        credentials, name, peer_name = stand_ins.of_peer(handle), unix.name_of(handle), unix.peer_name_of(handle)
        names[name] += 1
        if not task.isolation.is_member(credentials.pid, task.pids):
            return None
        return _Seen(place, handle.type, name, peer_name, credentials)


def _add_connection(saved: Saved, inode: int, peer: int, is_hung_up: bool, seen: dict[int, _Seen]) -> None:
    one = seen[inode]
    if (peer not in seen or peer > inode) if peer else not is_hung_up:  # it is listed by its peer, or not accepted yet
        return
    near = End(inode, one.name, seen[peer if peer else inode].peer_credentials)
    far = End(peer, one.peer_name or b"", one.peer_credentials)
    makers = [end.inode for end in (near, far) if end.inode and seen[end.inode].place.pid == end.credentials.pid]
    if makers and (one.kind == socket.SOCK_DGRAM or not (near.name or far.name)):
        saved.makers.extend(makers if len(makers) == 1 and peer else ())
    elif one.kind != socket.SOCK_DGRAM:
        saved.connections.append(Connection(one.kind, near, far))


def _oriented(one: Connection, names: Counter[bytes]) -> Connection:
    """Only an accepted socket shares its name with others. If neither end does, either can play the server."""
    client, server = sorted((one.client, one.server), key=lambda end: names[end.name] if end.name else 0)
    if client.name.startswith(b"\0") and names[client.name] > 1:  # it is closed, and another socket has taken its name
        client = End(client.inode, b"", client.credentials)
    return Connection(one.kind, server, client)


async def _connect(task: Stopped, connections: list[Connection], stack: ExitStack) -> list[_Made]:
    """Returns the descriptors of each connection's server and client. They stay open as long as the stack."""
    by_server: dict[tuple[int, bytes, Credentials], dict[Credentials, list[Connection]]] = {}
    for one in connections:
        key = one.kind, one.server.name, one.server.credentials
        by_server.setdefault(key, {}).setdefault(one.client.credentials, []).append(one)
    made: list[_Made] = []
    for (kind, name, server), by_client in by_server.items():
        with ExitStack() as while_listening:
            if name:
                listener = while_listening.enter_context(stand_ins.named(task.network_fd, name, kind))
                await stand_ins.listen(task, server, listener, MOST_CONNECTIONS)
            for client, group in by_client.items():
                if name:
                    sockets = (stand_ins.named(task.network_fd, one.client.name, kind) for one in group)
                    clients = list(map(stack.enter_context, sockets))
                    await stand_ins.connect(task, client, clients, listener)
                    ends = [(stack.enter_context(listener.accept()[0]).fileno(), one.fileno()) for one in clients]
                else:
                    ends = await stand_ins.pairs(task, client, kind, len(group), stack)
                made += zip(group, ends, strict=True)
    for fd in (fd for _, fds in made for fd in fds):
        os.fchown(fd, task.spec.user.uid, task.spec.user.gid)
    return made
