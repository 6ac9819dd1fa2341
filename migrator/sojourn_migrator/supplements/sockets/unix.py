"""The messages that wait in Unix sockets, where CRIU would change them.

CRIU sends them all again from one socket and without credentials, and it stops at the first empty one. So such a queue
is taken out of its image, and each message is sent again by its own sender.
"""

import os
import socket
import struct
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple

from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.criu import image
from sojourn_migrator.inspection.sockets import has_descriptors_waiting
from sojourn_migrator.linux.syscalls import UCRED
from sojourn_migrator.supplements import files_image
from sojourn_migrator.supplements.base import Stopped
from sojourn_migrator.supplements.sockets import diagnostics, handles, peeking, stand_ins
from sojourn_migrator.supplements.sockets.handles import SO_LOCK_FILTER, Busy, Place
from sojourn_migrator.supplements.sockets.options import NUMBERS

ADDING_CONTROL = ("SO_PASSCRED", "SO_PASSSEC", "SO_PASSPIDFD")
_PLAIN = {NUMBERS[name]: 0 for name in ADDING_CONTROL}
_CREDENTIALS = socket.SOL_SOCKET, socket.SCM_CREDENTIALS
_QUEUES_IMAGE = "sk-queues.img"


class Message(Record, frozen=True):
    data: bytes
    name: bytes  # of its sender
    credentials: bytes  # a `ucred`, if it has any
    via: Place | None  # the task's socket that sends it again, unless a stand-in does
    connected: bool  # that socket's peer is the receiver


class Shutdown(Record, frozen=True):
    """A socket that is shut down takes no message, so its shutdown is restored after its messages."""

    inode: int
    place: Place
    how: int


class Queue(Record, frozen=True):
    inode: int
    place: Place
    messages: list[Message]
    shutdowns: list[Shutdown]
    renewable: bool  # the messages can also be sent to the socket as it is on the source


class SocketIndex(NamedTuple):
    """A stopped task's Unix sockets."""

    places: dict[int, Place]  # by inode
    named: dict[bytes, int]  # the inodes of datagram sockets
    diagnostics: socket.socket


def name_of(handle: socket.socket) -> bytes:
    return os.fsencode(handle.getsockname())


def may_need_more(handle: socket.socket) -> bool:
    """Says whether CRIU may change the messages that wait in a running task's socket, without a peek at them."""
    if handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    has_name = handle.type == socket.SOCK_DGRAM and bool(name_of(handle))
    return has_name or any(handles.value(handle, option) for option in _PLAIN)


def check_listener(index: SocketIndex, inode: int) -> None:
    """CRIU connects a waiting client again, but cannot read what it has sent."""
    for client in diagnostics.facts(index.diagnostics, inode).clients:
        if client not in index.places or diagnostics.facts(index.diagnostics, client).sent:
            raise Busy(index.places[inode], "has a connection to a Unix socket that it has not accepted yet")


def save(task: Stopped, peeker: peeking.Peeker, index: SocketIndex, inode: int) -> Queue | None:
    """Returns None for a queue that CRIU restores as it is."""
    place = index.places[inode]
    if has_descriptors_waiting(*place):  # a peek would give the keeper a copy
        raise Busy(place, "has been sent a descriptor that it has not taken yet")
    with handles.borrowed(place) as handle:
        kind, wants_credentials = handle.type, any(handles.value(handle, option) for option in _PLAIN)
        if kind == socket.SOCK_STREAM and not wants_credentials:
            return None
        if kind != socket.SOCK_DGRAM and peer_name_of(handle) is None:  # It is shut down, and was never connected.
            return None
        with handles.overridden(handle, _PLAIN | {NUMBERS["SO_PASSCRED"]: 1}):
            found = peeker.queue(inode, place, handle, {_CREDENTIALS})
        name, peer_name, signals = name_of(handle), peer_name_of(handle), handles.sends_signals(handle)
        locked = handle.getsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER)
    peer = diagnostics.facts(index.diagnostics, inode).peer
    names = [os.fsencode(one.sender or b"") if kind == socket.SOCK_DGRAM else peer_name or b"" for one in found]
    shows_senders = wants_credentials or (kind == socket.SOCK_DGRAM and (name or any(names)))
    if not found or (all(one.data for one in found) and not shows_senders):
        return None
    has_address = kind == socket.SOCK_DGRAM and bool(name)
    reachable = peer in index.places and set(names) == {peer_name} if peer else has_address
    credentials = [_credentials(one) for one in found]
    if not reachable or signals or any(one and not UCRED.unpack(one)[0] for one in credentials):
        raise Busy(place, "has unread messages in a Unix socket that could not be sent to it again")
    origins = {sender: peer or index.named.get(sender, 0) for sender in names}
    facts = {one: diagnostics.facts(index.diagnostics, one) for one in {inode, *origins.values()} - {0}}
    routes = {
        sender: (index.places[origin], facts[origin].peer == inode) if origin else (None, False)
        for sender, origin in origins.items()
    }
    messages = [
        Message(one.data, sender, ids, *routes[sender])
        for one, sender, ids in zip(found, names, credentials, strict=True)
    ]
    shutdowns = [Shutdown(one, index.places[one], fact.shutdown - 1) for one, fact in facts.items() if fact.shutdown]
    # A socket stays connected to a peer that is closed, and a plain process's PIDs are the host's.
    names_host_pids = any(credentials) and not task.isolation.has_own_pids
    blocked = shutdowns or locked or (peer_name is not None and not peer) or names_host_pids
    return Queue(inode, place, messages, shutdowns, not blocked)


