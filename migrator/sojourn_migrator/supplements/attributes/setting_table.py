"""Lists the settings of threads and processes that CRIU drops, with the way to read and to set each of them."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from sojourn.system.libc import syscall
from sojourn.system.procfs import read
from sojourn_migrator.linux import io_priority, process_info, remote_syscalls, syscalls
from sojourn_migrator.supplements.base import TaskProcesses

Value = int | bytes
CallTemplate = tuple[str, *tuple[int | bytes | bytearray, ...]]  # the name of a system call, followed by its arguments


class Query(NamedTuple):
    """Describes the system call with which a thread reads one of its own settings."""

    template: CallTemplate  # Each bytearray stands for an output buffer of that size.
    # This computes the setting from the call's result and from the contents of its output buffers.
    decode: Callable[[int, bytes], Value | None]


@dataclass(frozen=True)
class Setting:
    """Describes a setting of a whole process. A value of None stands for the default, which every copy has.

    If a setting has both `from_outside` and `query`, the first only says whether the second is worth its time. A task
    is refused if it has a setting with neither `write` nor `setter`.
    """

    name: str  # Messages put the name after "its own". Images store it, so it never changes.
    is_per_thread: ClassVar[bool] = False
    from_outside: Callable[[TaskProcesses, int], Value | None] | None = None  # reads the setting from outside the task
    query: Query | None = None
    write: Callable[[int, Value], object] | None = None  # sets it from outside the task
    setter: Callable[[Value], CallTemplate] | None = None  # the call with which a thread sets it
    harmless_errors: tuple[int, ...] = ()  # errors of `setter` that mean that the destination has no use for it


class ThreadSetting(Setting):
    """Describes a setting that each thread has for itself."""

    is_per_thread = True


_WITH_CLAMPS = 0x60
_SCHEDULING = struct.Struct("IIQiIQQQII")
FAIR_POLICIES, REAL_TIME_POLICIES = (os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_IDLE), (os.SCHED_FIFO, os.SCHED_RR)
_PR_GET_TSC, _PR_SET_TSC, _PR_MCE_KILL, _PR_GET_THP_DISABLE = 25, 26, 33, 42
_PR_GET_SPECULATION, _PR_SET_SPECULATION, _PR_SET_IO_FLUSHER = 52, 53, 57
_PR_SET_MDWE, _PR_GET_MDWE, _PR_SET_MEMORY_MERGE, _PR_GET_MEMORY_MERGE = 65, 66, 67, 68
_GET_CPUID, _SET_CPUID, _GET_XCOMP_PERM, _REQUEST_XCOMP_PERM = 0x1011, 0x1012, 0x1022, 0x1023
_TSC_FAULTS, _SPECULATION_OFF, _TILE_DATA = 2, 4 | 8 | 16, 18
_MCE_OWN, _MCE_EARLY, _IO_FLUSHER = 0x80, 0x8000000, 0x180000  # bits of the flags in /proc/PID/stat
NODE_BITS = 1024
AMX = "permission to use AMX"


def _number_in(file: str, base: int, usual: tuple[int, ...]) -> Callable[[TaskProcesses, int], int | None]:
    def read_number(_: TaskProcesses, thread: int) -> int | None:
        text = read(f"/proc/{thread}/{file}")
        return int(text, base) if text and int(text, base) not in usual else None

    return read_number


def _write_to(file: str) -> Callable[[int, Value], object]:
    return lambda thread, value: Path(f"/proc/{thread}/{file}").write_text(f"{value!r}")


def _io_priority(task: TaskProcesses, thread: int) -> int | None:
    """Return a thread's I/O priority if it differs from the shepherd's.

    A host that yields to its owner gives the whole pod, including the shepherd, the idle class. That class must not
    travel with the task.
    """
    with suppress(OSError):
        own, usual = io_priority.get(thread), io_priority.get(task.shepherd or 0)
        if own != usual:
            return (io_priority.restored(own) if io_priority.is_idle(usual) else own) or None
    return None


def scheduling_of(thread: int) -> tuple[int, ...]:
    """Return the fields of the kernel's `sched_attr`."""
    buffer = ctypes.create_string_buffer(_SCHEDULING.size)
    with suppress(OSError):
        syscall("sched_getattr", thread, ctypes.addressof(buffer), _SCHEDULING.size, 0)
    return _SCHEDULING.unpack(buffer.raw)


