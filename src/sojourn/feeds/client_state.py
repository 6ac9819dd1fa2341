"""A reader's copy of the pool's state, kept up to date from the messages of a feed."""

from collections import deque

import msgspec

from sojourn.feeds import records

_KEPT = 200
_decode = msgspec.json.decode


class ClientState:
    """Rebuilds the hosts, tasks, recent moves and recent decisions from a snapshot and the updates after it."""

    def __init__(self) -> None:
        self.hosts: dict[str, records.FeedHost] = {}
        self.tasks: dict[str, records.FeedTask] = {}
        self.moves: deque[records.FeedMove] = deque(maxlen=_KEPT)
        self.decisions: deque[records.FeedDecision] = deque(maxlen=_KEPT)

    def apply(self, data: bytes) -> None:
        if (topic := _decode(data, type=records.FeedMessage).topic) == records.SNAPSHOT:
            snapshot = _decode(data, type=records.FeedSnapshot)
            self.hosts = {host.host: host for host in snapshot.hosts}
            self.tasks = {task.task: task for task in snapshot.tasks}
            self.moves, self.decisions = deque(snapshot.moves, _KEPT), deque(snapshot.decisions, _KEPT)
            return
        update = _decode(data, type=records.FeedUpdate)
        if topic == "hosts":
            self.hosts |= {one.host: one for one in _decode(update.records, type=list[records.FeedHost])}
            for name in update.removed:
                del self.hosts[name]
        elif topic == "tasks":
            self.tasks |= {one.task: one for one in _decode(update.records, type=list[records.FeedTask])}
            for name in update.removed:
                del self.tasks[name]
        elif topic == "moves":
            self.moves += _decode(update.records, type=list[records.FeedMove])
        elif topic == "decisions":
            self.decisions += _decode(update.records, type=list[records.FeedDecision])
