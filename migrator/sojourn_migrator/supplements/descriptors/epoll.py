"""Carries the state of epoll sets that CRIU gets wrong.

The kernel identifies a member of a set by its open file and by the descriptor number under which it was added. CRIU
requires every process that has the set to still have that file under that number. Any other member is called detached
here, and is removed from the set for the dump.

CRIU also adds each member anew, so a ready edge-triggered member would report an edge that the task has already seen.
"""

import ctypes
import fcntl
import platform
import re
import select
import struct
import termios
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn.system.libc import checked, libc, syscall
from sojourn_migrator.linux import syscalls
from sojourn_migrator.refusal import REMEDY_END
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.descriptors.open_files import borrowed_as, by_open_file

_TARGET, _SIGNALFD = b"anon_inode:[eventpoll]", b"anon_inode:[signalfd]"
_MEMBER = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *(\w+) +pos:\S+ ino:(\w+)", re.MULTILINE)
_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_ADD, _DELETE, _MODIFY, _KCMP_MEMBER = 1, 2, 3, 7
# Reporting an event changes the state of a member with one of these modes.
_EDGE_MODES = select.EPOLLET | select.EPOLLONESHOT
_CONDITIONS = 0x0FFFFFFF  # The other bits of a member's events are modes.
_LOST_SECONDS, _PAUSE_SECONDS = 1.0, 0.02


class EpollMember(Record, frozen=True):
    """Records one descriptor that an epoll set watches."""

    number: int  # the descriptor number under which it was added
    events: int
    data: int
    pid: int  # a process that has the member's file open, as `fd`
    fd: int
    detached: bool
    # The member's poll events and unread bytes, if it has no edge left to report.
    reported: tuple[int, int] | None = None

    @property
    def is_disarmed(self) -> bool:
        return not self.events & _CONDITIONS


class EpollSet(Record, frozen=True):
    """Records an epoll set, with the members that CRIU would not restore correctly."""

    pid: int
    fd: int
    members: list[EpollMember]
    has_edges: bool  # whether the state of its edge-triggered and one-shot members is carried


class EpollSets(Supplement[list[EpollSet]]):
    """Takes detached members out of their sets for the dump, and preserves which edges have been reported."""

    name = "epoll-sets"
    rolls_back_late = True

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has an epoll set that CRIU alone would not restore as it is" if _sets(task, running=True) else None

    async def save(self, task: StoppedTask) -> list[EpollSet] | None:
        if not (sets := _sets(task, running=False)):
            return None
        what = "Saving the task's epoll sets"
        return await task.children.evaluate(lambda: [_save_set(epoll) for epoll in sets], list[EpollSet], what)

    async def roll_back(self, task: StoppedTask, saved: list[EpollSet]) -> None:
        if any(member.detached for epoll in saved for member in epoll.members):
            await self.restore(task, [replace(epoll, has_edges=False) for epoll in saved])

    async def restore(self, task: StoppedTask, saved: list[EpollSet]) -> None:
        await task.children.evaluate(lambda: _restore_sets(saved), type(None), "Restoring the task's epoll sets")


def _sets(task: TaskProcesses, *, running: bool) -> list[EpollSet]:
    """Return the epoll sets that CRIU alone would not restore as they are."""
    sets = []
    if groups := by_open_file(task, _TARGET):
        targets = {(file.pid, file.fd): file.target for file in task.descriptors}
        for holders in groups:
            members = list(_members(task, holders, running))
            kinds = [targets.get((member.pid, member.fd)) for member in members]
            if any(member.detached and kind == _SIGNALFD for member, kind in zip(members, kinds, strict=True)):
                problem = "has an epoll set with a signalfd that it has closed, and that another process has open."
                raise task.refusal(ReasonCode.KERNEL_OBJECT, holders[0].pid, f"{problem} {REMEDY_END}")
            # A signalfd is ready only for its own process, so an epoll_wait by the keeper would drop it from the ready
            # list.
            has_edges = any(member.events & _EDGE_MODES for member in members) and not {_SIGNALFD, _TARGET} & {*kinds}
            if has_edges or any(member.detached for member in members):
                members = [member for member in members if member.detached or member.events & _EDGE_MODES]
                sets.append(EpollSet(holders[0].pid, holders[0].fd, members, has_edges))
    return sets


def _members(task: TaskProcesses, holders: list[Descriptor], running: bool) -> Iterator[EpollMember]:
    epoll, earlier, pids = holders[0], Counter[int](), {holder.pid for holder in holders}
    by_inode: dict[int, list[Descriptor]] = {}
    for line in _MEMBER.finditer(epoll.fdinfo()):
        number, events, data, inode = int(line[1]), *(int(field, 16) for field in line.groups()[1:])
        slot = (ctypes.c_uint32 * 3)(epoll.fd, number, earlier[number])
        earlier[number] += 1
        if all(_is_member(pid, number, epoll.pid, slot) for pid in pids):
            yield EpollMember(number, events, data, epoll.pid, number, detached=False)
            continue
        for other in () if by_inode else task.descriptors:
            if match := re.search(r"^ino:\t(\d+)", other.fdinfo(), re.MULTILINE):
                by_inode.setdefault(int(match[1]), []).append(other)
        candidates = (other for other in by_inode.get(inode, ()) if _is_member(other.pid, other.fd, epoll.pid, slot))
        if file := next(candidates, None):
            yield EpollMember(number, events, data, file.pid, file.fd, detached=True)
        elif not running or _stays_lost(task, epoll, line[0], slot):
            problem = f"has an epoll set that watches its former descriptor {number}, which the task has closed."
            raise task.refusal(ReasonCode.KERNEL_OBJECT, epoll.pid, f"{problem} Move it once the set is closed.")


