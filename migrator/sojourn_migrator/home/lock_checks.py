"""Lists a task's locks on its home's files, and decides which need not lapse and which keep it from moving."""

import asyncio
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskSpec
from sojourn.system.procfs import read
from sojourn_migrator.home import control
from sojourn_migrator.home.served_files import REACH_SECONDS
from sojourn_migrator.home.sqlite_wal import FIRST_TRANSACTION_BYTE, INDEX_SUFFIX, OPEN_BYTE
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import remote_syscalls, syscalls
from sojourn_migrator.linux.process_info import link_target
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.keeper import FileLock
from sojourn_migrator.refusal import display_path

_POSIX_LOCK = re.compile(r"\d+: POSIX +\w+ +\w+ +(\d+) (\S+) ")


async def add_locks(pod_folder: Path, view: FileView, resources: OpenResources) -> None:
    """Add the task's locks on served files to its resources. The kernel does not list them, since the home has them."""
    for server in view.servers:
        await _add_locks_of(server, pod_folder / control.client_socket(view, server), view, resources)


async def _add_locks_of(server: str, socket_path: Path, view: FileView, resources: OpenResources) -> None:
    if not await control.call(socket_path, control.ListServedLocks(), REACH_SECONDS):
        return
    descriptors = await asyncio.to_thread(lambda: list(_served_descriptors(server, view, resources)))
    # The list is fetched again, because only after those queries can the client tell OFD locks from POSIX locks.
    for served in await control.call(socket_path, control.ListServedLocks(), REACH_SECONDS):
        holders = (one for one in descriptors if one[0] == served.handle)
        holder = next((one for one in holders if served.kind != "POSIX" or one[1] == served.pid), None)
        if holder is None:
            problem = "It holds a lock on a file of its home without a descriptor, which a move would drop."
            resources.obstacles.append(Reason(ReasonCode.SHARED_LOCK, f"{problem} Move it once it lets go."))
            continue
        _, pid, fd, path = holder
        label = next((label for file, label in resources.files.items() if file.path == path), "It")
        resources.locked_paths.add(path)
        for one in served.ranges:
            lock = FileLock(pid, fd, served.kind, one.exclusive, one.start, one.length, display_path(path), label, path)
            resources.locks.append(lock)


def _served_descriptors(server: str, view: FileView, resources: OpenResources) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the client's handle, the process, the number and the path of each descriptor of a served file."""
    query = syscalls.FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, control.HANDLE_QUERY_OFFSET, 1, 0)
    for pid, host_pid in resources.host_pids.items():
        with suppress(OSError):
            for fd in map(int, os.listdir(f"/proc/{host_pid}/fd")):
                if view.server_of(path := link_target(host_pid, f"fd/{fd}")) == server:
                    with suppress(OSError), syscalls.borrowed_fd(host_pid, fd) as ours:
                        yield syscalls.FLOCK.unpack(fcntl.fcntl(ours, fcntl.F_OFD_GETLK, query))[2], pid, fd, path


def folder_lock_obstacles(resources: OpenResources, destination: FileView) -> Iterator[Reason]:
    """Yield a reason for each lock on a folder that the destination would be served. FUSE does not pass those on."""
    for lock in resources.locks:
        link = f"/proc/{resources.host_pids[lock.pid]}/fd/{lock.fd}"
        with suppress(FileNotFoundError):
            if destination.serves(lock.whole_path) and syscalls.file_type(link) == stat.S_IFDIR:
                problem = f"{lock.process_label} holds a lock on the folder {lock.path}, which works only on its home."
                yield Reason(ReasonCode.SHARED_LOCK, f"{problem} Move it once the lock is released.")


def mark_overlapping(lock: FileLock, source: FileView, destination: FileView) -> FileLock:
    """Mark a lock on a home file that the destination can take while the source still has it.

    That is so for a shared lock, and for any lock that the home's server holds for both hosts. But the server grants
    no lock of an SQLite transaction while a process on the home has the database open.
    """
    here, there = source.server_of(lock.whole_path), destination.server_of(lock.whole_path)
    if here and there and here != there:  # The file is on a share, and each host's own server takes the locks.
        return lock
    is_here, is_there = here is not None, there is not None
    can_take = lock.kind in ("FLOCK", "OFDLCK") or (lock.kind == "POSIX" and remote_syscalls.SUPPORTED)
    overlaps = (is_here and is_there) or ((is_here or is_there) and not lock.exclusive)
    overlaps = overlaps and (is_here or not _is_in_transaction(lock))
    return replace(lock, overlaps=can_take and overlaps)


def _is_in_transaction(lock: FileLock) -> bool:
    return lock.whole_path.endswith(INDEX_SUFFIX) and FIRST_TRANSACTION_BYTE <= lock.start < OPEN_BYTE


def shared_database_obstacles(resources: OpenResources, destination: FileView) -> Iterator[Reason]:
    """On the home, yield a reason for each database that the task could no longer share with another process."""
    locks = [one for one in resources.locks if one.whole_path.endswith(INDEX_SUFFIX)]
    locks = [one for one in locks if destination.sees_homes(one.whole_path)]
    holders = _POSIX_LOCK.findall(read("/proc/locks")) if locks else []
    locked_by_others = {file for pid, file in holders if int(pid) not in resources.host_pids.values()}
    for lock in {one.whole_path: one for one in locks}.values():
        for _, file in _POSIX_LOCK.findall(read(f"/proc/{resources.host_pids[lock.pid]}/fdinfo/{lock.fd}"))[:1]:
            if file in locked_by_others:
                database = f"the SQLite database {lock.path.removesuffix(INDEX_SUFFIX.decode())}"
                problem = f"{lock.process_label} shares {database} with another program, which works only on one host."
                yield Reason(ReasonCode.SHARED_LOCK, f"{problem} Move it once one of them has closed the database.")


async def downgrade_wal_guards(spec: TaskSpec, locks: tuple[FileLock, ...], *, undo: bool = False) -> None:
    """On a home that a task comes back to, have its server let the task's processes into their SQLite databases."""
    if any(lock.whole_path.endswith(INDEX_SUFFIX) for lock in locks):
        with suppress(SojournError):  # If a guard stays exclusive, the task's lock fails and the move is rolled back.
            await control.call(control.server_socket(spec), control.DowngradeWalGuards(undo), REACH_SECONDS)
