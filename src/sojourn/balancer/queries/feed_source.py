"""Gives the feeds the hosts and tasks to publish, and answers the commands that read the feeds from any host."""

import time
from collections.abc import Iterator

import msgspec

from sojourn.balancer.state.registry import Registry
from sojourn.feeds.event_log import EventLog
from sojourn.membership.members import Members
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.hosts import HostInfo
from sojourn.model.tasks import TaskInfo

ENDED_SECONDS = 300.0  # how long an ended task stays in the feeds


def current_state(registry: Registry, members: Members) -> tuple[Iterator[HostInfo], Iterator[TaskInfo]]:
    """Return the hosts and tasks to publish. If there are too many tasks, the newest active ones are preferred."""
    now, since = time.monotonic(), time.time() - ENDED_SECONDS
    tasks = [task for task in registry.tasks.values() if task.ended_at is None or task.ended_at > since]
    if len(tasks) > limits.MAX_LISTED:
        tasks = sorted(tasks, key=lambda task: (not task.is_inactive, not task.ended, task.started_at))
    hosts = (registry.host_info(host, now) for host in members.hosts())
    return hosts, (registry.task_info(task, now) for task in tasks[-limits.MAX_LISTED :])


async def read(events: EventLog, request: commands.ReadFeed) -> commands.FeedBatch:
    position, batch = await events.after(request.position if request.term == events.term else None, limits.POLL_SECONDS)
    return commands.FeedBatch(events.term, position, tuple(event.data for event in batch))


async def loads(events: EventLog, request: commands.ReadLoads) -> bytes:
    return msgspec.json.encode(events.history.of((), time.time() - request.seconds))
