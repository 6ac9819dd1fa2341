"""Builds the records of the topics `queue` and `users`, and the queue's totals for the metrics."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from sojourn.feeds.records import FeedJob, FeedUser
from sojourn.model.array_specs import count_indices
from sojourn.model.batch import split_element_id
from sojourn.model.jobs import JobInfo, JobState, UsageRow, WaitCause
from sojourn.model.record import Record
from sojourn.model.signals import SHARE_HOLD
from sojourn.model.tasks import TaskInfo, TaskState

MAX_QUEUE_ROWS = 1000
_RUNS = (TaskState.RUNNING, TaskState.MOVING)


class QueueTotals(Record, frozen=True):
    """Sums over the whole queue, however many of its jobs are listed."""

    jobs: dict[WaitCause, int]
    cores: float
    first_submitted_at: float | None  # This leaves out the jobs that wait by their users' own choice.


def queue_rows(waiting: Iterable[JobInfo], tasks: Iterable[TaskInfo]) -> dict[str, FeedJob]:
    """Return one record for each job or array. If there are too many, each user gets an equal part of the limit."""
    parts = defaultdict[str, list[JobInfo]](list)
    for part in waiting:
        parts[part.array or part.job].append(part)
    started = Counter(split_element_id(job)[0] for job in {task.job for task in tasks if parts and not task.ended})
    ranks, ranked = Counter[str](), []
    for job in sorted(parts, key=lambda job: parts[job][0].submitted_at):
        ranks[user := parts[job][0].user] += 1
        ranked.append((ranks[user], job))
    ranked.sort(key=lambda entry: entry[0])
    return {job: _queue_row(job, parts[job], started[job]) for _, job in ranked[:MAX_QUEUE_ROWS]}


def queue_totals(waiting: Collection[JobInfo]) -> QueueTotals:
    jobs = dict.fromkeys(WaitCause, 0)
    for job in waiting:
        jobs[_cause(job)] += _count(job)
    ready = (job.submitted_at for job in waiting if _cause(job) in (WaitCause.RESOURCES, WaitCause.SHARE))
    return QueueTotals(jobs, sum(map(_cores, waiting)), min(ready, default=None))


def user_rows(waiting: Iterable[JobInfo], tasks: Iterable[TaskInfo], usage: Iterable[UsageRow]) -> dict[str, FeedUser]:
    live, queued = defaultdict[str, list[TaskInfo]](list), defaultdict[str, list[JobInfo]](list)
    for task in tasks:
        if not task.ended:
            live[task.user].append(task)
    for job in waiting:
        queued[job.user].append(job)
    used = {row.subject: row for row in usage}
    return {user: _user_row(user, live[user], queued[user], used.get(user)) for user in sorted({*live, *queued, *used})}


def _count(job: JobInfo) -> int:
    return count_indices(job.indices) or 1


def _cores(job: JobInfo) -> float:
    return _count(job) * job.tasks * job.cpus


def _cause(job: JobInfo) -> WaitCause:
    return job.wait_cause or (WaitCause.HELD if job.state is JobState.HELD else WaitCause.RESOURCES)


def _queue_row(job: str, parts: Sequence[JobInfo], started: int) -> FeedJob:
    """Merge an array's rows. The largest part that is not held says why the array waits."""
    main = max(parts, key=lambda part: (part.state is not JobState.HELD, _count(part)))
    return FeedJob(
        job=job,
        number=main.array_number or main.number,
        name=main.name,
        user=main.user,
        state=main.state,
        submitted_at=main.submitted_at,
        is_array=main.array is not None,
        waiting=sum(map(_count, parts)),
        held=sum(_count(part) for part in parts if part.state is JobState.HELD),
        started=started if main.array else 0,
        cap=main.array_cap,
        cores=round(main.tasks * main.cpus, 2),
        gpus=main.tasks * main.gpus,
        time_limit_seconds=main.time_limit.seconds if main.time_limit else None,
        cause=_cause(main),
        why=main.explanation,
    )


def _user_row(user: str, tasks: Sequence[TaskInfo], waiting: Sequence[JobInfo], used: UsageRow | None) -> FeedUser:
    running, used = [task for task in tasks if task.state in _RUNS], used or UsageRow(user, 0, 0, 0, 0, 0, 0)
    return FeedUser(
        user=user,
        running=len(running),
        cores=round(sum(task.cpus for task in running), 2),
        cpu=round(sum(task.cpu for task in running), 1),
        paused=sum(SHARE_HOLD in task.holds for task in tasks),
        queued=sum(map(_count, waiting)),
        queued_cores=round(sum(map(_cores, waiting)), 2),
        jobs=used.jobs,
        core_seconds=round(used.core_seconds, 1),
        cpu_seconds=round(used.cpu_seconds, 1),
        gpu_seconds=round(used.gpu_seconds, 1),
        mean_wait_seconds=round(used.mean_wait_seconds, 1),
    )
