"""Signals, suspensions and cancellations on their way to tasks: kept until each task has had its own.

They are kept in the store. While that cannot be written they are kept in memory, and delivered all the same.
"""

import asyncio
import logging
import secrets
import signal
import time
from contextlib import suppress

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store, Unwritable
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.rpc.zmq_transport import Transport

log = logging.getLogger(__name__)
MAX_DUE = 256  # for one task; a keeper remembers more tokens than this
DELIVERY_SECONDS = 4.0
_OF_USERS = (SignalAction.SIGNAL, SignalAction.SUSPEND, SignalAction.RESUME)
_FATAL = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGPIPE, signal.SIGTERM)


def _is_between_copies(task: TaskInfo) -> bool:
    return task.restarting and task.is_inactive and not task.ended


class SignalOutbox:
    def __init__(self, registry: Registry, store: Store, wire: Transport, term: int) -> None:
        self._registry, self._store, self._wire, self._term = registry, store, wire, term
        self._due = store.notices()
        self._standing: dict[str, SignalRequest] = {}  # by job: what a task that joins it must be told too
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._unanswered: set[str] = set()
        self._unsaved: set[str] = set()  # tasks whose due notices differ from those in the store

    async def notify(self, tasks: list[TaskInfo], notice: SignalRequest, *, whole_job: bool) -> commands.Delivery:
        ids = [task.task for task in tasks if not task.ended]
        dormant = all(task.is_inactive for task in tasks)
        is_fatal = notice.action is SignalAction.SIGNAL and notice.signal in _FATAL
        if queued := [task.task for task in tasks if task.in_queue and is_fatal]:
            self.cancel(queued, notice.signal)  # as the command would have died of it
            ids, dormant = [task for task in ids if task not in queued], False
        self._queue(ids, notice)
        if whole_job and notice.action is not SignalAction.SIGNAL:
            job = tasks[0].job
            if job not in self._standing or self._standing[job].action is not SignalAction.CANCEL:
                self._standing[job] = notice
        deliveries, unended = [], None
        for task_id in (*ids, *queued):
            try:
                deliveries += [delivery] if (delivery := self._deliver(task_id)) else []
            except Unwritable as error:  # only the store can record the end of a task that no host has
                unended = f"{task_id} is queued, and ends only once the balancer can record that. {error}"
        if deliveries:
            await asyncio.wait(deliveries, timeout=DELIVERY_SECONDS)
        if unended:
            raise SojournError(unended, ErrorKind.UNKNOWN)
        now, silent, waiting = time.monotonic(), set(), 0
        registry, known = self._registry, self._registry.tasks  # a start may have been withdrawn meanwhile
        for task in (known[task] for task in ids if task in known and self._is_due(task, notice)):
            if task.state is TaskState.UNKNOWN:
                silent.add(task.destination or task.host)
            elif _is_between_copies(task) and notice.action in _OF_USERS:
                continue
            elif task.task in self._unanswered or not (registry.answers(task.host, now) or registry.is_new(now)):
                silent.add(task.host)
            else:
                waiting += 1
        unstored = any(task in self._unsaved and self._is_due(task, notice) for task in ids)
        return commands.Delivery(waiting, tuple(sorted(silent)), dormant=dormant, unstored=unstored)

    def welcome(self, job: str, tasks: list[str]) -> None:
        if (notice := self._standing.get(job)) and notice.action is not SignalAction.RESUME:
            self._queue(tasks, notice)

    def cancel(self, tasks: list[str], number: int) -> None:
        self.send(tasks, SignalRequest(secrets.randbits(63), SignalAction.CANCEL, number, first_only=False))

    def send(self, tasks: list[str], notice: SignalRequest) -> None:
        self._queue(tasks, notice)
        for task in tasks:
            with suppress(Unwritable):  # it stays due
                self._deliver(task)

    def awaiting(self, verb: SignalAction) -> set[str]:
        """The tasks that such a notice is on its way to."""
        return {task for task, notices in self._due.items() if any(notice.action is verb for notice in notices)}

    def end_unstarted(self, task: TaskInfo, exit_code: int, reason: Reason) -> None:
        """Of a task that no host has, and of those that were to start only with it."""
        fellows = [one for one in self._registry.job(task.job) if one.batch_of == task.batch_of and one.in_queue]
        fellows = [one for one in fellows if not (one.restores or one.restarting or task.restarting)]
        ended = [
            replace(
                one,
                state=TaskState.EXITED,
                in_queue=False,
                displaced=False,
                exit_code=exit_code,
                ended_at=time.time(),
                reasons=(reason,),
            )
            for one in {task, *fellows}
            if not (one.ended or one.host)
        ]
        self._store.save(ended)
        for one in ended:
            self._registry.put(one)

    def forget(self, job: str) -> None:
        self._standing.pop(job, None)

    def round(self) -> None:
        for task in list(self._due):
            with suppress(SojournError):  # a full disk; it stays due
                self._deliver(task)
        self._save()

    def _save(self) -> None:
        with suppress(Unwritable):  # the next round tries again
            self._store.save_notices({task: self._due.get(task, []) for task in self._unsaved})
            self._unsaved.clear()

    def _is_due(self, task: str, notice: SignalRequest) -> bool:
        return any(due.token == notice.token for due in self._due.get(task, ()))

    def _queue(self, tasks: list[str], notice: SignalRequest) -> None:
        notice = replace(notice, stored_at=time.time())
        due = {task: [*self._due.get(task, ()), notice] for task in tasks if not self._is_due(task, notice)}
        for task, notices in due.items():
            if len(notices) > MAX_DUE + (notice.action is SignalAction.CANCEL):
                problem = f"{MAX_DUE} signals are waiting for {task} already, so none was sent."
                raise SojournError(f"{problem} `sojourn why {task}` says what holds it up.", ErrorKind.REFUSED)
        self._due |= due
        self._unsaved |= due.keys()
        self._save()

    def _deliver(self, task_id: str) -> asyncio.Task[None] | None:
        task = self._registry.tasks.get(task_id)
        if task_id in self._registry.claims:  # it is for the copy that may come of that
            return None
        if task is None or task.ended:
            self._settle(task_id, self._due.get(task_id, []))
        elif not task.host:
            due = self._ripe(task)
            for notice in [one for one in due if one.action is SignalAction.CANCEL and not one.preemption_reason][:1]:
                where = "before it could go on elsewhere" if task.restarting else "in the queue"
                reason = Reason(ReasonCode.CANCELLED, f"It was cancelled {where}.")
                self.end_unstarted(task, 128 + (notice.signal or signal.SIGTERM), reason)
            if due:
                self._settle(task_id, due)
        elif task_id not in self._deliveries and self._registry.answers(task.host, time.monotonic()):
            self._deliveries[task_id] = spawn(self._send(task))
        return self._deliveries.get(task_id)

    def _ripe(self, task: TaskInfo) -> list[SignalRequest]:
        """What its user has sent to a copy that is gone is kept for the next."""
        due = self._due.get(task.task, [])
        return [notice for notice in due if notice.action not in _OF_USERS] if _is_between_copies(task) else due

    async def _send(self, task: TaskInfo) -> None:
        try:
            while notices := list(self._ripe(task)):
                ask = task_requests.DeliverSignals(task.task, tuple(notices), time.time(), self._term)
                taken = await self._wire.ask_migrator(task.host, ask, DELIVERY_SECONDS - 1)
                self._unanswered.discard(task.task)
                if not self._registry.speaks_for(task):
                    break
                if taken:
                    self._settle(task.task, notices)
                elif self._ripe(task) == notices:  # a newer one may end the move that keeps these waiting
                    break
        except SojournError as error:
            if error.is_unanswered and task.task not in self._unanswered:
                log.warning("A signal waits for %s. %s", task.task, error)
                self._unanswered.add(task.task)
        finally:
            del self._deliveries[task.task]

    def _settle(self, task: str, notices: list[SignalRequest]) -> None:
        self._unsaved.add(task)
        if rest := [notice for notice in self._due.pop(task, ()) if notice not in notices]:
            self._due[task] = rest
        else:
            self._unanswered.discard(task)
