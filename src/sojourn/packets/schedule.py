"""Decides which worker runs which packet.

This module is pure: packets are rising numbers, the time is passed in, and orders are returned. A worker runs its
packets in order, so the first packet that a worker holds is the one that it is running.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil

from sojourn.model.record import Record

PREFETCH_SECONDS = 0.05  # how much work is queued at a worker, so that the worker never idles for a round trip
LONG_PACKET_SECONDS = 2.0  # For packets longer than this, a round trip is negligible, so none is queued ahead.
MAX_PREFETCH = 256
_NEWEST_WEIGHT = 0.25  # the weight of the newest packet in a worker's moving average


class AssignOrder(Record, frozen=True):
    """Orders that these packets be added to a worker's queue."""

    worker: str
    packets: tuple[int, ...]


class StopOrder(Record, frozen=True):
    """Orders a worker to drop these packets, whether or not they have begun. The worker does not answer."""

    worker: str
    packets: tuple[int, ...]


class RecallOrder(Record, frozen=True):
    """Orders a worker to give back those of these packets that it has not begun."""

    worker: str
    packets: tuple[int, ...]


class DismissOrder(Record, frozen=True):
    """Orders that a retiring worker, which holds no more packets, be disconnected."""

    worker: str


Order = AssignOrder | StopOrder | RecallOrder | DismissOrder


@dataclass(slots=True)
class _Worker:
    name: str
    # When each packet was assigned, or for the first packet, when the worker began it.
    held: dict[int, float] = field(default_factory=dict)
    mean_seconds: float = 0.0  # the moving average of the packets' run times
    depth: int = 1  # how many packets the worker may hold
    silent: bool = False
    retiring: bool = False
    dismissed: bool = False
    recalling: bool = False


