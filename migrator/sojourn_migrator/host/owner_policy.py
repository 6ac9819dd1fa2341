"""What a host does for its owner and its hours by itself, with or without a balancer."""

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
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.stream import rate_control
from sojourn_migrator.tasks import signals
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
ROUND_SECONDS = 0.5


class OwnerPolicy:
    def __init__(self, tasks: TaskManager, availability: Availability, reloader: Reloader, processor: bytes) -> None:
        self._tasks, self._availability, self._reloader = tasks, availability, reloader
        self._processor = processor
        self._pods = Cgroup(tasks.environment.config.local.cgroup)
        self._lowered = {
            task.handle.cgroup for task in tasks.held.values() if guest_priority.is_lowered(task.handle.cgroup)
        }
        self._share: float | None = None
        self._telling: set[str] = set()
        self._complaint = ""

    def standing(self) -> HostAvailability | None:
        if not self._availability.has_settings:
            return None
        instructions = " ".join(
            sorted(host_checks.instructions() | cpuinfo.xsave_flags(self._tasks.environment.criu, self._processor))
        )
        return replace(
            self._availability.current, instructions=instructions, lingering_gpus=self._tasks.lingering_gpus()
        )

    async def mark(self, user: User, request: commands.SetAvailability) -> str:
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
                if self._complaint != (complaint := explain(error)):
                    log.error("Cannot give way as is configured: %s.", complaint)
                self._complaint = complaint
            await asyncio.sleep(ROUND_SECONDS)

    def apply(self) -> None:
        state = self._availability.current.state
        live = [task for task in self._tasks.held.values() if lifecycle.has_processes(task.state)]
        unwelcome = [task for task in live if not self._availability.is_open_to(task.spec.user.uid)]
        dry_run = self._reloader.config.balance.dry_run
        for task in live:
            held = OWNER_HOLD in task.status.holds
            if held and task not in unwelcome:
                self._tell(task, SignalAction.RETURN, "goes on, since it is welcome here")
            elif state is HostState.CLOSED and not (held or dry_run) and not task.state.cancellation:
                self._tell(task, SignalAction.YIELD, "is suspended, since the host has closed")
        self._give_way(unwelcome if state in (HostState.OWNED, HostState.CLOSED) else [])

    def _give_way(self, guests: list[Task]) -> None:
        # CRIU needs a task to run a little, and one that is ending must have the use of its vacate time.
        shares = {task.handle.cgroup: guest_priority.LOW if task.is_leaving else guest_priority.IDLE for task in guests}
        for pod in self._lowered - shares.keys():
            guest_priority.restore(pod)
        for pod, share in shares.items():
            if pod.populated():
                guest_priority.lower(pod, share, again=pod in self._lowered)
        self._lowered = set(shares)
        # A weight counts only among siblings, and the owner's programs are siblings of all the pods together.
        if (share := max(shares.values(), default=guest_priority.FULL)) != self._share:
            guest_priority.set_weight(self._pods, share) if shares else guest_priority.restore_parent(self._pods)
            self._share = share

    def _tell(self, task: Task, verb: SignalAction, words: str) -> None:
        async def tell() -> None:
            try:
                if await signals.tell(self._tasks, task, (SignalRequest(secrets.randbits(63), verb),)):
                    log.info("%s %s.", task.id, words)
            finally:
                self._telling.discard(task.id)

        if task.id not in self._telling and task.idle.is_set() and task.handle.alive:
            self._telling.add(task.id)
            spawn(tell())
