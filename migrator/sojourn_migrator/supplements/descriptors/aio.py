"""Puts off a dump while a kernel AIO request (`io_submit`) has not completed, because CRIU would drop the request.

The kernel shows pending requests nowhere. But an AIO context has a fixed number of slots, and each request keeps one
until its event is read. The stopped process is therefore made to submit requests that complete at once, which shows
whether all other slots are free. The events of those requests are then removed from the context's ring.
"""

import errno
import mmap
import os
import re
import select
import struct
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress

from sojourn.system.procfs import read
from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.supplements.base import KERNEL_STATE, StoppedTask, Supplement, TaskProcesses

_RING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ \d+ +/\[aio\] \(deleted\)$", re.MULTILINE)
_ENDS, _ENDS_AT = struct.Struct("II"), 8  # a ring's head, which is its first unread event, and its tail
_EVENT_BYTES = _HEADER_BYTES = 32
_REQUEST, _POLL = struct.Struct("16xH2xIQ32x"), 5  # the operation, the descriptor, and the events to wait for
_POINTER = struct.Struct("Q")
_REMEDY = "The task can move once it has no AIO context."


class AioRequests(Supplement[None]):
    """Checks that no AIO request is pending, and saves no state."""

    name = "aio-requests"

    def inspect(self, task: TaskProcesses) -> None:
        for pid, _, _ in () if remote_syscalls.SUPPORTED else _rings(task):
            raise task.refusal(KERNEL_STATE, pid, f"uses kernel AIO, which moves only on x86-64. {_REMEDY}")

    async def save(self, task: StoppedTask) -> None:
        self.inspect(task)
        for pid, start, end in _rings(task):
            try:
                is_idle = await _is_idle(task, pid, start, end)
            except OSError as error:
                problem = f"uses kernel AIO, and its requests cannot be counted: {error.strerror}."
                raise task.refusal(KERNEL_STATE, pid, f"{problem} {_REMEDY}") from None
            if not is_idle:
                raise task.transient_refusal(pid, "has a kernel AIO request that has not completed")


def _rings(task: TaskProcesses) -> Iterator[tuple[int, int, int]]:
    """Yield the PID, start address and end address of each AIO ring. The start is also the id of the ring's context."""
    for pid in task.pids if read("/proc/sys/fs/aio-nr").strip() not in ("", "0") else ():
        for start, end in _RING.findall(read(f"/proc/{pid}/maps")):
            yield pid, int(start, 16), int(end, 16)


class _Ring:
    """Edits the events in an AIO ring. The task's own requests may complete at any time, and add events at the tail."""

    def __init__(self, memory: int, start: int, end: int) -> None:
        self._memory, self._start = memory, start
        self.size = (end - start - _HEADER_BYTES) // _EVENT_BYTES
        head, self._tail = self._ends()
        self._set_head(head)  # If the ring cannot be written, this fails before anything has changed.
        self.unread = self._events(head, self._tail)

    def remove_events_of(self, request: int) -> None:
        """Remove the events of the test request, and move the task's unread events up to the tail."""
        seen, (_, self._tail) = self._tail, self._ends()
        self.unread += [event for event in self._events(seen, self._tail) if event[8:16] != _POINTER.pack(request)]
        head = self._tail - len(self.unread)
        for index, event in enumerate(self.unread, head):
            os.pwrite(self._memory, event, self._address(index))
        self._set_head(head % self.size)

    def _ends(self) -> tuple[int, int]:
        return _ENDS.unpack(os.pread(self._memory, _ENDS.size, self._start + _ENDS_AT))

    def _set_head(self, head: int) -> None:
        os.pwrite(self._memory, struct.pack("I", head), self._start + _ENDS_AT)

    def _address(self, index: int) -> int:
        return self._start + _HEADER_BYTES + index % self.size * _EVENT_BYTES

    def _events(self, first: int, end: int) -> list[bytes]:
        indexes = range(first, first + (end - first) % self.size)
        return [os.pread(self._memory, _EVENT_BYTES, self._address(index)) for index in indexes]


def _possible_processors() -> list[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", read("/sys/devices/system/cpu/possible"))
    return [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]


async def _is_idle(task: StoppedTask, pid: int, start: int, end: int) -> bool:
    """Return whether an AIO context has no pending request."""

    async def call(name: str, *arguments: int) -> int:
        if (result := await task.tracer.call(pid, name, *arguments)) < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    async def submit(wanted: int) -> int:
        """Submit test requests, and return how many were accepted. Each processor holds some of the free slots."""
        accepted = 0
        try:
            for processor in processors:
                with suppress(OSError):  # The processor is offline, or has no free slot.
                    if accepted < wanted:
                        os.sched_setaffinity(pid, {processor})
                        accepted += await call("io_submit", start, wanted - accepted, request + _REQUEST.size)
        finally:
            ring.remove_events_of(request)
        return accepted

    if not await task.tracer.can_call(pid):
        raise OSError(errno.ENOSYS, "it is not an ordinary 64-bit program")
    # A child inherits the ring but not the context.
    if await task.tracer.call(pid, "io_submit", start, 0, 0) == -errno.EINVAL:
        return True
    async with AsyncExitStack() as stack:
        stack.callback(os.close, memory := os.open(f"/proc/{pid}/mem", os.O_RDWR))
        ring, processors = _Ring(memory, start, end), _possible_processors()
        stack.callback(os.sched_setaffinity, pid, os.sched_getaffinity(pid))
        stack.push_async_callback(call, "close", writable := await call("eventfd2", 0, 0))
        data_bytes = _REQUEST.size + ring.size * _POINTER.size
        # A shared mapping is never merged with one of the task's.
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANON
        request = await call("mmap", 0, data_bytes, protection, flags, -1)
        stack.push_async_callback(call, "munmap", request, data_bytes)
        os.pwrite(memory, _REQUEST.pack(_POLL, writable, select.POLLOUT) + _POINTER.pack(request) * ring.size, request)
        # The kernel hands out slots only in whole batches.
        batch = max(1, (ring.size - 1) // (4 * len(processors)))
        free = (ring.size - 1) // batch * batch - len(ring.unread)
        submitted = await submit(free)
        is_idle = submitted >= free
        # A program may read the ring directly, so go once round the ring to return the head and tail to where they
        # were.
        while 0 < submitted < ring.size and (more := await submit(min(free, ring.size - submitted))):
            submitted += more
        return is_idle
