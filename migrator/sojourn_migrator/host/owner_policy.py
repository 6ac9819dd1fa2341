"""Makes guests give way to the host's owner and to its opening hours. This works with or without a balancer."""

import asyncio
import logging
import secrets

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.config.reloader import Reloader
from sojourn.errors import SojournError, explain
from sojourn.messages import commands
from sojourn.model.hosts import HostAvailability, HostState
from sojourn.model.record import User
from sojourn.model.signals import OWNER_HOLD, SignalAction, SignalRequest
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu import cpuinfo
from sojourn_migrator.host import guest_priority
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.cpu_shares import CpuShares
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.stream import rate_control
from sojourn_migrator.tasks import signals
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
ROUND_SECONDS = 0.5


class OwnerPolicy:
    """Lowers the guests' priority while the owner is active, and suspends them while the host is closed.

    Each of its rounds also shares the processor between the tasks.
    """

    def __init__(self, tasks: TaskManager, availability: Availability, reloader: Reloader, processor: bytes) -> None:
        self._tasks, self._availability, self._reloader = tasks, availability, reloader
        self._processor = processor
        self._cpu_shares = CpuShares(Cgroup(tasks.environment.config.local.cgroup))
        cgroups = (task.handle.cgroup for task in tasks.active())
        self._lowered = set(filter(guest_priority.is_lowered, cgroups))
        self._applied: tuple[HostState, tuple[int, ...], bool] | None = None  # what the resting tasks were set for
        self._signalling: set[str] = set()
        self._last_error = ""

    def reported_availability(self) -> HostAvailability | None:
        """Return what the heartbeat says of this host's availability, or None until the host has its settings."""
        if not self._availability.has_settings:
            return None
        flags = host_checks.instruction_sets() | cpuinfo.xsave_flags(self._tasks.environment.criu, self._processor)
        current = replace(self._availability.current, instructions=" ".join(sorted(flags)))
        current = replace(current, memory_kept_bytes=self._availability.memory_kept_bytes)
        return replace(current, lingering_gpus=self._tasks.lingering_gpus())

    async def set_availability(self, user: User, request: commands.SetAvailability) -> str:
        answer = await self._availability.set_override(user, request)
        self.apply()
        return answer

    async def run(self) -> None:
        while True:
            self._reloader.refresh()
            rate_control.BANDWIDTH_LIMIT.bytes_per_second = self._reloader.config.moves.bandwidth
            try:
                if await self._availability.refresh():
                    self._tasks.changed.set()
                self.apply()
            except (OSError, SojournError) as error:
                if self._last_error != (problem := explain(error)):
                    log.error("Cannot apply the owner policy: %s.", problem)
                self._last_error = problem
            await asyncio.sleep(ROUND_SECONDS)

    def apply(self) -> None:
        """Suspend, resume, lower and raise the tasks to match the host's present state."""
        state, dry_run = self._availability.current.state, self._reloader.config.balance.dry_run
        earlier, self._applied = self._applied, (state, self._availability.current.present, dry_run)
        for task in self._tasks.unended.values() if self._applied != earlier else ():
            task.wake()
        live = [task for task in self._tasks.awake() if lifecycle.has_processes(task.state)]
        unwelcome = {task for task in live if not self._availability.is_open_to(task.spec.user.uid)}
        for task in live:
            held = OWNER_HOLD in task.status.holds
            if held and task not in unwelcome:
                self._send(task, SignalAction.RETURN, "goes on, since it is welcome here")
            elif state is HostState.CLOSED and not (held or dry_run) and not task.state.cancellation:
                self._send(task, SignalAction.YIELD, "is suspended, since the host has closed")
        self._set_priorities(live, unwelcome if state in (HostState.OWNED, HostState.CLOSED) else set())

    def _set_priorities(self, live: list[Task], guests: set[Task]) -> None:
        # A leaving task is not made idle: CRIU needs it to run a little, and a cancelled task needs its vacate time.
        shares = {task.handle.cgroup: guest_priority.LOW if task.is_leaving else guest_priority.IDLE for task in guests}
        resting = (task.handle.cgroup for task in self._tasks.unended.values() if task.is_resting)
        kept = self._lowered.intersection(resting) if self._lowered else set()
        for pod in self._lowered - shares.keys() - kept:
            guest_priority.restore(pod)
        for pod in shares:
            if pod.populated():
                guest_priority.lower(pod, again=pod in self._lowered)
        self._lowered = kept | shares.keys()
        if self._tasks.active():
            self._cpu_shares.apply(live, dict.fromkeys(kept, guest_priority.IDLE) | shares)
        else:
            self._cpu_shares.release()

    def _send(self, task: Task, action: SignalAction, words: str) -> None:
        task.wake()

        async def deliver() -> None:
            try:
                if await signals.try_deliver(self._tasks, task, (SignalRequest(secrets.randbits(63), action),)):
                    log.info("%s %s.", task.id, words)
            finally:
                self._signalling.discard(task.id)

        if task.id not in self._signalling and task.idle.is_set() and task.handle.has_keeper:
            self._signalling.add(task.id)
            spawn(deliver())