def _stays_lost(task: TaskProcesses, epoll: Descriptor, line: str, slot: ctypes.Array[ctypes.c_uint32]) -> bool:
    """Return whether a member's file stays missing from all of the task's descriptors.

    A running task may have opened or closed the file since its descriptors were listed, or may be closing it now.
    """
    deadline = time.monotonic() + _LOST_SECONDS
    while line in epoll.fdinfo():
        now = task.refreshed().descriptors
        places = [(epoll.pid, slot[1]), *((file.pid, file.fd) for file in now)]
        if any(_is_member(pid, fd, epoll.pid, slot) for pid, fd in places):
            break
        if time.monotonic() > deadline:
            return True
        time.sleep(_PAUSE_SECONDS)
    return False


def _is_member(pid: int, fd: int, epoll_pid: int, slot: ctypes.Array[ctypes.c_uint32]) -> bool:
    with suppress(OSError):
        return syscall("kcmp", pid, epoll_pid, _KCMP_MEMBER, fd, ctypes.addressof(slot)) == 0
    return False


def _save_set(epoll: EpollSet) -> EpollSet:
    """Record which edges a set has already reported, and remove its detached members."""
    members = epoll.members
    if epoll.has_edges:
        # The states are read before the events, so an edge that arrives in between counts as unreported.
        states = [_readiness(member) for member in members]
        waiting = _consume_events(epoll)
        for member in members:
            if member.data in waiting and member.events & _EDGE_MODES and not member.is_disarmed:
                _arm(epoll, member)
        members = [
            member if member.data in waiting else replace(member, reported=state)
            for member, state in zip(members, states, strict=True)
        ]
    for member in members:
        if member.detached:
            _control(epoll, _DELETE, member, 0)
    return replace(epoll, members=members)


def _restore_sets(sets: list[EpollSet]) -> None:
    for epoll in sets:
        _restore_set(epoll)


def _restore_set(epoll: EpollSet) -> None:
    """Add a set's detached members again, and leave only the unreported edges ready."""
    for member in epoll.members:
        if member.detached:
            _control(epoll, _ADD, member, member.events)
    if not epoll.has_edges:
        return
    # Only a report fully disarms a one-shot member. Any other way leaves it waiting for an error or a hang-up.
    for member in epoll.members:
        if member.is_disarmed and (ready := _readiness(member)[0]):
            _control(epoll, _MODIFY, member, member.events | ready)
    _consume_events(epoll)
    for member in epoll.members:
        is_armed = member.events & _EDGE_MODES and not member.is_disarmed
        if is_armed and (member.events & select.EPOLLONESHOT or member.reported != _readiness(member)):
            _arm(epoll, member)


def _readiness(member: EpollMember) -> tuple[int, int]:
    """Return the poll events and the number of unread bytes of a member's file."""
    with syscalls.borrowed_fd(member.pid, member.fd) as fd:
        unread = 0
        with suppress(OSError):
            (unread,) = struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
        return syscalls.poll(fd, select.POLLIN | select.POLLOUT | select.POLLPRI | select.POLLRDHUP), unread


def _consume_events(epoll: EpollSet) -> set[int]:
    """Consume every ready event of a set, and return their data. A level-triggered member stays ready."""
    capacity = len(_MEMBER.findall(Descriptor(epoll.pid, epoll.fd, _TARGET).fdinfo()))
    events = ctypes.create_string_buffer(_EVENT.size * capacity)
    with syscalls.borrowed_fd(epoll.pid, epoll.fd) as fd:
        count = checked(libc.epoll_wait(fd, events, capacity, 0), "epoll_wait")
    return {data for _, data in _EVENT.iter_unpack(events.raw[: count * _EVENT.size])}


def _arm(epoll: EpollSet, member: EpollMember) -> None:
    """Make a member report again if it is ready."""
    if member.events & select.EPOLLEXCLUSIVE:  # Such a member cannot be modified, only removed and added.
        _control(epoll, _DELETE, member, 0)
    _control(epoll, _ADD if member.events & select.EPOLLEXCLUSIVE else _MODIFY, member, member.events)


def _control(epoll: EpollSet, operation: int, member: EpollMember, events: int) -> None:
    with borrowed_as(member.pid, member.fd, member.number), syscalls.borrowed_fd(epoll.pid, epoll.fd) as fd:
        checked(libc.epoll_ctl(fd, operation, member.number, _EVENT.pack(events, member.data)), "epoll_ctl")
