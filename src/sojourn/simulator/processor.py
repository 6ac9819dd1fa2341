"""The simulation's clock, and its model of a host's processor."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

Action = Callable[[], None]
# A runnable thread: the processor's `_served` total at which it is done, a tie-breaker, and the action to run then.
Thread = tuple[float, int, Action]
_ROUNDING_SECONDS = 1e-9


class Clock:
    """Runs scheduled actions in the order of simulated time."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, int, Action]] = []
        self._order = count()

    def at(self, when: float, action: Action, rank: int = 0) -> None:
        """Schedule an action. Among actions that are due at the same instant, the lowest rank runs first."""
        heappush(self._due, (when, rank, next(self._order), action))

    def run(self) -> None:
        while self._due:
            self.now, _, _, action = heappop(self._due)
            action()

    def stop(self) -> None:
        """Drop the actions that have been scheduled, so that `run` returns."""
        self._due.clear()


class Processor:
    """Shares a host's cores equally among its runnable threads.

    All threads progress at the same rate, so one running total and a heap tell when each thread is done.
    """

    def __init__(self, clock: Clock, cores: int, speed: float) -> None:
        self._clock, self._cores, self._speed = clock, cores, speed
        self._threads: list[Thread] = []
        self._order = count()
        self._served = self._served_at = self._rate = 0.0
        self._timer_at = inf

    def add(self, work_seconds: float, then: Action) -> Thread:
        self._catch_up()
        heappush(self._threads, thread := (self._served + work_seconds, next(self._order), then))
        self._set_timer()
        return thread

    def left_seconds(self, thread: Thread) -> float:
        return max(0.0, thread[0] - self._served - self._rate * (self._clock.now - self._served_at))

    def remove(self, thread: Thread) -> None:
        self._catch_up()
        self._threads.remove(thread)
        heapify(self._threads)
        self._set_timer()

    def set_speed(self, speed: float) -> None:
        if speed != self._speed:
            self._catch_up()
            self._speed = speed
            self._set_timer()

    def set_cores(self, cores: int) -> None:
        self._catch_up()
        self._cores = cores
        self._set_timer()

    def _catch_up(self) -> None:
        now = self._clock.now
        self._served = self._served + self._rate * (now - self._served_at) if self._threads else 0.0
        self._served_at = now

    def _next_end(self) -> float:
        return self._served_at + max(0.0, self._threads[0][0] - self._served) / self._rate

    def _set_timer(self) -> None:
        """Schedule a timer for the next thread's end. A timer that is now too early still fires, and is set again."""
        if self._threads:
            self._rate = self._speed * min(1.0, self._cores / len(self._threads))
            if (end := self._next_end()) < self._timer_at:
                self._timer_at = end
                self._clock.at(end, self._on_timer)

    def _on_timer(self) -> None:
        if self._clock.now != self._timer_at:
            return
        self._timer_at, then = inf, None
        if self._threads and self._next_end() <= self._clock.now + _ROUNDING_SECONDS:
            self._catch_up()
            then = heappop(self._threads)[2]
        self._set_timer()
        if then:
            then()
