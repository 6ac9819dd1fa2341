"""Makes RLIMIT_CPU count the time that a process has used on earlier hosts.

The kernel counts from zero in a restored process, and nobody can set its counter. So the keeper adds the earlier time,
and does what the kernel would: at the soft limit it sends SIGXCPU and raises that limit by a second, and at the hard
limit it sends SIGKILL.
"""

import asyncio
import math
import os
import re
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sojourn.background import spawn
from sojourn.cgroups import read
from sojourn.model import Record
from sojourn_migrator import strays
from sojourn_migrator.keeper.protocol import FIRST_TASK_PID
from sojourn_migrator.supplements.attributes import status
from sojourn_migrator.supplements.base import Processes, Stopped, Supplement

_SHORTEST_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.1, 0.5
_START_TICKS = 19
_LIMIT = re.compile(r"Max cpu time +(\w+) +(\w+)")


class Used(Record, frozen=True):
    seconds: float
    is_limited: bool


class _Account:
    """The earlier time of one process."""

    def __init__(self, pid: int, used_seconds: float) -> None:
        self._pid, self._started = pid, _started(pid)
        self._counted_seconds = _counted_seconds(pid)  # by the kernel, at the last check. So far it is CRIU's work.
        self._earlier_seconds = max(0, used_seconds - self._counted_seconds)
        self._soft_seconds = _limit(pid)[0]

    def earlier_seconds(self, soft_seconds: float) -> float:
        """A program that sets a limit which it had passed already has reckoned that from its own, restarted counter."""
        is_passed = self._soft_seconds != soft_seconds <= self._earlier_seconds + self._counted_seconds
        if is_passed or _started(self._pid) != self._started:  # or its PID is another's by now
            self._earlier_seconds = 0
        self._soft_seconds = soft_seconds
        return self._earlier_seconds

    def enforce(self) -> float | None:
        """Return the seconds until the next check, or None if the kernel's own count will do from now on."""
        pid, counted = self._pid, _counted_seconds(self._pid)
        if counted == self._counted_seconds:
            return _IDLE_PAUSE_SECONDS if self._soft_seconds < math.inf else math.inf
        soft, hard = _limit(pid)
        if not (earlier := self.earlier_seconds(soft)):
            return None
        self._counted_seconds, used = counted, earlier + counted
        if used < soft:
            return (soft - used) / (os.cpu_count() or 1)
        # A dump must not see the raised limit without the signal, nor the process get the kernel's signal as well.
        if _is_traced_by_keeper(pid) or counted > soft - _SHORTEST_PAUSE_SECONDS:
            return _IDLE_PAUSE_SECONDS
        if used >= hard:
            os.kill(pid, signal.SIGKILL)
            return None
        self._soft_seconds += 1
        _raise_soft_limit(pid, int(soft) + 1, resource.RLIM_INFINITY if hard == math.inf else int(hard))
        os.kill(pid, signal.SIGXCPU)
        return 0


class CpuLimit(Supplement[dict[int, Used]]):
    name = "cpu-limit"
    saved_as = dict[int, Used]

    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}  # a keeper has only one task

    def look(self, task: Processes) -> str | None:
        return "it has a limit on CPU time" if any(_limit(pid)[0] < math.inf for pid in task.pids) else None

    async def save(self, task: Stopped) -> dict[int, Used]:
        saved = {}
        for pid in set(task.threads.values()):
            soft = _limit(pid)[0]
            earlier = self._accounts[pid].earlier_seconds(soft) if pid in self._accounts else 0
            saved[pid] = Used(earlier + _counted_seconds(pid), soft < math.inf)
        return saved

    def is_needed(self, saved: dict[int, Used]) -> bool:
        return any(used.is_limited for used in saved.values())

    async def restore(self, task: Stopped, saved: dict[int, Used]) -> None:
        self._accounts = {pid: _Account(pid, used.seconds) for pid, used in saved.items()}
        spawn(self._enforce())

    async def _enforce(self) -> None:
        pauses = [0.0]
        while self._accounts:
            await asyncio.sleep(max(min(_LONGEST_PAUSE_SECONDS, *pauses), _SHORTEST_PAUSE_SECONDS))
            pauses = []
            for pid, account in list(self._accounts.items()):
                pause = None
                with suppress(OSError):  # it has ended
                    pause = account.enforce()
                if pause is None:
                    del self._accounts[pid]
                else:
                    pauses.append(pause)


def _raise_soft_limit(pid: int, soft: int, hard: int) -> None:
    try:
        resource.prlimit(pid, resource.RLIMIT_CPU, (soft, hard))
    except PermissionError:  # without CAP_SYS_RESOURCE, only the same real ids may
        uid, gid = (int(status.of(pid).get(name, "0").split()[0]) for name in ("Uid", "Gid"))
        with suppress(PermissionError), _real_ids(uid, gid):
            resource.prlimit(pid, resource.RLIMIT_CPU, (soft, hard))


@contextmanager
def _real_ids(uid: int, gid: int) -> Iterator[None]:
    """The effective ids stay root's, and with them every capability."""
    try:
        os.setresgid(gid, -1, -1)
        os.setresuid(uid, -1, -1)
        yield
    finally:
        os.setresuid(0, -1, -1)
        os.setresgid(0, -1, -1)


def _is_traced_by_keeper(pid: int) -> bool:
    tracer = int(status.of(pid).get("TracerPid", 0))
    return bool(tracer) and (tracer < FIRST_TASK_PID or strays.stat_fields(tracer)[1:2] == [str(os.getpid())])


def _counted_seconds(pid: int) -> float:
    """Read the clock that the kernel compares with the limit: the user and system time of all threads."""
    return time.clock_gettime(~pid << 3)


def _limit(pid: int) -> tuple[float, float]:
    match = _LIMIT.search(read(f"/proc/{pid}/limits"))
    soft, hard = (float(text) if text.isdigit() else math.inf for text in (match.groups() if match else ("", "")))
    return soft, hard


def _started(pid: int) -> list[str]:
    return strays.stat_fields(pid)[_START_TICKS : _START_TICKS + 1]
