"""Saves and restores what CRIU leaves out of a task's sockets."""

import select
import socket
from contextlib import ExitStack
from dataclasses import dataclass, field

from sojourn_migrator.supplements import late_rollback
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.sockets import access, checks, link_events, multicast, options, peeking, udp, unix
from sojourn_migrator.supplements.sockets.access import SocketBusy, SocketFd
from sojourn_migrator.supplements.sockets.inventory import SocketInfo, SocketInventory
from sojourn_migrator.supplements.sockets.unix_diag import open_netlink

# CRIU refuses a corked socket even when it is empty, and would read a TCP socket's data from its peek offset.
_NEUTRAL = {"UDP_CORK": 0, "SO_PEEK_OFF": -1}
_LOCK = "SO_LOCK_FILTER"


@dataclass
class SavedSockets:
    """Records the options, multicast groups, unread messages and errors of all of a task's sockets."""

    settings: list[tuple[SocketFd, options.Values]] = field(default_factory=list)
    # The original values of the options that have neutral values while CRIU dumps.
    set_aside: list[tuple[SocketFd, options.Values]] = field(default_factory=list)
    memberships: list[tuple[SocketFd, multicast.Membership]] = field(default_factory=list)
    udp_queues: list[udp.UdpQueue] = field(default_factory=list)
    udp_errors: list[udp.UdpError] = field(default_factory=list)
    unix_queues: list[unix.UnixQueue] = field(default_factory=list)


@dataclass
class _SecondPass:
    """Lists, by inode, the sockets that need a second pass after the inventory."""

    udp: dict[int, SocketFd] = field(default_factory=dict)
    udp_events: dict[int, int] = field(default_factory=dict)
    unix: dict[int, SocketFd] = field(default_factory=dict)
    unix_names: dict[bytes, int] = field(default_factory=dict)
    unix_listeners: list[int] = field(default_factory=list)
    unix_readable: list[int] = field(default_factory=list)


class Sockets(Supplement[SavedSockets]):
    """Saves the state of each socket, and sets its options and sends its unread messages again in the copy."""

    name = "sockets"
    rolls_back_late = True

    def __init__(self) -> None:
        self._marked: set[int] = set()  # peeking.py explains this set.

    def inspect(self, task: TaskProcesses) -> str | None:
        needs = [clause for found in SocketInventory(task, running=True) if (clause := _need(found))]
        return needs[0] if needs else None

    async def save(self, task: StoppedTask) -> SavedSockets | None:
        saved = SavedSockets()
        try:
            pending = self._first_pass(task, saved)
            peeker = peeking.Peeker(self._marked)
            _save_udp(task, peeker, pending, saved)
            _save_unix(task, peeker, pending, saved)
        except BaseException as error:
            await self.roll_back(task, saved)
            if isinstance(error, SocketBusy):
                raise task.transient_refusal(error.place.pid, error.predicate) from None
            raise
        return None if saved == SavedSockets() else saved

    def _first_pass(self, task: StoppedTask, saved: SavedSockets) -> _SecondPass:
        """Save each socket's options and groups, and return the sockets whose queues must be read."""
        pending = _SecondPass()
        for inode, place, handle, events, values, joined in SocketInventory(task, running=False):
            if link_events.is_listener(handle) and not events & select.POLLERR:
                link_events.discard(handle, task.network_fd)
            if predicate := checks.transient_state(handle, events):
                raise SocketBusy(place, predicate)
            if not events & select.POLLIN:
                self._marked.discard(inode)
            if values:
                saved.settings.append((place, values))
                if neutral := {name: _NEUTRAL[name] for name, _ in values if name in _NEUTRAL}:
                    saved.set_aside.append((place, options.neutralize(handle, neutral)))
            saved.memberships += [(place, group) for group in joined]
            if checks.is_udp(handle):
                pending.udp[inode] = place
                pending.udp_events |= {inode: events} if events & (select.POLLIN | select.POLLERR) else {}
            elif handle.family == socket.AF_UNIX:
                pending.unix[inode] = place
                if handle.type == socket.SOCK_DGRAM and (name := unix.name_of(handle)):
                    pending.unix_names[name] = inode
                if events & select.POLLIN:
                    listens = handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    (pending.unix_listeners if listens else pending.unix_readable).append(inode)
        return pending

    def patch(self, task: StoppedTask, saved: SavedSockets) -> None:
        if saved.unix_queues:
            unix.patch(task, saved.unix_queues)

    async def roll_back(self, task: StoppedTask, saved: SavedSockets) -> None:
        if late_rollback.has_run_on(task):  # The task may have read from its queues, so those are not refilled.
            kept = late_rollback.still_open(task)
            saved = SavedSockets(
                set_aside=[(place, values) for place, values in saved.set_aside if place in kept],
                udp_errors=[error for error in saved.udp_errors if error.place in kept],
            )
        with ExitStack() as even_on_error:
            even_on_error.callback(_put_options, saved.set_aside)
            for error in saved.udp_errors:
                even_on_error.callback(udp.put_error, task, error)
            for queue in saved.udp_queues:
                if queue.inode in self._marked and udp.refill(task, queue):
                    self._marked.remove(queue.inode)
            for unix_queue in saved.unix_queues:
                if unix_queue.inode in self._marked and unix.refill(task, unix_queue):
                    self._marked.remove(unix_queue.inode)

    async def restore(self, task: StoppedTask, saved: SavedSockets) -> None:
        # Options come first, because they decide what the kernel records of a datagram. The filter's lock comes last,
        # because a locked filter could not be lifted to let a datagram in.
        _put_options([(place, [pair for pair in values if pair[0] != _LOCK]) for place, values in saved.settings])
        for queue in saved.udp_queues:
            udp.put(task, queue)
        for error in saved.udp_errors:
            udp.put_error(task, error)
        for unix_queue in saved.unix_queues:
            unix.put(task, unix_queue)
        for unix_queue in saved.unix_queues:
            unix.shut_down(unix_queue)
        for place, membership in saved.memberships:
            with access.borrowed(place) as handle:
                multicast.join(handle, membership)
        locks = [(place, [pair]) for place, values in saved.settings for pair in values if pair[0] == _LOCK]
        _put_options(locks + saved.set_aside)


