"""Carries interrupted system calls, which the kernel restarts unless a signal handler runs first.

CRIU restores such a thread at the instruction that makes the call. A signal that is pending by then is handled, and the
call begins as if nothing had happened, so `alarm(1); pause();` would wait for ever. The thread is therefore put back
into its interrupted call.
"""

import os
from functools import cache

from sojourn.system.libc import X86_64
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.linux.remote_syscalls import CS_64_BIT, SYSCALL_INSTRUCTION, Registers
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

ERESTARTSYS, ERESTARTNOHAND = -512, -514
_WITH_OWN_MASK = {X86_64[name] for name in ("rt_sigsuspend", "pselect6", "ppoll", "io_pgetevents")}
_STACK_FIELD = 25  # the index of the stack's address in `process_info.stat_fields`
_IS_32_BITS = "runs 32-bit code, whose waits and timers cannot be carried. Start it with --pin."


class InterruptedCalls(Supplement[dict[int, Registers]]):
    """Saves the registers of each thread that is in a restartable system call.

    This supplement is saved first, because it also refuses the threads in which the tracer cannot make calls.
    """

    name = "interrupted-calls"

    def inspect(self, task: TaskProcesses) -> None:
        for pid in task.pids if remote_syscalls.SUPPORTED else ():
            if (fields := process_info.stat_fields(pid)) and 0 < int(fields[_STACK_FIELD]) < 1 << 32:
                raise task.refusal(KERNEL_STATE, pid, _IS_32_BITS)

    async def save(self, task: StoppedTask) -> dict[int, Registers] | None:
        # CRIU announces the end of a dump only after a first request, so this request is made on every architecture.
        for thread in await task.tracer.using_user_dispatch(list(task.threads) or task.pids):
            problem = "has its system calls turned into signals (syscall user dispatch), as Wine does."
            raise task.refusal(KERNEL_STATE, task.threads[thread], f"{problem} Start it with --pin.")
        if not remote_syscalls.SUPPORTED:
            return None
        by_thread = await task.tracer.registers(task.threads)
        code_in = cache(code_at)  # The threads of a process mostly wait at the same few places.
        for thread, state in by_thread.items():
            interrupted = state.orig_rax >= 0 and -516 <= state.rax <= ERESTARTSYS
            if state.cs != CS_64_BIT or (
                interrupted and code_in(task.threads[thread], state.rip - 2) != SYSCALL_INSTRUCTION
            ):
                raise task.refusal(KERNEL_STATE, task.threads[thread], _IS_32_BITS)
        in_calls = ((thread, state) for thread, state in by_thread.items() if state.orig_rax >= 0)
        return {thread: state for thread, state in in_calls if state.rax in (ERESTARTSYS, ERESTARTNOHAND)} or None

    def is_needed(self, saved: dict[int, Registers]) -> bool:
        """Return False. Nearly every task is in such a call, which matters only for a signal during the restore."""
        return False

    async def restore(self, task: StoppedTask, saved: dict[int, Registers]) -> None:
        await task.tracer.set_registers(saved)
        # Only the call itself can install its temporary signal mask, and no other call may follow in that thread.
        masked = {thread: call for thread, call in saved.items() if call.orig_rax in _WITH_OWN_MASK}
        await task.tracer.reenter(task.syscall(tid, call.orig_rax, *call.arguments) for tid, call in masked.items())

    roll_back = restore


def code_at(thread: int, address: int, size: int = len(SYSCALL_INSTRUCTION)) -> bytes:
    """Return the bytes at an address of a thread's memory, or none if the address is not mapped."""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    except OSError:
        return b""
    finally:
        os.close(memory)
