"""Carries the unread messages of Unix sockets, where CRIU would change them.

CRIU sends all of a socket's messages again from one socket and without credentials, and stops at the first empty
message. Such a queue is therefore removed from CRIU's image, and each message is sent again by its own sender.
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
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.sockets import access, impersonate, peeking, unix_diag
from sojourn_migrator.supplements.sockets.access import SO_LOCK_FILTER, SocketBusy, SocketFd
from sojourn_migrator.supplements.sockets.options import NUMBERS

ADDING_CONTROL = ("SO_PASSCRED", "SO_PASSSEC", "SO_PASSPIDFD")
_NO_CONTROL = {NUMBERS[name]: 0 for name in ADDING_CONTROL}
_CREDENTIALS = socket.SOL_SOCKET, socket.SCM_CREDENTIALS
_QUEUES_IMAGE = "sk-queues.img"


class UnixMessage(Record, frozen=True):
    """Records one unread message, and how to send it again."""

    data: bytes
    name: bytes  # the name of the sender
    credentials: bytes  # a packed `ucred`, or empty if the message has none
    via: SocketFd | None  # the task's socket that sends it again, or None for a temporary socket
    connected: bool  # whether that socket is connected to the receiver


class Shutdown(Record, frozen=True):
    """Records a socket's shutdown. Such a socket accepts no message, so the shutdown is restored after the messages."""

    inode: int
    place: SocketFd
    how: int


class UnixQueue(Record, frozen=True):
    """Records the unread messages of one Unix socket."""

    inode: int
    place: SocketFd
    messages: list[UnixMessage]
    shutdowns: list[Shutdown]
    renewable: bool  # whether the messages can also be sent again on the source, in a rollback


class SocketIndex(NamedTuple):
    """Looks up a stopped task's Unix sockets."""

    places: dict[int, SocketFd]  # by inode
    named: dict[bytes, int]  # the inodes of the datagram sockets, by name
    diagnostics: socket.socket


def name_of(handle: socket.socket) -> bytes:
    return os.fsencode(handle.getsockname())


def criu_may_alter(handle: socket.socket) -> bool:
    """Return whether CRIU might change the unread messages of a running task's socket, without peeking at them."""
    if handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    has_name = handle.type == socket.SOCK_DGRAM and bool(name_of(handle))
    return has_name or any(access.int_option(handle, option) for option in _NO_CONTROL)


def check_listener(index: SocketIndex, inode: int) -> None:
    """Refuse if a waiting client is not the task's or has sent data. CRIU reconnects it, but cannot read that data."""
    for client in unix_diag.query(index.diagnostics, inode).clients:
        if client not in index.places or unix_diag.query(index.diagnostics, client).sent:
            raise SocketBusy(index.places[inode], "has a connection to a Unix socket that it has not accepted yet")


def save(task: StoppedTask, peeker: peeking.Peeker, index: SocketIndex, inode: int) -> UnixQueue | None:
    """Return a socket's unread messages, or None if CRIU restores them as they are."""
    place = index.places[inode]
    if has_descriptors_waiting(*place):  # A peek would give the keeper a copy of the descriptor.
        raise SocketBusy(place, "has been sent a descriptor that it has not taken yet")
    with access.borrowed(place) as handle:
        kind, wants_credentials = handle.type, any(access.int_option(handle, option) for option in _NO_CONTROL)
        if kind == socket.SOCK_STREAM and not wants_credentials:
            return None
        if kind != socket.SOCK_DGRAM and peer_name_of(handle) is None:  # It is shut down, and was never connected.
            return None
        with access.overridden(handle, _NO_CONTROL | {NUMBERS["SO_PASSCRED"]: 1}):
            found = peeker.peek_all(inode, place, handle, {_CREDENTIALS})
        name, peer_name, signals = name_of(handle), peer_name_of(handle), access.sends_signals(handle)
        locked = handle.getsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER)
    peer = unix_diag.query(index.diagnostics, inode).peer
    names = [os.fsencode(peeked.sender or b"") if kind == socket.SOCK_DGRAM else peer_name or b"" for peeked in found]
    shows_senders = wants_credentials or (kind == socket.SOCK_DGRAM and (name or any(names)))
    if not found or (all(message.data for message in found) and not shows_senders):
        return None
    has_address = kind == socket.SOCK_DGRAM and bool(name)
    reachable = peer in index.places and set(names) == {peer_name} if peer else has_address
    credentials = [_credentials(message) for message in found]
    if not reachable or signals or any(ids and not UCRED.unpack(ids)[0] for ids in credentials):
        raise SocketBusy(place, "has unread messages in a Unix socket that could not be sent to it again")
    origins = {sender: peer or index.named.get(sender, 0) for sender in names}
    facts = {ino: unix_diag.query(index.diagnostics, ino) for ino in {inode, *origins.values()} - {0}}
    routes = {
        sender: (index.places[origin], facts[origin].peer == inode) if origin else (None, False)
        for sender, origin in origins.items()
    }
    rows = zip(found, names, credentials, strict=True)
    messages = [UnixMessage(message.data, sender, ids, *routes[sender]) for message, sender, ids in rows]
    shutdowns = [Shutdown(ino, index.places[ino], fact.shutdown - 1) for ino, fact in facts.items() if fact.shutdown]
    # A socket stays connected to a peer that is closed, and a plain process's PIDs are the host's.
    names_host_pids = any(credentials) and not task.isolation.has_own_pids
    blocked = shutdowns or locked or (peer_name is not None and not peer) or names_host_pids
    return UnixQueue(inode, place, messages, shutdowns, not blocked)


