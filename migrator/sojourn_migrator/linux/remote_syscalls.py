"""Makes system calls inside a task's stopped threads, through the process that traces them.

That process is CRIU during a dump or a restore, and otherwise the program `seize`. native/tracer.c implements their end
of the protocol.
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
CS_64_BIT = 0x33  # The value of the register cs in a thread that runs 64-bit code.
MAX_DATA_BYTES = 100 << 10  # The limit for the arguments of one call.
_MESSAGE_BYTES = 128 << 10
_ANSWER_SECONDS, _QUICK_ANSWER_MS = 30.0, 1
_REQUEST = struct.Struct("14q")
# Where a request has the bits of tracer.c's `enum sequel`, and those bits.
_SEQUEL_OFFSET, _SAME_THREAD, _SAME_DATA, _PAGE_BYTES = 81, 1, 2, 4096
_REGISTERS, _VECTOR_STATE = struct.Struct("27q"), struct.Struct("4q")
_CODE = re.compile(rb"^(\w+)-(\w+) r.x.(.*)", re.MULTILINE)


class _Kind(IntEnum):
    GET, SET, CALL, REENTER, ENTER, LEAVE, DISPATCHES, GET_EXTENDED, SET_PKRU, STOPPED_BY, STOP = range(11)
    GET_VECTORS, STEP_OUT = range(11, 13)


class Registers(NamedTuple):
    """A thread's general registers: the kernel's `user_regs_struct`, as signed numbers."""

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


class XsaveState(NamedTuple):
    """The facts that Sojourn needs from a thread's XSAVE area."""

    in_use: int  # A bit for each XSAVE component that is not in its initial state.
    pkru: int  # The thread's rights to protection keys.


class VectorState(NamedTuple):
    """What CRIU does not save of an arm64 thread's vector units. native/tracer.h describes the fields."""

    sve_bytes: int
    sme_bytes: int
    has_own_length: int
    is_live: int


class Syscall(NamedTuple):
    """A system call to make in one thread of a process.

    An argument that is bytes is passed by address. A bytearray also receives what the kernel has written there.
    """

    pid: int
    thread: int
    syscall: str | int  # This is a name in `sojourn.system.libc`, or a number that is passed on as it is.
    arguments: tuple[int | bytes | bytearray, ...] = ()


class _Request(NamedTuple):
    kind: _Kind
    call: Syscall


