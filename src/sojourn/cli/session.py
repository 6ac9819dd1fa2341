"""An attached `run` or `attach`: it stands for the job, passing on streams, signals and ^Z until the job ends."""

import errno
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sojourn.cli import keyboard, output
from sojourn.cli.control import notify
from sojourn.cli.stdin_relay import StdinRelay
from sojourn.client.connection import Client
from sojourn.entry_point import say
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.reasons import ReasonCode
from sojourn.model.signals import SignalAction
from sojourn.model.tasks import StreamPosition, TaskInfo

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_LOOK_SECONDS = 2.0
_ATTEND_SECONDS = 10.0
_KEEPER_PID = 1
_FRESH = task_requests.Attachment(0, 0, 0)


class Detached(Exception):
    """The job goes on, and the command ends with this status."""


def block_signals() -> set[int]:
    """Before the job exists, so that a ^C during its start reaches it too, and leaves no job behind."""
    heeded = {number for number in (*_PASSED_ON, signal.SIGTSTP) if signal.getsignal(number) != signal.SIG_IGN}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*heeded, signal.SIGWINCH, signal.SIGTTIN, signal.SIGTTOU})
    return {*heeded, signal.SIGWINCH}


def status_of(tasks: Sequence[TaskInfo]) -> int:
    """That of the first to fail."""
    for task in sorted(tasks, key=lambda task: task.ended_at or 0):
        wrapper = [reason for reason in task.reasons if reason.code == ReasonCode.WRAPPER]
        if task.exit_code is None:
            raise SojournError(" ".join([f"{task.task} is lost.", *(reason.message for reason in task.reasons)]))
        if wrapper:
            raise SojournError(f"{task.task} on {task.host}: {wrapper[0].message}")
        for reason in (
            reason for reason in task.reasons if reason.code in (ReasonCode.NOT_STARTED, ReasonCode.VACATED)
        ):
            say(f"sojourn: {reason.message}")
        if task.exit_code:
            return task.exit_code
    return 0