def _processor_flags() -> frozenset[str]:
    # The kernel is slow to describe each processor, so only the first is read.
    with open("/proc/cpuinfo") as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


# These are read when the daemon starts, because a freeze has no time for that.
PROCESSOR_FLAGS = _processor_flags()
_OWN_SCHEDULING = scheduling_of(0)
_OWN_STATUS = process_info.status_fields(os.getpid())


def _scheduling(_: TaskProcesses, thread: int) -> bytes | None:
    """Return a thread's packed `sched_attr` if CRIU would not restore all of it.

    CRIU sets the nice value and the policy. It drops the time slice and the utilisation clamps, and ignores a failure
    to set a real-time policy.
    """
    size, policy, flags, nice, priority, slice_ns, _deadline, _period, *clamps = scheduling_of(thread)
    slice_ns = slice_ns if policy in FAIR_POLICIES and slice_ns != _OWN_SCHEDULING[5] else 0
    has_clamps = policy in FAIR_POLICIES and tuple(clamps) != _OWN_SCHEDULING[8:]
    if size and (slice_ns or has_clamps or policy in REAL_TIME_POLICIES):
        flags |= _WITH_CLAMPS * has_clamps
        return _SCHEDULING.pack(size, policy, flags, nice, priority, slice_ns, 0, 0, *clamps)
    return None


def _set_scheduling(thread: int, value: Value) -> None:
    buffer = ctypes.create_string_buffer(bytes(value))
    syscall("sched_setattr", thread, ctypes.addressof(buffer), 0)


def _flags(mask: int) -> Callable[[TaskProcesses, int], int | None]:
    return lambda task, thread: _stat_flags(task.threads[thread], thread) & mask or None


def _stat_flags(pid: int, thread: int) -> int:
    fields = read(f"/proc/{pid}/task/{thread}/stat").rpartition(") ")[2].split(maxsplit=7)
    return int(fields[6]) if fields else 0


def _speculation(name: str, field: str, kind: int) -> Setting:
    return ThreadSetting(
        name,
        from_outside=lambda task, thread: task.statuses[thread].get(field) != _OWN_STATUS.get(field) or None,
        query=Query(("prctl", _PR_GET_SPECULATION, kind), lambda got, _: max(got, 0) & _SPECULATION_OFF or None),
        setter=lambda value: ("prctl", _PR_SET_SPECULATION, kind, value),
        # The host has fixed the mitigation for all processes, or its processor is not affected.
        harmless_errors=(errno.ENXIO, errno.EPERM),
    )


def _has_memory_policy(task: TaskProcesses, thread: int) -> bool | None:
    """Return True if a thread may have a memory policy.

    The first area in numa_maps shows the thread's policy, unless the area has its own. A short read walks the page
    tables of that area only, but in a JVM that area is the whole heap. On x86-64, the thread is asked instead.
    """
    with suppress(OSError), open(f"/proc/{task.threads[thread]}/task/{thread}/numa_maps", "rb", buffering=0) as file:
        return file.read(32).split()[1:2] not in ([], [b"default"]) or None
    return None


def _set_memory_policy(value: Value) -> CallTemplate:
    mode, nodes = bytes(value)[:4], bytes(value)[4:]
    return "set_mempolicy", int.from_bytes(mode, "little"), nodes, NODE_BITS + 1


def _uses_ksm(_: TaskProcesses, pid: int) -> bool | None:
    return "ksm_merge_any: yes" in read(f"/proc/{pid}/ksm_stat") or None


def _result_of(name: str, *arguments: int, usual: tuple[int, ...] = (0,)) -> Query:
    return Query((name, *arguments), lambda got, _: None if got < 0 or got in usual else got)


def _bit(answer: bytes, number: int) -> int | None:
    return int.from_bytes(answer, "little") >> number & 1 or None


