"""The migrator's handle on a task's processes and on their keeper, whether they are in a pod or not."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import subprocess
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from sojourn.background import spawn
from sojourn.config.paths import STATE_FOLDER
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.hosts import SegmentNames
from sojourn.model.limits import ADDRESS_LINGER_SECONDS
from sojourn.model.tasks import TaskSpec
from sojourn.rpc import envelope, versions
from sojourn.rpc.unix import UnixChannel
from sojourn.system import loop_numbers, served_mounts
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu import installation
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.criu.rpc import LOG_FILE
from sojourn_migrator.inspection.isolation import Isolation
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages import keeper, keeper_config
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.native import programs
from sojourn_migrator.network import interface_names
from sojourn_migrator.own_folders import image
from sojourn_migrator.storage import spool
from sojourn_migrator.tasks import keeper_start
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.search_feed import SearchFeed

log = logging.getLogger(__name__)
R = TypeVar("R")
KEEPER_SECONDS = 10.0
_PROGRAMS = ("shepherd", "usher.so")
_KILL_SECONDS, _ABORT_SECONDS = 60.0, 0.5
_VIEW_FILE = "view"
_UNMOUNT_SECONDS = 1.0


def new_pod_name(task: str) -> str:
    """Return a name for one stay of a task on a host. The monitor reads the task's id from it."""
    return f"{task}-{secrets.token_hex(4)}"


