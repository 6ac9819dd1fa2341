"""The handle on a process tree that was started outside Sojourn, during its move to another host."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import msgspec

from sojourn.errors import SojournError
from sojourn.model.tasks import TaskSpec
from sojourn_migrator.inspection import plain_process
from sojourn_migrator.inspection.isolation import HOST
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import plain_process_cgroup, process_info
from sojourn_migrator.linux.process_identity import ProcessIdentity
from sojourn_migrator.messages import keeper
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import TaskHandle


class PlainProcess(TaskHandle):
    """A process tree that has no pod. It has a keeper and a cgroup of Sojourn's only for the length of one move."""

    isolation, may_be_throttled = HOST, False
    _root: ProcessIdentity

    def __init__(self, environment: PodEnvironment, name: str, root: ProcessIdentity) -> None:
        super().__init__(environment, name, plain_process_cgroup.freezer_cgroup(root, name), root)

    def _isolate(self, spec: TaskSpec) -> int:
        return os.open("/proc/self/ns/net", os.O_RDONLY)

    def _connect_network(self, network_fd: int, spec: TaskSpec) -> None:
        """Do nothing, since a plain process is in the host's network."""

    def is_running(self) -> bool:
        return process_info.is_alive(self._root)

    def processes(self) -> list[int]:
        return process_info.tree(self._root.pid)

    def inspect(self, spec: TaskSpec, *, frozen: bool) -> OpenResources:
        return plain_process.inspect(self._root, spec, self.cgroup.path, frozen)

    async def features(self) -> frozenset[str]:
        return features.SUPPORTED

    async def ensure_keeper(self, spec: TaskSpec) -> None:
        building = asyncio.ensure_future(self.build(spec, first=True, blocked_devices=()))
        try:
            await asyncio.shield(building)
        finally:  # After an abort, a keeper that was still starting would be left behind.
            await asyncio.wait([building])

    async def await_lazy_pages(self) -> None:
        """Do nothing, since a plain process has never moved."""

    async def unsettled_connections(self) -> set[tuple[str, str]]:
        return set()

    def private_folders(self) -> Path | None:
        return None

    async def resume(self) -> None:
        """Put the processes back into their own cgroup, whatever has become of the keeper."""
        if self.has_keeper:
            await self.call(keeper.RollBack(), keeper.CRIU_SECONDS)
        else:  # CRIU may still be at work in the processes, and must not be killed during a dump.
            for _ in range(int(keeper.CRIU_SECONDS * 10)):
                if not self.keeper_cgroup.populated():
                    break
                await asyncio.sleep(0.1)
        plain_process_cgroup.dissolve_cgroup(self.cgroup)
        if self.cgroup.populated():
            raise SojournError(f"Processes cannot be let out of the cgroup {self.cgroup.path}.")

    async def hold_as_stale(self) -> None:
        """A plain process cannot become a checkpoint, so it is stopped. Its user can send it SIGCONT."""
        for pid in self.cgroup.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def kill_dumped(self) -> None:
        """Kill the processes that the keeper listed at the dump, while CRIU still traces them."""
        # A power cut can damage the list, but it also ends the processes.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            listed = (self.folder / keeper.PLAIN_PROCESSES_FILE).read_bytes()
            for member in msgspec.json.decode(listed, type=list[ProcessIdentity]):
                process_info.kill(member)
