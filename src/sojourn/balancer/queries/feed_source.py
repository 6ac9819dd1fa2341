"""What the balancer gives the feeds to tell, and how commands on any host read them."""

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

ENDED_SECONDS = 300.0  # for which an ended task is still told of


def look(registry: Registry, members: Members) -> tuple[Iterator[HostInfo], Iterator[TaskInfo]]:
    now, since = time.monotonic(), time.time() - ENDED_SECONDS
    tasks = [task for task in registry.tasks.values() if task.ended_at is None or task.ended_at > since]
    if len(tasks) > limits.MAX_LISTED:
        tasks = sorted(tasks, key=lambda task: (not task.is_inactive, not task.ended, task.started_at))
    return (
        (registry.host_info(host, now) for host in members.hosts()),
        (registry.task_info(task, now) for task in tasks[-limits.MAX_LISTED :]),
    )


async def read(gazette: EventLog, ask: commands.ReadFeed) -> commands.FeedBatch:
    position, dispatches = await gazette.after(ask.position if ask.term == gazette.term else None, limits.POLL_SECONDS)
    return commands.FeedBatch(gazette.term, position, tuple(dispatch.data for dispatch in dispatches))


async def loads(gazette: EventLog, ask: commands.ReadLoads) -> bytes:
    return msgspec.json.encode(gazette.history.of((), time.time() - ask.seconds))
