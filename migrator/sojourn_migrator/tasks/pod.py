"""The migrator's handle on a pod: building it, finding it again after a restart, and taking it away."""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from sojourn.config.paths import STATE_FOLDER
from sojourn.config.schema import Config
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.hosts import SegmentNames
from sojourn.model.limits import AFTERLIFE_SECONDS
from sojourn.model.reasons import Reason
from sojourn.model.tasks import TaskSpec
from sojourn.rpc import envelope, versions
from sojourn.rpc.unix import UnixChannel
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.criu.rpc import LOG_FILE
from sojourn_migrator.linux import process_identity, process_tree
from sojourn_migrator.messages import keeper, keeper_config
from sojourn_migrator.native import programs
from sojourn_migrator.network import interface_names
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.storage import spool
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks import gpus
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

log = logging.getLogger(__name__)
R = TypeVar("R")
KEEPER_SECONDS = 10.0
_OWN_FILES = ("shepherd", "usher.so")
_DYING_SECONDS = 60.0


@dataclass
class Yard:
    """Where a host keeps its pods, and what it builds them with."""

    folder: Path
    config: Config
    criu: CriuInstallation
    overlay: Overlay
    directory: HostsFiles
    processor: bytes = b""  # as CRIU describes it
    gpus: int = 0
    curfew: VacateDeadline = field(default_factory=VacateDeadline)
    refusals: Callable[[TaskSpec], Iterable[Reason]] = lambda _: ()  # of a task that is to start or arrive
    claimed_bytes: Callable[[], int] = lambda: 0  # by `--memory`, and not in use yet


def new_name(task: str) -> str:
    """Names one stay of a task on a host. The monitor reads the task's id from it."""
    return f"{task}-{secrets.token_hex(4)}"