class TaskHandle(ABC):
    """Starts a task's keeper, talks to it, and removes it. `Pod` and `PlainProcess` supply what differs."""

    isolation: Isolation
    may_be_throttled: bool  # Pre-copy may slow the processes down, and write-protect their memory.

    def __init__(self, environment: PodEnvironment, name: str, cgroup: Cgroup, root: ProcessIdentity | None) -> None:
        self._environment, self.name, self.cgroup, self._root = environment, name, cgroup, root
        self.folder = environment.folder / name
        self.keeper_cgroup = Cgroup(environment.config.local.keeper_cgroup) / name
        self.left_folder = STATE_FOLDER / "left" / name
        self._link = f"{interface_names.PORT_PREFIX}{name.rpartition('-')[2]}"
        self._keeper: UnixChannel | None = None
        self._network_fd: int | None = None
        self.search_feed = SearchFeed(environment.searches, self.call)
        self.view: FileView | None = None  # A task that version 0.1.0 started has none.
        with suppress(OSError, SojournError):  # An earlier migrator may have built the pod.
            self.view = envelope.decode((self.folder / _VIEW_FILE).read_bytes(), FileView)

    @abstractmethod
    def _isolate(self, spec: TaskSpec) -> int:
        """Make the cgroup and the network namespace that the task needs, and return a descriptor of the latter."""

    @abstractmethod
    def _connect_network(self, network_fd: int, spec: TaskSpec) -> None:
        """Give that namespace its link and its address."""

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def processes(self) -> list[int]: ...

    @abstractmethod
    def inspect(self, spec: TaskSpec, *, frozen: bool) -> OpenResources:
        """List what the processes have open, and the obstacles to a move. This blocks."""

    @abstractmethod
    async def features(self) -> frozenset[str]:
        """Return the features of the keeper that would dump the task."""

    @abstractmethod
    async def ensure_keeper(self, spec: TaskSpec) -> None:
        """Make sure that there is a keeper to dump the task."""

    @abstractmethod
    async def await_lazy_pages(self) -> None:
        """Wait until the task has all the lazy pages of its last move."""

    @abstractmethod
    async def unsettled_connections(self) -> set[tuple[str, str]]:
        """Return the TCP connections that are being opened or closed, and that a dump should wait for."""

    @abstractmethod
    def private_folders(self) -> Path | None:
        """Return the folder that holds the task's own /tmp and its like, if it has them."""

    @abstractmethod
    async def resume(self) -> None:
        """Let the processes run on here, after a move that failed. This may be repeated."""

    @abstractmethod
    async def hold_as_stale(self) -> None:
        """Keep the processes from running when their move ends, since the task may have run on elsewhere."""

    @abstractmethod
    def kill_dumped(self) -> None:
        """Kill the dumped processes that `stop` would miss, because they may have left the task's cgroup."""

    @property
    def criu(self) -> CriuInstallation:
        """The CRIU that the keeper runs. The host may have been given another one since the pod was built."""
        return installation.of_pod(self.folder) or self._environment.criu

    @property
    def inner_folder(self) -> Path:
        """The pod's folder as its keeper sees it, with the mounts that the host cannot see."""
        return Path(f"/proc/{self.keeper_pid}/cwd")

    @property
    def has_own_image(self) -> bool:
        """Whether the task's own folders are on an image. They are not if version 0.1.0 started the task."""
        return (self.folder / keeper.OWN_IMAGE_AREA).exists()

    @property
    def served_view(self) -> FileView | None:
        """The task's view of files, if the task reaches some of them through a server."""
        return self.view if self.view and self.view.servers else None

    @property
    def keeper_pid(self) -> int:
        return self._channel().peer_pid

    @property
    def has_keeper(self) -> bool:
        return self._keeper is not None and not self._keeper.closed.is_set()

    async def build(
        self,
        spec: TaskSpec,
        *,
        first: bool,
        blocked_devices: tuple[str, ...],
        own_image: OwnImage | None = None,
        view: FileView | None = None,
    ) -> None:
        """Build the pod and start its keeper. `first` is False if the task arrives from a move or a checkpoint."""
        own_name = SegmentNames(spec.segment, 0, {spec.task.replace(".", "-"): spec.address.partition("/")[0]})
        self.view = view or self.view
        try:
            self._environment.hosts_files.update(own_name)
            self.search_feed.choose(spec.user, None if self._root else self.view)
            await asyncio.to_thread(self._build, spec, first, blocked_devices, own_image)
        except OSError as error:
            raise SojournError(f"The pod could not be built: {explain(error)}.") from None
        if not await self.connect():
            raise SojournError(f"The keeper of {spec.task} ended as soon as it had started.")
        await self.search_feed.begin()

    def _build(self, spec: TaskSpec, first: bool, blocked_devices: tuple[str, ...], own_image: OwnImage | None) -> None:
        self.folder.mkdir(0o700, parents=True)
        (self.folder / spool.FOLDER).mkdir()
        installation.record_for_pod(self.folder, self._environment.criu)
        if self.view:
            (self.folder / _VIEW_FILE).write_bytes(envelope.encode(self.view))
        if first:  # These copies then travel with the task, so an upgrade of Sojourn cannot change them under it.
            (self.folder / "own").mkdir()
            for name in _PROGRAMS:
                Path(shutil.copyfile(programs.FOLDER / name, self.folder / "own" / name)).chmod(0o755)
        if own_image:
            image.create(self.folder, own_image)
        self.keeper_cgroup.create()
        self._network_fd = network_fd = self._isolate(spec)
        keeper_setup = keeper_config.KeeperConfig(
            spec=spec,
            folder=str(self.folder),
            cgroup=self.cgroup.path,
            keeper_cgroup=self.keeper_cgroup.path,
            network_fd=network_fd,
            link=self._link,
            criu=self._environment.criu,
            output_limit_bytes=spool.limit_for(self._environment.config.jobs.output_limit, is_attached=spec.attached),
            hosts_file=str(self._environment.hosts_files.path(spec.segment)),
            plain_process=self._root,
            blocked_devices=blocked_devices,
            own_image=own_image,
            view=None if self._root else self.view,
            own_limit_bytes=int(self._environment.config.files.size_limit),
            searched_points=self.search_feed.searched_points,
            vacate_seconds=float(self._environment.config.jobs.vacate_time),
        )
        with keeper_start.starting(keeper_setup, KEEPER_SECONDS):
            self._connect_network(network_fd, spec)

    async def connect(self) -> bool:
        """Connect to the keeper, and return False if there is none.

        A pod without a keeper has no task either, since the kernel ends a PID namespace with its first process.
        """
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            folder = os.open(self.folder, os.O_PATH)  # A socket's path is limited to 107 bytes.
            try:
                connection.connect(f"/proc/self/fd/{folder}/{keeper.SOCKET}")
            finally:
                os.close(folder)
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            return False
        name = f"The keeper of {self.name.rpartition('-')[0]}"
        self._keeper = UnixChannel(name, *await asyncio.open_unix_connection(sock=connection), versions.KEEPER)
        return True

    async def call(self, request: envelope.Call[R], timeout_seconds: float = KEEPER_SECONDS) -> R:
        return await self._channel().call(request, timeout_seconds)

    async def await_keeper_exit(self) -> None:
        if self._keeper:
            await self._keeper.closed.wait()

    def exit_record(self) -> keeper.ExitRecord | None:
        """Return how the task ended, or None if its keeper has not recorded that."""
        try:
            return msgspec.json.decode((self.folder / keeper.EXIT_FILE).read_bytes(), type=keeper.ExitRecord)
        except (OSError, msgspec.DecodeError):
            return None

    def memory_use(self) -> tuple[int, int]:
        """Return the task's private and shared memory, in bytes.

        In a pod without an image, the files that arrived in /dev/shm were written by the migrator, so the task's cgroup
        does not count them.
        """
        private, shared = self.cgroup.memory_use()
        with suppress(OSError, SojournError):
            if self.has_keeper and not os.listdir(self.inner_folder / keeper.IMAGES):
                shared = max(shared, shutil.disk_usage(self.inner_folder / keeper.SCRATCH).used)
        return private, shared

    def keep_tmp_files(self, uid: int) -> str | None:
        """Move what an ended task left in /tmp and /var/tmp to a folder only for its user, and return that folder."""
        folder = self.folder / keeper.UNPACKED_FOLDERS if self.has_own_image else self.folder
        with suppress(OSError):
            for area in ("tmp", "var-tmp"):
                if (folder / area).exists() and any((folder / area).iterdir()):
                    self.left_folder.parent.mkdir(exist_ok=True)
                    self.left_folder.mkdir(0o700, exist_ok=True)
                    (folder / area).rename(self.left_folder / area)
        if not self.left_folder.exists():
            return None
        os.chown(self.left_folder, uid, 0)
        return str(self.left_folder)

    def save_criu_log(self, uid: int) -> Path:
        """Copy CRIU's log to a file that the user can read and that outlasts the pod. Each user has one such file."""
        path = STATE_FOLDER / "criu-logs" / f"{uid}.log"
        with suppress(OSError, SojournError):
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o400)) as copy:
                os.fchown(copy.fileno(), uid, 0)
                copy.write((self.folder / LOG_FILE).read_bytes())
        return path

    def remove_programs(self) -> None:
        """Delete an ended task's shepherd, usher and script, which are most of what a short job would leave."""
        for name in (*_PROGRAMS, keeper.SCRIPT):
            with suppress(OSError):
                (self.folder / "own" / name).unlink()

    async def clear_files(self) -> None:
        """Delete the private folders of a task that has stopped, but keep its output."""
        await _remove_folders(*(self.folder / area for area in (*keeper.AREAS, keeper.OWN_IMAGE_AREA)))

    def kill(self) -> None:
        """Kill the keeper and then the task. Otherwise the keeper might record the kill as the task's own exit."""
        self.keeper_cgroup.kill()
        self.cgroup.kill()

    async def stop(self) -> None:
        """Kill every process and wait for its end, but keep the pod's folder."""
        self.search_feed.end()
        groups = (self.cgroup, self.keeper_cgroup)
        for group in groups:
            group.kill()
        deadline = asyncio.get_running_loop().time() + _KILL_SECONDS
        abort_at = asyncio.get_running_loop().time() + _ABORT_SECONDS
        while any(group.populated() for group in groups):
            if asyncio.get_running_loop().time() > abort_at:
                abort_at += _ABORT_SECONDS
                served_mounts.abort_connections(self.keeper_cgroup)
            if asyncio.get_running_loop().time() > deadline:
                log.error("Processes of pod %s survived SIGKILL. The migrator's next start cleans up.", self.name)
                return
            await asyncio.sleep(0.005)
        for group in groups:
            with suppress(OSError):
                group.remove()
        # The kernel unmounts the pod's image a moment after the last process has left the cgroup.
        _loop_devices.remove_soon()
        # The pod's address goes on answering for a while, so that peers get a reset instead of waiting.
        asyncio.get_running_loop().call_later(ADDRESS_LINGER_SECONDS, self._close_network)

    async def remove_link(self) -> None:
        await asyncio.to_thread(self._environment.overlay.remove_link, self._link)
        self._close_network()

    def _close_network(self) -> None:
        if self._network_fd is not None:
            os.close(self._network_fd)
            self._network_fd = None

    async def destroy(self) -> None:
        await self.stop()
        await self.remove_link()
        await _remove_folders(self.folder, self.left_folder)

    def _channel(self) -> UnixChannel:
        if self._keeper is None:
            raise SojournError(f"The pod {self.name} has no keeper.", ErrorKind.UNREACHABLE)
        return self._keeper


class _LoopDevices:
    """Removes the unused loop devices. A search looks at all of them, so pods that end together share one."""

    def __init__(self) -> None:
        self._is_wanted = False
        self._removing: asyncio.Task[None] | None = None

    def remove_soon(self) -> None:
        self._is_wanted = True
        if self._removing is None or self._removing.done():
            self._removing = spawn(self._remove())

    async def _remove(self) -> None:
        while self._is_wanted:
            self._is_wanted = False
            await asyncio.sleep(_UNMOUNT_SECONDS)
            await asyncio.to_thread(loop_numbers.remove_unused)


_loop_devices = _LoopDevices()


async def _remove_folders(*folders: Path) -> None:
    """Remove folders with `rm`, because a task can nest them deeper than Python can recurse."""
    remove = ["rm", "-rf", "--one-file-system", "--", *map(str, folders)]
    await asyncio.to_thread(subprocess.run, remove, check=False)
