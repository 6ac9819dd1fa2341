"""Whose a plain process is, and what ties it to this host beyond what would tie a task. It only looks."""

import os
import re
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskSpec
from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn_migrator.inspection import open_files, sockets
from sojourn_migrator.inspection.isolation import HOST
from sojourn_migrator.linux import process_tree, syscalls
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.keeper import FIRST_TASK_PID
from sojourn_migrator.refusal import shown

_KERNEL_THREAD = 0x200000
_MOST_ENTRIES = 10_000
_DUMP = 0x301
_HEADER, _QUESTION, _ANSWER, _ATTRIBUTE = map(struct.Struct, ("IHHII", "BxxxIII8x", "4xI8x", "HH"))
_SHARED_AND_NAMELESS = re.compile(r"^\S+ \S{3}s \S+ (\S+ \d+) +/.* \(deleted\)$", re.MULTILINE)


def identify(pid: int) -> tuple[ProcessIdentity, int, int, tuple[int, ...], tuple[bytes, ...]]:
    """The process, its real uid and gid, its groups and its command, all of one and the same process."""
    try:
        pinned = os.pidfd_open(pid)
    except OSError:
        raise SojournError(f"There is no process {pid} on this host.", ErrorKind.USAGE) from None
    try:
        stray, status = process_tree.find(pid), dict(re.findall(r"^(\w+):\t(.*)", read(f"/proc/{pid}/status"), re.M))
        fields, command = (
            process_tree.stat_fields(pid),
            read(f"/proc/{pid}/cmdline").encode().rstrip(b"\0").split(b"\0"),
        )
        if stray is None or not read(f"/proc/self/fdinfo/{pinned}").count(f"Pid:\t{pid}\n"):
            raise SojournError(f"Process {pid} has ended.", ErrorKind.USAGE)
    finally:
        os.close(pinned)
    if pid == 1 or int(fields[6]) & _KERNEL_THREAD:
        raise SojournError(f"Process {pid} is a part of this host, and cannot leave it.", ErrorKind.REFUSED)
    uid, gid = (int(status[name].split()[0]) for name in ("Uid", "Gid"))
    return stray, uid, gid, tuple(map(int, status["Groups"].split())), tuple(command)


def check_groups(caller: User, owner: User, pid: int) -> None:
    """Its groups become the task's. A set-gid program can have left it with one that its user was never given."""
    if caller.uid and (lacked := {owner.gid, *owner.groups} - {caller.gid, *caller.groups}):
        problem = f"Process {pid} is in the group {min(lacked)}, and {caller.name} is not."
        raise SojournError(f"{problem} Only root may move it.", ErrorKind.REFUSED)


def take(stray: ProcessIdentity, spec: TaskSpec, pen: str, frozen: bool) -> open_files.OpenResources:
    pids = process_tree.tree(stray.pid)
    found = open_files.take(pids, spec, HOST, frozen=frozen)
    if not process_tree.is_alive(stray):
        raise SojournError(f"Process {stray.pid} has ended.")
    found.obstacles += [*_placement(stray, pids, pen), *_sockets(found), *_shared_with_others(pids)]
    for use in found.kernel_uses:
        if (watched := re.match(rb"/proc/(\d+)", use.path)) and int(watched[1]) not in pids:
            problem = f"It has {shown(use.path)} open, of a process that stays here."
            found.obstacles.append(Reason(ReasonCode.LEFT_BEHIND, f"{problem} It can move once that is closed."))
    found.notes += () if frozen else _notes(stray, spec.user.uid, found.watching.heard)
    return found


def _holder(pid: int) -> str:
    return f"Its process {pid} ({read(f'/proc/{pid}/comm').strip()})"


def _placement(stray: ProcessIdentity, pids: list[int], pen: str) -> Iterator[Reason]:
    if process_tree.PEN_PREFIX in stray.cgroup:
        yield Reason(ReasonCode.BUSY, "It is being adopted already. Wait for that move.")
    if process_tree.stat_fields(stray.pid)[3:4] == ["0"]:
        problem = f"{_holder(stray.pid)} is in a session that is led from outside this container."
        yield Reason(ReasonCode.CONFINED, f"{problem} Start it with setsid.")
    for pid in pids:
        if min(process_tree.threads(pid), default=FIRST_TASK_PID) < FIRST_TASK_PID:
            yield Reason(ReasonCode.LOW_PID, f"{_holder(pid)} has a PID that a pod keeps for itself. Start it again.")
        if process_tree.cgroup_of(pid) not in (None, stray.cgroup, pen) and process_tree.find(pid):
            yield Reason(ReasonCode.CONFINED, f"{_holder(pid)} is in a cgroup apart from the rest. Move it by itself.")


def _sockets(found: open_files.OpenResources) -> Iterator[Reason]:
    peers = _unix_peers() if found.open_sockets else {}
    for inode, held in found.open_sockets.items():
        if held.family != socket.AF_UNIX:
            problem = f"{held.holder} has a network socket, whose address stays with this host."
            yield Reason(
                ReasonCode.OUTSIDE_CONNECTION, f"{problem} Start it with `sojourn run`, which gives it its own."
            )
        else:
            paired = not held.name and peers.get(inode, inode) in found.open_sockets
            if reason := sockets.unix_obstacle(held, travels=paired):
                yield reason


