"""Identifies a plain process, and finds what ties it to this host beyond what would tie a task. Nothing is changed."""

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
from sojourn.model.tasks import TaskSpec
from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn_migrator.inspection import open_files, sockets
from sojourn_migrator.inspection.isolation import HOST
from sojourn_migrator.linux import plain_process_cgroup, process_info, syscalls
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages.keeper import FIRST_TASK_PID
from sojourn_migrator.refusal import display_path

_KERNEL_THREAD = 0x200000
_MAX_ENTRIES = 10_000
_DUMP_REQUEST_FLAGS = 0x301
_HEADER, _REQUEST, _REPLY, _ATTRIBUTE = map(struct.Struct, ("IHHII", "BxxxIII8x", "4xI8x", "HH"))
_SHARED_ANONYMOUS = re.compile(r"^\S+ \S{3}s \S+ (\S+ \d+) +/.* \(deleted\)$", re.MULTILINE)


def identify(pid: int) -> tuple[ProcessIdentity, int, int, tuple[int, ...], tuple[bytes, ...]]:
    """Return a process's identity, real uid, real gid, groups and command line.

    A pidfd proves that all of these describe the same process, and that its PID was not reused meanwhile.
    """
    try:
        pidfd = os.pidfd_open(pid)
    except OSError:
        raise SojournError(f"There is no process {pid} on this host.", ErrorKind.USAGE) from None
    with syscalls.closing_fd(pidfd):
        process, status = process_info.identify(pid), process_info.status_fields(pid)
        fields = process_info.stat_fields(pid)
        command = read(f"/proc/{pid}/cmdline").encode().rstrip(b"\0").split(b"\0")
        if process is None or not read(f"/proc/self/fdinfo/{pidfd}").count(f"Pid:\t{pid}\n"):
            raise SojournError(f"Process {pid} has ended.", ErrorKind.USAGE)
    if pid == 1 or int(fields[6]) & _KERNEL_THREAD:
        raise SojournError(f"Process {pid} is a part of this host, and cannot leave it.", ErrorKind.REFUSED)
    uid, gid = (int(status[name].split()[0]) for name in ("Uid", "Gid"))
    return process, uid, gid, tuple(map(int, status["Groups"].split())), tuple(command)


def check_groups(caller: User, owner: User, pid: int) -> None:
    """Refuse a process that is in a group which the caller lacks, unless the caller is root.

    The process's groups become the task's, and a set-gid program may have left it a group that its user never had.
    """
    if caller.uid and (lacked := {owner.gid, *owner.groups} - {caller.gid, *caller.groups}):
        problem = f"Process {pid} is in the group {min(lacked)}, and {caller.name} is not."
        raise SojournError(f"{problem} Only root may move it.", ErrorKind.REFUSED)


def inspect(process: ProcessIdentity, spec: TaskSpec, freezer_cgroup: str, frozen: bool) -> open_files.OpenResources:
    """Inspect a plain process and its descendants. `freezer_cgroup` is the cgroup in which the move freezes them."""
    pids = process_info.tree(process.pid)
    resources = open_files.inspect(pids, spec, HOST, frozen=frozen)
    if not process_info.is_alive(process):
        raise SojournError(f"Process {process.pid} has ended.")
    resources.obstacles += _placement_obstacles(process, pids, freezer_cgroup)
    resources.obstacles += [*_socket_obstacles(resources), *_shared_with_others(pids)]
    for file in resources.kernel_files:
        if (watched := re.match(rb"/proc/(\d+)", file.path)) and int(watched[1]) not in pids:
            problem = f"It has {display_path(file.path)} open, of a process that stays here."
            resources.obstacles.append(Reason(ReasonCode.LEFT_BEHIND, f"{problem} It can move once that is closed."))
    resources.notes += () if frozen else _notes(process, spec, resources.watches.read_watched)
    return resources


def _holder(pid: int) -> str:
    """Return the phrase that names a process as the subject of a message."""
    return f"Its process {pid} ({read(f'/proc/{pid}/comm').strip()})"