def peer_name_of(handle: socket.socket) -> bytes | None:
    with suppress(OSError):
        return os.fsencode(handle.getpeername())
    return None


def _credentials(message: peeking.Peeked) -> bytes:
    """Return a message's credentials, or none. A message without any shows PID 0 and the overflow ids."""
    pid, uid, _ = UCRED.unpack(message.control[_CREDENTIALS])
    return message.control[_CREDENTIALS] if pid or uid != int(read("/proc/sys/kernel/overflowuid")) else b""


def patch(task: StoppedTask, queues: list[UnixQueue]) -> None:
    """Remove these queues' messages and shutdowns from CRIU's images."""
    with criu_images.edited_files(task) as files:
        entries = criu_images.unix_sockets(files)
        for shutdown in (shutdown for queue in queues for shutdown in queue.shutdowns):
            entries[shutdown.inode].ClearField("shutdown")
    if (path := task.images / _QUEUES_IMAGE).exists():
        queue_ids = {entries[queue.inode].id for queue in queues}
        saved, entry = path.read_bytes(), task.criu.module("images.sk_packet_pb2").sk_packet_entry
        at = len(header := image.with_records(saved, ()))
        kept = [header]
        while at < len(saved):  # Each record is followed by its message's bytes.
            start = at + 4 + struct.unpack_from("<I", saved, at)[0]
            packet = entry.FromString(saved[at + 4 : start])
            kept += [] if packet.id_for in queue_ids else [saved[at : start + packet.length]]
            at = start + packet.length
        path.write_bytes(b"".join(kept))


def refill(task: StoppedTask, queue: UnixQueue) -> bool:
    """Replace the messages with copies that no peek has marked. Return whether that was possible."""
    if queue.renewable:
        with access.borrowed(queue.place) as handle:
            peeking.discard(handle, len(queue.messages))
        put(task, queue)
    return queue.renewable


def put(task: StoppedTask, queue: UnixQueue) -> None:
    with ExitStack() as stack:
        handle = stack.enter_context(access.borrowed(queue.place))
        stack.enter_context(access.filtered(handle, b""))
        stack.enter_context(access.overridden(handle, _NO_CONTROL))
        address = stack.enter_context(impersonate.address_of(handle))
        for (via, name), messages in groupby(queue.messages, lambda message: (message.via, message.name)):
            source = access.borrowed(via) if via else impersonate.new_socket(task.network_fd, name, socket.SOCK_DGRAM)
            with source as sender, access.overridden(sender, _NO_CONTROL), access.enlarged(sender, socket.SO_SNDBUF):
                for message in messages:
                    _send(sender, message, None if message.connected else address)


def _send(sender: socket.socket, message: UnixMessage, address: bytes | None) -> None:
    control = [(*_CREDENTIALS, message.credentials)] if message.credentials else []
    send = partial(sender.sendmsg, [message.data], control, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL, address)
    try:
        send()
    except ProcessLookupError:
        impersonate.in_thread(send, UCRED.unpack(message.credentials)[0])


def shut_down(queue: UnixQueue) -> None:
    for shutdown in queue.shutdowns:
        with access.borrowed(shutdown.place) as handle:
            handle.shutdown(shutdown.how)