class Follower:
    """Copies the output of some tasks until all have ended. With `whole_job`, also that of those which join them."""

    def __init__(self, tasks: Sequence[TaskInfo], *, whole_job: bool, label: bool) -> None:
        self._first, self._job, self._whole_job = tasks, tasks[0].job, whole_job
        self._client, self._merger = Client(), output.Merger(label=label)
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: dict[str, TaskInfo | None] = {}  # None until it has ended

    def run(self) -> list[TaskInfo]:
        self._follow(self._first)
        looked_at = time.monotonic()
        while None in self._tasks.values():
            with suppress(queue.Empty):
                self._events.get(timeout=_LOOK_SECONDS)()
            if self._whole_job and (None not in self._tasks.values() or time.monotonic() - looked_at > _LOOK_SECONDS):
                looked_at = time.monotonic()
                with suppress(SojournError):
                    self._follow([task for task in self._client.call(commands.Find(self._job)) if not task.inner])
        return [task for task in self._tasks.values() if task]

    def _follow(self, tasks: Sequence[TaskInfo]) -> None:
        fresh = [task for task in tasks if task.task not in self._tasks]
        self._tasks |= dict.fromkeys(task.task for task in fresh)
        self._merger.by_lines |= len(self._tasks) > 1 and not self._first[0].tty
        for task in fresh:
            self._in_thread(self._copy, task)

    def _copy(self, task: TaskInfo) -> None:
        self._ended(task, output.copy(task, self._merger, follow=True))

    def _ended(self, task: TaskInfo, ended: TaskInfo | None) -> None:
        self._events.put(lambda: self._tasks.update({task.task: ended}))

    def _in_thread(self, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except (SojournError, OSError, Detached) as error:
                self._events.put(_raising(error))

        threading.Thread(target=guarded, daemon=True).start()


class Session(Follower):
    def __init__(
        self, tasks: Sequence[TaskInfo], heeded: set[int], *, fresh: bool, whole_job: bool, label: bool, escape: bytes
    ) -> None:
        """A `fresh` one is the `run` that started them."""
        super().__init__(tasks, whole_job=whole_job, label=label)
        self._heeded, self._fresh, self._leader = heeded, fresh, tasks[0]
        self._only = () if whole_job else tuple(task.task for task in tasks)
        self._redraw, self._resizing = not fresh, threading.Lock()
        self._keyboard = keyboard.Keyboard(raw=self._leader.tty, escape=escape, on_foreground=self._resize_soon)

    def run(self) -> list[TaskInfo]:
        self._in_thread(self._await_signals)
        self._in_thread(self._attend)
        self._keyboard.reclaim()
        try:
            return super().run()
        except OSError as error:
            if error.errno == errno.EIO:  # the terminal has hung up, and a job that survived that goes on
                self._pass_on_pending()
                raise Detached(128 + signal.SIGHUP) from None
            # The command itself would have met this error. It gets what a closed pipe gives, and may not outlive it.
            with suppress(SojournError):
                notify(self._client, self._job, SignalAction.SIGNAL, signal.SIGPIPE, only=self._only)
                self._client.call(task_requests.WaitForTask(self._leader.task))
                notify(self._client, self._job, SignalAction.CANCEL, only=self._only)
            raise
        except SojournError as error:
            if error.kind is ErrorKind.REFUSED:
                raise
            raise SojournError(f"{error} The job may still be running; its id is {self._job}.") from None
        finally:
            self._keyboard.release()

    def _copy(self, task: TaskInfo) -> None:
        attachment = _FRESH
        if not self._fresh:
            attachment = Client().insist(task_requests.Attach(task.task), say, 60.0, (ErrorKind.UNKNOWN,))
        on_rewind: Callable[[StreamPosition], None] = lambda _: None  # noqa: E731
        if task is self._leader:
            feeder = StdinRelay(task, attachment)
            on_rewind = feeder.rewind
            self._in_thread(feeder.run)
            self._in_thread(self._read_input, feeder)
        copy = partial(output.copy, follow=True, attachment=attachment, on_stop=self._typed_stop, on_rewind=on_rewind)
        self._ended(task, copy(task, self._merger))

    def _read_input(self, feeder: StdinRelay) -> None:
        escape = self._keyboard.escape
        while (data := self._keyboard.read()) or os.isatty(0):
            if escape and escape in data:
                self._keyboard.release()
                say(f"sojourn: {self._job} goes on. `sojourn attach {self._job}` returns to it.")
                raise Detached(0)
            feeder.give(data)
        feeder.give(b"")

    def _attend(self) -> None:
        client = Client()
        while True:
            time.sleep(_ATTEND_SECONDS)
            for task in [task for task, ended in self._tasks.copy().items() if not ended]:
                with suppress(SojournError):
                    client.call(task_requests.KeepAttached(task))

    def _await_signals(self) -> None:
        while True:
            received = signal.sigwaitinfo(self._heeded)
            # Inside a job, what Sojourn sends to all its processes has reached our tasks by itself.
            if not (self._leader.inner and self._fresh and received.si_pid == _KEEPER_PID):
                self._events.put(partial(self._heed, received.si_signo))

    def _pass_on_pending(self) -> None:
        with suppress(queue.Empty, SojournError, OSError, Detached):
            while True:
                self._events.get(timeout=0.2)()

    def _heed(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._resize_soon()
        elif number == signal.SIGTSTP:
            self._suspend()
        elif self._notify(SignalAction.SIGNAL, number):
            self._in_thread(self._leave_if_killed_by, number)
        else:
            raise Detached(128 + number)

    def _leave_if_killed_by(self, number: int) -> None:
        """The command itself would be gone now, however slowly its output is being read."""
        time.sleep(_LOOK_SECONDS)
        with suppress(SojournError):
            tasks = [task for task in Client().call(commands.Find(self._job)) if task.task in self._tasks]
            if all(task.ended for task in tasks) and any(task.exit_code == 128 + number for task in tasks):
                raise Detached(128 + number)

    def _typed_stop(self) -> None:
        self._keyboard.release()
        os.kill(0, signal.SIGTSTP)  # as our own terminal would have done

    def _suspend(self) -> None:
        self._keyboard.release()
        self._notify(SignalAction.SUSPEND)
        signal.pthread_kill(threading.get_ident(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})  # here we stop, until `fg` or `bg`
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
        self._keyboard.reclaim()
        self._notify(SignalAction.RESUME)

    def _resize_soon(self) -> None:
        def resize(redraw: bool) -> None:
            with self._resizing, suppress(SojournError):  # one at a time, so that the last size wins
                Client().insist(
                    task_requests.Resize(self._leader.task, keyboard.window(), redraw), lambda _: None, 60.0
                )

        if self._leader.tty and any(map(os.isatty, (0, 1, 2))):
            self._in_thread(resize, self._redraw)
            self._redraw = False

    def _notify(self, verb: SignalAction, number: int = 0) -> bool:
        try:
            if not notify(self._client, self._job, verb, number, only=self._only) and verb is SignalAction.SIGNAL:
                raise SojournError(f"{self._job} has no process to signal: it has ended, or is checkpointed.")
        except SojournError as error:
            self._keyboard.release()
            say(f"sojourn: {error}")
            self._keyboard.reclaim()
            return False
        return True


def _raising(error: Exception) -> Callable[[], None]:
    def event() -> None:
        raise error

    return event