class Pod:
    def __init__(self, yard: Yard, name: str, stray: process_identity.ProcessIdentity | None = None) -> None:
        """For a `stray`, it is only a keeper and a folder."""
        self._yard, self.name, self._stray = yard, name, stray
        self.folder = yard.folder / name
        self.cgroup = process_tree.pen(stray, name) if stray else Cgroup(yard.config.local.cgroup) / name
        self.keeper_cgroup = Cgroup(yard.config.local.keeper_cgroup) / name
        self._left = STATE_FOLDER / "left" / name
        self._link = f"{interface_names.PORT_PREFIX}{name.rpartition('-')[2]}"
        self._keeper: UnixChannel | None = None
        self._features: frozenset[str] | None = None
        self._network_fd: int | None = None

    @property
    def inside(self) -> Path:
        """The pod's folder as its keeper sees it, with the mounts that the host cannot see."""
        return Path(f"/proc/{self.keeper_pid}/cwd")

    @property
    def keeper_pid(self) -> int:
        return self._channel().peer_pid

    @property
    def alive(self) -> bool:
        return self._keeper is not None and not self._keeper.closed.is_set()

    async def build(self, spec: TaskSpec, *, first: bool, given_gpus: tuple[int, ...] = ()) -> None:
        try:
            self._yard.directory.learn(
                SegmentNames(spec.segment, 0, {spec.task.replace(".", "-"): spec.address.partition("/")[0]})
            )
            await asyncio.to_thread(self._build, spec, first, given_gpus)
        except OSError as error:
            raise SojournError(f"The pod could not be built: {explain(error)}.") from None
        if not await self.attach():
            raise SojournError(f"The keeper of {spec.task} ended as soon as it had started.")

    def _build(self, spec: TaskSpec, first: bool, given_gpus: tuple[int, ...]) -> None:
        self.folder.mkdir(0o700, parents=True)
        (self.folder / spool.FOLDER).mkdir()
        if first:  # from then on its copy travels, so an upgrade of Sojourn cannot change it under the task
            (self.folder / "own").mkdir()
            for name in _OWN_FILES:
                Path(shutil.copyfile(programs.FOLDER / name, self.folder / "own" / name)).chmod(0o755)
        self.keeper_cgroup.create()
        if self._stray:
            network_fd = os.open("/proc/self/ns/net", os.O_RDONLY)
        else:
            self.cgroup.create()
            if spec.memory_limit_bytes:
                self.cgroup.limit_memory(spec.memory_limit_bytes)
            network_fd = self._yard.overlay.make_namespace(self._link, spec.address, spec.segment)
        self._network_fd = network_fd
        charter = keeper_config.KeeperConfig(
            spec=spec,
            folder=str(self.folder),
            cgroup=self.cgroup.path,
            keeper_cgroup=self.keeper_cgroup.path,
            network_fd=network_fd,
            link=self._link,
            criu=self._yard.criu,
            output_limit_bytes=int(self._yard.config.jobs.output_limit),
            names_file=str(self._yard.directory.path(spec.segment)),
            plain_process=self._stray,
            barred_devices=gpus.barred(self._yard.gpus, given_gpus),
        )
        try:
            with open(self.folder / keeper.LOG_FILE, "ab") as errors:
                said = subprocess.run(
                    [sys.executable, "-I", "-m", "sojourn_migrator.keeper"],
                    input=envelope.encode(charter),
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    pass_fds=[network_fd],
                    start_new_session=True,
                    timeout=KEEPER_SECONDS,
                    check=False,
                ).stdout.decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise SojournError(f"The keeper of {spec.task} did not start within {KEEPER_SECONDS:g} s.") from None
        if said != "ready":
            last_words = (self.folder / keeper.LOG_FILE).read_text(errors="replace").strip().rpartition("\n")[2]
            raise SojournError(said or f"The keeper of {spec.task} did not start: {last_words or 'it was killed'}.")

    async def attach(self) -> bool:
        """False if there is no keeper, and so no task: the kernel ends a PID namespace with its first process."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            folder = os.open(self.folder, os.O_PATH)  # a socket's path is limited to 107 bytes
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

    async def call(self, ask: envelope.Call[R], timeout_seconds: float = KEEPER_SECONDS) -> R:
        return await self._channel().call(ask, timeout_seconds)

    async def features(self) -> frozenset[str]:
        """Return the keeper's features. A plain process has no keeper until its move, and then gets a new one."""
        if self._stray:
            return features.OWN
        if self._features is None:
            self._features = await features.listed(self.call(keeper.GetFeatures()), frozenset())
        return self._features

    async def gone(self) -> None:
        if self._keeper:
            await self._keeper.closed.wait()

    def ending(self) -> keeper.ExitRecord | None:
        try:
            return msgspec.json.decode((self.folder / keeper.EXIT_FILE).read_bytes(), type=keeper.ExitRecord)
        except (OSError, msgspec.DecodeError):
            return None

    def memory_use(self) -> tuple[int, int]:
        """Private and shared. What came in /dev/shm with the task was written by us, so its cgroup misses it."""
        private, shared = self.cgroup.memory_use()
        with suppress(OSError, SojournError):
            if self.alive and not os.listdir(self.inside / keeper.IMAGES):
                shared = max(shared, shutil.disk_usage(self.inside / keeper.SCRATCH).used)
        return private, shared

    def give_out_files(self, uid: int) -> str | None:
        """Puts what an ended task left in its /tmp and /var/tmp where its user, and nobody else, can get at it."""
        with suppress(OSError):
            for area in ("tmp", "var-tmp"):
                if (self.folder / area).exists() and any((self.folder / area).iterdir()):
                    self._left.parent.mkdir(exist_ok=True)
                    self._left.mkdir(0o700, exist_ok=True)
                    (self.folder / area).rename(self._left / area)
        if not self._left.exists():
            return None
        os.chown(self._left, uid, 0)
        return str(self._left)

    def save_criu_log(self, uid: int) -> Path:
        """Where the user can read it, and the pod's end leaves it. Each replaces the user's one before."""
        path = STATE_FOLDER / "criu-logs" / f"{uid}.log"
        with suppress(OSError, SojournError):
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o400)) as copy:
                os.fchown(copy.fileno(), uid, 0)
                copy.write((self.folder / LOG_FILE).read_bytes())
        return path

    def drop_own_files(self) -> None:
        """Of a task that has ended. They would be nine tenths of what a short job leaves for `jobs.keep_time`."""
        for name in _OWN_FILES:
            with suppress(OSError):
                (self.folder / "own" / name).unlink()

    async def clear_files(self) -> None:
        """Of a task that has stopped. Its output stays."""
        await _remove(*(self.folder / area for area in keeper.AREAS))

    def kill_stray(self) -> None:
        """While CRIU still holds them, and wherever anybody has put them since the seal."""
        with suppress(FileNotFoundError, msgspec.DecodeError):  # a power cut spoils the list, and ends them too
            listed = (self.folder / keeper.PLAIN_PROCESSES_FILE).read_bytes()
            for member in msgspec.json.decode(listed, type=list[process_identity.ProcessIdentity]):
                process_tree.kill(member)

    async def release_stray(self) -> None:
        """Leaves it running where it was, whatever has become of its keeper."""
        if self.alive:
            await self.call(keeper.RollBack(), keeper.CRIU_SECONDS)
        else:  # CRIU may still be in it, and must not be killed there
            for _ in range(int(keeper.CRIU_SECONDS * 10)):
                if not self.keeper_cgroup.populated():
                    break
                await asyncio.sleep(0.1)
        process_tree.release(self.cgroup)
        if self.cgroup.populated():
            raise SojournError(f"Processes cannot be let out of the cgroup {self.cgroup.path}.")

    def kill(self) -> None:
        """The keeper dies first, or it might record the kill as the task's own exit."""
        self.keeper_cgroup.kill()
        self.cgroup.kill()

    async def stop(self) -> None:
        """Ends every process, and keeps the folder."""
        groups = (self.cgroup, self.keeper_cgroup)
        for group in groups:
            group.kill()
        deadline = asyncio.get_running_loop().time() + _DYING_SECONDS
        while any(group.populated() for group in groups):
            if asyncio.get_running_loop().time() > deadline:
                log.error("Processes of pod %s were killed but will not go; the next restart tidies up.", self.name)
                return
            await asyncio.sleep(0.005)
        for group in groups:
            with suppress(OSError):
                group.remove()
        # For a while its address still answers, so that peers are reset and do not wait.
        asyncio.get_running_loop().call_later(AFTERLIFE_SECONDS, self._let_network_go)

    async def unplug(self) -> None:
        await asyncio.to_thread(self._yard.overlay.remove_link, self._link)
        self._let_network_go()

    def _let_network_go(self) -> None:
        if self._network_fd is not None:
            os.close(self._network_fd)
            self._network_fd = None

    async def destroy(self) -> None:
        await self.stop()
        await self.unplug()
        await _remove(self.folder, self._left)

    def _channel(self) -> UnixChannel:
        if self._keeper is None:
            raise SojournError(f"The pod {self.name} has no keeper.", ErrorKind.UNREACHABLE)
        return self._keeper


async def _remove(*folders: Path) -> None:
    """A task can nest folders deeper than Python recurses."""
    remove = ["rm", "-rf", "--one-file-system", "--", *map(str, folders)]
    await asyncio.to_thread(subprocess.run, remove, check=False)
