"""Makes system calls inside a task's stopped threads, through the process that traces them.

That is CRIU during a dump or a restore, and otherwise the program `seize`. tracer.c has their side.
"""

import asyncio
import os
import platform
import re
import select
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from enum import IntEnum
from typing import NamedTuple

from sojourn.errors import SojournError
from sojourn.system.libc import X86_64

SUPPORTED = platform.machine() == "x86_64"
SYSCALL_INSTRUCTION = b"\x0f\x05"
CODE_OF_64_BITS = 0x33  # the register cs of a thread that runs 64-bit code
MAX_DATA_BYTES = 100 << 10  # for one call
_MESSAGE_BYTES = 128 << 10
_ANSWER_SECONDS, _QUICK_ANSWER_MS = 30.0, 1
_REQUEST = struct.Struct("14q")
_REGISTERS = struct.Struct("27q")
_CODE = re.compile(rb"^(\w+)-(\w+) r.x.(.*)", re.MULTILINE)


class _Kind(IntEnum):
    GET, SET, CALL, REENTER, ENTER, LEAVE, DISPATCHES, GET_EXTENDED, SET_PKRU, STOPPED_BY, STOP = range(11)


class Registers(NamedTuple):
    """The kernel's `user_regs_struct`, as signed numbers."""

    r15: int
    r14: int
    r13: int
    r12: int
    rbp: int
    rbx: int
    r11: int
    r10: int
    r9: int
    r8: int
    rax: int
    rcx: int
    rdx: int
    rsi: int
    rdi: int
    orig_rax: int
    rip: int
    cs: int
    eflags: int
    rsp: int
    ss: int
    fs_base: int
    gs_base: int
    ds: int
    es: int
    fs: int
    gs: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9


class Extended(NamedTuple):
    """What a thread's XSAVE area says."""

    in_use: int  # a bit for each part that is not in its initial state
    pkru: int  # its rights to protection keys


class Call(NamedTuple):
    """An argument that is bytes is passed by address. A bytearray also receives what the kernel has written there."""

    pid: int
    thread: int
    syscall: str | int  # This is a name in `sojourn.system.libc`, or a number that is passed on as it is.
    arguments: tuple[int | bytes | bytearray, ...] = ()


class _Request(NamedTuple):
    kind: _Kind
    call: Call