def _unix_peers() -> dict[str, str]:
    """By inode. Only the kernel's diagnostics say which two sockets are a pair."""
    peers: dict[str, str] = {}
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, syscalls.NETLINK_SOCK_DIAG) as diagnostics:
        diagnostics.settimeout(5.0)
        question = _QUESTION.pack(socket.AF_UNIX, 0xFFFFFFFF, 0, syscalls.UDIAG_SHOW_PEER)
        diagnostics.send(
            _HEADER.pack(_HEADER.size + len(question), syscalls.SOCK_DIAG_BY_FAMILY, _DUMP, 0, 0) + question
        )
        while True:
            data = memoryview(diagnostics.recv(1 << 20))
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != syscalls.SOCK_DIAG_BY_FAMILY:
                    return peers
                first = _HEADER.size + _ANSWER.size  # the peer is the first attribute, where there is one
                if length > first and _ATTRIBUTE.unpack_from(data, first)[1] == syscalls.UNIX_DIAG_PEER:
                    (peer,) = struct.unpack_from("I", data, first + _ATTRIBUTE.size)
                    if peer:
                        peers[str(_ANSWER.unpack_from(data, _HEADER.size)[0])] = str(peer)
                data = data[length:]


def _shared_with_others(pids: list[int]) -> Iterator[Reason]:
    """CRIU would give the tree a pipe, a file position or memory of its own, and the rest would silently be cut off."""
    ours = {(pid, fd): target for pid in pids for fd, target in _descriptors(pid) if _tie(pid, fd, target)}
    memory = {file: pid for pid in pids for file in _SHARED_AND_NAMELESS.findall(read(f"/proc/{pid}/maps"))}
    by_target, said = defaultdict(list), set[object]()
    for place, target in ours.items():
        by_target[target].append(place)
    everybody = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    for other in sorted(everybody - {*pids, *process_tree.tree(pids[0]), os.getpid()}):  # it may have forked meanwhile
        sharer = f"process {other} ({read(f'/proc/{other}/comm').strip()}), which stays here"
        remedy = "Move a process that both descend from."
        for theirs, target in _descriptors(other) if ours else ():
            for pid, fd in by_target.get(target, ()):
                code, what = _tie(pid, fd, target) or (None, "")
                if code and (target, fd) not in said and _same_thing(target, (pid, fd), (other, theirs)):
                    said |= {(target, fd) for _, fd in by_target[target]}
                    yield Reason(code, f"{_holder(pid)} shares {what}, its descriptor {fd}, with {sharer}. {remedy}")
        for file in (
            memory.keys() & set(_SHARED_AND_NAMELESS.findall(read(f"/proc/{other}/maps") if memory else "")) - said
        ):
            said.add(file)
            yield Reason(ReasonCode.SHARED_MEMORY, f"{_holder(memory[file])} shares memory with {sharer}. {remedy}")
        for leader in (
            {*map(int, process_tree.stat_fields(other)[2:4])} & {*pids} - said if process_tree.find(other) else ()
        ):
            said.add(leader)
            yield Reason(
                ReasonCode.LEFT_BEHIND,
                f"{_holder(leader)} leads the group of {sharer}. It can move once that has ended.",
            )


def _descriptors(pid: int) -> Iterator[tuple[int, bytes]]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield int(fd), os.readlink(os.fsencode(f"/proc/{pid}/fd/{fd}"))


def _tie(pid: int, fd: int, target: bytes) -> tuple[ReasonCode, str] | None:
    """The code and the words for it, if sharing it would matter."""
    if target.startswith((b"pipe:", b"socket:")):
        return (ReasonCode.PIPE, "a pipe") if target.startswith(b"pipe:") else (ReasonCode.HOST_SOCKET, "a socket")
    if target.startswith(b"anon_inode:") or target.endswith(syscalls.DELETED):
        return ReasonCode.SHARED_DESCRIPTOR, shown(target)
    flags = re.search(r"^flags:\t(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE)
    if (
        flags
        and int(flags[1], 8) & os.O_ACCMODE
        and not int(flags[1], 8) & os.O_APPEND
        and not target.startswith(b"/dev/")
    ):
        return ReasonCode.SHARED_DESCRIPTOR, f"its place in {shown(target)} (which >> would avoid)"
    return None


def _same_thing(target: bytes, ours: tuple[int, int], theirs: tuple[int, int]) -> bool:
    try:
        if target.startswith((b"pipe:", b"socket:")):
            return True
        if target.endswith(syscalls.DELETED):
            return len({syscalls.identity(f"/proc/{pid}/fd/{fd}") for pid, fd in (ours, theirs)}) == 1
        return syscall("kcmp", ours[0], theirs[0], 0, ours[1], theirs[1]) == 0
    except OSError:  # one of them has been closed
        return False


def _notes(stray: ProcessIdentity, uid: int, heard: set[int]) -> Iterator[Reason]:
    """What it may go on to need, and no descriptor shows."""
    began_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + stray.start_ticks / os.sysconf("SC_CLK_TCK")
    newer = []
    for folder in () if heard else PRIVATE_FOLDERS:
        with suppress(OSError), syscalls.listed(folder + b"/.") as (_, entries):
            for entry in islice(entries, _MOST_ENTRIES):
                if (status := entry.stat(follow_symlinks=False)).st_uid == uid and status.st_ctime >= began_at - 1:
                    newer.append(shown(os.path.join(folder, os.fsencode(entry.name))))
    names = f" It will not find {', '.join(sorted(newer)[:5])}, in case it made any of that." if newer else ""
    yield Reason(
        ReasonCode.OWN_FOLDERS, f"As a task it has an empty /tmp, /var/tmp, /dev/shm and SysV IPC of its own.{names}"
    )
    if process_tree.stat_fields(stray.pid)[:1] == ["T"]:
        yield Reason(ReasonCode.STOPPED, "It is stopped, and stays so until `sojourn signal CONT`.")
