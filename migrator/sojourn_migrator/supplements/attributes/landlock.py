"""Refuses a task that has a Landlock sandbox. The kernel does not show the rules, so a copy would not be sandboxed.

Whatever its rules are, a sandboxed thread may not inspect a process outside its sandbox. Each thread is therefore made
to inspect a target: a process outside any sandbox, which the thread would otherwise be allowed to inspect.
"""

import errno
import os
import resource
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from sojourn.errors import SojournError
from sojourn.model.reasons import ReasonCode
from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn_migrator.linux import privileges, process_info, remote_syscalls, syscalls
from sojourn_migrator.linux.child_processes import TOOL_ENVIRONMENT
from sojourn_migrator.linux.remote_syscalls import Syscall
from sojourn_migrator.refusal import REMEDY_END, Refusal
from sojourn_migrator.supplements.attributes import live_probe
from sojourn_migrator.supplements.base import StoppedTask, Supplement, TaskProcesses

_QUERY_VERSION = 1
_CAP_SYS_ADMIN = 1 << 21
_SECBIT_NOROOT = 1
_START_SECONDS = 5.0


class LandlockCheck(Supplement[None]):
    """Checks that no thread is in a Landlock sandbox, and saves no state."""

    name = "landlock"

    def inspect(self, task: TaskProcesses) -> None:
        if not _kernel_has_landlock():
            return
        candidates = [thread for thread, fields in task.statuses.items() if _can_sandbox_itself(fields)]
        if candidates and not remote_syscalls.SUPPORTED:
            problem = "may be in a Landlock sandbox, which Sojourn can rule out only on x86-64."
            raise task.refusal(ReasonCode.CONFINED, task.threads[candidates[0]], f"{problem} {REMEDY_END}")
        # A target that the migrator started would give the task a way out of its pod, so only the shepherd is used.
        if task.shepherd is not None:
            shepherd = process_info.status_fields(task.shepherd)
            candidates = [thread for thread in candidates if _creds(task.statuses[thread]) == _creds(shepherd)]
        candidates.sort(key=lambda thread: task.statuses[thread]["NoNewPrivs"] == "0")
        with ExitStack() as stack:
            targets = _Targets(task, stack)

            async def probe(tracer: remote_syscalls.Tracer, pid: int, thread: int) -> None:
                is_unchanged = _creds(process_info.status_fields(thread)) == _creds(task.statuses[thread])
                if is_unchanged and await tracer.calls([targets.cheapest(thread)]) == [-errno.EPERM]:
                    raise _sandboxed(task, pid)

            live_probe.run({thread: task.threads[thread] for thread in candidates}, probe)

    async def save(self, task: StoppedTask) -> None:
        # A thread may have created its sandbox with capabilities that it has since dropped.
        had_caps = task.isolation.may_have_had_capabilities(task.spec.user)
        candidates = [thread for thread, fields in task.statuses.items() if had_caps or _can_sandbox_itself(fields)]
        if not candidates or not _kernel_has_landlock():
            return
        if not remote_syscalls.SUPPORTED:
            self.inspect(task)
            return
        with ExitStack() as stack:
            targets, left = _Targets(task, stack), candidates
            for make_call in (targets.cheapest, targets.with_same_ids):
                results = await task.tracer.calls([make_call(thread) for thread in left])
                left = [thread for thread, result in zip(left, results, strict=True) if result != -errno.EFAULT]
        if left:
            raise _sandboxed(task, task.threads[left[0]])


class _Targets:
    """Provides the targets. Each method returns the system call with which a thread inspects a target."""

    def __init__(self, task: TaskProcesses, stack: ExitStack) -> None:
        self._task, self._stack = task, stack
        self._started: dict[tuple[int, int], int] = {}
        self._shepherd = task.shepherd and int(process_info.status_fields(task.shepherd).get("NSpid", "0").split()[-1])

    def cheapest(self, thread: int) -> Syscall:
        """Target the shepherd if there is one. A thread with other ids or fewer capabilities may not inspect it."""
        return self._call(thread, self._shepherd) if self._shepherd else self.with_same_ids(thread)

    def with_same_ids(self, thread: int) -> Syscall:
        """Target a process that is started with the thread's own ids."""
        uid, gid = (int(self._task.statuses[thread][name].split()[0]) for name in ("Uid", "Gid"))
        if (uid, gid) not in self._started:
            self._started[uid, gid] = self._stack.enter_context(_target_process(uid, gid))
        return self._call(thread, self._started[uid, gid])

    def _call(self, thread: int, target: int) -> Syscall:
        # The call has no buffer for its answer, so it fails with EFAULT if it is permitted.
        return self._task.syscall(thread, "get_robust_list", target, 0, 0)


@contextmanager
def _target_process(uid: int, gid: int) -> Iterator[int]:
    """Run an idle process with these ids, no capabilities and none of the daemon's keys, and yield its PID.

    The user may trace this process. It cannot fork, so none of the user's code can stay behind in the daemon's cgroup.
    """

    def start() -> subprocess.Popen[bytes]:
        privileges.join_new_keyring()
        syscalls.prctl(syscalls.PR_SET_SECUREBITS, _SECBIT_NOROOT)
        devnull = subprocess.DEVNULL
        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, cwd="/", env=TOOL_ENVIRONMENT,
            user=uid, group=gid, extra_groups=(), start_new_session=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NPROC, (0, 0)),  # noqa: PLW1509
        )  # fmt: skip

    with ThreadPoolExecutor(1) as pool:  # The privileges that `start` drops are lost only to this thread.
        process = pool.submit(start).result()
    with process:
        try:
            _await_program(process.pid, uid)
            yield process.pid
        finally:
            process.kill()


def _await_program(pid: int, uid: int) -> None:
    """Wait until the exec is complete. `Popen` returns earlier, while the process still has its former privileges."""
    deadline = time.monotonic() + _START_SECONDS
    while not read(f"/proc/{pid}/cmdline") or os.stat(f"/proc/{pid}/status").st_uid != uid:
        if time.monotonic() > deadline:
            raise SojournError("The process that tests for a Landlock sandbox did not start.")
        time.sleep(0.0002)


@cache
def _kernel_has_landlock() -> bool:
    try:
        return syscall("landlock_create_ruleset", 0, 0, _QUERY_VERSION) > 0
    # Any other error comes from a seccomp filter on this daemon, which a plain process need not have.
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP)


def _can_sandbox_itself(fields: dict[str, str]) -> bool:
    return fields["NoNewPrivs"] != "0" or bool(int(fields["CapPrm"], 16) & _CAP_SYS_ADMIN)


def _creds(fields: dict[str, str]) -> list[str | None]:
    return [fields.get(name) for name in ("Uid", "Gid", "CapPrm", "CapEff")]


def _sandboxed(task: TaskProcesses, pid: int) -> Refusal:
    return task.refusal(ReasonCode.CONFINED, pid, f"is in a Landlock sandbox, which a move would lift. {REMEDY_END}")
