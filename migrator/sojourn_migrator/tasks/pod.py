"""The handle on a task in a pod."""

import asyncio
from contextlib import suppress
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.model.tasks import TaskSpec
from sojourn.system.cgroups import MAX_CPU_WEIGHT, Cgroup, bars_real_time
from sojourn_migrator.inspection import open_files, sockets, udp_flows
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.messages import keeper
from sojourn_migrator.network import overlay
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.handle import TaskHandle


class Pod(TaskHandle):
    """A task that has its own namespaces, and a keeper for as long as it stays on this host."""

    isolation, may_be_throttled = POD, True

    def __init__(self, environment: PodEnvironment, name: str) -> None:
        super().__init__(environment, name, Cgroup(environment.config.local.cgroup) / name, None)
        self._features: frozenset[str] | None = None

    def _isolate(self, spec: TaskSpec) -> int:
        self.cgroup.create()
        if not (spec.user.uid == 0 and bars_real_time()):  # `host.cpu_shares` adds root's pod only when it must.
            with suppress(OSError):  # Some kernels refuse the cpu controller while a real-time process runs.
                self.cgroup.create(("cpu",))
        self.cgroup.set_cpu_weight(MAX_CPU_WEIGHT)  # A restore must not wait. `host.cpu_shares` lowers this afterwards.
        if spec.memory_limit_bytes:
            self.cgroup.limit_memory(spec.memory_limit_bytes)
        return overlay.new_namespace()

    def _connect_network(self, network_fd: int, spec: TaskSpec) -> None:
        self._environment.overlay.connect(network_fd, self._link, spec.address, spec.segment)

    def is_running(self) -> bool:
        return self.has_keeper

    def processes(self) -> list[int]:
        return self.cgroup.processes()

    def inspect(self, spec: TaskSpec, *, frozen: bool) -> OpenResources:
        resources = open_files.inspect(self.processes(), spec, POD, frozen=frozen)
        ports = {one.udp_port: one.process_label for one in resources.open_sockets.values() if one.udp_port}
        resources.obstacles += udp_flows.obstacles(spec.address, ports)
        return resources

    async def features(self) -> frozenset[str]:
        if self._features is None:
            self._features = await features.query(self.call(keeper.GetFeatures()), frozenset())
        return self._features

    async def ensure_keeper(self, spec: TaskSpec) -> None:
        """Do nothing, since a pod has its keeper from its start."""

    async def await_lazy_pages(self) -> None:
        await self.call(keeper.AwaitLazyPages(), keeper.CRIU_SECONDS + 1)

    async def unsettled_connections(self) -> set[tuple[str, str]]:
        pids = self.processes()
        return await asyncio.to_thread(sockets.unsettled_connections, min(pids)) if pids else set()

    def private_folders(self) -> Path | None:
        return self.inner_folder

    async def resume(self) -> None:
        try:
            await self.call(keeper.RollBack(), keeper.CRIU_SECONDS)
        except SojournError:
            if self.has_keeper:
                raise

    async def hold_as_stale(self) -> None:
        if self.has_keeper:
            await self.call(keeper.HoldAsStale())

    def kill_dumped(self) -> None:
        """Do nothing, since the kernel ends all processes of a pod with its keeper."""
