"""Which part of the pods' network each user's tasks are in, and the names in each part."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Container, Iterable

from sojourn.background import quietly
from sojourn.balancer.state.registry import Registry
from sojourn.errors import SojournError
from sojourn.messages import orders, reports
from sojourn.model.hosts import SegmentNames
from sojourn.model.record import SEGMENT_BASE, SEGMENTS, User
from sojourn.model.tasks import TaskInfo, TaskSpec, TaskState
from sojourn.rpc.zmq_transport import Transport

_PUSH_SECONDS = 1.0


class Segments:
    def __init__(self, registry: Registry, wire: Transport, term: int) -> None:
        self._registry, self._wire, self._term = registry, wire, term
        self.docks: dict[str, tuple[str, ...]] = {}  # addresses, by host
        self._names: dict[int, SegmentNames] = {}

    def choose(self, user: User, fellows: Container[str], promised: Iterable[TaskSpec]) -> int:
        """The one that the user's fellows are in already, unless somebody who is no longer one is in it too."""
        friendly: dict[int, bool] = {}
        specs = (TaskInfo.of(spec, "", TaskState.QUEUED, 1) for spec in promised)
        for task in (*self._registry.tasks.values(), *specs):
            if not task.ended or task.checkpoints:
                fellow = task.uid == user.uid or (task.user in fellows and task.user != user.name)
                friendly[task.segment] = friendly.get(task.segment, True) and fellow
        while (fresh := SEGMENT_BASE + secrets.randbelow(SEGMENTS)) in friendly:
            pass
        return next((segment for segment, only_fellows in friendly.items() if only_fellows), fresh)

    def names(self, segment: int) -> SegmentNames:
        return self._names.get(segment) or SegmentNames(segment, 0, {})

    def refresh(self) -> None:
        found: dict[int, dict[str, str]] = defaultdict(dict)
        for task in self._registry.tasks.values():
            if not task.ended or task.checkpoints:
                found[task.segment][task.hostname] = task.address
        self._names = {
            segment: known
            if (known := self.names(segment)).addresses == addresses
            else SegmentNames(segment, max(known.version + 1, time.time_ns()), addresses)
            for segment, addresses in found.items()
        }

    def news_for(self, report: reports.Heartbeat) -> tuple[SegmentNames, ...]:
        return tuple(
            self.names(segment) for segment, version in report.names.items() if self.names(segment).version > version
        )

    async def publish(self, segment: int) -> None:
        """Before a task begins, so that whoever hears from it knows its name. A host that misses it gets it later."""
        self.refresh()
        now, learn = time.monotonic(), orders.UpdateNames(self.names(segment), self._term)
        hosts = {
            task.host for task in self._registry.tasks.values() if task.segment == segment and not task.is_inactive
        }
        asking = (
            self._wire.ask_migrator(host, learn, _PUSH_SECONDS) for host in hosts if self._registry.answers(host, now)
        )
        await asyncio.gather(*(quietly(one, SojournError) for one in asking))
