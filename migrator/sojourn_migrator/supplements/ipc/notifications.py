"""Requests that `mq_notify` has made for a queue.

The kernel shows a request's process and signal, but not the value that the signal is to carry. So the keeper has the
signal sent, takes it from the stopped process, and makes the request again there.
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
from sojourn_migrator.supplements.base import Descriptor, Processes, Stopped

CODE = ReasonCode.MESSAGE_QUEUE
_SILENT, _BY_THREAD = 1, 2  # SIGEV_NONE and SIGEV_THREAD
_ACT_WHEN_SENT = (SIGKILL, SIGSTOP, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU)
_STATUS = re.compile(rb"NOTIFY:(\d+) +SIGNO:(\d+) +NOTIFY_PID:([1-9]\d*)")
_EVENT, _SIGINFO = struct.Struct("Qii48x"), struct.Struct("24xQ96x")


class Request(Record, frozen=True):
    pid: int
    fd: int
    kind: int
    signal: int
    value: int = 0


def find(task: Processes, fd: int, descriptors: list[Descriptor]) -> Request | None:
    """Takes our own descriptor of a queue, and the task's. A request ends when its process closes any of those."""
    if not (descriptors and (status := _STATUS.search(os.pread(fd, 256, 0)))):
        return None
    kind, number, pid = map(int, status.groups())
    own = next((one.fd for one in descriptors if one.pid == pid), None)
    subject = f"awaits a message in {display_path(descriptors[0].target)} with mq_notify"
    if own is None or kind == _BY_THREAD or number in _ACT_WHEN_SENT or not remote_syscalls.SUPPORTED:
        problem = f"{subject}, which can be saved only on x86-64, and not with SIGEV_THREAD or a signal of job control."
        raise task.refusal(CODE, pid, f"{problem} The task can move once that request has ended.")
    if process_info.has_signal(masks := task.statuses.get(pid, {}), number, "SigPnd", "ShdPnd"):
        problem = f"{subject}, and has the same signal pending. The task can move once it has taken that."
        raise task.refusal(CODE if process_info.has_signal(masks, number, "SigBlk") else TRANSIENT, pid, problem)
    return Request(pid, own, kind, number)


async def check(task: Stopped, request: Request) -> None:
    if not await task.tracer.can_call(request.pid):
        problem = "uses mq_notify, which can be saved only for an x86-64 program."
        raise task.refusal(CODE, request.pid, f"{problem} The task can move once that request has ended.")


async def complete(task: Stopped, request: Request) -> Request:
    """Takes the signal that the request has just sent. After an exec the kernel sends none."""
    told, mask = bytearray(_SIGINFO.size), struct.pack("Q", 1 << request.signal >> 1)
    if await task.tracer.call(request.pid, "rt_sigtimedwait", mask, told, bytes(16), len(mask)) < 0:
        return replace(request, kind=_SILENT)
    return replace(request, value=_SIGINFO.unpack(told)[0])


async def make(task: Stopped, request: Request) -> None:
    event = _EVENT.pack(request.value, request.signal, request.kind)
    if result := await task.tracer.call(request.pid, "mq_notify", request.fd, event):
        raise OSError(-result, os.strerror(-result), "mq_notify")