class Schedule:
    """Tracks the unfinished packets, the barriers and the workers, and plans the orders for the workers."""

    def __init__(self, tries: int, retries: int = 0) -> None:
        """Start empty. A packet may kill `tries` workers, and is run again after its first `retries` failures."""
        self._tries, self._retries = tries, retries
        self._workers: dict[str, _Worker] = {}
        self._holders: dict[int, tuple[str, ...]] = {}  # the workers that hold each unfinished packet
        self._waiting: deque[int] = deque()  # may include packets that have since finished or been assigned
        # How many workers each suspect packet has killed. A suspect packet gets a worker to itself.
        self._deaths: dict[int, int] = {}
        self._failures: dict[int, int] = {}
        self._barrier_ends: list[int] = []  # the last packet before each barrier
        self._barrier_counts: list[int] = []  # the unfinished packets between each barrier and the previous one
        self._last = self._after_barriers = 0
        self._orders: list[Order] = []

    @property
    def demand(self) -> int:
        """Return how many workers could be used. A packet before a barrier counts twice, because it may be copied."""
        return len(self._holders) + sum(self._barrier_counts)

    @property
    def unfinished(self) -> int:
        return len(self._holders)

    @property
    def barriers(self) -> int:
        return len(self._barrier_ends)

    def __contains__(self, packet: int) -> bool:
        return packet in self._holders

    def is_running(self, packet: int) -> bool:
        return any(next(iter(self._workers[name].held)) == packet for name in self._holders.get(packet, ()))

    # These methods record what the main program does.

    def add(self, packet: int) -> None:
        self._holders[packet], self._last = (), packet
        self._waiting.append(packet)
        self._after_barriers += 1

    def withdraw(self, packet: int, now: float) -> bool:
        """End a packet, and stop every copy of it. Return False if the packet had already ended."""
        if packet not in self._holders:
            return False
        for name in self._holders[packet]:
            self._stop(self._workers[name], (packet,), now)
        del self._holders[packet]
        self._deaths.pop(packet, None)
        self._failures.pop(packet, None)
        if self._barrier_ends and packet <= self._barrier_ends[-1]:
            self._barrier_counts[bisect_left(self._barrier_ends, packet)] -= 1
        else:
            self._after_barriers -= 1
        return True

    def add_barrier(self) -> None:
        self._barrier_ends.append(self._last)
        self._barrier_counts.append(self._after_barriers)
        self._after_barriers = 0

    def pass_barrier(self) -> bool:
        """Remove the oldest barrier if every packet before it has ended, and return whether it was removed."""
        if not self._barrier_counts or self._barrier_counts[0]:
            return False
        del self._barrier_ends[0], self._barrier_counts[0]
        return True

    # These methods record what the workers do.

    def join(self, name: str) -> None:
        self._workers[name] = _Worker(name)

    def finished(self, name: str, packet: int, seconds: float, now: float, *, failed: bool = False) -> bool:
        """Record that a worker finished a packet, and return whether this is the result to deliver."""
        worker = self._workers[name]
        held = self._release(worker, packet, now)
        worker.mean_seconds += (seconds - worker.mean_seconds) * (_NEWEST_WEIGHT if worker.mean_seconds else 1)
        fitting = 1 + ceil(PREFETCH_SECONDS / max(worker.mean_seconds, PREFETCH_SECONDS / MAX_PREFETCH))
        worker.depth = 1 if worker.mean_seconds > LONG_PACKET_SECONDS else min(fitting, worker.depth + 1, MAX_PREFETCH)
        if failed and not held:
            return False
        if failed and self._failures.get(packet, 0) < self._retries:
            self._failures[packet] = self._failures.get(packet, 0) + 1
            self._requeue([packet])
            return False
        return self.withdraw(packet, now)

    def runner_died(self, name: str, packet: int, now: float) -> bool:
        """Record that the process running a packet died, and return whether that ended the packet's last try."""
        if not self._release(self._workers[name], packet, now):
            return False
        self._deaths[packet] = self._deaths.get(packet, 0) + 1
        if self._deaths[packet] >= self._tries:
            return self.withdraw(packet, now)
        self._requeue([packet])
        return False

    def returned(self, name: str, packets: Iterable[int], now: float) -> None:
        worker = self._workers[name]
        worker.recalling = False
        self._requeue([packet for packet in packets if self._release(worker, packet, now)])

    def lost(self, name: str, now: float) -> int | None:
        """Remove a worker that is gone for good, and return the packet whose last try this ended, if any.

        Results may have been lost with the worker, so a packet is blamed only if it was the worker's only one. Several
        packets become suspects instead, and are then run alone. The packets of a silent worker are neither blamed nor
        suspected.
        """
        worker = self._workers[name]
        held, blamed = list(worker.held), None
        if len(held) == 1 and not worker.silent:
            blamed = held[0] if self.runner_died(name, held[0], now) else None
        else:
            self.returned(name, held, now)
            for packet in () if worker.silent else held:
                self._deaths.setdefault(packet, 0)
        del self._workers[name]
        return blamed

    def mark_silent(self, name: str, now: float) -> None:
        """Requeue a silent worker's packets. The worker keeps the one that it has begun, and may still finish first."""
        worker = self._workers[name]
        worker.silent, held = True, list(worker.held)
        self._stop(worker, held[1:], now)
        self._requeue(held)

    def mark_responsive(self, name: str) -> None:
        self._workers[name].silent = False

    def retire(self, name: str) -> None:
        """Give a worker no more packets, and dismiss it once it has finished the packet that it has begun."""
        worker = self._workers[name]
        worker.retiring = True
        self._recall(worker, list(worker.held)[1:])

    # These methods plan the orders.

    def plan(self, now: float) -> list[Order]:
        available = []
        for worker in self._workers.values():
            if not (worker.retiring or worker.silent):
                available.append(worker)
            elif worker.retiring and not worker.held and not worker.dismissed:
                worker.dismissed = True
                self._orders.append(DismissOrder(worker.name))
        idle = sorted((worker for worker in available if not worker.held), key=lambda worker: -worker.mean_seconds)
        barrier_end = self._barrier_ends[-1] if self._barrier_ends else 0
        self._assign_idle(idle, barrier_end or self._last, now)
        if idle and barrier_end:
            self._steal(_longest_busy(available, len(idle)), barrier_end, now)
            self._assign_idle(idle, barrier_end, now)
            self._speculate(idle, barrier_end, now)
            self._assign_idle(idle, self._last, now)
        elif idle:
            for worker in _longest_busy([worker for worker in available if not worker.recalling], len(idle)):
                self._recall(worker, _second_half(worker.held))
        share = ceil(len(self._waiting) / max(len(available), 1))
        for worker in available if self._waiting else ():
            if worker.held and next(iter(worker.held)) not in self._deaths:
                self._top_up(worker, min(worker.depth - len(worker.held), share), barrier_end or self._last, now)
        orders, self._orders = self._orders, []
        return orders

    def _assign_idle(self, idle: list[_Worker], last: int, now: float) -> None:
        """Give one waiting packet, up to number `last`, to each idle worker. `idle` has the fastest worker last."""
        while idle and self._next_waiting(last):
            self._assign(idle.pop(), [self._waiting.popleft()], now)

    def _top_up(self, worker: _Worker, count: int, last: int, now: float) -> None:
        packets: dict[int, None] = {}
        while len(packets) < count and (packet := self._next_waiting(last)) and packet not in self._deaths:
            packets[self._waiting.popleft()] = None
        if packets:
            self._assign(worker, list(packets), now)

    def _steal(self, workers: list[_Worker], last: int, now: float) -> None:
        """Requeue half of each worker's packets without a recall, because a barrier should not wait for the replies."""
        for worker in workers:
            packets = [packet for packet in _second_half(worker.held) if packet <= last]
            self._stop(worker, packets, now)
            self._requeue(packets)

    def _speculate(self, idle: list[_Worker], last: int, now: float) -> None:
        """Give the idle workers copies of unfinished packets, starting with the one whose newest copy is the oldest."""
        since: dict[int, float] = {}
        for worker in self._workers.values():
            for packet, began in () if worker.silent else worker.held.items():
                if packet <= last:
                    since[packet] = max(since.get(packet, began), began)
        overdue = sorted(since, key=lambda packet: (since[packet], packet))
        for turn in range(len(idle) if overdue else 0):
            self._assign(idle.pop(), [overdue[turn % len(overdue)]], now)

    def _next_waiting(self, last: int) -> int:
        """Return the first waiting packet, or 0 if there is none up to number `last`."""
        while self._waiting:
            holders = self._holders.get(packet := self._waiting[0])
            if holders == () or (holders and all(self._workers[name].silent for name in holders)):
                return packet if packet <= last else 0
            self._waiting.popleft()
        return 0

    def _requeue(self, packets: list[int]) -> None:
        """Put packets back in numerical order, so that none that a barrier waits for is behind a later packet."""
        latest = max(packets, default=0)
        earlier = [self._waiting.popleft() for _ in range(bisect_left(self._waiting, latest))]
        self._waiting.extendleft(sorted([*earlier, *packets], reverse=True))

    def _assign(self, worker: _Worker, packets: list[int], now: float) -> None:
        for packet in packets:
            worker.held[packet] = now
            self._holders[packet] += (worker.name,)
        self._orders.append(AssignOrder(worker.name, tuple(packets)))

    def _stop(self, worker: _Worker, packets: Iterable[int], now: float) -> None:
        if stopped := tuple(packet for packet in packets if self._release(worker, packet, now)):
            self._orders.append(StopOrder(worker.name, stopped))

    def _recall(self, worker: _Worker, packets: list[int]) -> None:
        if packets and not worker.recalling:
            worker.recalling = True
            self._orders.append(RecallOrder(worker.name, tuple(packets)))

    def _release(self, worker: _Worker, packet: int, now: float) -> bool:
        if packet not in worker.held:
            return False
        was_first = next(iter(worker.held)) == packet
        del worker.held[packet]
        self._holders[packet] = tuple(name for name in self._holders[packet] if name != worker.name)
        if was_first and worker.held:
            worker.held[next(iter(worker.held))] = now
        return True


def _longest_busy(workers: list[_Worker], count: int) -> list[_Worker]:
    """Return the `count` workers that have been on their current packet longest, among those with more queued."""
    full = (worker for worker in workers if len(worker.held) > 1)
    return sorted(full, key=lambda worker: next(iter(worker.held.values())))[:count]


def _second_half(held: dict[int, float]) -> list[int]:
    return list(held)[(len(held) + 1) // 2 :]