_AMX_QUERY = Query(("arch_prctl", _GET_XCOMP_PERM, bytearray(8)), lambda _, answer: _bit(answer, _TILE_DATA))
# The settings are restored in this order.
TABLE = (
    ThreadSetting("scheduling policy", _scheduling, write=_set_scheduling),
    # A real-time thread has no slack.
    ThreadSetting("timer slack", _number_in("timerslack_ns", 10, (0, 50000)), write=_write_to("timerslack_ns")),
    ThreadSetting("I/O priority", _io_priority, write=lambda thread, value: io_priority.set_for(thread, int(value))),
    Setting("core dump filter", _number_in("coredump_filter", 16, (0x33,)), write=_write_to("coredump_filter")),
    ThreadSetting(
        "policy for memory errors",
        from_outside=_flags(_MCE_OWN | _MCE_EARLY),
        setter=lambda value: ("prctl", _PR_MCE_KILL, 1, int(value) & _MCE_EARLY > 0),
    ),
    ThreadSetting("I/O flusher flag", _flags(_IO_FLUSHER), setter=lambda _: ("prctl", _PR_SET_IO_FLUSHER, 1)),
    _speculation("protection against store bypass", "Speculation_Store_Bypass", 0),
    _speculation("protection against branch injection", "SpeculationIndirectBranch", 1),
    ThreadSetting(
        "memory policy",
        from_outside=None if remote_syscalls.SUPPORTED else _has_memory_policy,
        query=Query(
            ("get_mempolicy", bytearray(4), bytearray(NODE_BITS // 8), NODE_BITS, 0, 0),
            lambda _, answer: answer if any(answer) else None,
        ),
        setter=_set_memory_policy,
        harmless_errors=(errno.EINVAL, errno.ENOSYS),  # The destination lacks those nodes.
    ),
    ThreadSetting(
        "ban on the time stamp counter",
        query=Query(("prctl", _PR_GET_TSC, bytearray(4)), lambda _, answer: _bit(answer, 1)),
        setter=lambda _: ("prctl", _PR_SET_TSC, _TSC_FAULTS),
    ),
    ThreadSetting(
        "ban on CPUID",
        query=_result_of("arch_prctl", _GET_CPUID, usual=(1,)) if "cpuid_fault" in PROCESSOR_FLAGS else None,
        setter=lambda _: ("arch_prctl", _SET_CPUID, 0),
    ),
    Setting(
        AMX,
        query=_AMX_QUERY if "amx_tile" in PROCESSOR_FLAGS else None,
        setter=lambda _: ("arch_prctl", _REQUEST_XCOMP_PERM, _TILE_DATA),
    ),
    Setting(
        "merging of equal pages",
        from_outside=_uses_ksm if "ksm_merge_any" in read("/proc/self/ksm_stat") else None,
        query=_result_of("prctl", _PR_GET_MEMORY_MERGE),
        setter=lambda _: ("prctl", _PR_SET_MEMORY_MERGE, 1),
        harmless_errors=(errno.EINVAL,),
    ),
    Setting(
        "limit of huge pages to advised areas",
        query=_result_of("prctl", _PR_GET_THP_DISABLE, usual=(0, 1)),
        setter=lambda value: ("prctl", syscalls.PR_SET_THP_DISABLE, 1, int(value) & ~1),
        harmless_errors=(errno.EINVAL,),  # CRIU has then disabled huge pages altogether.
    ),
    ThreadSetting("personality", _number_in("personality", 16, (0,)), setter=lambda value: ("personality", value)),
    Setting(
        "ban on writable code (MDWE)",
        query=_result_of("prctl", _PR_GET_MDWE),
        setter=lambda value: ("prctl", _PR_SET_MDWE, value),
    ),
    # Without a buffer, the call fails only if there is a table. Nothing restores the table, so the task is refused.
    Setting(
        "local descriptor table",
        query=Query(("modify_ldt", 0, 0, 8), lambda got, _: ctypes.c_int(got).value == -errno.EFAULT or None),
    ),
)
