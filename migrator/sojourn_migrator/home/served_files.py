"""What the source of a move or a checkpoint asks of a pod's client, and which of the task's locks need not lapse."""

import asyncio
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator.home import control
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import mount_table, remote_syscalls, syscalls
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.keeper import FileLock
from sojourn_migrator.refusal import Refusal, display_path

REACH_SECONDS, _SYNC_SECONDS = 5.0, 20.0


async def reach_home(pod_folder: Path, view: FileView, *, sync: bool) -> None:
    """Wait until the home has answered the pod's client, and refuse the move if it does not."""
    try:
        request = control.ReachHome(sync)
        await control.call(pod_folder / control.CLIENT_SOCKET, request, _SYNC_SECONDS if sync else REACH_SECONDS)
    except SojournError:
        raise Refusal([silent_home(view)]) from None


async def follow_renames(pod_folder: Path, view: FileView, keeper_pid: int) -> None:
    """Look up the new paths of folders that were renamed on the home, so that /proc and CRIU show those paths."""
    try:
        for path in await control.call(pod_folder / control.CLIENT_SOCKET, control.FindRenamedFolders(), REACH_SECONDS):
            await asyncio.to_thread(os.path.lexists, b"/proc/%d/root%s" % (keeper_pid, path))
    except SojournError:
        raise Refusal([silent_home(view)]) from None


def sync_direct_writes(destination: FileView) -> None:
    """On a home that a task leaves, write to disk the file systems that the task will be served. This blocks.

    The task outlives a crash of its home from now on, and no client could repeat what it has written here.
    """
    for path, mount in mount_table.read().items():
        if mount_table.is_local(mount.file_system) and (path == b"/" or destination.serves(path)):
            with suppress(OSError):
                syscalls.sync_file_system_of(path)


def silent_home(view: FileView) -> Reason:
    problem = f"It uses files of its home {view.home.host}, which does not answer {view.host}."
    return Reason(ReasonCode.HOME_SILENT, f"{problem} It can move once {view.home.host} does.")


def has_served_files(host_pids: list[int], view: FileView) -> bool:
    """Return whether a process has a served file open or mapped, or works in a served folder. The home is not asked."""
    for pid in host_pids:
        with suppress(OSError):
            links = [f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
            if any(view.serves(_target(pid, link)) for link in ("cwd", *links)):
                return True
            mapped = {line.partition(b" /")[2] for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines()}
            if any(view.serves(b"/" + path) for path in mapped):
                return True
    return False


def _target(pid: int, link: str) -> bytes:
    with suppress(OSError):
        return os.readlink(os.fsencode(f"/proc/{pid}/{link}"))
    return b""


async def add_locks(pod_folder: Path, view: FileView, resources: OpenResources) -> None:
    """Add the task's locks on served files to its resources. The kernel does not list them, since the home has them."""
    socket_path = pod_folder / control.CLIENT_SOCKET
    if not await control.call(socket_path, control.ListServedLocks(), REACH_SECONDS):
        return
    descriptors = await asyncio.to_thread(lambda: list(_served_descriptors(view, resources)))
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


def _served_descriptors(view: FileView, resources: OpenResources) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the client's handle, the process, the number and the path of each descriptor of a served file."""
    query = syscalls.FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, control.HANDLE_QUERY_OFFSET, 1, 0)
    for pid, host_pid in resources.host_pids.items():
        with suppress(OSError):
            for fd in map(int, os.listdir(f"/proc/{host_pid}/fd")):
                if view.serves(path := _target(host_pid, f"fd/{fd}")):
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

    That is so for a shared lock, and for any lock that the home's server holds for both hosts.
    """
    is_here, is_there = source.serves(lock.whole_path), destination.serves(lock.whole_path)
    can_take = lock.kind in ("FLOCK", "OFDLCK") or (lock.kind == "POSIX" and remote_syscalls.SUPPORTED)
    overlaps = (is_here and is_there) or ((is_here or is_there) and not lock.exclusive)
    return replace(lock, overlaps=can_take and overlaps)