def _need(found: SocketInfo) -> str | None:
    """Return a clause that says why a socket needs this supplement, or None."""
    if found.options:
        return f"it has a socket with the option {found.options[0][0]}"
    if found.groups:
        return "it has a socket in a multicast group"
    if found.events & (select.POLLIN | select.POLLERR) and checks.is_udp(found.handle):
        return "it has a UDP socket with something unread"
    if found.events & select.POLLIN and found.handle.family == socket.AF_UNIX and unix.criu_may_alter(found.handle):
        return "it has unread messages whose senders a Unix socket shows"
    return None


def _save_udp(task: StoppedTask, peeker: peeking.Peeker, pending: _SecondPass, saved: SavedSockets) -> None:
    bindings = {}
    for place in pending.udp.values() if pending.udp_events else ():
        with access.borrowed(place) as handle:
            bindings[place] = udp.binding(handle)
    for inode, events in pending.udp_events.items():
        if events & select.POLLERR:
            saved.udp_errors.append(udp.take_error(pending.udp[inode]))
        if events & select.POLLIN and (queue := udp.save(task, peeker, inode, pending.udp[inode], bindings)).datagrams:
            saved.udp_queues.append(queue)


def _save_unix(task: StoppedTask, peeker: peeking.Peeker, pending: _SecondPass, saved: SavedSockets) -> None:
    if not pending.unix_listeners and not pending.unix_readable:
        return
    index = unix.SocketIndex(pending.unix, pending.unix_names, open_netlink(task.pids[0]))
    with index.diagnostics:
        for inode in pending.unix_listeners:
            unix.check_listener(index, inode)
        for inode in pending.unix_readable:
            if queue := unix.save(task, peeker, index, inode):
                saved.unix_queues.append(queue)
                with access.borrowed(queue.place) as handle:
                    neutral = dict.fromkeys(unix.ADDING_CONTROL, 0)
                    saved.set_aside.append((queue.place, options.neutralize(handle, neutral)))


def _put_options(settings: list[tuple[SocketFd, options.Values]]) -> None:
    for place, values in settings:
        with access.borrowed(place) as handle:
            options.put(handle, values)
