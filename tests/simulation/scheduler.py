"""Virtual time, and daemons whose coroutines run in it until they are stopped or killed."""

import heapq
import itertools
import random
from collections import deque


class Crash(BaseException):
    """Ends the daemon in whose coroutine it is raised."""


class Scheduler:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        self.trouble = 0.0  # the chance of an ordinary mishap
        self.sloth = 1.0  # how much likelier it is that something is merely slow
        self._queue, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds, after_each_step):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(queue)
            action(*arguments)
            after_each_step()
        self.now = end

    def unlucky(self, weight=1.0):
        return self.random.random() < self.trouble * weight

    def lag(self, usual_seconds, worst_seconds):
        return self.random.random() * (worst_seconds if self.unlucky(self.sloth) else usual_seconds)


class Wait:
    """A wait for some time, which ends sooner if `flag` is set."""

    def __init__(self, seconds, flag=None):
        self.seconds, self.flag, self.coroutine = seconds, flag, None

    def __await__(self):
        if not (self.flag and self.flag.is_set):
            yield self
        return self.flag is not None and self.flag.is_set


class Flag:
    def __init__(self, is_set=False):
        self.is_set, self.value, self.waiting = is_set, None, []

    def set(self, value=None):
        if not self.is_set:
            self.is_set, self.value = True, value
            while self.waiting:
                daemon, wait = self.waiting.pop()
                daemon.scheduler.after(0, daemon.wake, wait)

    def clear(self):
        self.is_set = False


class Lock:
    def __init__(self):
        self._turns = deque()

    async def __aenter__(self):
        self._turns.append(turn := Flag(not self._turns))
        await Wait(None, turn)

    async def __aexit__(self, kind, *_):
        self._turns.popleft()
        if self._turns and kind not in (Crash, GeneratorExit):
            self._turns[0].set()


class Daemon:
    """One process, from its start to its death. What is to outlast it is its machine's."""

    def __init__(self, scheduler):
        self.scheduler, self.alive, self.stopped_until = scheduler, True, 0.0
        self._coroutines = {}

    def spawn(self, coroutine):
        self._coroutines[coroutine] = wait = Wait(0)
        wait.coroutine = coroutine
        self.scheduler.after(0, self.wake, wait)

    def wake(self, wait):
        scheduler, coroutine = self.scheduler, wait.coroutine
        if self._coroutines.get(coroutine) is not wait:
            return
        if self.stopped_until > scheduler.now:
            scheduler.after(self.stopped_until - scheduler.now + scheduler.random.random() / 100, self.wake, wait)
            return
        try:
            self._coroutines[coroutine] = wait = coroutine.send(None)
        except StopIteration:
            del self._coroutines[coroutine]
        except Crash:
            self.crashed()
        else:
            wait.coroutine = coroutine
            if wait.flag:
                wait.flag.waiting.append((self, wait))
            if wait.seconds is not None:
                scheduler.after(wait.seconds, self.wake, wait)

    def die(self):
        self.alive = False
        while self._coroutines:
            self._coroutines.popitem()[0].close()

    def crashed(self):
        raise NotImplementedError
