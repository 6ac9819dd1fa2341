"""Starts and retires a dispatcher's workers as demand and hosts change. `scaling_policy` makes the decisions."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from msgspec.structs import replace

from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.hosts import HostInfo
from sojourn.model.selectors import host_matches
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.packets import scaling_policy, worker_launcher
from sojourn.packets.dispatcher import Dispatcher, PoolStatus
from sojourn.packets.events import UserMessage
from sojourn.packets.failures import PoolError
from sojourn.packets.listen_address import open_listener
from sojourn.packets.scaling_policy import WorkerInfo, WorkerLimits
from sojourn.packets.worker_launcher import WorkerLauncher

IDLE_SECONDS = 60.0  # how long a worker is kept without work
JOIN_SECONDS = 60.0  # how long a running worker may take to connect
START_ATTEMPTS = 3  # failed starts on every open host, after which a pool that has never had a worker gives up
_ROUND_SECONDS, _MIN_ROUND_SECONDS = 1.0, 0.05
_EXIT_SECONDS = 3.0  # how long a disconnected worker may take to exit before it is killed
_WARN_AFTER_SECONDS = 10.0  # how long packets wait without any worker before the user is told
_MAX_BACKOFF_SECONDS = 60.0
_CALL_THREADS = 16


@dataclass
class _Worker:
    host: str
    since: float  # when the worker was requested, started, or last seen in a state other than running
    task: str | None = None  # None until the start request has been answered
    joined: bool = False


@dataclass
class _Backoff:
    failures: int = 0
    until: float = 0.0
    cause: str = ""


class Autoscaler:
    """Keeps a dispatcher supplied with workers, from a background thread that polls the cluster's state."""

    def __init__(self, dispatcher: Dispatcher, launcher: WorkerLauncher, worker_limits: WorkerLimits) -> None:
        self._dispatcher, self._launcher, self._limits, self._client = dispatcher, launcher, worker_limits, Client()
        self._listen()
        self._check_hosts()
        self.workers: dict[str, str] = {}  # the host of each responsive worker, by task
        self._tracked: dict[str, _Worker] = {}  # by task, or by a placeholder while the start is pending
        self._exiting: dict[str, float] = {}  # when each worker disconnected
        self._placeholders = count()
        self._backoffs: dict[str, _Backoff] = {}
        # Times and demands, in falling order of demand, so the first entry is the recent peak.
        self._demand_peaks: deque[tuple[float, int]] = deque()
        self._warnings: set[str] = set()  # already shown during the current wait for workers
        self._reported_hosts: set[str] = set()  # hosts whose failed starts the user has been told of
        self._satisfied_at = time.monotonic()
        self._ever_joined = self._closing = False
        self._start_results: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        # Start all threads now: an exiting interpreter cannot start one, but may still be waiting for packets.
        self._threads = [threading.Thread(target=self._make_calls, daemon=True) for _ in range(_CALL_THREADS)]
        self._threads.append(threading.Thread(target=self._run, name="sojourn-autoscaler", daemon=True))
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stop scaling, and kill the workers that are not responsive.

        Call this before closing the dispatcher, which ends the responsive workers.
        """
        self._closing = True
        self._dispatcher.scaling_needed.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        for thread in reversed(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _listen(self) -> None:
        listener, self._address = open_listener(self._client)
        self._dispatcher.listen(listener)

    def _check_hosts(self) -> None:
        if self._address.segment is None and not self._limits.hosts:  # In a task, workers stay on the hosts of its job.
            tasks = self._client.call(commands.ListTasks()).tasks
            own = next((task.hosts for task in tasks if task.address == self._address.address), ())
            self._limits = replace(self._limits, hosts=own)
        hosts = self._client.call(commands.ListHosts()).hosts if self._limits.hosts else ()
        for glob in (glob for glob in self._limits.hosts if not any(host_matches(host.host, [glob]) for host in hosts)):
            raise SojournError(f"No host matches {glob!r}. `sojourn hosts` lists them.", ErrorKind.USAGE)

    def _run(self) -> None:
        try:
            while not (self._closing or self._dispatcher.error):
                self._dispatcher.scaling_needed.clear()
                began = time.monotonic()
                try:
                    self._round()
                except SojournError as error:  # Tasks outlive the daemons, so the existing workers keep working.
                    self._warn_of_no_workers(f"No worker can be started for now. {error}")
                self._dispatcher.scaling_needed.wait(_ROUND_SECONDS)
                time.sleep(0 if self._closing else max(began + _MIN_ROUND_SECONDS - time.monotonic(), 0))
        except BaseException as error:  # Fail the pool, so that no caller waits for ever.
            self._dispatcher.fail(PoolError(f"Workers can no longer be started: {explain(error)}."))
            raise
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        self._closing = True
        self._apply_start_results()
        present = self._dispatcher.take_status(0, ()).responsive
        for task in [*self._exiting, *(worker.task for worker in self._tracked.values())]:
            if task and task not in present:
                self._calls.put(partial(worker_launcher.kill, task))
        for _ in range(_CALL_THREADS):
            self._calls.put(None)
        self._client.close()

    def _make_calls(self) -> None:
        while call := self._calls.get():
            call()

    def _apply_start_results(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._start_results.get_nowait()()

    def _round(self) -> None:
        self._apply_start_results()  # Do this first, so that the listing includes every task that is tracked here.
        listing, hosts = self._client.call(commands.ListTasks()), self._client.call(commands.ListHosts())
        tasks, now = {task.task: task for task in listing.tasks}, time.monotonic()
        moving = {task.task for task in tasks.values() if task.state is TaskState.MOVING}
        status = self._dispatcher.take_status(self._demand_peaks[0][1] if self._demand_peaks else 0, moving)
        demand, complete = self._recent_peak(status.demand, now), not (listing.caveat or hosts.caveat)
        self._update_workers(status, tasks, now, complete=complete and len(listing.tasks) < limits.MAX_LISTED)
        self.workers = {task: worker.host for task, worker in self._tracked.items() if task in status.responsive}
        if status.responsive or not status.demand:
            self._satisfied_at = now
            self._warnings.clear()
        if not complete:
            raise SojournError("The balancer does not answer.")
        self._scale(hosts.hosts, status, demand, now)

    def _recent_peak(self, demand: int, now: float) -> int:
        while self._demand_peaks and self._demand_peaks[-1][1] <= demand:
            self._demand_peaks.pop()
        self._demand_peaks.append((now, demand))
        while self._demand_peaks[0][0] < now - IDLE_SECONDS:
            self._demand_peaks.popleft()
        return self._demand_peaks[0][1]

    def _update_workers(self, status: PoolStatus, tasks: dict[str, TaskInfo], now: float, *, complete: bool) -> None:
        """Reconcile the tracked workers with the dispatcher's connections and the cluster's task listing.

        Unless the listing is `complete`, a task that is missing from it may still be running.
        """
        self._ever_joined |= bool(status.responsive or status.lost)
        for task in status.lost:
            self._tracked.pop(task, None)
            self._exiting[task] = now
        # With no start pending, a connected worker that is not tracked is one whose start reply was lost.
        if all(worker.task for worker in self._tracked.values()):
            for task in (status.responsive.keys() - self._tracked.keys()) & tasks.keys():
                self._tracked[task] = _Worker(tasks[task].host, now, task)
        for task, worker in [(task, worker) for task, worker in self._tracked.items() if worker.task]:
            if task in status.responsive and not worker.joined:
                self._backoffs.pop(worker.host, None)
            worker.joined |= task in status.responsive or task in status.silent
            if info := tasks.get(task):
                worker.host = info.host or worker.host
                worker.since = worker.since if info.state is TaskState.RUNNING else now
            if complete and not info and worker.joined:
                self._dispatcher.drop_if_silent(task)
            elif not worker.joined and ((complete and not info) or now - worker.since > JOIN_SECONDS):
                self._kill(task)
                output = worker_launcher.last_output_line(task) or "It printed nothing."
                self._back_off(worker.host, SojournError(f"{task} {'did not connect' if info else 'ended'}. {output}"))
        for task in [task for task, since in self._exiting.items() if now - since > _EXIT_SECONDS]:
            del self._exiting[task]
            self._tracked.pop(task, None)  # The worker may have connected and left before its start was answered.
            if task in tasks or not complete:
                self._calls.put(partial(worker_launcher.kill, task))

    def _scale(self, hosts: Sequence[HostInfo], status: PoolStatus, demand: int, now: float) -> None:
        uid, workers = os.geteuid(), []
        open_hosts = {host.host for host in hosts if scaling_policy.worker_slots(host, self._limits, uid)}
        for name, worker in list(self._tracked.items()):
            if name in status.responsive or (not worker.joined and worker.host in open_hosts):
                workers.append(WorkerInfo(name, worker.host, worker.joined, status.responsive.get(name, False)))
            elif worker.task and not worker.joined:
                self._kill(name)
        avoided = {host for host, backoff in self._backoffs.items() if backoff.until > now}
        changes = scaling_policy.plan(hosts, workers, self._limits, uid, demand, avoided)
        for name in changes.retire:
            if self._tracked[name].joined:
                self._dispatcher.retire(name)
            elif self._tracked[name].task:
                self._kill(name)
        for turn in range(max(changes.start.values(), default=0)):
            for host in (host for host, number in changes.start.items() if number > turn):
                self._tracked[name := f"#{next(self._placeholders)}"] = _Worker(host, now)
                self._calls.put(partial(self._start_worker, name, host))
        backoffs = [self._backoffs.get(host, _Backoff()) for host in sorted(open_hosts)]
        if backoffs and not self._ever_joined and all(backoff.failures >= START_ATTEMPTS for backoff in backoffs):
            self._dispatcher.fail(PoolError(f"No worker can be started. {backoffs[0].cause}"))
        elif not open_hosts:
            self._warn_of_no_workers("No host is open, so the packets are waiting. `sojourn hosts` lists the hosts.")
        elif waiting := [worker.task for worker in self._tracked.values() if worker.task and not worker.joined]:
            self._warn_of_no_workers(f"No worker is running yet. `sojourn why {waiting[0]}` shows the reason.")

    def _kill(self, task: str) -> None:
        del self._tracked[task]
        self._calls.put(partial(worker_launcher.kill, task))

    def _start_worker(self, name: str, host: str) -> None:
        """Start one worker, and queue the result for the autoscaler's thread. This runs in a call thread."""
        if self._closing:
            return
        address, report = self._address, self._start_results.put
        try:
            task = self._launcher.start(host, self._limits, address, self._dispatcher.secret)
        except SojournError as error:
            report(partial(self._on_start_failed, name, error))
        except OSError as error:
            report(partial(self._on_start_failed, name, SojournError(f"{explain(error)}.")))
        else:
            report(partial(self._on_started, name, task, address.segment))
            if self._closing:
                worker_launcher.kill(task.task)
        self._dispatcher.scaling_needed.set()

    def _on_started(self, name: str, task: TaskInfo, segment: int | None) -> None:
        host, joined = self._tracked.pop(name).host, task.task in self._exiting
        self._tracked[task.task] = _Worker(host, time.monotonic(), task.task, joined)
        # A user without tasks loses their segment when the balancer restarts. A worker in the user's new segment cannot
        # reach the old address, so listen again and replace the worker.
        if segment not in (None, task.segment):
            try:
                if self._address.segment != task.segment and not self._closing:
                    self._listen()
            finally:
                self._kill(task.task)

    def _on_start_failed(self, name: str, error: SojournError) -> None:
        self._back_off(self._tracked.pop(name).host, error)

    def _back_off(self, host: str, error: SojournError) -> None:
        backoff, now = self._backoffs.setdefault(host, _Backoff()), time.monotonic()
        if error.is_unanswered or error.kind is ErrorKind.UNKNOWN:
            backoff.until = now + 2 * _ROUND_SECONDS
        elif backoff.until <= now:  # Starts that fail together count as one attempt.
            backoff.failures, backoff.cause = backoff.failures + 1, f"On {host}: {error}"
            backoff.until = now + min(0.25 * 2 ** min(backoff.failures, 10), _MAX_BACKOFF_SECONDS)
            if backoff.failures >= START_ATTEMPTS and self._ever_joined and host not in self._reported_hosts:
                self._reported_hosts.add(host)
                self._dispatcher.events.put(UserMessage(f"Workers cannot be started on {host}. {error}"))

    def _warn_of_no_workers(self, text: str) -> None:
        """Tell the user why packets have been waiting without a worker, giving each explanation once per wait."""
        is_overdue = time.monotonic() - self._satisfied_at > _WARN_AFTER_SECONDS
        if is_overdue and not self.workers and text not in self._warnings:
            self._warnings.add(text)
            self._dispatcher.events.put(UserMessage(text))
