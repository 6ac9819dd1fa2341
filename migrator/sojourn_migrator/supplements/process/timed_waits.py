"""Carries the waits that the kernel continues through `restart_syscall`: sleeps, `poll` and timed futex waits.

CRIU ends each of these waits with EINTR, both in the copy and on the source. This supplement starts the wait again,
with the time that is left.
"""

import platform
import re
from collections.abc import Iterator
from ctypes import c_int

from msgspec import Struct

from sojourn.system.libc import GENERIC, X86_64
from sojourn.system.procfs import read
from sojourn_migrator.linux import remote_syscalls, syscalls
from sojourn_migrator.linux.remote_syscalls import SYSCALL_INSTRUCTION, Registers
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.process.clocks import TaskClocks, counts_cpu_time, timespec
from sojourn_migrator.supplements.process.interrupted_calls import ERESTARTNOHAND, code_at
from sojourn_migrator.supplements.process.wait_probe import ERESTART_RESTARTBLOCK, RESTART_SYSCALL, WaitProbe

_POLL, _NANOSLEEP, _FUTEX, _CLOCK_NANOSLEEP = map(X86_64.__getitem__, ("poll", "nanosleep", "futex", "clock_nanosleep"))
_FUTEX_WAIT, _FUTEX_WAIT_BITSET, _FUTEX_COMMAND = 0, 9, 0x7F
_LOWEST_ADDRESS = 4096
# The other architectures share one numbering of these calls, and have no `poll`.
_GENERIC_NUMBERS = {number: X86_64[name] for name, number in GENERIC.items()}
# /proc/PID/wchan hides most functions of a sleep, and then names the function that dispatched the call.
_SLEEP_FUNCTION = re.compile("sleep|sys_?call", re.IGNORECASE)
_MAX_PROBES = 8
_ON_CPU_CLOCK = "sleeps on a CPU-time clock, which a move would start again from zero. Move it after that sleep."


class TimedWait(Struct, frozen=True):
    """Records the system call in which a thread waits, and when that wait ends."""

    registers: Registers  # `orig_rax` has the number of the call that began the wait.
    # The deadline on the task's monotonic clock. Without a deadline, the call is simply made again.
    deadline_ns: int | None


class TimedWaits(Supplement[dict[int, TimedWait]]):
    """Saves the timed wait of each thread, so that the wait ends at its original deadline."""

    name = "timed-waits"

    def inspect(self, task: TaskProcesses) -> str | None:
        clause = None
        for pid, number, arguments in _blocked_calls(task):
            if not _uses_restart_block(number, arguments):
                continue
            if not remote_syscalls.SUPPORTED:
                problem = f"is in a timed wait, which a move would cut short on {platform.machine()}."
                raise task.refusal(KERNEL_STATE, pid, f"{problem} Move it while it computes.")
            if number == _CLOCK_NANOSLEEP and counts_cpu_time(c_int(arguments[0]).value):
                raise task.refusal(KERNEL_STATE, pid, _ON_CPU_CLOCK)
            clause = "it has a thread in a sleep or another timed wait"
        return clause

    async def save(self, task: StoppedTask) -> dict[int, TimedWait] | None:
        if not remote_syscalls.SUPPORTED or not (waiting := await _waiting(task)):
            return None
        probe = WaitProbe(task)
        if restarted := [thread for thread, registers in waiting.items() if registers.orig_rax == RESTART_SYSCALL]:
            for thread, function in (await probe.kernel_functions(restarted)).items():
                if (number := restarted_syscall(function, waiting[thread])) is None:
                    raise task.transient_refusal(task.threads[thread], "is in a wait of an unknown kind")
                waiting[thread] = waiting[thread]._replace(orig_rax=number)
        for thread, registers in waiting.items():
            if registers.orig_rax == _CLOCK_NANOSLEEP and counts_cpu_time(c_int(registers.rdi).value):
                raise task.refusal(KERNEL_STATE, task.threads[thread], _ON_CPU_CLOCK)
        deadlines = await _deadlines(probe, [thread for thread in waiting if _is_relative(waiting[thread])])
        left = waiting.keys() - probe.ended
        return {thread: TimedWait(waiting[thread], deadlines.get(thread)) for thread in left} or None

    async def restore(self, task: StoppedTask, saved: dict[int, TimedWait]) -> None:
        # Like a restart block, this result gives EINTR if a signal handler runs, and otherwise restarts the call.
        registers = {thread: wait.registers._replace(rax=ERESTARTNOHAND) for thread, wait in saved.items()}
        await task.tracer.set_registers(registers)
        now_ns = TaskClocks(next(iter(saved))).now_ns()
        await task.tracer.reenter(
            task.syscall(thread, wait.registers.orig_rax, *_arguments(wait, wait.deadline_ns - now_ns))
            for thread, wait in saved.items()
            if wait.deadline_ns is not None
        )

    roll_back = restore


