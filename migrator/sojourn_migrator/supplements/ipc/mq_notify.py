"""Carries the request that `mq_notify` has registered for a POSIX message queue.

The kernel shows a request's process and signal, but not the value that the signal is to carry. The keeper therefore
triggers the signal, takes it from the stopped process, and registers the request again in that process.
"""

import os
import re
import struct
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU

from msgspec.structs import replace

from sojourn.model.reasons import ReasonCode
from sojourn.model.record import Record
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.refusal import TRANSIENT, display_path
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, TaskProcesses

CODE = ReasonCode.MESSAGE_QUEUE
_SILENT, _BY_THREAD = 1, 2  # SIGEV_NONE and SIGEV_THREAD
_JOB_CONTROL = (SIGKILL, SIGSTOP, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU)
_STATUS = re.compile(rb"NOTIFY:(\d+) +SIGNO:(\d+) +NOTIFY_PID:([1-9]\d*)")
_EVENT, _SIGINFO = struct.Struct("Qii48x"), struct.Struct("24xQ96x")


class NotifyRequest(Record, frozen=True):
    """Records a process's mq_notify request for one queue."""

    pid: int
    fd: int
    kind: int
    signal: int
    value: int = 0


def find(task: TaskProcesses, fd: int, descriptors: list[Descriptor]) -> NotifyRequest | None:
    """Return a queue's request, given the caller's descriptor of the queue and the task's descriptors.

    A request ends when its process closes any descriptor of the queue, so there is none without `descriptors`.
    """
    if not (descriptors and (status := _STATUS.search(os.pread(fd, 256, 0)))):
        return None
    kind, number, pid = map(int, status.groups())
    own = next((file.fd for file in descriptors if file.pid == pid), None)
    subject = f"awaits a message in {display_path(descriptors[0].target)} with mq_notify"
    if own is None or kind == _BY_THREAD or number in _JOB_CONTROL or not remote_syscalls.SUPPORTED:
        problem = f"{subject}, which can be saved only on x86-64, and not with SIGEV_THREAD or a signal of job control."
        raise task.refusal(CODE, pid, f"{problem} The task can move once that request has ended.")
    if process_info.has_signal(masks := task.statuses.get(pid, {}), number, "SigPnd", "ShdPnd"):
        problem = f"{subject}, and has the same signal pending. The task can move once it has received that signal."
        raise task.refusal(CODE if process_info.has_signal(masks, number, "SigBlk") else TRANSIENT, pid, problem)
    return NotifyRequest(pid, own, kind, number)


async def check(task: StoppedTask, request: NotifyRequest) -> None:
    if not await task.tracer.can_call(request.pid):
        problem = "uses mq_notify, which can be saved only for an x86-64 program."
        raise task.refusal(CODE, request.pid, f"{problem} The task can move once that request has ended.")


async def with_value(task: StoppedTask, request: NotifyRequest) -> NotifyRequest:
    """Return the request with its value, taken from the signal that it has just sent. After an exec it sends none."""
    siginfo, mask = bytearray(_SIGINFO.size), struct.pack("Q", 1 << request.signal >> 1)
    if await task.tracer.call(request.pid, "rt_sigtimedwait", mask, siginfo, bytes(16), len(mask)) < 0:
        return replace(request, kind=_SILENT)
    return replace(request, value=_SIGINFO.unpack(siginfo)[0])


async def register(task: StoppedTask, request: NotifyRequest) -> None:
    event = _EVENT.pack(request.value, request.signal, request.kind)
    if result := await task.tracer.call(request.pid, "mq_notify", request.fd, event):
        raise OSError(-result, os.strerror(-result), "mq_notify")
