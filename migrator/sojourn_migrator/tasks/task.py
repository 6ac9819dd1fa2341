"""One task on this host: the state of its life cycle, and the move or checkpoint that is under way."""

import asyncio
import math
import time

from sojourn.model.homes import HomeTraffic
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskState
from sojourn_migrator.lifecycle.task import State
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage.journal import JournalEntry
from sojourn_migrator.tasks.handle import TaskHandle
from sojourn_migrator.tasks.operation import Operation
from sojourn_migrator.tasks.record import TaskRecord

DOUBT_SECONDS = 3.0  # A task whose handover is unanswered for longer than this is shown as unknown.


class Task:
    """A task as the migrator has it in memory. Only `TaskManager.apply` changes its `state`."""

    def __init__(self, entry: JournalEntry[TaskRecord], state: State, handle: TaskHandle) -> None:
        self.entry, self.state, self.journalled, self.handle = entry, state, state, handle
        self.id, self.spec = state.spec.task, state.spec
        self.status = keeper.KeeperStatus(False, (), 0.0)  # This is what the keeper last reported.
        # When the `run` or `attach` that waits for this task was last heard from.
        self.client_seen_at = time.monotonic() if self.spec.attached or state.command_pending else -math.inf
        self.timed_checkpoint_at = self.lease_until = 0.0
        self.home_traffic: HomeTraffic | None = None  # This is what the pod's client of home files last reported.
        self.home_problem = ""  # Why the last attempt to connect that client to the home has failed.
        self.over = asyncio.Event()  # This is set once the task has ended or left.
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
    def is_leaving(self) -> bool:
        return not self.idle.is_set() or self.state.cancellation is not None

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
        """The reason that says that the task waits for its silent home, if it does."""
        if not (self.spec.home and self.home_traffic and self.home_traffic.silent_seconds):
            return ()
        wait = f"It waits for files of its home {self.spec.home.host}, and goes on when that host answers."
        return (Reason(ReasonCode.HOME_SILENT, f"{wait} {self.home_problem}".strip()),)

    @property
    def cpu_seconds(self) -> float:
        return round(max(0.0, self.status.cpu_offset_seconds + self.handle.cgroup.cpu_seconds()), 3)

    def begin_operation(self) -> Operation:
        self.idle.clear()
        self.operation = Operation()
        return self.operation

    def end_operation(self) -> None:
        if self.operation:
            self.operation.ended.set()
        self.operation, self.frozen = None, False

    async def journal(self, state: State) -> None:
        await self.entry.write(TaskRecord.of(state))
        self.journalled = state
