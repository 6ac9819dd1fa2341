"""Chooses the guests that must leave when this host is short of memory, and checkpoints them if the balancer does not.

Each task's keeper meanwhile keeps its task from growing. The keepers of resting tasks do not measure, so each round
also wakes those that have work to do.
"""

import asyncio
import logging
import subprocess
import time
from contextlib import suppress

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import MEMORY_HOLD
from sojourn.system.cgroups import Cgroup
from sojourn.text import format_size
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.lifecycle.task import has_processes
from sojourn_migrator.linux import oomd
from sojourn_migrator.linux.host_memory import HostMemory, MemoryMeter
from sojourn_migrator.messages import keeper
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.supplements import features
from sojourn_migrator.tasks.idle_watch import IdleWatch
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_SHORTEST_SECONDS, _ROUND_SECONDS, _OOMD_SECONDS = 0.1, 0.5, 30.0
_BALANCER_SECONDS = 5.0  # A balancer that answers gets this long to begin a move or a checkpoint.
_RETRY_SECONDS = 60.0  # the time between checkpoints of a task that could not be checkpointed
# After the owner has waited for memory, more is kept free for this long. Otherwise the guest would come straight back.
_REMEMBER_SECONDS = 600.0


class MemoryShortage:
    """Watches the host's memory. The tasks that must leave get a reason, on which the balancer's policy acts."""

    def __init__(self, context: MoveContext, availability: Availability, checkpointer: JobCheckpointer) -> None:
        self._tasks, self._heartbeat = context.tasks, context.heartbeat
        self._availability, self._checkpointer = availability, checkpointer
        local = self._tasks.environment.config.local
        self._meter = MemoryMeter(Cgroup(local.cgroup), Cgroup(local.keeper_cgroup))
        self._idle_watch = IdleWatch(self._tasks)
        self._is_short = self._is_low = False
        self._remembered_bytes, self._remembered_until = 0, 0.0
        self._told: dict[Task, keeper.SetGuest] = {}  # what each task's keeper last heard
        self._requests: dict[int, keeper.SetGuest] = {}  # what the keepers of each user's tasks are to hear
        self._asking: set[Task] = set()
        self._idle_since: dict[Task, float] = {}  # since when nothing has been done about each chosen task
        self._failed_at: dict[Task, float] = {}
        self._saving: set[Task] = set()

    async def run(self) -> None:
        spawn(self._follow_oomd())
        while True:
            try:
                seconds = self._round()
            except Exception:  # Only these rounds wake a task that runs again, so its keeper must take over.
                log.exception("The host's memory could not be checked.")
                for task in self._tasks.active():
                    task.wake()
                seconds = _ROUND_SECONDS
            await asyncio.sleep(min(seconds, _ROUND_SECONDS))

    def _round(self) -> float:
        """Check the memory and the resting tasks, and return how long the next round may wait."""
        self._check(memory := self._meter.measure(), time.monotonic())
        self._idle_watch.look(wake_all=self._is_short or memory.is_low != self._is_low)
        self._is_low = memory.is_low
        has_resting = any(task.is_resting for task in self._tasks.unended.values())
        return max(_SHORTEST_SECONDS, memory.fill_seconds) if has_resting else _ROUND_SECONDS

    async def _follow_oomd(self) -> None:
        while True:
            try:
                self._meter.oomd_watches_swap = await asyncio.to_thread(oomd.watches_swap)
            except (OSError, subprocess.SubprocessError) as error:
                log.warning("Cannot ask systemd-oomd whether it watches swap: %s", error)
            await asyncio.sleep(_OOMD_SECONDS)

    def _check(self, memory: HostMemory, now: float) -> None:
        is_on = self._availability.settings.yield_memory is not False
        if memory.owner_waits:
            self._remembered_bytes, self._remembered_until = memory.wanted_bytes, now + _REMEMBER_SECONDS
        wanted_bytes = max(memory.wanted_bytes, self._remembered_bytes if now < self._remembered_until else 0)
        self._availability.memory_kept_bytes = wanted_bytes if is_on else 0
        missing_bytes = wanted_bytes - memory.available_bytes
        self._is_short = is_on and (memory.is_short or (self._is_short and missing_bytes > 0))

        live = [task for task in self._tasks.unended.values() if task.is_resting or has_processes(task.state)]
        for task in self._told.keys() - live:
            del self._told[task]
        self._failed_at = {task: at for task, at in self._failed_at.items() if now - at < _RETRY_SECONDS}
        uids, present = {task.state.spec.user.uid for task in live}, self._availability.current.present
        guest_uids = {uid for uid in uids if is_on and uid not in present and not self._meter.is_sole_owner(uid)}
        earlier, self._requests = (
            self._requests,
            {uid: keeper.SetGuest(uid in guest_uids, memory.oomd_watches_swap) for uid in uids},
        )
        for task in live if self._is_short or self._requests != earlier else (t for t in live if not t.is_resting):
            request = self._requests[task.spec.user.uid]
            if self._told.get(task) != request or self._is_short or MEMORY_HOLD in task.status.holds:
                task.wake()
                if task not in self._asking:
                    self._asking.add(task)
                    spawn(self._ask_keeper(task, request))

        guests = (task for task in live if task.spec.user.uid in guest_uids)
        chosen = self._choose(list(guests), missing_bytes) if self._is_short else []
        for task in self._idle_since.keys() - chosen:
            task.memory_eviction = None
        self._idle_since = {task: self._idle_since.get(task, now) for task in chosen}
        for task in chosen:
            self._evict(task, memory, now)

    def _choose(self, guests: list[Task], missing_bytes: int) -> list[Task]:
        """Return as few guests as free enough: those that are leaving, then those without `--memory`, largest first."""
        sizes, chosen = {task: task.handle.cgroup.memory_bytes() for task in guests}, []
        for task in sorted(
            guests, key=lambda one: (not one.is_leaving, bool(one.spec.memory_limit_bytes), -sizes[one])
        ):
            if missing_bytes > 0:
                chosen.append(task)
                missing_bytes -= 0 if task in self._failed_at else sizes[task]
        return chosen

    def _evict(self, task: Task, memory: HostMemory, now: float) -> None:
        if task.memory_eviction is None:
            sizes = f"{format_size(memory.available_bytes)} of {format_size(memory.total_bytes)} was available"
            cause = f"{sizes}, and its owner's programs waited for more" if memory.owner_waits else sizes
            message = f"{self._tasks.host} is short of memory: {cause}. The task may not grow there, and is to leave."
            task.memory_eviction = Reason(ReasonCode.MEMORY_SHORT, message)
            log.warning("%s: %s", task.id, message)
            self._tasks.changed.set()
        if task.is_leaving:
            self._idle_since[task] = now
        elif task not in self._saving and task not in self._failed_at:
            is_due = self._heartbeat.balancer_silent or now - self._idle_since[task] > _BALANCER_SECONDS
            if is_due and not self._tasks.environment.config.balance.dry_run:
                self._saving.add(task)
                spawn(self._save(task))

    async def _save(self, task: Task) -> None:
        try:
            await self._checkpointer.preempt(task, f"{self._tasks.host} is short of memory.")
        except (SojournError, OSError) as error:
            if not (isinstance(error, SojournError) and error.kind is ErrorKind.ELSEWHERE):  # That one is only busy.
                log.warning("%s stays, though memory is short. %s", task.id, error)
                self._failed_at[task] = time.monotonic()
        finally:
            self._saving.discard(task)

    async def _ask_keeper(self, task: Task, request: keeper.SetGuest) -> None:
        """Tell the keeper whether its task is a guest, and learn whether it has frozen the task."""
        try:
            with suppress(SojournError):  # The keeper has ended, or is busy and is asked again.
                status = await features.query(task.handle.call(request), task.status)
                self._told[task] = request
                if (MEMORY_HOLD in status.holds) != (MEMORY_HOLD in task.status.holds):
                    await self._tasks.refresh(task)
        finally:
            self._asking.discard(task)
