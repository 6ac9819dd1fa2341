"""One task on this host: the state of its life cycle, and the move or checkpoint that is under way."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from sojourn.model.homes import HomeTraffic
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import MEMORY_HOLD
from sojourn.model.tasks import TaskSpec, TaskState
from sojourn.text import format_duration
from sojourn_migrator.lifecycle.task import Phase, State
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage.journal import JournalEntry
from sojourn_migrator.tasks.handle import TaskHandle
from sojourn_migrator.tasks.operation import Operation
from sojourn_migrator.tasks.record import TaskRecord

T = TypeVar("T")
DOUBT_SECONDS = 3.0  # A task whose handover is unanswered for longer than this is shown as unknown.
REST_SECONDS = 30.0  # The figures of a task that rests are fetched this often.
_ATTACHED_SECONDS = 60.0  # A command counts as attached for this long after it was last heard from.
_CHECKPOINT_GRACE_SECONDS = 10.0
_NO_MEMORY = Reason(ReasonCode.MEMORY_WAITING, "It is suspended until its host has memory to spare, or it has left.")


class Task:
    """A task as the migrator has it in memory. Only `TaskManager.apply` changes its `state`."""

    def __init__(self, entry: JournalEntry[TaskRecord], state: State, handle: TaskHandle) -> None:
        self.entry, self.state, self.journalled, self.handle = entry, state, state, handle
        self.id = state.spec.task
        self._status = keeper.KeeperStatus(False, (), 0.0)
        # A task rests while it uses no CPU and nothing happens to it. Periodic work then passes it over.
        self.is_resting, self.woken_at, self.woken = False, time.monotonic(), asyncio.Event()
        self.uncounted_since: float | None = None  # A resting task has run on since its figures of this time.
        self._measured: dict[str, tuple[float, Any]] = {}
        # When the `run` or `attach` that waits for this task was last heard from.
        self.client_seen_at = time.monotonic() if state.command_pending else -math.inf
        # When a command last asked for the output as it comes. Only at the task's first start is that taken on trust.
        is_starting = state.phase is Phase.RESERVED and not (state.moves or state.rewind.count)
        self.attached_at = time.monotonic() if is_starting else -math.inf
        self.output_limit_bytes: int | None = None  # This is the limit that the keeper has been given.
        self.has_fixed_limit = False  # The keeper is too old to take another.
        self.running_since = time.time()  # The task has not been queued or suspended on this host since then.
        self.results_tried = asyncio.Event()  # This is set once a second host has been offered the task's results.
        self.timed_checkpoint_at = self.lease_until = 0.0
        self.home_traffic: HomeTraffic | None = None  # This is what the pod's client of home files last reported.
        self.waits_for_shares = False  # This host's server of the task's shares has not answered for a while.
        self.home_problem = ""  # Why the last attempt to connect that client to the home has failed.
        self.memory_eviction: Reason | None = None  # This is set while the task must leave to free memory.
        self.over = asyncio.Event()  # This is set once the task has ended or left.
        if state.copy_host:
            self.results_tried.set()
        if state.ended_at is not None:
            self.over.set()
        # The rest describes the move or checkpoint under way. `operation` is cleared when only clean-up is left.
        self.operation: Operation | None = None
        self.idle = asyncio.Event()
        self.idle.set()
        self.destination: str | None = None
        self.step: str | None = None
        self.handed_over_at: float | None = None
        self.frozen = self.killed_in_operation = False

    @property
    def spec(self) -> TaskSpec:
        return self.state.spec

    @property
    def status(self) -> keeper.KeeperStatus:
        """What the keeper last reported."""
        return self._status

    @status.setter
    def status(self, status: keeper.KeeperStatus) -> None:
        self._status = status
        self.wake()

    def rest(self) -> None:
        self.is_resting = True
        self.woken.clear()

    def wake(self) -> None:
        """Note that the task has run, or that something about it has changed."""
        self.is_resting, self.woken_at = False, time.monotonic()
        self.woken.set()
        self._measured.clear()

    def measure(self, what: str, measure: Callable[[], T]) -> T:
        """Take a measurement, unless the task rests and there is a recent one."""
        if not self.is_resting:
            return measure()
        now, last = time.monotonic(), self._measured.get(what)
        if last is None or now - last[0] > REST_SECONDS:
            last = self._measured[what] = now, measure()
        return cast(T, last[1])

    @property
    def is_leaving(self) -> bool:
        return not self.idle.is_set() or self.state.cancellation is not None

    @property
    def is_attached(self) -> bool:
        """Whether a command relays the task's output as it comes, as the `run` that started it did."""
        return self.spec.attached and time.monotonic() - self.attached_at < _ATTACHED_SECONDS

    @property
    def unsaved_since(self) -> float | None:
        """When the task's work was last safe, if its checkpoints are overdue or get no second copy."""
        if self.state.is_inactive or not self.state.lacks_second_copy:
            return self._overdue_since
        return max([self.spec.started_at, *(one.taken_at for one in self.state.checkpoints if len(one.hosts) > 1)])

    @property
    def _overdue_since(self) -> float | None:
        """When the task's work was last saved, if its checkpoints are failing or falling behind their schedule."""
        if not (seconds := self.spec.checkpoint_seconds) or self.state.is_inactive:
            return None
        last = max([self.spec.started_at, *(checkpoint.taken_at for checkpoint in self.state.checkpoints)])
        is_late = time.time() - max(last, self.running_since) > 2 * seconds + _CHECKPOINT_GRACE_SECONDS
        has_failed = any(reason.code == ReasonCode.CHECKPOINT_FAILED for reason in self.state.reasons)
        return last if is_late or has_failed else None

    @property
    def warnings(self) -> tuple[Reason, ...]:
        """The reason that says that the schedule of checkpoints is not being kept, if it is not."""
        if self._overdue_since is None:
            return ()
        every = format_duration(self.spec.checkpoint_seconds or 0)
        problem = f"Its --checkpoint-every {every} is not being kept, so a crash would cost more of its work."
        return (Reason(ReasonCode.CHECKPOINT_OVERDUE, problem),)

    @property
    def shown_as(self) -> TaskState:
        in_doubt = self.handed_over_at is not None and time.monotonic() - self.handed_over_at > DOUBT_SECONDS
        return self.state.shown_as(in_doubt=in_doubt, moving=bool(self.destination), held=bool(self.status.holds))

    @property
    def hindrance(self) -> str | None:
        """What rules out a move or a checkpoint before any check, as the predicate of a sentence about the task."""
        hindrances = {
            f"is already moving to {self.destination}": self.destination is not None,
            "is being checkpointed": not self.idle.is_set(),
            "is held for a lock or a file that it may have lost": keeper.LOCK_HOLD in self.status.holds,
        }
        return self.state.hindrance or next((words for words, applies in hindrances.items() if applies), None)

    @property
    def home_wait(self) -> tuple[Reason, ...]:
        """The reason that says that the task waits for a silent server of its files, if it does."""
        is_silent = bool(self.home_traffic and self.home_traffic.silent_seconds)
        if self.waits_for_shares or (is_silent and self.handle.view and not self.handle.view.is_away):
            wait = "It waits for a slow disk or share, or for the balancer to store the place of its undo log."
            return (Reason(ReasonCode.UNDO_WAITING, f"{wait} {self.home_problem}".strip()),)
        if not (self.spec.home and is_silent):
            return ()
        wait = f"It waits for files of its home {self.spec.home.host}, and goes on when that host answers."
        return (Reason(ReasonCode.HOME_SILENT, f"{wait} {self.home_problem}".strip()),)

    @property
    def memory_wait(self) -> tuple[Reason, ...]:
        """The reasons that say what the host's shortage of memory does to the task."""
        if self.state.is_inactive:
            return ()
        return tuple(filter(None, (self.memory_eviction, _NO_MEMORY if MEMORY_HOLD in self.status.holds else None)))

    @property
    def cpu_seconds(self) -> float:
        reported = self.state.figures.cpu_seconds if self.state.figures else 0.0  # This outlasts the task's cgroup.
        return round(max(reported, self.status.cpu_offset_seconds + self.handle.cgroup.cpu_seconds()), 3)

    def begin_operation(self) -> Operation:
        self.wake()
        self.idle.clear()
        self.operation = Operation()
        return self.operation

    def end_operation(self) -> None:
        if self.operation:
            self.operation.ended.set()
        self.operation, self.frozen = None, False
        self.wake()

    async def journal(self, state: State) -> None:
        await self.entry.write(TaskRecord.of(state))
        self.journalled = state