def peer_name_of(handle: socket.socket) -> bytes | None:
    with suppress(OSError):
        return os.fsencode(handle.getpeername())
    return None


def _credentials(one: peeking.Peeked) -> bytes:
    """A message without any shows PID 0 and the overflow ids."""
    pid, uid, _ = UCRED.unpack(one.control[_CREDENTIALS])
    return one.control[_CREDENTIALS] if pid or uid != int(read("/proc/sys/kernel/overflowuid")) else b""


def mend(task: Stopped, queues: list[Queue]) -> None:
    with files_image.edited(task) as files:
        entries = files_image.unix_sockets(files)
        for shutdown in (shutdown for queue in queues for shutdown in queue.shutdowns):
            entries[shutdown.inode].ClearField("shutdown")
    if (path := task.images / _QUEUES_IMAGE).exists():
        ours = {entries[queue.inode].id for queue in queues}
        saved, entry = path.read_bytes(), task.criu.module("images.sk_packet_pb2").sk_packet_entry
        at = len(header := image.with_records(saved, ()))
        kept = [header]
        while at < len(saved):  # each record is followed by its message
            start = at + 4 + struct.unpack_from("<I", saved, at)[0]
            packet = entry.FromString(saved[at + 4 : start])
            kept += [] if packet.id_for in ours else [saved[at : start + packet.length]]
            at = start + packet.length
        path.write_bytes(b"".join(kept))


def renew(task: Stopped, queue: Queue) -> bool:
    """Replaces the messages with copies that no peek has marked. Says whether that could be done."""
    if queue.renewable:
        with handles.borrowed(queue.place) as handle:
            peeking.discard(handle, len(queue.messages))
        put(task, queue)
    return queue.renewable


def put(task: Stopped, queue: Queue) -> None:
    with ExitStack() as stack:
        handle = stack.enter_context(handles.borrowed(queue.place))
        stack.enter_context(handles.filtered(handle, b""))
        stack.enter_context(handles.overridden(handle, _PLAIN))
        address = stack.enter_context(stand_ins.address_of(handle))
        for (via, name), messages in groupby(queue.messages, lambda one: (one.via, one.name)):
            with (
                handles.borrowed(via) if via else stand_ins.named(task.network_fd, name, socket.SOCK_DGRAM) as sender,
                handles.overridden(sender, _PLAIN),
                handles.enlarged(sender, socket.SO_SNDBUF),
            ):
                for one in messages:
                    _send(sender, one, None if one.connected else address)


def _send(sender: socket.socket, one: Message, address: bytes | None) -> None:
    control = [(*_CREDENTIALS, one.credentials)] if one.credentials else []
    send = partial(sender.sendmsg, [one.data], control, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL, address)
    try:
        send()
    except ProcessLookupError:
        stand_ins.in_thread(send, UCRED.unpack(one.credentials)[0])


def shut_down(queue: Queue) -> None:
    for shutdown in queue.shutdowns:
        with handles.borrowed(shutdown.place) as handle:
            handle.shutdown(shutdown.how)