def _blocked_calls(task: TaskProcesses) -> Iterator[tuple[int, int, list[int]]]:
    """Yield the PID, the number and the arguments of each system call that a thread sleeps in."""
    for thread, pid in task.threads.items():
        if len(words := read(f"/proc/{thread}/syscall").split()) > 6:
            number = int(words[0]) if remote_syscalls.SUPPORTED else _GENERIC_NUMBERS.get(int(words[0]), -1)
            yield pid, number, [int(word, 16) for word in words[1:7]]


def _uses_restart_block(number: int, arguments: list[int]) -> bool:
    if number == _FUTEX:
        return arguments[1] & _FUTEX_COMMAND in (_FUTEX_WAIT, _FUTEX_WAIT_BITSET) and arguments[3] != 0
    if number == _CLOCK_NANOSLEEP:
        return not arguments[1] & syscalls.TIMER_ABSTIME
    return number in (_POLL, _NANOSLEEP, RESTART_SYSCALL)


async def _waiting(task: StoppedTask) -> dict[int, Registers]:
    """Return the registers of the threads that will continue a wait through `restart_syscall`.

    A thread that was just about to make that call is first put in the state of having been interrupted in it.
    """
    by_thread = await task.tracer.registers(task.threads)
    restarting = {
        thread: registers._replace(orig_rax=RESTART_SYSCALL, rax=ERESTART_RESTARTBLOCK, rip=registers.rip + 2)
        for thread, registers in by_thread.items()
        if registers.rax == RESTART_SYSCALL and code_at(thread, registers.rip) == SYSCALL_INSTRUCTION
    }
    await task.tracer.set_registers(restarting)
    in_calls = {thread: registers for thread, registers in (by_thread | restarting).items() if registers.orig_rax >= 0}
    return {thread: registers for thread, registers in in_calls.items() if registers.rax == ERESTART_RESTARTBLOCK}


def restarted_syscall(function: str, registers: Registers) -> int | None:
    """Return the number of the call that a thread continues, or None if it is unknown.

    A restarted call has lost its number, but not its arguments. The kernel function in which it sleeps tells its kind.
    """
    if "poll" in function:
        return _POLL
    if "futex" in function:
        return _FUTEX
    if not _SLEEP_FUNCTION.search(function):  # For example, a poll may be waiting for a FUSE daemon's answer.
        return None
    return _CLOCK_NANOSLEEP if registers.rdi < _LOWEST_ADDRESS or "cpu" in function else _NANOSLEEP


def _is_relative(registers: Registers) -> bool:
    if registers.orig_rax == _POLL:
        return c_int(registers.rdx).value >= 0
    return registers.orig_rax != _FUTEX or registers.rsi & _FUTEX_COMMAND == _FUTEX_WAIT


async def _deadlines(probe: WaitProbe, threads: list[int]) -> dict[int, int]:
    deadlines: dict[int, int] = {}
    for tries in range(_MAX_PROBES):
        # Threads whose waits end in the same nanosecond can be told apart only one at a time.
        for group in [threads] if tries < _MAX_PROBES // 2 else [[thread] for thread in threads]:
            deadlines |= await probe.deadlines(group)
        if not (threads := [thread for thread in threads if thread not in deadlines and thread not in probe.ended]):
            return deadlines
    problem = "is in a timed wait whose end was not found in /proc/timer_list"
    raise probe.task.transient_refusal(probe.task.threads[threads[0]], problem)


def _arguments(wait: TimedWait, left_ns: int) -> tuple[int | bytes, ...]:
    """Return the arguments of the wait's call, with the timeout replaced by `left_ns`."""
    arguments: list[int | bytes] = list(wait.registers.arguments)
    number, left_ns = wait.registers.orig_rax, max(left_ns, 0)
    if number == _POLL:
        arguments[2] = min(-(-left_ns // 1_000_000), 2**31 - 1)
    else:
        arguments[{_NANOSLEEP: 0, _CLOCK_NANOSLEEP: 2, _FUTEX: 3}[number]] = timespec(left_ns)
    return tuple(arguments)
