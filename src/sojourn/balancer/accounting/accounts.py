"""Charges the tasks' use as it happens, records ended jobs, and answers questions about both."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from itertools import repeat
from math import inf

import msgspec
from msgspec.structs import replace

from sojourn import policy
from sojourn.background import spawn
from sojourn.balancer.accounting import meters
from sojourn.balancer.accounting.job_records import JobRecords
from sojourn.balancer.accounting.meters import Charge, Meter
from sojourn.balancer.accounting.usage_sums import Kind, UsageSums, Use, quarters_between
from sojourn.balancer.accounting.users import Users
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.balancer.storage.tables import Change, Put, Remove
from sojourn.config.reloader import Reloader
from sojourn.messages.batch import GetUsage, JobList, UsageReport
from sojourn.model.jobs import JobFilter, JobInfo, UsageRow
from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.zmq_transport import Origin

READING_SECONDS = 10.0  # How often a task that only runs is charged.
TIDY_SECONDS = 60.0
UNKNOWN_GROUP = "unknown"  # for the tasks of version 0.1.0, which do not say which of their groups is the primary one
_CLOSED_UNTIL = "closed-until"


class Accounts:
    """The balancer's accounting. Every task's use is charged once, whatever the balancer or the task goes through."""

    def __init__(self, registry: Registry, store: Store, reloader: Reloader) -> None:
        self._registry, self._store, self._reloader = registry, store, reloader
        self._records, self._sums, self._users = JobRecords(store), UsageSums(store), Users(store, reloader)
        self._meters = dict(store.read("SELECT id, record FROM meters", Meter))
        self._unsaved: set[str] = set()  # the tasks whose meters have changed or gone
        # The latest end of a task whose meter has gone. A host may report such a task again.
        stored = store.read("SELECT id, record FROM accounts WHERE id = :id", float, id=_CLOSED_UNTIL)
        self._closed_until = self._saved_closed_until = stored[0][1] if stored else 0.0
        self._unread = list(registry.tasks.values())  # records of tasks, in the order in which they held
        self._postponed: list[tuple[TaskInfo, float]] = []  # records not charged yet, each with the time it was read
        self._read_at = self._tidied_at = -inf
        self._look_up: asyncio.Task[None] | None = None
        registry.observers.append(self._on_change)

    def round(self, now: float) -> None:
        """Charge and store what is due. `now` is the monotonic time. This may raise `Unwritable`."""
        is_tidying, wall_time = now - self._tidied_at >= TIDY_SECONDS, time.time()
        if (is_tidying or self._users.needs_look_up) and (self._look_up is None or self._look_up.done()):
            self._look_up = spawn(self._users.look_up_groups(again=is_tidying))
        if self._registry.just_started(now):
            self._charge_unread()
            return
        if now - self._read_at >= READING_SECONDS:
            self._read_at = now
            self._unread += self._registry.live_tasks()
        self._charge_unread()
        kept_since = wall_time - self._reloader.config.queue.keep_records
        self._save(*self._records.expiries(kept_since))
        if is_tidying:
            self._tidied_at = now
            self._drop_meters()
            self._save(*self._sums.expiries(wall_time, kept_since))

    def learn_user(self, user: User, submitted_at: float) -> None:
        """Note the groups of a user who has submitted a batch job, so that their weight counts before a job starts."""
        self._users.learn(user.uid, user.name, user.gid, {user.gid, *user.groups}, submitted_at)

    def group_name(self, gid: int) -> str:
        return self._users.group_name(gid)

    def record_ends(self, jobs: Sequence[JobInfo]) -> None:
        """Store the records of ended jobs, and all their use. This can be repeated, and may raise `Unwritable`."""
        if jobs:
            self._charge_unread()
            named = [replace(job, group=job.group or self.group_name(job.gid)) for job in jobs]
            self._save(*self._records.additions(named, time.time() - self._reloader.config.queue.keep_records))

    def ended_jobs(self, wanted: JobFilter, limit: int, page: str | None) -> JobList:
        """Return a page of the records. It can be short or empty, and still have a `next_page`."""
        found = self._records.find(wanted, limit, page)
        # A group's very first job can end before the group's name has been looked up.
        named = (replace(job, group=self.group_name(job.gid)) if job.group.isdigit() else job for job in found.jobs)
        return replace(found, jobs=tuple(named))

    def complete_since(self) -> float:
        """Return the Unix time since which every job that has ended is still on record."""
        return max(time.time() - self._reloader.config.queue.keep_records, self._records.dropped_until())

    def users(self, uids: Iterable[int]) -> dict[int, policy.UserView]:
        return self._users.views(uids, time.time())

    async def usage(self, _: Origin, request: GetUsage) -> UsageReport:
        self._unread += self._registry.live_tasks()
        self._charge_unread()
        if request.by == "group":
            self._report(request.by, request.since)  # This notes the groups whose names are not known.
            await self._users.look_up_groups()
        return self._report(request.by, request.since)

    def usage_rows(self, by: Kind, since: float) -> Sequence[UsageRow]:
        """Return the rows of `usage`, without the use of running tasks since their last reading."""
        return self._report(by, since).rows

    def _report(self, by: Kind, since: float) -> UsageReport:
        totals, covered_since = self._sums.totals(by, since, time.time())
        rows = [
            UsageRow(
                self._shown_subject(by, subject),
                use.jobs,
                round(use.core_seconds, 3),
                round(use.cpu_seconds, 3),
                round(use.gpu_seconds, 3),
                round(use.wait_seconds / use.jobs, 3) if use.jobs else 0.0,
                round(use.longest_wait_seconds, 3),
            )
            for subject, use in totals.items()
        ]
        return UsageReport(tuple(sorted(rows, key=lambda row: (-row.core_seconds, row.subject))), covered_since)

    def _shown_subject(self, by: Kind, subject: str) -> str:
        if by == "host" or subject == UNKNOWN_GROUP:
            return subject
        return self._users.name(int(subject)) if by == "user" else self.group_name(int(subject))

    def _on_change(self, old: TaskInfo | None, new: TaskInfo) -> None:
        """Keep both records of a task that changes hands or ends. The old one has its last use on its old host."""
        if old is None:
            self._unread.append(new)
        elif _phase(old) != _phase(new):
            self._unread += old, new

    def _charge_unread(self) -> None:
        unread = [*self._postponed, *zip(self._unread, repeat(time.time()))]
        self._postponed, self._unread = [], []
        is_early = self._registry.just_started(time.monotonic())
        for task, wall_time in unread:
            stored = meter = self._meters.get(task.task)
            # A move that was made while no balancer ran is known only once its source has reported.
            if is_early and task.moves and (meter is None or meter.epoch != task.epoch):
                self._postponed.append((task, wall_time))
                continue
            if meter is None or meter.started_at < task.started_at:
                self._closed_until = max(self._closed_until, (meter and meter.ended_at) or 0.0)
                if task.ended and (task.ended_at or 0.0) <= self._closed_until:
                    continue
                meter = meters.first_meter(task, meter)
                self._users.learn(task.uid, task.user, task.gid, task.groups, meter.submitted_at)
            elif meter.started_at > task.started_at:
                continue
            read, charges = meters.read(meter, task, wall_time, self._store.moves)
            if read.has_begun and not meter.has_begun and task.index == 0:
                began_at = min(task.began_at or wall_time, wall_time)
                wait = max(0.0, began_at - read.submitted_at)
                host = charges[-1].host if charges else read.host
                self._sums.add(began_at, self._subjects(task, host), Use(1, 0.0, 0.0, 0.0, wait, wait))
            for charge in charges:
                self._charge(task, charge)
            if read != stored:
                self._meters[task.task] = read
                self._unsaved.add(task.task)

    def _charge(self, task: TaskInfo, charge: Charge) -> None:
        core_seconds, subjects = self._cores(task, charge.host) * charge.run_seconds, self._subjects(task, charge.host)
        for moment, share in quarters_between(charge.began_at, charge.ended_at):
            use = Use(0, share * core_seconds, share * charge.cpu_seconds, share * task.gpus * charge.run_seconds)
            self._sums.add(moment, subjects, use)
            # A task may use more cores than it has asked for, and asking for too few must not pay.
            self._users.charge(task.uid, max(use.core_seconds, use.cpu_seconds), moment)

    def _cores(self, task: TaskInfo, host: str) -> float:
        """Return the cores that the task has asked for. A launcher that is no rank has asked for none."""
        if identity := task.batch_identity:
            has_host = identity.is_exclusive and identity.cores
            return (has_host and self._registry.host_info(host, time.monotonic()).cpus) or identity.cores
        following = self._registry.tasks.get(f"{task.job}.{task.index + 1}")
        is_launcher = task.leader is None and following and following.is_rsh_slot and following.leader == task.task
        return 0.0 if is_launcher else task.cpus

    def _subjects(self, task: TaskInfo, host: str) -> dict[Kind, str]:
        gid = self._users.gid(task.uid) if task.gid is None else task.gid
        return {"user": str(task.uid), "group": UNKNOWN_GROUP if gid is None else str(gid), "host": host}

    def _drop_meters(self) -> None:
        for task in self._meters.keys() - self._registry.tasks.keys():
            self._closed_until = max(self._closed_until, self._meters.pop(task).ended_at or 0.0)
            self._unsaved.add(task)

    def _save(self, *changes: Change) -> None:
        """Write the meters and the sums in one transaction, together with the given changes."""
        kept = [(task, msgspec.json.encode(self._meters[task])) for task in self._unsaved if task in self._meters]
        closed = [(_CLOSED_UNTIL, msgspec.json.encode(self._closed_until))]
        self._store.write(
            Put("meters", kept),
            Remove("meters", [task for task in self._unsaved if task not in self._meters]),
            Put("accounts", closed if self._closed_until != self._saved_closed_until else []),
            self._users.changes(),
            *self._sums.changes(),
            *changes,
        )
        self._saved_closed_until = self._closed_until
        self._unsaved.clear()
        self._sums.saved()
        self._users.saved()


def _phase(task: TaskInfo) -> object:
    return task.started_at, task.host, task.epoch, task.state, task.restores, task.began_at, task.ended_at
