"""Sees a `run` through to its start: at once if there is room, and otherwise from the queue."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sojourn import policy
from sojourn.background import quietly, spawn
from sojourn.balancer.hosts.user_access import UserAccessCache
from sojourn.balancer.jobs.gang_start import GangStart
from sojourn.balancer.jobs.plan_executor import PlanExecutor
from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.jobs.task_specs import SpecBuilder
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.submission import Submission
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.errors import ACCESS_DENIED, ErrorKind, SojournError
from sojourn.messages import commands, orders
from sojourn.model import limits
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.selectors import matches
from sojourn.model.tasks import Launch, TaskInfo, TaskState
from sojourn.rpc.zmq_transport import Origin, Transport

log = logging.getLogger(__name__)
_TRIES_AT_ONCE = 3  # after which a `run` that hosts keep turning down goes on trying from the queue
_SWEEP_SECONDS = 3.0
Results = list[TaskInfo | SojournError]


class JobStarter:
    def __init__(
        self,
        registry: Registry,
        store: Store,
        wire: Transport,
        post: SignalOutbox,
        parts: tuple[SpecBuilder, Queue, GangStart, UserAccessCache],
        deeds: PlanExecutor,
    ) -> None:
        self._registry, self._store, self._wire, self._post, self._deeds = registry, store, wire, post, deeds
        self._naming, self._queue, self._staging, self._vetting = parts

    async def submit(self, origin: Origin, ask: commands.Submit) -> tuple[TaskInfo, ...]:
        ask, home = self._naming.inherited(ask), origin.member.host
        self._naming.check(ask, home, self._wire.members.hosts())
        submission = Submission(ask, tuple(self._naming.specs_for(ask, origin.caller)), home)
        self._vetting.give_a_chance(origin.caller.uid, self._eligible(submission))
        ids = [spec.task for spec in submission.specs]
        for spec in submission.specs:
            self._registry.put(replace(TaskInfo.of(spec, "", TaskState.QUEUED, 0), in_queue=True))
        self._queue.busy.update(ids)
        try:
            if not (tasks := await self._start_now(submission)):
                self._queue.keep(submission, ask.launch)
                tasks = [self._registry.tasks[task] for task in ids]
                log.info("%s is queued.", submission.id)
            elif ask.restart:
                self._queue.keep(replace(submission, begun=True), ask.launch)
        except SojournError as error:
            if error.kind is not ErrorKind.UNKNOWN:
                await self._staging.abandon([task for one in ids if (task := self._registry.tasks.get(one))])
            raise
        finally:
            self._queue.busy.difference_update(ids)
        return tuple(tasks)

    async def begin(self, origin: Origin, ask: commands.BeginStaged) -> None:
        """Can be repeated."""
        known = (self._registry.tasks.get(task) for task in ask.tasks)
        tasks = [task for task in known if task and origin.caller.may_control(task.uid)]
        if ask.withdraw:
            await self._staging.abandon([task for task in tasks if task.state is TaskState.QUEUED or task.ended])
            return
        try:
            await self._staging.begin(ask.tasks, tasks)
        except SojournError as error:
            await self._staging.abandon(tasks)
            raise SojournError(str(error)) if error.is_unanswered else error from None

    async def await_turn(self, _: Origin, ask: commands.AwaitStart) -> bool:
        return ask.task not in self._registry.waiting and ask.task not in self._queue.busy

    def start_queued(self, decisions: Sequence[policy.Decision]) -> None:
        """As a plan has just decided."""
        hosts, first = {one.task: one.host for one in decisions}, self._registry.tasks[decisions[0].task]
        submission = self._queue.submissions[first.batch_of or ""]
        if submission.staging:  # another of its tasks is starting again; the record has room for one at a time
            return
        for decision in decisions:
            self._deeds.announce("start", decision)
        if submission.begun:  # what had joined a job that begins again will join it again
            self._staging.forget([task.task for task in self._registry.unit(first) if task.task not in hosts])
        self._queue.amend(submission.id, staging=tuple(hosts))
        claims = self._staging.claim(submission, hosts)
        self._queue.busy.update(hosts)
        spawn(self._see_through(submission, claims))

    def round(self) -> None:
        """Also takes up what the last balancer, or a full disk, left half done."""
        for submission in list(self._queue.submissions.values()):
            if submission.staging and submission.staging[0] not in self._queue.busy:
                self._queue.busy.update(submission.staging)
                spawn(self._see_through(submission, None))
        for submission in self._queue.spent():
            self._queue.drop(submission)
            spawn(self._sweep(submission))
        self._queue.tidy()

    async def _start_now(self, submission: Submission) -> list[TaskInfo]:
        ask, ids, proven = submission.ask, [spec.task for spec in submission.specs], frozenset[str]()
        for _ in range(_TRIES_AT_ONCE):
            if not (hosts := (proven and self._place(submission, proven)) or self._place(submission, None)):
                break
            claims = self._staging.claim(submission, hosts)
            results = await self._staging.build(submission, ask.launch, claims, staged=ask.staged)
            started = [result for result in results if isinstance(result, TaskInfo)]
            if len(started) == len(claims):
                self._post.welcome(claims[0].job, ids)
                return started
            failures = {
                c.task: result for c, result in zip(claims, results, strict=True) if isinstance(result, SojournError)
            }
            if silent := [task for task, error in failures.items() if error.kind is ErrorKind.UNANSWERED]:
                await self._staging.abandon(started)
                self._staging.forget([task for task in failures if task not in silent])
                outlook = "Nothing has begun." if ask.staged else "`sojourn ps` will show if it runs."
                problem = f"{hosts[silent[0]]} fell silent while it was starting {claims[0].job}."
                raise SojournError(f"{problem} {outlook}", ErrorKind.UNKNOWN)
            await self._staging.withdraw(started)
            self._staging.put_back(submission, ids)
            if fatal := await self._judge(submission, claims, results, patient=False):
                raise fatal
            if all(error.kind in ACCESS_DENIED for error in failures.values()):
                continue
            # Hosts differ: the folder or the command may exist only where the user typed it.
            proven = frozenset({submission.home, *(task.host for task in started)})
        return []

    def _place(self, submission: Submission, only: frozenset[str] | None) -> dict[str, str]:
        """Behind whatever is in the queue already."""
        tasks = [self._registry.tasks[spec.task] for spec in submission.specs]
        request, snapshot, ask = self._queue.request(tasks, submission), self._deeds.snapshot(), submission.ask
        if only:
            newcomers = (
                replace(one, hosts=only if one.hosts is None else one.hosts & only) for one in request.newcomers
            )
            request = replace(request, newcomers=tuple(newcomers))
        plan = policy.plan(replace(snapshot, requests=(*snapshot.requests, request), automatic=False))
        for decision in plan.starts.get(request.id, ()):
            self._deeds.announce("start", decision)
        if request.id in plan.starts:
            return {decision.task: decision.host for decision in plan.starts[request.id]}
        # Of a host that has not been heard from nothing is known, so it is asked itself.
        host = ask.on or submission.home
        unheard = not self._registry.answers(host, time.monotonic()) and host not in request.barred
        if unheard and not (ask.gpus or ask.memory_limit_bytes) and matches(host, ask.hosts):
            log.info("Starting %s on %s, which has not been heard from.", request.id, host)
            return {task.task: host for task in tasks}
        return {}

    async def _judge(
        self, submission: Submission, claims: Sequence[TaskInfo], results: Results, *, patient: bool
    ) -> SojournError | None:
        """Bars the hosts that failed. Returns the error if no other host can be expected to do better."""
        bars, ask, now = self._queue.bars[claims[0].task], submission.ask, time.monotonic()
        for claim, error in zip(claims, results, strict=True):
            if not isinstance(error, SojournError):
                continue
            if error.kind in ACCESS_DENIED:
                user = submission.specs[0].user
                await self._vetting.learn(user, claim.host, Reason(ReasonCode(error.kind), str(error)))
                if hopeless := self._vetting.verdict(user, self._eligible(submission), patient=patient):
                    return hopeless
                continue
            if error.kind is ErrorKind.ELSEWHERE or (error.is_unanswered and (patient or not ask.on)):
                bars.until[claim.host] = now + limits.POLL_SECONDS  # its next report will say why
                continue
            bars.until[claim.host] = math.inf
            off = self._registry.turned_away.get(claim.uid, ())
            if claim.host == submission.home or ask.on or all(host in off for host in self._eligible(submission)):
                return error
        return None

    def _eligible(self, submission: Submission) -> Iterator[str]:
        """The hosts that it could ever start on, for all that is known but whom they admit."""
        ask, bars = submission.ask, self._queue.bars.get(submission.id)
        only = submission.home if submission.specs[0].bound_folder else ask.on
        for host in [only] if only else self._wire.members.hosts():
            if not (bars and bars.until.get(host) == math.inf) and self._might_take(ask, host):
                yield host

    def _might_take(self, ask: commands.Submit, host: str) -> bool:
        info = self._registry.host_info(host, time.monotonic())
        most_bytes = (info.memory_bytes or math.inf) - self._registry.reserves.memory_reserve_bytes(host)
        fits = most_bytes >= (ask.memory_limit_bytes or 0) and (info.gpus is None or info.gpus >= ask.gpus)
        return fits and matches(host, ask.hosts)

    async def _see_through(self, submission: Submission, claims: list[TaskInfo] | None) -> None:
        """With no claims, of a start that was interrupted."""
        ids = [claim.task for claim in claims] if claims else list(submission.staging)
        try:
            if claims:
                launch = self._store.launch(submission.id)
                built = await self._build(submission, launch, claims)
            elif not (built := submission.releasing):
                await self._staging.withdraw([task for one in ids if (task := self._registry.tasks.get(one))])
                self._staging.put_back(submission, ids)
            if built:
                await self._release(submission, ids)
            self._queue.amend(submission.id, staging=(), releasing=False, begun=submission.begun or built)
        except SojournError as error:
            log.warning("The start of %s is not finished yet. %s", ids[0], error)
        finally:
            self._queue.busy.difference_update(ids)

    async def _build(self, submission: Submission, launch: Launch, claims: list[TaskInfo]) -> bool:
        results = await self._staging.build(submission, launch, claims, staged=True)
        started = [result for result in results if isinstance(result, TaskInfo)]
        silent = any(not self._registry.answers(claim.host, time.monotonic()) for claim in claims)
        if not (built := len(started) == len(claims) and not silent):
            await self._staging.withdraw(started)
            self._staging.put_back(submission, [claim.task for claim in claims])
            if error := await self._judge(submission, claims, results, patient=True):
                self._fail([claim.task for claim in claims], error)
        return built

    async def _release(self, submission: Submission, ids: list[str]) -> None:
        if not submission.ask.restart:
            await self._sweep(submission)  # before the command can see it
        self._post.welcome(submission.specs[0].job, ids)
        if submission.ask.launch.copies_in:  # its `run` has waited, and takes it from here
            return
        self._queue.amend(submission.id, releasing=True)
        known = self._registry.tasks
        ids = [one for one in ids if not (one in known and known[one].restarting)]  # they get a turn of their own
        tasks = [known[one] for one in ids if one in known]
        if silent := [
            task.host
            for task in tasks
            if not task.is_inactive and not self._registry.answers(task.host, time.monotonic())
        ]:
            await asyncio.sleep(limits.POLL_SECONDS)
            raise SojournError(f"{silent[0]} does not answer.")
        try:
            await self._staging.begin(ids, tasks)
        except SojournError as error:
            if error.is_unanswered or error.kind is ErrorKind.UNKNOWN:  # no cause to end it: the next round asks again
                raise
            log.warning("%s could not begin. %s", ids[0], error)
            self._post.cancel([task.task for task in tasks if not task.ended], signal.SIGKILL)

    def _fail(self, ids: list[str], error: SojournError) -> None:
        for task in filter(None, map(self._registry.tasks.get, ids)):  # one may have been withdrawn meanwhile
            self._post.end_unstarted(task, error.job_exit_code, Reason(ReasonCode.NOT_STARTED, str(error)))

    async def _sweep(self, submission: Submission) -> None:
        if probe := submission.ask.probe:
            first, now = self._registry.tasks.get(submission.id), time.monotonic()
            host = first.host if first and first.host and self._registry.answers(first.host, now) else submission.home
            ask = orders.RemoveProbe(submission.specs[0].user, submission.ask.launch.folder, probe, self._staging.term)
            await quietly(self._wire.ask_migrator(host, ask, _SWEEP_SECONDS), SojournError)