class Tracer:
    """Each method takes many threads or calls at once, since a round trip costs more than a call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._answers = connection, select.poll()
        self._answers.register(connection, select.POLLIN)
        self._instructions: dict[int, int] = {}

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked child may have the descriptor too
            self._socket.close()

    async def announcement(self) -> bool:
        """Waits until the tracer says that it takes requests. False if it has ended instead."""
        try:
            return bool(await asyncio.get_running_loop().sock_recv(self._socket, 1))
        except ConnectionResetError:
            return False

    async def call(self, pid: int, name: str, *arguments: int | bytes | bytearray) -> int:
        """Makes one call, in the first thread of a process."""
        return (await self.calls([Call(pid, pid, name, arguments)]))[0]

    async def calls(self, calls: Iterable[Call]) -> list[int]:
        """Makes them in order. Each result is the kernel's: minus an errno for a failure."""
        return await self._ask(_Request(_Kind.CALL, call) for call in calls)

    async def require(self, calls: Iterable[Call], what: str) -> None:
        """Makes calls that must all succeed. The error names `what` they were for."""
        for result in await self.calls(calls):
            if result < 0:
                raise OSError(-result, os.strerror(-result), what)

    async def reenter(self, calls: Iterable[Call]) -> list[int]:
        """Each call is interrupted at once, and its result becomes that of the call that its thread is stopped in."""
        return await self._ask(_Request(_Kind.REENTER, call) for call in calls)

    @asynccontextmanager
    async def inside(self, calls: list[Call], results: dict[int, int]) -> AsyncIterator[None]:
        """The threads are in these calls meanwhile. Their results, by thread, then count as with `reenter`."""
        try:
            await self._ask(_Request(_Kind.ENTER, call) for call in calls)
            yield
        finally:
            left = await self._ask(_Request(_Kind.LEAVE, call) for call in reversed(calls))
            results.update(zip((call.thread for call in reversed(calls)), left, strict=True))

    async def registers(self, threads: Iterable[int]) -> dict[int, Registers]:
        found = {thread: bytearray(_REGISTERS.size) for thread in threads}
        await self._ask(_Request(_Kind.GET, Call(0, thread, 0, (data,))) for thread, data in found.items())
        return {thread: Registers(*_REGISTERS.unpack(data)) for thread, data in found.items()}

    async def set_registers(self, registers: dict[int, Registers]) -> None:
        await self._ask(
            _Request(_Kind.SET, Call(0, thread, 0, (_REGISTERS.pack(*values),))) for thread, values in registers.items()
        )

    async def extended(self, threads: list[int]) -> dict[int, Extended]:
        results = await self._ask(_Request(_Kind.GET_EXTENDED, Call(0, thread, 0)) for thread in threads)
        return {thread: Extended(*divmod(result, 1 << 32)) for thread, result in zip(threads, results, strict=True)}

    async def set_pkru(self, rights: dict[int, int]) -> None:
        await self._ask(_Request(_Kind.SET_PKRU, Call(0, thread, pkru)) for thread, pkru in rights.items())

    async def stop_signals(self, pids: list[int]) -> dict[int, int]:
        """Returns the processes that a signal has stopped, each with that signal."""
        numbers = await self._ask(_Request(_Kind.STOPPED_BY, Call(0, pid, 0)) for pid in pids)
        return {pid: number for pid, number in zip(pids, numbers, strict=True) if number}

    async def stop(self, threads: list[int], number: int) -> None:
        """Stops the process of these threads with a signal now, and not only once it is let go. List every thread."""
        await self._ask(_Request(_Kind.STOP, Call(0, one, number if one == threads[0] else 0)) for one in threads)

    async def dispatching(self, threads: list[int]) -> list[int]:
        """Returns the threads that use syscall user dispatch, in which a call of ours would raise a signal."""
        modes = await self._ask(_Request(_Kind.DISPATCHES, Call(0, thread, 0)) for thread in threads)
        return [thread for thread, mode in zip(threads, modes, strict=True) if mode]

    async def can_call(self, thread: int) -> bool:
        return (await self.registers([thread]))[thread].cs == CODE_OF_64_BITS and not await self.dispatching([thread])

    async def _ask(self, requests: Iterable[_Request]) -> list[int]:
        results: list[int] = []
        for batch, message in self._messages(requests):
            try:
                answer = await self._exchange(message)
            except OSError:  # this includes a timeout
                answer = b""
            if len(answer) != len(message):
                self._socket.shutdown(socket.SHUT_RDWR)  # a late answer must not pass for the next
                raise SojournError("The process that traces the task has stopped answering.")
            results += _results(batch, answer)
        return results

    async def _exchange(self, message: bytearray) -> bytes:
        """Polls for an instant, which is faster than the event loop. A slow call may need that loop to load a page."""
        self._socket.send(message)
        if self._answers.poll(_QUICK_ANSWER_MS):
            return self._socket.recv(len(message))
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await asyncio.get_running_loop().sock_recv(self._socket, len(message))

    def _messages(self, requests: Iterable[_Request]) -> Iterator[tuple[list[_Request], bytearray]]:
        batch, message = list[_Request](), bytearray()
        for request in requests:
            if len(message) + len(encoded := self._encode(request)) > _MESSAGE_BYTES:
                yield batch, message
                batch, message = [], bytearray()
            batch.append(request)
            message += encoded
        if batch:
            yield batch, message

    def _encode(self, request: _Request) -> bytes:
        call, numbers, pointers, data = request.call, [0] * 6, 0, bytearray()
        for index, argument in enumerate(call.arguments):
            if isinstance(argument, int):
                numbers[index] = argument - (argument >> 63 > 0 and 1 << 64)
            else:
                numbers[index], pointers = len(data), pointers | 1 << index
                data += argument + bytes(-len(argument) % 8)
        assert len(data) <= MAX_DATA_BYTES
        instruction = self._instruction(call.pid) if call.pid else 0
        number = X86_64[call.syscall] if isinstance(call.syscall, str) else call.syscall
        return _REQUEST.pack(request.kind, call.thread, instruction, number, *numbers, pointers, len(data), 0, 0) + data

    def _instruction(self, pid: int) -> int:
        """Returns the address of a `syscall` instruction, so that no code need be written. The vDSO has one."""
        if pid not in self._instructions:
            with open(f"/proc/{pid}/maps", "rb") as maps, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                for start, end, _ in sorted(_CODE.findall(maps.read()), key=lambda code: b"[vdso]" not in code[2]):
                    address = int(start, 16)
                    at = os.pread(memory.fileno(), int(end, 16) - address, address).find(SYSCALL_INSTRUCTION)
                    if at >= 0:
                        return self._instructions.setdefault(pid, address + at)
            raise ProcessLookupError(f"process {pid} has no code")
        return self._instructions[pid]


def _results(batch: list[_Request], answer: bytes) -> Iterator[int]:
    at = 0
    for request in batch:
        *_, size, error, result = _REQUEST.unpack_from(answer, at)
        if error:
            raise OSError(error, os.strerror(error), f"a call in thread {request.call.thread}")
        at += _REQUEST.size
        for argument, offset in zip(
            request.call.arguments, _REQUEST.unpack_from(answer, at - _REQUEST.size)[4:], strict=False
        ):
            if isinstance(argument, bytearray):
                argument[:] = answer[at + offset : at + offset + len(argument)]
        at += size
        yield result


def pair() -> tuple[Tracer, socket.socket]:
    """Returns a new tracer, and the socket for the process that will answer it."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return Tracer(ours), theirs


Start = Callable[[list[str], int], "asyncio.Future[int]"]  # runs `seize` with these arguments and this standard input


@asynccontextmanager
async def seized(start: Start, pid: int | list[int], thread: int | None = None) -> AsyncIterator[Tracer]:
    """Stops one or more processes, or one thread, outside a dump."""
    tracer, theirs = pair()
    with theirs:
        pids = ",".join(map(str, pid if isinstance(pid, list) else [pid]))
        ended = start([pids, *([str(thread)] if thread else [])], theirs.fileno())
    try:
        if not await tracer.announcement():
            raise ProcessLookupError(f"process {pids} does not stop")
        yield tracer
    finally:
        tracer.close()
        await asyncio.wait([ended], timeout=_ANSWER_SECONDS)