def _placement_obstacles(process: ProcessIdentity, pids: list[int], freezer_cgroup: str) -> Iterator[Reason]:
    """Yield the obstacles that come from the tree's cgroups, session and PIDs."""
    if plain_process_cgroup.FREEZER_CGROUP_PREFIX in process.cgroup:
        yield Reason(ReasonCode.BUSY, "It is already being moved. Wait for that move to end.")
    if process_info.stat_fields(process.pid)[3:4] == ["0"]:
        problem = f"{_holder(process.pid)} is in a session that is led from outside this container."
        yield Reason(ReasonCode.CONFINED, f"{problem} Start it with setsid.")
    for pid in pids:
        if min(process_info.threads(pid), default=FIRST_TASK_PID) < FIRST_TASK_PID:
            yield Reason(ReasonCode.LOW_PID, f"{_holder(pid)} has a low PID, which a pod reserves. Start it again.")
        if process_info.cgroup_of(pid) not in (None, process.cgroup, freezer_cgroup) and process_info.identify(pid):
            yield Reason(ReasonCode.CONFINED, f"{_holder(pid)} is in a different cgroup. Move it separately.")


def _socket_obstacles(resources: open_files.OpenResources) -> Iterator[Reason]:
    peers = _unix_peers() if resources.open_sockets else {}
    for inode, opened in resources.open_sockets.items():
        if opened.family != socket.AF_UNIX:
            problem = f"{opened.process_label} has a network socket, whose address stays with this host."
            yield Reason(ReasonCode.OUTSIDE_CONNECTION, f"{problem} Start it with `sojourn run` to give it an address.")
        else:
            paired = not opened.name and peers.get(inode, inode) in resources.open_sockets
            if reason := sockets.unix_obstacle(opened, travels=paired):
                yield reason


def _unix_peers() -> dict[str, str]:
    """Return the inode of each Unix socket's peer, by the socket's inode. Only sock_diag reports the pairs."""
    peers: dict[str, str] = {}
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, syscalls.NETLINK_SOCK_DIAG) as diagnostics:
        diagnostics.settimeout(5.0)
        request = _REQUEST.pack(socket.AF_UNIX, 0xFFFFFFFF, 0, syscalls.UDIAG_SHOW_PEER)
        header = _HEADER.pack(_HEADER.size + len(request), syscalls.SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST_FLAGS, 0, 0)
        diagnostics.send(header + request)
        while True:
            data = memoryview(diagnostics.recv(1 << 20))
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != syscalls.SOCK_DIAG_BY_FAMILY:
                    return peers
                first = _HEADER.size + _REPLY.size  # If the socket has a peer, that is the first attribute.
                if length > first and _ATTRIBUTE.unpack_from(data, first)[1] == syscalls.UNIX_DIAG_PEER:
                    (peer,) = struct.unpack_from("I", data, first + _ATTRIBUTE.size)
                    if peer:
                        peers[str(_REPLY.unpack_from(data, _HEADER.size)[0])] = str(peer)
                data = data[length:]


