"""Keeps a stopped process stopped, without notifying its parent a second time.

CRIU only sends the copy a stop signal. The process would first take its other pending signals, and its parent would get
another SIGCHLD and another report from `wait`.
"""

import os
import struct
from signal import SIGCHLD

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses

_CHILD_MASK, _NO_TIME = struct.pack("Q", 1 << SIGCHLD - 1), bytes(16)


class StoppedProcess(Record, frozen=True):
    """Records that a signal has stopped a process, and what its parent knows of that."""

    pid: int
    signal: int
    parent: int | None  # None if the parent is the shepherd, or is outside the task
    reported: bool  # whether `wait` has reported the stop to the parent


class StoppedProcesses(Supplement[list[StoppedProcess]]):
    """Stops each process again in the copy, and consumes the notifications that this causes in its parent."""

    name = "stopped-children"

    def inspect(self, task: TaskProcesses) -> str | None:
        for pid in task.pids:
            if (fields := process_info.stat_fields(pid)) and fields[0] == "T" and _parent(task, fields):
                if not remote_syscalls.SUPPORTED:
                    problem = "is stopped, which only on x86-64 can be restored without its parent noticing."
                    raise task.refusal(ReasonCode.FAMILY, pid, f"{problem} The task can move once it is continued.")
                return "it has a stopped child"
        return None

    async def save(self, task: StoppedTask) -> list[StoppedProcess] | None:
        pids, stops = [pid for pid in task.pids if pid != task.shepherd and remote_syscalls.SUPPORTED], []
        for pid, number in (await task.tracer.stop_signals(pids)).items():
            # The exit code in these fields is the stop signal until `wait` has reported the stop.
            fields = process_info.stat_fields(pid)
            parent = _parent(task, fields)
            if parent is None or await task.tracer.can_call(parent):
                stops.append(StoppedProcess(pid, number, parent, reported=fields[49] == "0"))
        return stops or None

    def is_needed(self, saved: list[StoppedProcess]) -> bool:
        return any(stop.parent for stop in saved)

    async def restore(self, task: StoppedTask, saved: list[StoppedProcess]) -> None:
        without_sigchld = {stop.parent for stop in saved if stop.parent and not _has_sigchld(stop.parent)}
        for stop in saved:
            await task.tracer.stop(process_info.threads(stop.pid), stop.signal)
            if stop.parent and stop.reported:
                await task.tracer.call(stop.parent, "wait4", stop.pid, 0, os.WUNTRACED | os.WNOHANG)
        for parent in filter(_has_sigchld, without_sigchld):
            await task.tracer.call(parent, "rt_sigtimedwait", _CHILD_MASK, 0, _NO_TIME, len(_CHILD_MASK))


def _parent(task: TaskProcesses, fields: list[str]) -> int | None:
    parent = int(fields[1])
    return parent if parent in task.pids and parent != task.shepherd else None


def _has_sigchld(pid: int) -> bool:
    return process_info.has_signal(process_info.status_fields(pid), SIGCHLD, "ShdPnd")
