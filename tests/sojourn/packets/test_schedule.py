"""Tests which worker gets which packet, in single scenarios and in simulated pools with seeded random faults."""

import random
from collections import Counter, deque

import pytest

from sojourn.packets.schedule import MAX_PREFETCH, AssignOrder, DismissOrder, RecallOrder, Schedule, StopOrder


def started(workers, packets, tries=3, retries=0) -> Schedule:
    """Return a schedule in which each worker was given one packet, a second after the previous worker."""
    schedule = Schedule(tries, retries)
    for packet in range(1, packets + 1):
        schedule.add(packet)
    for now, name in enumerate(workers):
        schedule.join(name)
        assert schedule.plan(now) == [AssignOrder(name, (now + 1,))]
    return schedule


def test_without_a_barrier_a_free_worker_copies_nothing():
    schedule = started("ab", 2)
    assert schedule.finished("b", 2, 5, 6)
    assert schedule.plan(1000) == []


def test_at_a_barrier_the_most_overdue_is_copied_first_and_the_first_result_stops_the_rest():
    schedule = started("abcd", 4)
    schedule.add_barrier()
    assert schedule.finished("d", 4, 5, 8)
    assert schedule.plan(8) == [AssignOrder("d", (1,))]
    assert schedule.finished("c", 3, 7, 9)
    assert schedule.plan(9) == [AssignOrder("c", (2,))]
    assert schedule.finished("d", 1, 5, 13)
    assert schedule.plan(13)[0] == StopOrder("a", (1,))
    assert not schedule.finished("a", 1, 13, 13)
    assert not schedule.pass_barrier()
    assert schedule.finished("b", 2, 13, 14)
    assert sorted(schedule.plan(14), key=repr) == [StopOrder(name, (2,)) for name in "acd"]
    assert [schedule.pass_barrier(), schedule.pass_barrier()] == [True, False]


def test_what_comes_after_a_barrier_does_not_hold_it_up():
    schedule = started("a", 1)
    schedule.add_barrier()
    schedule.add(2)
    schedule.join("b")
    assert schedule.plan(1) == [AssignOrder("b", (1,))]
    schedule.finished("b", 1, 5, 6)
    assert schedule.pass_barrier()
    assert 2 in schedule


def test_a_silent_worker_keeps_its_packet_and_may_still_win():
    schedule = started("a", 1)
    schedule.join("b")
    schedule.mark_silent("a", 5)
    assert schedule.plan(5) == [AssignOrder("b", (1,))]
    schedule.mark_responsive("a")
    assert schedule.finished("a", 1, 6, 6)
    assert schedule.plan(6) == [StopOrder("b", (1,))]
    assert not schedule.finished("b", 1, 1, 6)


def test_a_host_that_falls_silent_is_not_the_fault_of_its_packet():
    schedule = started("a", 1, tries=1)
    schedule.mark_silent("a", 5)
    assert schedule.lost("a", 6) is None
    assert 1 in schedule


def test_a_retiring_worker_finishes_what_it_has_begun_and_gives_back_the_rest():
    schedule = started("a", 5)
    schedule.finished("a", 1, 0.1, 1)
    assert schedule.plan(1) == [AssignOrder("a", (2,)), AssignOrder("a", (3,))]
    schedule.retire("a")
    assert schedule.plan(1) == [RecallOrder("a", (3,))]
    schedule.returned("a", [3], 1)
    assert schedule.plan(1) == []
    assert schedule.finished("a", 2, 0.1, 2)
    assert schedule.plan(2) == [DismissOrder("a")]


@pytest.mark.parametrize(("seconds", "most"), [(1e-5, MAX_PREFETCH), (0.01, 6), (0.1, 2), (3, 1)])
def test_enough_packets_are_prefetched_to_hide_a_round_trip(seconds, most):
    schedule, held = started("a", 2000), deque([1])
    for _ in range(600):
        schedule.finished("a", held.popleft(), seconds, 0)
        held += [packet for order in schedule.plan(0) for packet in order.packets]
    assert len(held) == most


class Worker:
    """Behaves like a real worker, over a connection that delays messages but keeps their order."""

    def __init__(self):
        self.inbox, self.outbox, self.queue = deque(), deque(), deque()
        self.current, self.silent = None, False

    def handle_order(self):
        match self.inbox.popleft():
            case AssignOrder(_, packets):
                self.queue += packets
            case StopOrder(_, packets):
                self.queue = deque(packet for packet in self.queue if packet not in packets)
                self.current = None if self.current in packets else self.current
            case RecallOrder(_, packets):
                self.outbox.append(("returned", [packet for packet in self.queue if packet in packets]))
                self.queue = deque(packet for packet in self.queue if packet not in packets)
        self.begin()

    def begin(self):
        self.current = self.current or (self.queue.popleft() if self.queue else None)


