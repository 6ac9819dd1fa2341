"""Builds the pods of tasks on the hosts that were chosen for them, and lets their commands begin: all or none."""

import asyncio
import logging
import signal
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from sojourn.balancer.hosts.segments import Segments
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.submission import Submission
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import orders
from sojourn.model import limits
from sojourn.model.tasks import Launch, StreamPosition, TaskInfo, TaskSpec, TaskState
from sojourn.rpc.zmq_transport import Transport

log = logging.getLogger(__name__)
_AT_ONCE_PER_HOST = 4


class GangStart:
    def __init__(
        self, registry: Registry, store: Store, wire: Transport, post: SignalOutbox, segments: Segments, term: int
    ) -> None:
        self._registry, self._store, self._wire, self._post = registry, store, wire, post
        self._segments, self.term = segments, term
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE_PER_HOST))

    def claim(self, submission: Submission, hosts: dict[str, str]) -> list[TaskInfo]:
        """At once, so that the next plan counts them, and each under its next epoch."""
        known = self._registry.tasks
        claims = [
            replace(
                TaskInfo.of(spec, hosts[spec.task], TaskState.QUEUED, known[spec.task].epoch + 1),
                restores=known[spec.task].restores + submission.begun,
            )
            for spec in submission.specs
            if spec.task in hosts
        ]
        self._store.save(claims)
        for claim in claims:
            self._registry.put(claim)
        self._registry.starting.update(hosts)
        return claims

    async def build(
        self, submission: Submission, launch: Launch, claims: Sequence[TaskInfo], *, staged: bool
    ) -> list[TaskInfo | SojournError]:
        specs = {spec.task: (rank, spec) for rank, spec in enumerate(submission.specs)}

        async def one(claim: TaskInfo) -> TaskInfo | SojournError:
            rank, spec = specs[claim.task]
            order = orders.StartTask(
                self.term,
                claim.epoch,
                spec,
                _launch_of(submission, launch, spec, rank),
                submission.ask.probe,
                claim.host == submission.home,
                staged,
                self._segments.names(spec.segment),
                StreamPosition(claim.restores),
            )
            try:
                async with self._slots[claim.host]:
                    return await self._wire.ask_migrator(claim.host, order, limits.START_SECONDS)
            except SojournError as error:
                outcome = "may or may not have started" if error.kind is ErrorKind.UNANSWERED else "did not start"
                log.info("%s %s on %s. %s", claim.task, outcome, claim.host, error)
                return error

        try:
            await self._segments.publish(claims[0].segment)
            return await asyncio.gather(*map(one, claims))
        finally:
            self._registry.starting.difference_update(claim.task for claim in claims)

    async def begin(self, ids: Sequence[str], tasks: Sequence[TaskInfo]) -> None:
        """`tasks` is what is known of `ids`. It can be repeated. If it fails, the caller withdraws them."""
        if len(tasks) < len(ids) or any(task.state is TaskState.LOST or task.in_queue for task in tasks):
            raise SojournError("One of the job's tasks was lost before it could begin.")
        staged = [task for task in tasks if task.state is TaskState.QUEUED and not task.is_rsh_slot]
        for failure in filter(None, await self._release(staged, withdraw=False)):
            raise failure

    async def withdraw(self, tasks: Sequence[TaskInfo]) -> list[str]:
        """Returns those whose hosts did not say that they have gone."""
        held = [task for task in tasks if task.host]
        return [task.task for task, error in zip(held, await self._release(held, withdraw=True), strict=True) if error]

    async def abandon(self, tasks: Sequence[TaskInfo]) -> None:
        silent = await self.withdraw(tasks)
        self.forget([task.task for task in tasks if task.task not in silent])
        self._post.cancel(silent, signal.SIGKILL)  # its command may have begun

    def forget(self, tasks: Sequence[str]) -> None:
        for task in tasks:
            self._registry.drop(task)
        self._store.forget(tasks)

    def put_back(self, submission: Submission, ids: Sequence[str]) -> None:
        """Of tasks whose commands have not begun. The epoch rises again, so that a pod left over is void."""
        known = self._registry.tasks
        tasks = [
            replace(
                TaskInfo.of(spec, "", TaskState.QUEUED, known[spec.task].epoch + 1),
                in_queue=True,
                restores=known[spec.task].restores,
                restarting=known[spec.task].restarting,
            )
            for spec in submission.specs
            if spec.task in ids and spec.task in known
        ]
        for task in tasks:
            self._registry.put(task)
        self._store.save(tasks)

    async def _release(self, tasks: Sequence[TaskInfo], *, withdraw: bool) -> list[SojournError | None]:
        async def one(task: TaskInfo) -> SojournError | None:
            try:
                order = orders.ReleaseStaged(self.term, task.task, withdraw)
                await self._wire.ask_migrator(task.host, order, limits.START_SECONDS)
            except SojournError as error:
                return error
            return None

        return await asyncio.gather(*map(one, tasks))


def _launch_of(submission: Submission, launch: Launch, spec: TaskSpec, rank: int) -> Launch:
    names = {"JOB": spec.job, "TASK": spec.task, "RANK": 0 if spec.is_rsh_slot else rank, "SIZE": submission.ask.count}
    if berths := ",".join(one.hostname for one in submission.specs if one.is_rsh_slot):
        names["BERTHS"] = berths
    environment = (*launch.environment, *(f"SOJOURN_{name}={value}".encode() for name, value in names.items()))
    launch = replace(launch, environment=environment, has_input=launch.has_input and rank == 0)
    return replace(launch, window=None, one_stream=False) if spec.is_rsh_slot else launch
