"""Refuses a task that has a Landlock sandbox. The kernel does not show its rules, so a copy would be without them.

Whatever its rules are, a sandboxed thread may not inspect a process outside its sandbox. So each thread is made to ask
about a target: a process outside any sandbox, which it would otherwise be allowed to inspect.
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
from sojourn_migrator.supplements.attributes import probing
from sojourn_migrator.supplements.base import Processes, Stopped, Supplement

_ASK_VERSION = 1
_CAP_SYS_ADMIN = 1 << 21
_NO_ROOT = 1
_START_SECONDS = 5.0


class Landlock(Supplement[None]):
    name = "landlock"

    def look(self, task: Processes) -> None:
        if not _kernel_has_landlock():
            return
        candidates = [thread for thread, fields in task.statuses.items() if _can_sandbox_itself(fields)]
        if candidates and not remote_syscalls.SUPPORTED:
            problem = "may be in a Landlock sandbox, which Sojourn can rule out only on x86-64."
            raise task.refusal(ReasonCode.CONFINED, task.threads[candidates[0]], f"{problem} {REMEDY_END}")
        if task.shepherd is not None:  # a target of the migrator's would give the task a way out of its pod
            shepherd = process_info.status_fields(task.shepherd)
            candidates = [thread for thread in candidates if _rights(task.statuses[thread]) == _rights(shepherd)]
        candidates.sort(key=lambda thread: task.statuses[thread]["NoNewPrivs"] == "0")
        with ExitStack() as stack:
            targets = _Targets(task, stack)

            async def probe(tracer: remote_syscalls.Tracer, pid: int, thread: int) -> None:
                is_unchanged = _rights(process_info.status_fields(thread)) == _rights(task.statuses[thread])
                if is_unchanged and await tracer.calls([targets.usual(thread)]) == [-errno.EPERM]:
                    raise _sandboxed(task, pid)

            probing.visit({thread: task.threads[thread] for thread in candidates}, probe)

    async def save(self, task: Stopped) -> None:
        # A thread may have made its sandbox with capabilities that it has given up since.
        had_rights = task.isolation.may_have_had_capabilities(task.spec.user)
        candidates = [thread for thread, fields in task.statuses.items() if had_rights or _can_sandbox_itself(fields)]
        if not candidates or not _kernel_has_landlock():
            return
        if not remote_syscalls.SUPPORTED:
            self.look(task)
            return
        with ExitStack() as stack:
            targets, left = _Targets(task, stack), candidates
            for ask in (targets.usual, targets.made_for):
                results = await task.tracer.calls([ask(thread) for thread in left])
                left = [thread for thread, result in zip(left, results, strict=True) if result != -errno.EFAULT]
        if left:
            raise _sandboxed(task, task.threads[left[0]])


class _Targets:
    """Each method returns the call with which a thread asks about a target."""

    def __init__(self, task: Processes, stack: ExitStack) -> None:
        self._task, self._stack = task, stack
        self._made: dict[tuple[int, int], int] = {}
        self._shepherd = task.shepherd and int(process_info.status_fields(task.shepherd).get("NSpid", "0").split()[-1])

    def usual(self, thread: int) -> Syscall:
        """The shepherd costs nothing, but a thread with other ids or fewer capabilities may not inspect it."""
        return self._call(thread, self._shepherd) if self._shepherd else self.made_for(thread)

    def made_for(self, thread: int) -> Syscall:
        uid, gid = (int(self._task.statuses[thread][name].split()[0]) for name in ("Uid", "Gid"))
        if (uid, gid) not in self._made:
            self._made[uid, gid] = self._stack.enter_context(_target(uid, gid))
        return self._call(thread, self._made[uid, gid])

    def _call(self, thread: int, target: int) -> Syscall:
        # With no place for its answer, the call fails with EFAULT where it is permitted.
        return self._task.syscall(thread, "get_robust_list", target, 0, 0)


@contextmanager
def _target(uid: int, gid: int) -> Iterator[int]:
    """Run an idle process with these ids, no capabilities and none of the daemon's keys.

    Its user may trace it. It cannot fork, so nothing of that user's stays behind in the daemon's cgroup.
    """

    def start() -> subprocess.Popen[bytes]:
        privileges.join_new_keyring()
        syscalls.prctl(syscalls.PR_SET_SECUREBITS, _NO_ROOT)
        silent = subprocess.DEVNULL
        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=silent, stderr=silent, cwd="/", env=TOOL_ENVIRONMENT,
            user=uid, group=gid, extra_groups=(), start_new_session=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NPROC, (0, 0)),  # noqa: PLW1509
        )  # fmt: skip

    with ThreadPoolExecutor(1) as pool:  # what `start` gives up is lost only to that thread
        process = pool.submit(start).result()
    with process:
        try:
            _await_program(process.pid, uid)
            yield process.pid
        finally:
            process.kill()


def _await_program(pid: int, uid: int) -> None:
    """`Popen` returns in the middle of the exec, when the process still has its former rights."""
    deadline = time.monotonic() + _START_SECONDS
    while not read(f"/proc/{pid}/cmdline") or os.stat(f"/proc/{pid}/status").st_uid != uid:
        if time.monotonic() > deadline:
            raise SojournError("The process that tests for a Landlock sandbox did not start.")
        time.sleep(0.0002)


@cache
def _kernel_has_landlock() -> bool:
    try:
        return syscall("landlock_create_ruleset", 0, 0, _ASK_VERSION) > 0
    except OSError as error:  # any other error is that of a filter on this daemon, which a plain process need not have
        return error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP)


def _can_sandbox_itself(fields: dict[str, str]) -> bool:
    return fields["NoNewPrivs"] != "0" or bool(int(fields["CapPrm"], 16) & _CAP_SYS_ADMIN)


def _rights(fields: dict[str, str]) -> list[str | None]:
    return [fields.get(name) for name in ("Uid", "Gid", "CapPrm", "CapEff")]


def _sandboxed(task: Processes, pid: int) -> Refusal:
    return task.refusal(ReasonCode.CONFINED, pid, f"is in a Landlock sandbox, which a move would lift. {REMEDY_END}")