class World:
    TRIES, RETRIES = 3, 2

    def __init__(self, seed: int) -> None:
        self.rng, self.schedule, self.now = random.Random(seed), Schedule(self.TRIES, self.RETRIES), 0.0
        self.workers, self.names = {}, map(str, range(10**6))
        self.behaviours, self.ends, self.runs, self.barriers = {}, {}, Counter(), deque()
        self.seconds = self.rng.choice((1e-4, 0.02, 5))

    def end(self, packet, how):
        assert packet not in self.ends, "a second result"
        self.ends[packet] = how

    def submit(self):
        for _ in range(self.rng.choice((1, 1, 12))):
            self.behaviours[packet := len(self.behaviours) + 1] = self.rng.choices(
                ("good", "fails", "kills", "kills all"), (40, 1, 1, 1)
            )[0]
            self.schedule.add(packet)

    def cancel(self):
        if self.behaviours and self.schedule.withdraw(packet := self.rng.randint(1, len(self.behaviours)), self.now):
            self.end(packet, "cancelled")

    def add_barrier(self):
        self.schedule.add_barrier()
        self.barriers.append(len(self.behaviours))

    def add_worker(self):
        if sum(not worker.silent for worker in self.workers.values()) < 4:
            self.workers[name := next(self.names)] = Worker()
            self.schedule.join(name)

    def lose(self, name):
        del self.workers[name]
        if packet := self.schedule.lost(name, self.now):
            self.end(packet, "gave up")

    def inject_fault(self):
        if not self.workers:
            return
        worker = self.workers[name := self.rng.choice(list(self.workers))]
        if worker.silent and self.rng.random() < 0.5:
            self.lose(name)
        elif worker.silent:
            worker.silent = False
            self.schedule.mark_responsive(name)
        elif self.rng.random() < 0.3:
            self.schedule.retire(name)
        else:
            worker.silent = True
            self.schedule.mark_silent(name, self.now)

    def work(self):
        if not (responsive := [name for name, worker in self.workers.items() if not worker.silent]):
            return
        worker, step = self.workers[name := self.rng.choice(responsive)], self.rng.randrange(3)
        if step == 0 and worker.inbox:
            worker.handle_order()
        elif step == 1 and worker.outbox:
            self.receive(name, *worker.outbox.popleft())
        elif step == 2 and (packet := worker.current):
            self.runs[packet] += 1
            worker.outbox.append((self.behaviours[packet], packet))
            worker.current = None
            if self.behaviours[packet] == "kills all":
                worker.queue.clear()
                worker.handle_order = worker.inbox.clear
            worker.begin()

    def receive(self, name, what, packet):
        if what == "returned":
            self.schedule.returned(name, packet, self.now)
        elif what == "kills all":
            self.lose(name)
        elif what == "kills":
            if self.schedule.runner_died(name, packet, self.now):
                self.end(packet, "gave up")
        elif self.schedule.finished(name, packet, self.seconds, self.now, failed=what == "fails"):
            self.end(packet, what)

    def step(self, act):
        self.now += 0.01
        act()
        for order in self.schedule.plan(self.now):
            if isinstance(order, DismissOrder):
                self.lose(order.worker)
            elif worker := self.workers.get(order.worker):
                assert not (isinstance(order, AssignOrder) and (worker.silent or set(order.packets) & self.ends.keys()))
                worker.inbox.append(order)
        while self.schedule.pass_barrier():
            assert self.ends.keys() >= set(range(1, self.barriers.popleft() + 1))
        assert not self.barriers or not self.ends.keys() >= set(range(1, self.barriers[0] + 1))
        assert self.schedule.unfinished == len(self.behaviours) - len(self.ends)


def test_through_any_faults_each_packet_ends_once_with_the_right_outcome():
    seen = Counter()
    for seed in range(150):
        world = World(seed)
        acts = world.work, world.submit, world.add_worker, world.inject_fault, world.cancel, world.add_barrier
        for act in world.rng.choices(acts, (100, 3, 4, 3, 1, seed % 2), k=600):
            world.step(act)
        for act in world.rng.choices((world.work, world.add_worker), (20, 1), k=20_000):
            if not world.schedule.unfinished:
                break
            world.step(act)
        assert world.ends.keys() == world.behaviours.keys(), seed
        assert not world.barriers, seed
        for packet, how in world.ends.items():
            behaviour, runs = world.behaviours[packet], world.runs[packet]
            assert how in ("cancelled", "gave up" if behaviour.startswith("kills") else behaviour), (seed, packet)
            assert runs >= {"gave up": 1, "fails": World.RETRIES + 1, "good": 1, "cancelled": 0}[how], (seed, packet)
            seen[how] += 1
            seen["twice"] += how == "good" and runs > 1
    assert min(seen[how] for how in ("good", "fails", "gave up", "cancelled", "twice")) > 10
