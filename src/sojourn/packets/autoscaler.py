"""The shell around `staffing`: keeps a dispatcher in workers as hosts come and go, close and open."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from sojourn.client.connection import Client
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.hosts import HostInfo
from sojourn.model.selectors import matches
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.packets import scaling_policy, worker_launcher
from sojourn.packets.dispatcher import Census, Dispatcher
from sojourn.packets.events import Note
from sojourn.packets.failures import PoolError
from sojourn.packets.listen_address import moor
from sojourn.packets.scaling_policy import WorkerInfo, WorkerLimits

IDLE_SECONDS = 60.0  # that a worker is kept with nothing to do
JOIN_SECONDS = 60.0  # that one which runs has to call in
ATTEMPTS = 3  # on every open host, before a pool that has never had a worker gives up
_ROUND_SECONDS, _LEAST_ROUND_SECONDS = 1.0, 0.05
_PARTING_SECONDS = 3.0  # that a worker has to end by itself
_MENTION_SECONDS = 10.0
_MOST_BAR_SECONDS = 60.0
_ERRAND_THREADS = 16


@dataclass
class _Member:
    host: str
    since: float  # when it was last seen to be unable to call in
    task: str | None = None  # until its start has been answered
    joined: bool = False


@dataclass
class _Bar:
    failures: int = 0
    until: float = 0.0
    cause: str = ""


class Autoscaler:
    def __init__(self, dispatcher: Dispatcher, hirer: worker_launcher.WorkerLauncher, terms: WorkerLimits) -> None:
        self._dispatcher, self._hiring, self._terms, self._client = dispatcher, hirer, terms, Client()
        self._moor()
        self._check_hosts()
        self.workers: dict[str, str] = {}  # the hosts of those that answer
        self._members: dict[str, _Member] = {}  # by task, or by a stand-in for one
        self._parting: dict[str, float] = {}
        self._stand_ins = count()
        self._bars: dict[str, _Bar] = {}
        self._demands: deque[tuple[float, int]] = deque()  # falling, so the first is the recent peak
        self._said: set[str] = set()
        self._content_at = time.monotonic()
        self._ever_joined = self._closing = self._knows_home = False
        self._answers: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._errands: queue.Queue[Callable[[], None] | None] = queue.Queue()
        # All are made now, since an interpreter that is exiting starts no thread, and may still wait for packets.
        self._threads = [threading.Thread(target=self._run_errands, daemon=True) for _ in range(_ERRAND_THREADS)]
        self._threads.append(threading.Thread(target=self._run, name="sojourn-crew", daemon=True))
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Comes before the dispatcher's, which ends the workers that answer. This ends the others."""
        self._closing = True
        self._dispatcher.staff_wanted.set()
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in reversed(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _moor(self) -> None:
        listener, self._mooring = moor(self._client)
        self._dispatcher.listen(listener)

    def _check_hosts(self) -> None:
        if self._mooring.segment is None and not self._terms.hosts:  # its workers are kept to its job's hosts
            tasks = self._client.call(commands.ListTasks()).tasks
            own = next((task.hosts for task in tasks if task.address == self._mooring.address), ())
            self._terms = replace(self._terms, hosts=own)
        hosts = self._client.call(commands.ListHosts()).hosts if self._terms.hosts else ()
        for glob in (glob for glob in self._terms.hosts if not any(matches(host.host, [glob]) for host in hosts)):
            raise SojournError(f"No host matches {glob!r}. `sojourn hosts` lists them.", ErrorKind.USAGE)

    def _run(self) -> None:
        try:
            while not (self._closing or self._dispatcher.error):
                self._dispatcher.staff_wanted.clear()
                began = time.monotonic()
                try:
                    self._round()
                except SojournError as error:  # tasks outlive the daemons, and those that there are go on working
                    self._complain(f"No worker can be started for now. {error}")
                self._dispatcher.staff_wanted.wait(_ROUND_SECONDS)
                time.sleep(0 if self._closing else max(began + _LEAST_ROUND_SECONDS - time.monotonic(), 0))
        except BaseException as error:  # nobody must be left waiting
            self._dispatcher.fail(PoolError(f"Workers cannot be found: {explain(error)}."))
            raise
        finally:
            self._disband()

    def _disband(self) -> None:
        self._closing = True
        self._take_answers()
        present = self._dispatcher.census(0, ()).present
        for task in [*self._parting, *(one.task for one in self._members.values())]:
            if task and task not in present:
                self._errands.put(partial(worker_launcher.kill, task))
        for _ in range(_ERRAND_THREADS):
            self._errands.put(None)
        self._client.close()

    def _run_errands(self) -> None:
        while errand := self._errands.get():
            errand()

    def _take_answers(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._answers.get_nowait()()

    def _round(self) -> None:
        self._take_answers()  # before the listing, which then has every task that is known here
        listing, hosts = self._client.call(commands.ListTasks()), self._client.call(commands.ListHosts())
        tasks, now = {task.task: task for task in listing.tasks}, time.monotonic()
        moving = {task.task for task in tasks.values() if task.state is TaskState.MOVING}
        census = self._dispatcher.census(self._demands[0][1] if self._demands else 0, moving)
        demand, whole = self._recent_peak(census.demand, now), not (listing.caveat or hosts.caveat)
        self._review(census, tasks, now, whole=whole and len(listing.tasks) < limits.MAX_LISTED)
        self.workers = {task: one.host for task, one in self._members.items() if task in census.present}
        if census.present or not census.demand:
            self._content_at = now
            self._said = {sentence for sentence in self._said if not sentence.startswith("No ")}
        if not whole:
            raise SojournError("The balancer does not answer.")
        self._staff(hosts.hosts, census, demand, now)

    def _recent_peak(self, demand: int, now: float) -> int:
        while self._demands and self._demands[-1][1] <= demand:
            self._demands.pop()
        self._demands.append((now, demand))
        while self._demands[0][0] < now - IDLE_SECONDS:
            self._demands.popleft()
        return self._demands[0][1]

    def _review(self, census: Census, tasks: dict[str, TaskInfo], now: float, *, whole: bool) -> None:
        """Unless the listing is `whole`, a task that it lacks may yet be running."""
        self._ever_joined |= bool(census.present or census.gone)
        for task in census.gone:
            self._members.pop(task, None)
            self._parting[task] = now
        if all(member.task for member in self._members.values()):  # then the answer to these ones' start was lost
            for task in (census.present.keys() - self._members.keys()) & tasks.keys():
                self._members[task] = _Member(tasks[task].host, now, task)
        for task, member in [(task, member) for task, member in self._members.items() if member.task]:
            if task in census.present and not member.joined:
                self._bars.pop(member.host, None)
            member.joined |= task in census.present or task in census.absent
            if info := tasks.get(task):
                member.host = info.host or member.host
                member.since = member.since if info.state is TaskState.RUNNING else now
            if whole and not info and member.joined:
                self._dispatcher.give_up_on(task)
            elif not member.joined and ((whole and not info) or now - member.since > JOIN_SECONDS):
                self._let_go(task)
                said = worker_launcher.last_words(task) or "It said nothing."
                self._bar(member.host, SojournError(f"{task} {'did not call in' if info else 'ended'}. {said}"))
        for task in [task for task, since in self._parting.items() if now - since > _PARTING_SECONDS]:
            del self._parting[task]
            self._members.pop(task, None)  # it may have come and gone before its start was answered
            if task in tasks or not whole:
                self._errands.put(partial(worker_launcher.kill, task))

    def _staff(self, hosts: Sequence[HostInfo], census: Census, demand: int, now: float) -> None:
        uid, hands = os.geteuid(), []
        open_hosts = {host.host for host in hosts if scaling_policy.places(host, self._terms, uid)}
        for name, member in list(self._members.items()):
            if name in census.present or (not member.joined and member.host in open_hosts):
                hands.append(WorkerInfo(name, member.host, member.joined, census.present.get(name, False)))
            elif member.task and not member.joined:
                self._let_go(name)
        if self._hiring.private_folder and not self._knows_home:  # where the first worker lands, all must
            demand = min(demand, 1)
        barred = {host for host, bar in self._bars.items() if bar.until > now}
        changes = scaling_policy.plan(hosts, hands, self._terms, uid, demand, barred)
        for name in changes.retire:
            if self._members[name].joined:
                self._dispatcher.retire(name)
            elif self._members[name].task:
                self._let_go(name)
        for turn in range(max(changes.hire.values(), default=0)):
            for host in (host for host, number in changes.hire.items() if number > turn):
                self._members[name := f"#{next(self._stand_ins)}"] = _Member(host, now)
                self._errands.put(partial(self._hire, name, host))
        bars = [self._bars.get(host, _Bar()) for host in sorted(open_hosts)]
        if bars and not self._ever_joined and all(bar.failures >= ATTEMPTS for bar in bars):
            self._dispatcher.fail(PoolError(f"No worker can be started. {bars[0].cause}"))
        elif not open_hosts:
            self._complain("No host is open, so the packets wait for one. `sojourn hosts` shows them.")
        elif waiting := [member.task for member in self._members.values() if member.task and not member.joined]:
            self._complain(f"No worker has begun yet. `sojourn why {waiting[0]}` says what it waits for.")

    def _let_go(self, task: str) -> None:
        del self._members[task]
        self._errands.put(partial(worker_launcher.kill, task))

    def _hire(self, name: str, host: str) -> None:
        """An errand."""
        if self._closing:
            return
        mooring, answer = self._mooring, self._answers.put
        try:
            on = None if self._hiring.private_folder else host
            task = self._hiring.start(on, self._terms, mooring, self._dispatcher.secret)
        except SojournError as error:
            answer(partial(self._not_hired, name, error))
        except OSError as error:
            answer(partial(self._not_hired, name, SojournError(f"{explain(error)}.")))
        else:
            answer(partial(self._hired, name, task, mooring.segment))
            if self._closing:
                worker_launcher.kill(task.task)
        self._dispatcher.staff_wanted.set()

    def _hired(self, name: str, task: TaskInfo, segment: int | None) -> None:
        member = self._members.pop(name)
        self._members[task.task] = replace(
            member, task=task.task, since=time.monotonic(), joined=task.task in self._parting
        )
        if (folder := self._hiring.private_folder) and task.host and not self._knows_home:
            self._terms, self._knows_home = replace(self._terms, hosts=(task.host,)), True
            self._members[task.task].host = task.host
            self._say(f"{folder} is on this host alone, so the workers will stay here.")
        # A user who has no task loses their segment when the balancer restarts, and then this one cannot call in.
        if segment not in (None, task.segment):
            try:
                if self._mooring.segment != task.segment and not self._closing:
                    self._moor()
            finally:
                self._let_go(task.task)

    def _not_hired(self, name: str, error: SojournError) -> None:
        self._bar(self._members.pop(name).host, error)

    def _bar(self, host: str, error: SojournError) -> None:
        bar, now = self._bars.setdefault(host, _Bar()), time.monotonic()
        if error.is_unanswered or error.kind is ErrorKind.UNKNOWN:
            bar.until = now + 2 * _ROUND_SECONDS
        elif bar.until <= now:  # several that fail together are one attempt
            bar.failures, bar.cause = bar.failures + 1, f"On {host}: {error}"
            bar.until = now + min(0.25 * 2 ** min(bar.failures, 10), _MOST_BAR_SECONDS)
            if bar.failures >= ATTEMPTS and self._ever_joined:
                self._say(f"{host} takes no worker. {error}", about=host)

    def _complain(self, sentence: str) -> None:
        if time.monotonic() - self._content_at > _MENTION_SECONDS and not self.workers:
            self._say(sentence)

    def _say(self, sentence: str, about: str | None = None) -> None:
        if (about or sentence) not in self._said:
            self._said.add(about or sentence)
            self._dispatcher.events.put(Note(sentence))