class Tracer:
    """Sends requests to the process that traces a task.

    Most methods take many threads or calls at once, because a round trip costs more than a call.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._answers = connection, select.poll()
        self._answers.register(connection, select.POLLIN)
        self._instructions: dict[int, int] = {}

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked child may have the descriptor too.
            self._socket.close()

    async def wait_until_ready(self) -> bool:
        """Wait until the tracing process says that it accepts requests. Return False if it has ended instead."""
        try:
            return bool(await asyncio.get_running_loop().sock_recv(self._socket, 1))
        except ConnectionResetError:
            return False

    async def call(self, pid: int, name: str, *arguments: int | bytes | bytearray) -> int:
        """Make one call in the first thread of a process, and return its result."""
        return (await self.calls([Syscall(pid, pid, name, arguments)]))[0]

    async def calls(self, calls: Iterable[Syscall]) -> list[int]:
        """Make the calls in order. Return the kernel's result for each, which is minus an errno for a failure."""
        return await self._execute(_Request(_Kind.CALL, call) for call in calls)

    async def require(self, calls: Iterable[Syscall], what: str) -> None:
        """Make calls that must all succeed. Otherwise raise an OSError that names `what` they were for."""
        for result in await self.calls(calls):
            if result < 0:
                raise OSError(-result, os.strerror(-result), what)

    async def reenter(self, calls: Iterable[Syscall]) -> list[int]:
        """Make each call and interrupt it at once. Its result becomes that of the call its thread is stopped in."""
        return await self._execute(_Request(_Kind.REENTER, call) for call in calls)

    @asynccontextmanager
    async def inside_calls(self, calls: list[Syscall], results: dict[int, int]) -> AsyncIterator[None]:
        """Keep the threads inside these calls while the block runs, and then interrupt them as `reenter` does.

        Each call's result is stored in `results`, by thread.
        """
        try:
            await self._execute(_Request(_Kind.ENTER, call) for call in calls)
            yield
        finally:
            returned = await self._execute(_Request(_Kind.LEAVE, call) for call in reversed(calls))
            results.update(zip((call.thread for call in reversed(calls)), returned, strict=True))

    async def registers(self, threads: Iterable[int]) -> dict[int, Registers]:
        buffers = {thread: bytearray(_REGISTERS.size) for thread in threads}
        await self._execute(_Request(_Kind.GET, Syscall(0, thread, 0, (data,))) for thread, data in buffers.items())
        return {thread: Registers(*_REGISTERS.unpack(data)) for thread, data in buffers.items()}

    async def set_registers(self, registers: dict[int, Registers]) -> None:
        buffers = {thread: _REGISTERS.pack(*values) for thread, values in registers.items()}
        await self._execute(_Request(_Kind.SET, Syscall(0, thread, 0, (data,))) for thread, data in buffers.items())

    async def xsave_states(self, threads: list[int]) -> dict[int, XsaveState]:
        results = await self._execute(_Request(_Kind.GET_EXTENDED, Syscall(0, thread, 0)) for thread in threads)
        return {thread: XsaveState(*divmod(result, 1 << 32)) for thread, result in zip(threads, results, strict=True)}

    async def vector_states(self, threads: Iterable[int]) -> dict[int, VectorState]:
        buffers = {thread: bytearray(_VECTOR_STATE.size) for thread in threads}
        await self._execute(_Request(_Kind.GET_VECTORS, Syscall(0, tid, 0, (data,))) for tid, data in buffers.items())
        return {thread: VectorState(*_VECTOR_STATE.unpack(data)) for thread, data in buffers.items()}

    async def set_pkru(self, rights: dict[int, int]) -> None:
        await self._execute(_Request(_Kind.SET_PKRU, Syscall(0, thread, pkru)) for thread, pkru in rights.items())

    async def stop_signals(self, pids: list[int]) -> dict[int, int]:
        """Return the stop signal of each of these processes that a signal has stopped."""
        numbers = await self._execute(_Request(_Kind.STOPPED_BY, Syscall(0, pid, 0)) for pid in pids)
        return {pid: number for pid, number in zip(pids, numbers, strict=True) if number}

    async def stop(self, threads: list[int], number: int) -> None:
        """Stop a process with a signal now, and not only when the tracer detaches. List all of its threads."""
        calls = (Syscall(0, tid, number if tid == threads[0] else 0) for tid in threads)
        await self._execute(_Request(_Kind.STOP, call) for call in calls)

    async def step_out(self, thread: int, code: range) -> bool:
        """Step a thread at least once, and until it has left this code. Return False if it does not leave soon."""
        return bool(
            (await self._execute([_Request(_Kind.STEP_OUT, Syscall(0, thread, 0, (code.start, code.stop)))]))[0]
        )

    async def using_user_dispatch(self, threads: list[int]) -> list[int]:
        """Return the threads that use syscall user dispatch, in which an injected call would raise a signal."""
        modes = await self._execute(_Request(_Kind.DISPATCHES, Syscall(0, thread, 0)) for thread in threads)
        return [thread for thread, mode in zip(threads, modes, strict=True) if mode]

    async def can_call(self, thread: int) -> bool:
        """Return whether calls can be made in a thread: it runs 64-bit code, without syscall user dispatch."""
        return (await self.registers([thread]))[thread].cs == CS_64_BIT and not await self.using_user_dispatch([thread])

    async def _execute(self, requests: Iterable[_Request]) -> list[int]:
        results: list[int] = []
        for batch, message in self._messages(requests):
            try:
                answer = await self._exchange(message)
            except OSError:  # This includes a timeout.
                answer = b""
            if len(answer) != len(message):
                self._socket.shutdown(socket.SHUT_RDWR)  # A late answer must not be taken for the next one.
                raise SojournError("The process that traces the task has stopped answering.")
            results += _results(batch, answer)
        return results

    async def _exchange(self, message: bytearray) -> bytes:
        """Send a message and return its answer.

        A short blocking poll comes first, because it is faster than the event loop. After that the loop must run,
        because a slow call may be waiting for it to load a lazy page.
        """
        self._socket.send(message)
        if self._answers.poll(_QUICK_ANSWER_MS):
            return self._socket.recv(len(message))
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await asyncio.get_running_loop().sock_recv(self._socket, len(message))

    def _messages(self, requests: Iterable[_Request]) -> Iterator[tuple[list[_Request], bytearray]]:
        batch, message, sequel_at = list[_Request](), bytearray(), 0
        previous: Syscall | None = None
        for request in requests:
            if len(message) + len(encoded := self._encode(request)) > _MESSAGE_BYTES:
                yield batch, message
                batch, message, previous = [], bytearray(), None
            # Each stop of a thread costs two context switches, so calls in a row share what they can.
            is_small_call = request.kind is _Kind.CALL and len(encoded) <= _REQUEST.size + _PAGE_BYTES
            if is_small_call and previous and previous.pid == request.call.pid:
                message[sequel_at] = _SAME_DATA | _SAME_THREAD * (previous.thread == request.call.thread)
            previous, sequel_at = request.call if is_small_call else None, len(message) + _SEQUEL_OFFSET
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
        """Return the address of an existing `syscall` instruction, so that no code is written. The vDSO has one."""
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
        offsets = _REQUEST.unpack_from(answer, at)[4:]
        at += _REQUEST.size
        for argument, offset in zip(request.call.arguments, offsets, strict=False):
            if isinstance(argument, bytearray):
                argument[:] = answer[at + offset : at + offset + len(argument)]
        at += size
        yield result


def new_tracer() -> tuple[Tracer, socket.socket]:
    """Return a new `Tracer`, and the socket for the process that will answer its requests."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return Tracer(ours), theirs


# A function that runs `seize` with these arguments and this standard input, and returns its future exit status.
StartSeize = Callable[[list[str], int], "asyncio.Future[int]"]


@asynccontextmanager
async def seized(start: StartSeize, pid: int | list[int], thread: int | None = None) -> AsyncIterator[Tracer]:
    """Stop one or more processes, or one thread, outside a dump, and yield their tracer."""
    tracer, theirs = new_tracer()
    with theirs:
        pids = ",".join(map(str, pid if isinstance(pid, list) else [pid]))
        ended = start([pids, *([str(thread)] if thread else [])], theirs.fileno())
    try:
        if not await tracer.wait_until_ready():
            raise ProcessLookupError(f"process {pids} does not stop")
        yield tracer
    finally:
        tracer.close()
        await asyncio.wait([ended], timeout=_ANSWER_SECONDS)
