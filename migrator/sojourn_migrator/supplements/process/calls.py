"""Calls that a thread was stopped in, and that the kernel makes again unless a signal handler runs first.

CRIU restores such a thread just before its call. A signal that is pending by then is handled, and the call begins as
if nothing had happened: `alarm(1); pause();` would wait for ever. So the thread is put back into its call.
"""

import os

from sojourn.system.libc import X86_64
from sojourn_migrator.linux import process_info, remote_syscalls
from sojourn_migrator.linux.remote_syscalls import CS_64_BIT, SYSCALL_INSTRUCTION, Registers
from sojourn_migrator.supplements.base import UNCARRIED, Processes, Stopped, Supplement

ERESTARTSYS, ERESTARTNOHAND = -512, -514
_WITH_OWN_MASK = {X86_64[name] for name in ("rt_sigsuspend", "pselect6", "ppoll", "io_pgetevents")}
_STACK_FIELD = 25  # the place of the stack's address among `strays.stat_fields`
_IS_32_BITS = "runs 32-bit code, whose waits and timers cannot be carried. Start it with --pin."


class InterruptedCalls(Supplement[dict[int, Registers]]):
    """It is saved first, since it also refuses the threads in which no call can be made."""

    name = "interrupted-calls"

    def look(self, task: Processes) -> None:
        for pid in task.pids if remote_syscalls.SUPPORTED else ():
            if (fields := process_info.stat_fields(pid)) and 0 < int(fields[_STACK_FIELD]) < 1 << 32:
                raise task.refusal(UNCARRIED, pid, _IS_32_BITS)

    async def save(self, task: Stopped) -> dict[int, Registers] | None:
        # CRIU announces the end of a dump only after a first request, so this one is made on every processor.
        for thread in await task.tracer.using_user_dispatch(list(task.threads) or task.pids):
            problem = "has its system calls turned into signals (syscall user dispatch), as Wine does."
            raise task.refusal(UNCARRIED, task.threads[thread], f"{problem} Start it with --pin.")
        if not remote_syscalls.SUPPORTED:
            return None
        everyone = await task.tracer.registers(task.threads)
        for thread, found in everyone.items():
            interrupted = found.orig_rax >= 0 and -516 <= found.rax <= ERESTARTSYS
            if found.cs != CS_64_BIT or (interrupted and code_at(thread, found.rip - 2) != SYSCALL_INSTRUCTION):
                raise task.refusal(UNCARRIED, task.threads[thread], _IS_32_BITS)
        in_calls = ((thread, found) for thread, found in everyone.items() if found.orig_rax >= 0)
        return {thread: found for thread, found in in_calls if found.rax in (ERESTARTSYS, ERESTARTNOHAND)} or None

    def is_needed(self, saved: dict[int, Registers]) -> bool:
        """Nearly every task is in such a call, which matters only for a signal in one instant of the restore."""
        return False

    async def restore(self, task: Stopped, saved: dict[int, Registers]) -> None:
        await task.tracer.set_registers(saved)
        # Only the call itself can put its mask in place, and no other call may follow in that thread.
        masked = {thread: call for thread, call in saved.items() if call.orig_rax in _WITH_OWN_MASK}
        await task.tracer.reenter(task.syscall(tid, call.orig_rax, *call.arguments) for tid, call in masked.items())

    roll_back = restore


def code_at(thread: int, address: int) -> bytes:
    """Return the two bytes there, or none if the address is not mapped."""
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), len(SYSCALL_INSTRUCTION), address)
        except OSError:
            return b""
