"""Stops single threads of a running task for an instant, to read state that only a thread itself can read.

A stop cuts some calls short, such as a write to a full pipe or a long `epoll_wait`. A thread in such a call is skipped,
and so is any thread that remains when the time is up. The keeper examines every thread again during the freeze.
"""

import asyncio
import errno
import os
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.system.cgroups import Cgroup
from sojourn.system.libc import X86_64
from sojourn.system.procfs import read
from sojourn_migrator.linux import process_info, remote_syscalls, syscalls
from sojourn_migrator.native import programs
from sojourn_migrator.supplements.process.interrupted_calls import ERESTARTNOHAND

# A probe is called with the tracer, the PID and the thread id.
ThreadProbe = Callable[[remote_syscalls.Tracer, int, int], Awaitable[None]]

_BUDGET_SECONDS = 1.5
_PAUSE_SECONDS = 0.002
_LONGEST_AWAITED_MS = 1000
_NAMES = {number: name for name, number in X86_64.items()}
# The kernel resumes these calls after a stop.
_RESUMED = {
    "poll", "select", "pause", "nanosleep", "wait4", "msgsnd", "msgrcv", "fcntl", "flock", "rt_sigsuspend", "futex",
    "restart_syscall", "clock_nanosleep", "mq_timedsend", "mq_timedreceive", "waitid", "pselect6", "ppoll",
    "futex_waitv",
}  # fmt: skip
_READS = {"read", "readv"}
_SOCKET_WAITS = {"accept", "recvfrom", "recvmsg", "accept4"}
_EPOLL_WAITS = {"epoll_wait", "epoll_pwait"}
# These calls fail with EINTR after a stop, and have done nothing by then.
# Each is mapped to the index of the argument that points to its timeout.
_FAILING_WITH_EINTR = {"semop": None, "rt_sigtimedwait": 2, "semtimedop": 3, "epoll_pwait2": 3}


def run(threads: dict[int, int], probe: ThreadProbe) -> None:
    """Run the probe on each thread that can be stopped unnoticed. `threads` maps thread ids to PIDs. This blocks."""
    if threads and remote_syscalls.SUPPORTED:
        asyncio.run(_visit(threads, probe))


async def _visit(threads: dict[int, int], probe: ThreadProbe) -> None:
    deadline = time.monotonic() + _BUDGET_SECONDS
    waiting: dict[int, str | None] = dict.fromkeys(threads)
    while waiting:
        for thread, earlier in list(waiting.items()):
            if time.monotonic() > deadline:
                return
            del waiting[thread]
            pid = threads[thread]
            if (timeout_ms := _restarted_timeout_ms(pid, thread)) is None or timeout_ms > _LONGEST_AWAITED_MS:
                continue
            # A wait that has only just begun loses nothing by a restart. A change in schedstat shows that a new one has
            # begun.
            switches = read(f"/proc/{pid}/task/{thread}/schedstat")
            if timeout_ms and earlier in (None, switches):
                waiting[thread] = switches
            elif not _is_frozen(pid):
                await _stop_and_probe(probe, pid, thread)
        await asyncio.sleep(_PAUSE_SECONDS if waiting else 0)


def _restarted_timeout_ms(pid: int, thread: int) -> int | None:
    """Return the timeout that a stop would restart, 0 if there is none, or None if a stop might do worse harm."""
    folder = f"/proc/{pid}/task/{thread}"
    words, state = read(f"{folder}/syscall").split(), read(f"{folder}/stat").rpartition(") ")[2][:1]
    if not words or state not in ("R", "S"):
        return None
    if len(words) < 7:  # The thread is running.
        return 0
    call, arguments = _NAMES.get(int(words[0]), ""), [int(word, 16) for word in words[1:7]]
    if call in _EPOLL_WAITS:
        return 0 if arguments[3] & 1 << 31 else arguments[3] & 0xFFFFFFFF
    if call in _FAILING_WITH_EINTR:
        return None if (index := _FAILING_WITH_EINTR[call]) and arguments[index] else 0
    if call in _READS | _SOCKET_WAITS:
        return 0 if _waits_without_timeout(pid, call, arguments) else None
    return 0 if call in _RESUMED else None


def _waits_without_timeout(pid: int, call: str, arguments: list[int]) -> bool:
    """Return whether a call waits for the first input on a descriptor, without a timeout."""
    with suppress(OSError):
        target = os.readlink(f"/proc/{pid}/fd/{arguments[0] & 0xFFFFFFFF}")
        if not target.startswith("socket:"):
            return target.startswith(("pipe:", "anon_inode:"))
        flags = {"recvfrom": arguments[3], "recvmsg": arguments[2]}.get(call, 0)
        with syscalls.borrowed_fd(pid, arguments[0] & 0xFFFFFFFF) as fd, socket.socket(fileno=os.dup(fd)) as sock:
            has_timeout = any(sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))
            wants_more = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) > 1 or flags & socket.MSG_WAITALL
        return not (has_timeout or wants_more)
    return False


def _is_frozen(pid: int) -> bool:
    """Return whether a process is frozen or has gone. A frozen thread would make no call until it was thawed."""
    if (path := process_info.cgroup_of(pid)) is None:
        return True
    return Cgroup(path).read("cgroup.freeze").strip() == "1" or "frozen 1" in Cgroup(path).read("cgroup.events")


async def _stop_and_probe(probe: ThreadProbe, pid: int, thread: int) -> None:
    with suppress(OSError, SojournError):  # The thread has ended, or another process traces it.
        async with remote_syscalls.seized(_start_seize, pid, thread) as tracer:
            registers = (await tracer.registers([thread]))[thread]
            repeatable = _NAMES.get(registers.orig_rax) in {*_EPOLL_WAITS, *_FAILING_WITH_EINTR}
            if repeatable and registers.cs == remote_syscalls.CS_64_BIT and registers.rax == -errno.EINTR:
                await tracer.set_registers({thread: registers._replace(rax=ERESTARTNOHAND)})
            if await tracer.can_call(thread):
                await probe(tracer, pid, thread)


def _start_seize(arguments: list[str], socket_fd: int) -> asyncio.Future[int]:
    program = programs.FOLDER / programs.SEIZE
    process = subprocess.Popen([program, *arguments], stdin=socket_fd, start_new_session=True)
    return asyncio.ensure_future(asyncio.to_thread(process.wait))
