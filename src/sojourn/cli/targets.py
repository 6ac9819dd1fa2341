"""Finds what a user's JOB means: a task, a job, an array or a part of one, or a job that is only in the records."""

import os
import re
from collections.abc import Sequence

from sojourn.client.batch import LIVE_STATES, list_jobs
from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError, UnhandledRequest
from sojourn.messages import commands
from sojourn.model.array_specs import format_ranges, parse_array
from sojourn.model.batch import element_id, split_element_id
from sojourn.model.jobs import JobFilter, JobInfo
from sojourn.model.record import Record, User
from sojourn.model.selectors import check_control
from sojourn.model.tasks import TaskInfo
from sojourn.text import quoted

_ELEMENTS = re.compile(r"(.+)_(?:([0-9]{1,7})|\[(.*)\])")


class Target(Record, frozen=True):
    """What one reference means."""

    id: str  # The id of the task, job or array. For a part of an array, it is like k3f9_[1-5].
    # These are empty for a job that is only in the records. An array has them only while the balancer is down.
    tasks: tuple[TaskInfo, ...] = ()
    is_array: bool = False

    @property
    def is_task(self) -> bool:
        return bool(self.tasks) and self.id == self.tasks[0].task

    def jobs(self, client: Client) -> tuple[JobInfo, ...]:
        """Return the job's row, or the rows of the array's elements."""
        rows = list_jobs(client, JobFilter((self.tasks[0].job if self.is_task else self.id,))).jobs
        # An old record can have the same id as a later job.
        return tuple(row for row in rows if row.submitted_at == rows[-1].submitted_at)


def find_target(client: Client, reference: str) -> Target:
    """Return what the reference means. Refuse another user's job, unless the caller is root."""
    try:
        tasks = client.call(commands.Find(reference))
    except SojournError as error:
        # `Find` knows neither whole arrays nor the records.
        if error.kind is ErrorKind.USAGE and reference and (target := _beyond_tasks(client, reference)):
            return target
        raise
    array, index = split_element_id(tasks[0].job)
    if index is not None and _means_array(reference, array, tasks[0].name):
        return Target(array, tasks, is_array=True)
    names_task = len(tasks) == 1 and reference != tasks[0].name and re.search(r"\.[0-9]+\Z", reference)
    return Target(tasks[0].task if names_task else tasks[0].job, tasks)


def _means_array(reference: str, array: str, name: str | None) -> bool:
    return reference == name or array.startswith(reference)


def _beyond_tasks(client: Client, reference: str) -> Target | None:
    elements = _ELEMENTS.fullmatch(reference)
    try:
        job = None if elements and elements[3] is not None else _listed(client, reference)
    except UnhandledRequest:
        return None
    except SojournError as error:
        if not error.is_unanswered:
            raise
        return _array_on_hosts(client, reference)
    if job is None:
        return _part_of_array(client, reference, elements) if elements else None
    check_control(User(os.getuid(), os.getgid(), (), ""), job.array or job.job, job.uid, job.user)
    if job.array and (_means_array(reference, job.array, job.name) or reference == str(job.array_number)):
        return Target(job.array, is_array=True)
    return Target(job.job)


def _part_of_array(client: Client, reference: str, elements: re.Match[str]) -> Target | None:
    try:
        whole = find_target(client, elements[1])
    except SojournError as error:
        if error.kind is not ErrorKind.USAGE:
            raise
        return None
    if not whole.is_array:
        return None
    if elements[2]:
        return find_target(client, element_id(whole.id, int(elements[2])))
    try:
        ranges = parse_array(elements[3]).ranges  # `ps` shows the cap too, which is left out here.
    except ValueError as error:
        raise SojournError(f"In {quoted(reference)}, {error}.", ErrorKind.USAGE) from None
    return Target(f"{whole.id}_[{format_ranges(ranges)}]", is_array=True)


def _listed(client: Client, reference: str) -> JobInfo | None:
    """Return a row of the one job or array that the reference means, by the same preferences as `Find`."""
    for users in ((str(os.getuid()),), ()):
        if live := list_jobs(client, JobFilter((reference,), users, states=LIVE_STATES)).jobs:
            return live[0] if _are_one(live) else None
        if ended := list_jobs(client, JobFilter((reference,), users)).jobs:
            return ended[-1] if ended[-1].name == reference or _are_one(ended) else None
    return None


def _are_one(rows: Sequence[JobInfo]) -> bool:
    return len({row.array or row.job for row in rows}) == 1


def _array_on_hosts(client: Client, reference: str) -> Target | None:
    """Without a balancer, return the caller's array of this id or name, with the elements that the hosts have."""
    arrays: dict[str, list[TaskInfo]] = {}
    for task in client.call(commands.ListTasks()).tasks:
        array, index = split_element_id(task.job)
        if index is not None and reference in (array, task.name) and os.getuid() in (0, task.uid):
            arrays.setdefault(array, []).append(task)
    if len(arrays) != 1:
        return None
    ((array, tasks),) = arrays.items()
    return Target(array, tuple(tasks), is_array=True)
