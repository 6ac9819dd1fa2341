"""A reader's copy of the balancer's picture, kept up to date from the messages of a feed."""

from collections import deque

import msgspec

from sojourn.feeds.records import SNAPSHOT, Decision, Host, Message, Move, News, Snapshot, Task

_KEPT = 200
_decode = msgspec.json.decode


class ClientState:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.tasks: dict[str, Task] = {}
        self.moves: deque[Move] = deque(maxlen=_KEPT)
        self.decisions: deque[Decision] = deque(maxlen=_KEPT)

    def take(self, data: bytes) -> None:
        if (topic := _decode(data, type=Message).topic) == SNAPSHOT:
            whole = _decode(data, type=Snapshot)
            self.hosts, self.tasks = {one.host: one for one in whole.hosts}, {one.task: one for one in whole.tasks}
            self.moves, self.decisions = deque(whole.moves, _KEPT), deque(whole.decisions, _KEPT)
            return
        news = _decode(data, type=News)
        if topic == "hosts":
            self.hosts |= {one.host: one for one in _decode(news.records, type=list[Host])}
            for name in news.removed:
                del self.hosts[name]
        elif topic == "tasks":
            self.tasks |= {one.task: one for one in _decode(news.records, type=list[Task])}
            for name in news.removed:
                del self.tasks[name]
        elif topic == "moves":
            self.moves += _decode(news.records, type=list[Move])
        elif topic == "decisions":
            self.decisions += _decode(news.records, type=list[Decision])
