"""Refuses a thread whose status file in /proc shows state that a move is not known to carry."""

import ctypes
import os
from contextlib import suppress
from signal import SIGTRAP

from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_RESTORED = """Name Umask State Tgid Pid PPid Uid Gid Groups NStgid NSpid NSpgid NSsid Threads SigQ SigPnd ShdPnd SigBlk
    SigIgn SigCgt CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Seccomp_filters THP_enabled VmLck
    Speculation_Store_Bypass SpeculationIndirectBranch x86_Thread_features x86_Thread_features_locked"""
# These fields are counters, or describe the host's processors and memory.
_HARMLESS = """Ngid TracerPid FDSize Kthread VmPeak VmSize VmHWM VmRSS RssAnon RssFile RssShmem VmData VmStk VmExe VmLib
    VmPTE VmSwap VmPin HugetlbPages CoreDumping Cpus_allowed Cpus_allowed_list Mems_allowed Mems_allowed_list
    voluntary_ctxt_switches nonvoluntary_ctxt_switches"""
_KNOWN = frozenset(f"{_RESTORED} {_HARMLESS}".split())
_SHARED_BY_THREADS = {syscalls.KCMP_FILES: "a table of descriptors", syscalls.KCMP_FS: "a working folder and umask"}
_NAMESPACES = ("mnt", "net", "uts", "ipc", "cgroup", "pid_for_children", "time_for_children")
_PR_SCHED_CORE = 62
_REMEDY = "The task can move once that has ended."


def unknown_fields(fields: dict[str, str], usual: dict[str, str]) -> list[str]:
    """Return the names of the fields that Sojourn does not know, and in which a thread differs from an ordinary one."""
    return [name for name in fields if name not in _KNOWN and fields[name] != usual.get(name)]


class StatusChecks(Supplement[None]):
    """Checks the status of every thread, and saves no state."""

    name = "status-checks"

    def inspect(self, task: TaskProcesses) -> None:
        usual = process_info.status_fields(task.shepherd or os.getpid())
        for thread, fields in task.statuses.items():
            pid = task.threads[thread]
            if "VmSize" not in fields or "VmSize" not in usual:  # The thread or the shepherd is exiting.
                continue
            for name in unknown_fields(fields, usual):
                known_as = " (linear address masking)" if name == "untag_mask" else ""
                problem = f"has {name} {fields[name]}{known_as} in its status, which Sojourn cannot carry."
                raise task.refusal(KERNEL_STATE, pid, f"{problem} {_REMEDY}")
            if process_info.has_signal(fields, SIGTRAP, "SigPnd", "ShdPnd"):
                problem = "has a SIGTRAP pending, a signal that CRIU needs for itself."
                raise task.refusal(KERNEL_STATE, pid, f"{problem} The task can move once that has been delivered.")
            if _has_core_cookie(thread):
                raise task.refusal(KERNEL_STATE, pid, f"uses core scheduling, which a move would lift. {_REMEDY}")
            if thread != pid and (unshared := _unshared_object(pid, thread, privileged=int(fields["CapPrm"], 16) > 0)):
                raise task.refusal(KERNEL_STATE, pid, f"has a thread with {unshared} of its own. {_REMEDY}")

    async def save(self, task: StoppedTask) -> None:
        self.inspect(task)


def _has_core_cookie(thread: int) -> bool:
    cookie = ctypes.c_uint64()
    with suppress(OSError):
        syscalls.prctl(_PR_SCHED_CORE, 0, thread, 0, ctypes.addressof(cookie))
    return bool(cookie.value)


def _unshared_object(pid: int, thread: int, *, privileged: bool) -> str | None:
    """Describe a kernel object that a thread does not share with its first thread. CRIU would make them share it."""
    with suppress(OSError):
        for kind, description in _SHARED_BY_THREADS.items():
            # An exiting thread has released both objects, but it releases its memory before them.
            if syscalls.kcmp(pid, thread, kind) and process_info.has_memory(pid) and process_info.has_memory(thread):
                return description
        for name in _NAMESPACES if privileged else ():
            if os.readlink(f"/proc/{pid}/ns/{name}") != os.readlink(f"/proc/{thread}/ns/{name}"):
                return f"a {name.removesuffix('_for_children')} namespace"
    return None
