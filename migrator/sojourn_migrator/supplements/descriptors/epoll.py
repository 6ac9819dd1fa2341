"""What CRIU gets wrong about epoll sets.

The kernel knows a member by its open file and by the number under which it was added. CRIU needs each process with the
set to have that file under that number still. Other members are called detached, and leave the set for the dump.

CRIU also adds each member anew, so one that is ready reports an edge again that the task has already been told of.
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
from sojourn_migrator.supplements.base import Descriptor, Processes, Stopped, Supplement
from sojourn_migrator.supplements.descriptors.files import borrowed_as, by_open_file

_TARGET, _SIGNALFD = b"anon_inode:[eventpoll]", b"anon_inode:[signalfd]"
_MEMBER = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *(\w+) +pos:\S+ ino:(\w+)", re.MULTILINE)
_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_ADD, _DELETE, _MODIFY, _KCMP_MEMBER = 1, 2, 3, 7
_ONCE = select.EPOLLET | select.EPOLLONESHOT  # reporting such a member changes it
_CONDITIONS = 0x0FFFFFFF  # the other bits of a member's events are modes
_LOST_SECONDS, _PAUSE_SECONDS = 1.0, 0.02


class Member(Record, frozen=True):
    number: int
    events: int
    data: int
    pid: int  # this process has the member's file, as `fd`
    fd: int
    detached: bool
    reported: tuple[int, int] | None = None  # of a member with no edge to report: its readiness and unread bytes

    @property
    def is_disarmed(self) -> bool:
        return not self.events & _CONDITIONS


class Set(Record, frozen=True):
    pid: int
    fd: int
    members: list[Member]
    has_edges: bool  # which are carried


class Epoll(Supplement[list[Set]]):
    name = "epoll-sets"
    rolls_back_late = True

    def look(self, task: Processes) -> str | None:
        return "it has an epoll set that CRIU alone would not restore as it is" if _sets(task, running=True) else None

    async def save(self, task: Stopped) -> list[Set] | None:
        if not (sets := _sets(task, running=False)):
            return None
        what = "Saving the task's epoll sets"
        return await task.children.evaluate(lambda: [_take(one) for one in sets], list[Set], what)

    async def roll_back(self, task: Stopped, saved: list[Set]) -> None:
        if any(member.detached for one in saved for member in one.members):
            await self.restore(task, [replace(one, has_edges=False) for one in saved])

    async def restore(self, task: Stopped, saved: list[Set]) -> None:
        await task.children.evaluate(lambda: _put_all(saved), type(None), "Restoring the task's epoll sets")


def _sets(task: Processes, *, running: bool) -> list[Set]:
    """Those that need more than CRIU does."""
    found = []
    if groups := by_open_file(task, _TARGET):
        targets = {(one.pid, one.fd): one.target for one in task.descriptors}
        for holders in groups:
            members = list(_members(task, holders, running))
            kinds = [targets.get((member.pid, member.fd)) for member in members]
            if any(member.detached and kind == _SIGNALFD for member, kind in zip(members, kinds, strict=True)):
                problem = "has an epoll set with a signalfd that it has closed, and that another process has open."
                raise task.refusal(ReasonCode.KERNEL_OBJECT, holders[0].pid, f"{problem} {REMEDY_END}")
            # A signalfd is ready only for its own process, so a wait by another would drop it from the ready list.
            has_edges = any(member.events & _ONCE for member in members) and not {_SIGNALFD, _TARGET} & {*kinds}
            if has_edges or any(member.detached for member in members):
                members = [member for member in members if member.detached or member.events & _ONCE]
                found.append(Set(holders[0].pid, holders[0].fd, members, has_edges))
    return found


def _members(task: Processes, holders: list[Descriptor], running: bool) -> Iterator[Member]:
    epoll, earlier, pids = holders[0], Counter[int](), {holder.pid for holder in holders}
    by_inode: dict[int, list[Descriptor]] = {}
    for line in _MEMBER.finditer(epoll.info()):
        number, events, data, inode = int(line[1]), *(int(field, 16) for field in line.groups()[1:])
        slot = (ctypes.c_uint32 * 3)(epoll.fd, number, earlier[number])
        earlier[number] += 1
        if all(_is_member(pid, number, epoll.pid, slot) for pid in pids):
            yield Member(number, events, data, epoll.pid, number, detached=False)
            continue
        for one in () if by_inode else task.descriptors:
            if found := re.search(r"^ino:\t(\d+)", one.info(), re.MULTILINE):
                by_inode.setdefault(int(found[1]), []).append(one)
        if file := next((one for one in by_inode.get(inode, ()) if _is_member(one.pid, one.fd, epoll.pid, slot)), None):
            yield Member(number, events, data, file.pid, file.fd, detached=True)
        elif not running or _stays_lost(task, epoll, line[0], slot):
            problem = f"has an epoll set that watches its former descriptor {number}, which the task has closed."
            raise task.refusal(ReasonCode.KERNEL_OBJECT, epoll.pid, f"{problem} Move it once the set is closed.")


def _stays_lost(task: Processes, epoll: Descriptor, line: str, slot: ctypes.Array[ctypes.c_uint32]) -> bool:
    """A running task may have opened or closed the member since its descriptors were listed, or be closing it now."""
    deadline = time.monotonic() + _LOST_SECONDS
    while line in epoll.info():
        now = Processes(task.pids, task.spec, task.root, task.isolation).descriptors
        places = [(epoll.pid, slot[1]), *((one.pid, one.fd) for one in now)]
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


def _take(one: Set) -> Set:
    members = one.members
    if one.has_edges:
        # An edge that comes between these two steps then counts as unreported.
        states = [_state(member) for member in members]
        waiting = _wait(one)
        for member in members:
            if member.data in waiting and member.events & _ONCE and not member.is_disarmed:
                _arm(one, member)
        members = [
            member if member.data in waiting else replace(member, reported=state)
            for member, state in zip(members, states, strict=True)
        ]
    for member in members:
        if member.detached:
            _control(one, _DELETE, member, 0)
    return replace(one, members=members)


def _put_all(sets: list[Set]) -> None:
    for one in sets:
        _put(one)


def _put(one: Set) -> None:
    for member in one.members:
        if member.detached:
            _control(one, _ADD, member, member.events)
    if not one.has_edges:
        return
    # Only a report disarms a one-shot member wholly: any other way leaves it waiting for an error or a hang-up.
    for member in one.members:
        if member.is_disarmed and (ready := _state(member)[0]):
            _control(one, _MODIFY, member, member.events | ready)
    _wait(one)
    for member in one.members:
        is_armed = member.events & _ONCE and not member.is_disarmed
        if is_armed and (member.events & select.EPOLLONESHOT or member.reported != _state(member)):
            _arm(one, member)


def _state(member: Member) -> tuple[int, int]:
    with syscalls.borrowed_fd(member.pid, member.fd) as fd:
        unread = 0
        with suppress(OSError):
            (unread,) = struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
        return syscalls.poll(fd, select.POLLIN | select.POLLOUT | select.POLLPRI | select.POLLRDHUP), unread


def _wait(one: Set) -> set[int]:
    """Takes every event that waits, and returns their data. A level-triggered member stays ready."""
    room = len(_MEMBER.findall(Descriptor(one.pid, one.fd, _TARGET).info()))
    events = ctypes.create_string_buffer(_EVENT.size * room)
    with syscalls.borrowed_fd(one.pid, one.fd) as fd:
        count = checked(libc.epoll_wait(fd, events, room, 0), "epoll_wait")
    return {data for _, data in _EVENT.iter_unpack(events.raw[: count * _EVENT.size])}


def _arm(one: Set, member: Member) -> None:
    """Has the member report again, if it is ready."""
    if member.events & select.EPOLLEXCLUSIVE:  # which cannot be modified
        _control(one, _DELETE, member, 0)
    _control(one, _ADD if member.events & select.EPOLLEXCLUSIVE else _MODIFY, member, member.events)


def _control(one: Set, operation: int, member: Member, events: int) -> None:
    with borrowed_as(member.pid, member.fd, member.number), syscalls.borrowed_fd(one.pid, one.fd) as fd:
        checked(libc.epoll_ctl(fd, operation, member.number, _EVENT.pack(events, member.data)), "epoll_ctl")