def _shared_with_others(pids: list[int]) -> Iterator[Reason]:
    """Yield an obstacle for everything that the tree shares with a process that stays on this host.

    CRIU would give the tree its own pipe, file position or memory, and silently cut the other process off.
    """
    ours = {(pid, fd): target for pid in pids for fd, target in _descriptors(pid) if _sharing_obstacle(pid, fd, target)}
    memory = {file: pid for pid in pids for file in _SHARED_ANONYMOUS.findall(read(f"/proc/{pid}/maps"))}
    by_target, reported = defaultdict(list), set[object]()
    for place, target in ours.items():
        by_target[target].append(place)
    all_pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    # List the tree again, because it may have forked meanwhile.
    for other in sorted(all_pids - {*pids, *process_info.tree(pids[0]), os.getpid()}):
        sharer = f"process {other} ({read(f'/proc/{other}/comm').strip()}), which stays here"
        remedy = "Move a process that both descend from."
        for theirs, target in _descriptors(other) if ours else ():
            for pid, fd in by_target.get(target, ()):
                code, what = _sharing_obstacle(pid, fd, target) or (None, "")
                if code and (target, fd) not in reported and _is_same_object(target, (pid, fd), (other, theirs)):
                    reported |= {(target, fd) for _, fd in by_target[target]}
                    yield Reason(code, f"{_holder(pid)} shares {what}, its descriptor {fd}, with {sharer}. {remedy}")
        mapped = _SHARED_ANONYMOUS.findall(read(f"/proc/{other}/maps")) if memory else []
        for file in memory.keys() & set(mapped) - reported:
            reported.add(file)
            yield Reason(ReasonCode.SHARED_MEMORY, f"{_holder(memory[file])} shares memory with {sharer}. {remedy}")
        # These are the leaders of the other process's group and session.
        leaders = process_info.stat_fields(other)[2:4] if process_info.identify(other) else []
        for leader in {*map(int, leaders)} & {*pids} - reported:
            reported.add(leader)
            problem = f"{_holder(leader)} leads the group of {sharer}."
            yield Reason(ReasonCode.LEFT_BEHIND, f"{problem} It can move once that has ended.")


def _descriptors(pid: int) -> Iterator[tuple[int, bytes]]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield int(fd), os.readlink(os.fsencode(f"/proc/{pid}/fd/{fd}"))


def _sharing_obstacle(pid: int, fd: int, target: bytes) -> tuple[ReasonCode, str] | None:
    """Return a reason code and a phrase for a descriptor, or None if sharing the descriptor does no harm."""
    if target.startswith((b"pipe:", b"socket:")):
        return (ReasonCode.PIPE, "a pipe") if target.startswith(b"pipe:") else (ReasonCode.HOST_SOCKET, "a socket")
    if target.startswith(b"anon_inode:") or target.endswith(syscalls.DELETED):
        return ReasonCode.SHARED_DESCRIPTOR, display_path(target)
    found = re.search(r"^flags:\t(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE)
    flags = int(found[1], 8) if found else 0
    if flags & os.O_ACCMODE and not flags & os.O_APPEND and not target.startswith(b"/dev/"):
        return ReasonCode.SHARED_DESCRIPTOR, f"its place in {display_path(target)} (which >> would avoid)"
    return None


def _is_same_object(target: bytes, ours: tuple[int, int], theirs: tuple[int, int]) -> bool:
    try:
        if target.startswith((b"pipe:", b"socket:")):
            return True
        if target.endswith(syscalls.DELETED):
            return len({syscalls.device_and_inode(f"/proc/{pid}/fd/{fd}") for pid, fd in (ours, theirs)}) == 1
        return syscall("kcmp", ours[0], theirs[0], 0, ours[1], theirs[1]) == 0
    except OSError:  # One of the descriptors has been closed.
        return False


def _notes(process: ProcessIdentity, spec: TaskSpec, watched_inodes: set[int]) -> Iterator[Reason]:
    """Yield warnings about what the process may need later, although no descriptor shows it.

    The temporary folders are not listed if the process watches for reads, since it might notice the listing.
    """
    began_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.start_ticks / os.sysconf("SC_CLK_TCK")
    newer = []
    for folder in () if watched_inodes else spec.own_folders:
        with suppress(OSError), syscalls.scan_folder(folder + b"/.") as (_, entries):
            for entry in islice(entries, _MAX_ENTRIES):
                status = entry.stat(follow_symlinks=False)
                if status.st_uid == spec.user.uid and status.st_ctime >= began_at - 1:
                    newer.append(display_path(os.path.join(folder, os.fsencode(entry.name))))
    names = f" It will not find {', '.join(sorted(newer)[:5])}, in case it made any of that." if newer else ""
    note = f"As a task it has an empty {', '.join(map(display_path, spec.own_folders))} and SysV IPC of its own."
    yield Reason(ReasonCode.OWN_FOLDERS, note + names)
    if process_info.stat_fields(process.pid)[:1] == ["T"]:
        yield Reason(ReasonCode.STOPPED, "It is stopped, and stays so until `sojourn signal CONT`.")
