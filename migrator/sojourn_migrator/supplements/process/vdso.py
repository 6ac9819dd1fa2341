"""Makes a move safe between kernels whose vDSOs differ.

A program keeps the addresses of the vDSO's functions. If the destination's vDSO has another layout, CRIU keeps the old
one as a *proxy*, whose clock functions jump to the new one, and fills the old one's data pages with zeros. A later dump
leaves the new one out again. That goes wrong in three ways, which this supplement mends:

- A thread that was stopped inside a vDSO would go on in code that has changed or gone. On x86-64 it is stepped
  out first. If it cannot be, as when a signal handler has interrupted it there, it does not go to another vDSO.
- CRIU does not redirect clock_getres, which would return 0. On x86-64 it is changed to make the system call.
- getrandom makes the system call by itself when its data is zero. But glibc keeps that function's state in memory with
  MAP_DROPPABLE, which kernels before 6.11 cannot map. There it becomes ordinary memory that is wiped on fork.
"""

import ctypes
import errno
import mmap
import os
from functools import cache
from signal import SIGBUS, SIGSEGV, SIGTRAP

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from sojourn.model.record import Record
from sojourn_migrator.linux import process_info, remote_syscalls, stopped_threads, vdso_proxy
from sojourn_migrator.linux.remote_syscalls import Registers
from sojourn_migrator.linux.stopped_threads import Position
from sojourn_migrator.supplements import criu_images
from sojourn_migrator.supplements.base import StoppedTask, Supplement
from sojourn_migrator.supplements.process.interrupted_calls import code_at

# The last instruction of a proxy's function: `jmp *%rax` with its padding, or arm64's `br x16`.
_PROXY_JUMP = b"\xff\xe0\xcc\xcc\xcc\xcc" if remote_syscalls.SUPPORTED else b"\x00\x02\x1f\xd6"
_CALL_GETRES = b"\xb8\xe5\x00\x00\x00\x0f\x05\xc3"  # mov $229, %eax; syscall; ret
_COMPARED_BYTES = 64
_MAP_DROPPABLE = 0x08
_RESTART_CODES = range(-516, -511)


class SourceVdso(Record, frozen=True):
    """Describes the vDSO of the source's kernel."""

    digest: str
    getres_offset: int
    getres_code: bytes  # the function's first bytes, by which a proxy is known to be a copy of this vDSO
    has_getrandom: bool
    has_thread_inside: bool = False


class Vdso(Supplement[SourceVdso]):
    """Steps threads out of the vDSO, and saves what the destination must know of this kernel's."""

    name = "vdso"

    async def save(self, task: StoppedTask) -> SourceVdso | None:
        if not (own := _own_vdso()):
            return None
        by_thread, vdso_of = await task.tracer.registers(task.injectable_threads), cache(vdso_proxy.vdso_of)
        has_thread_inside = False

        def leads_inside(pid: int, address: int) -> bool:
            return address in vdso_of(pid) or code_at(pid, address, len(_PROXY_JUMP)) == _PROXY_JUMP

        for thread, status in task.statuses.items():
            pid, registers = task.threads[thread], by_thread.get(thread)
            at = Position(registers.rsp, registers.rip) if registers else stopped_threads.position(pid, thread)
            is_inside = not (registers and _waits_in_call(registers)) and leads_inside(pid, at.address)
            if is_inside and registers and _can_step(status):
                is_inside = not await task.tracer.step_out(thread, vdso_of(pid))
            interrupted = stopped_threads.interrupted_addresses(pid, at.stack_pointer, status)
            if is_inside or any(leads_inside(pid, address) for address in interrupted):
                if vdso_proxy.find(pid, vdso_of(pid)):
                    raise task.transient_refusal(pid, "is inside the vDSO, which CRIU would replace")
                has_thread_inside = True
        return replace(own, has_thread_inside=has_thread_inside)

    def is_needed(self, saved: SourceVdso) -> bool:
        """Return False. An older destination works as it did, which is right if its kernel is the source's."""
        return False

    async def before_restore(self, task: StoppedTask, saved: SourceVdso) -> None:
        own = _own_vdso()
        if saved.has_thread_inside and saved.digest != (own and own.digest):
            raise OSError(errno.EAGAIN, "a thread was inside the vDSO, and this kernel has another one")
        if saved.has_getrandom and not (own and own.has_getrandom):  # MAP_DROPPABLE came with that function.
            _replace_droppable_areas(task)

    async def restore(self, task: StoppedTask, saved: SourceVdso) -> None:
        if not saved.getres_code:
            return
        # Equal kernels need no look at every process. CRIU also compares the data pages' size, which the digest omits.
        own, first = _own_vdso(), task.pids[0]
        if own and own.digest == saved.digest and not vdso_proxy.find(first, vdso_proxy.vdso_of(first)):
            return
        for pid in task.pids:
            proxy = vdso_proxy.find(pid, vdso_proxy.vdso_of(pid))
            if proxy and code_at(pid, proxy.code + saved.getres_offset, _COMPARED_BYTES) == saved.getres_code:
                with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                    os.pwrite(memory.fileno(), _CALL_GETRES, proxy.code + saved.getres_offset)


def _waits_in_call(registers: Registers) -> bool:
    return registers.orig_rax >= 0 and registers.rax in _RESTART_CODES


def _can_step(status: dict[str, str]) -> bool:
    """Return False if a signal that a step raises would reset an ignored action, or be confused with a pending one."""
    masks = "SigIgn", "SigPnd", "ShdPnd"
    return not any(process_info.has_signal(status, number, *masks) for number in (SIGTRAP, SIGSEGV, SIGBUS))


def _replace_droppable_areas(task: StoppedTask) -> None:
    """Write the amended copy of each image of a process's mappings. CRIU has recorded the wipe on fork separately."""
    mappings = task.criu.module("images.mm_pb2").mm_entry
    for path in task.images.glob("mm-*.img"):
        with criu_images.edited_entries(task, path.name, mappings, f"{path.stem}-amended") as (entry,):
            for area in entry.vmas:
                if area.flags & _MAP_DROPPABLE:
                    area.flags = area.flags & ~_MAP_DROPPABLE | mmap.MAP_PRIVATE


@cache
def _own_vdso() -> SourceVdso | None:
    """Describe this kernel's vDSO, or return None if it was booted without one."""
    if not (area := vdso_proxy.vdso_of(os.getpid())):
        return None
    code = ctypes.string_at(area.start, len(area))
    if not remote_syscalls.SUPPORTED:
        return SourceVdso(xxh3_64_hexdigest(code), 0, b"", vdso_proxy.has_getrandom())
    getres = ctypes.cast(ctypes.CDLL("linux-vdso.so.1")["__vdso_clock_getres"], ctypes.c_void_p).value or 0
    offset = getres - area.start
    return SourceVdso(xxh3_64_hexdigest(code), offset, code[offset:][:_COMPARED_BYTES], vdso_proxy.has_getrandom())
