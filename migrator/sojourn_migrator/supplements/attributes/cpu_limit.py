"""Makes RLIMIT_CPU count the CPU time that a process has used on earlier hosts.

The kernel counts from zero in a restored process, and nobody can set its counter. The keeper therefore adds the earlier
time itself, and does what the kernel would do: at the soft limit it sends SIGXCPU and raises that limit by a second,
and at the hard limit it sends SIGKILL.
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
from sojourn.model.record import Record
from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info
from sojourn_migrator.messages.keeper import FIRST_TASK_PID
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses

_SHORTEST_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.1, 0.5
_START_TICKS = 19
_LIMIT = re.compile(r"Max cpu time +(\w+) +(\w+)")


class UsedCpuTime(Record, frozen=True):
    """Records the CPU time that counts against a process's soft limit and against its hard limit."""

    soft_seconds: float
    hard_seconds: float


class _Enforcer:
    """Enforces the limits of one process, counting the CPU time that it has used on earlier hosts."""

    def __init__(self, pid: int, used: UsedCpuTime) -> None:
        self._pid, self._started, self._limits = pid, _started(pid), _limit(pid)
        # The kernel's count at the last check. The first value is CRIU's own work in the process.
        self._counted_seconds = _counted_seconds(pid)
        self._earlier = [max(0, seconds - self._counted_seconds) for seconds in (used.soft_seconds, used.hard_seconds)]

    def earlier_seconds(self) -> list[float]:
        """Return the earlier time that still counts against the soft limit and against the hard limit.

        It does not count against a limit that has changed, because the program may have computed that from its own
        counter.
        """
        # Another process may have the PID by now.
        limits, is_same = _limit(self._pid), _started(self._pid) == self._started
        self._earlier = [
            seconds if is_same and old == new < math.inf else 0
            for seconds, old, new in zip(self._earlier, self._limits, limits, strict=True)
        ]
        self._limits = limits
        return self._earlier

    def enforce(self) -> float | None:
        """Apply the limits. Return the seconds until the next check, or None if the kernel's own count now suffices."""
        pid, counted = self._pid, _counted_seconds(self._pid)
        if counted == self._counted_seconds:
            return _IDLE_PAUSE_SECONDS
        if not any(earlier := self.earlier_seconds()):
            return None
        self._counted_seconds, (soft, hard) = counted, self._limits
        soft_left, hard_left = (
            limit - counted - seconds if seconds else math.inf
            for limit, seconds in zip(self._limits, earlier, strict=True)
        )
        if min(soft_left, hard_left) > 0:
            return min(soft_left, hard_left) / (os.cpu_count() or 1)
        # A dump must not see the raised limit without the signal.
        if _is_traced_by_keeper(pid):
            return _IDLE_PAUSE_SECONDS
        if hard_left <= 0:
            os.kill(pid, signal.SIGKILL)
            return None
        if soft == hard or counted > soft - _SHORTEST_PAUSE_SECONDS:  # The kernel will send the signal itself.
            return _IDLE_PAUSE_SECONDS
        self._limits = (soft + 1, hard)
        _raise_soft_limit(pid, int(soft) + 1, resource.RLIM_INFINITY if hard == math.inf else int(hard))
        os.kill(pid, signal.SIGXCPU)
        return 0


class CpuLimit(Supplement[dict[int, UsedCpuTime]]):
    """Saves the CPU time of each process that has a limit, and enforces the limit after a restore."""

    name = "cpu-limit"

    def __init__(self) -> None:
        self._enforcers: dict[int, _Enforcer] = {}  # by PID; a keeper has only one task

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a limit on CPU time" if _limited_pids(task) else None

    async def save(self, task: StoppedTask) -> dict[int, UsedCpuTime] | None:
        saved = {}
        for pid in _limited_pids(task):
            earlier = self._enforcers[pid].earlier_seconds() if pid in self._enforcers else [0.0, 0.0]
            saved[pid] = UsedCpuTime(*(seconds + _counted_seconds(pid) for seconds in earlier))
        return saved or None

    async def restore(self, task: StoppedTask, saved: dict[int, UsedCpuTime]) -> None:
        self._enforcers = {pid: _Enforcer(pid, used) for pid, used in saved.items()}
        spawn(self._enforce())

    async def _enforce(self) -> None:
        pauses = [0.0]
        while self._enforcers:
            await asyncio.sleep(max(min(_LONGEST_PAUSE_SECONDS, *pauses), _SHORTEST_PAUSE_SECONDS))
            pauses = []
            for pid, enforcer in list(self._enforcers.items()):
                pause = None
                with suppress(OSError):  # The process has ended.
                    pause = enforcer.enforce()
                if pause is None:
                    del self._enforcers[pid]
                else:
                    pauses.append(pause)


def _limited_pids(task: TaskProcesses) -> list[int]:
    return [pid for pid in set(task.threads.values()) if _limit(pid)[0] < math.inf]


def _raise_soft_limit(pid: int, soft: int, hard: int) -> None:
    """Set the limits without forking, unlike `criu_launcher.fail_writes`, so that they change before SIGXCPU."""
    try:
        resource.prlimit(pid, resource.RLIMIT_CPU, (soft, hard))
    except PermissionError:  # Without CAP_SYS_RESOURCE, the caller must have the process's real ids.
        uid, gid = (int(process_info.status_fields(pid).get(name, "0").split()[0]) for name in ("Uid", "Gid"))
        with suppress(PermissionError), _real_ids(uid, gid):
            resource.prlimit(pid, resource.RLIMIT_CPU, (soft, hard))


@contextmanager
def _real_ids(uid: int, gid: int) -> Iterator[None]:
    """Run the block with these real ids. The effective ids stay root's, which keeps every capability."""
    try:
        os.setresgid(gid, -1, -1)
        os.setresuid(uid, -1, -1)
        yield
    finally:
        os.setresuid(0, -1, -1)
        os.setresgid(0, -1, -1)


def _is_traced_by_keeper(pid: int) -> bool:
    tracer = int(process_info.status_fields(pid).get("TracerPid", 0))
    return bool(tracer) and (tracer < FIRST_TASK_PID or process_info.stat_fields(tracer)[1:2] == [str(os.getpid())])


def _counted_seconds(pid: int) -> float:
    """Read the clock that the kernel compares with the limit: the user and system time of all threads."""
    return time.clock_gettime(~pid << 3)


def _limit(pid: int) -> tuple[float, float]:
    match = _LIMIT.search(read(f"/proc/{pid}/limits"))
    soft, hard = (float(text) if text.isdigit() else math.inf for text in (match.groups() if match else ("", "")))
    return soft, hard


def _started(pid: int) -> list[str]:
    return process_info.stat_fields(pid)[_START_TICKS : _START_TICKS + 1]
