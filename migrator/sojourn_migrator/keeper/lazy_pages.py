"""Loads a restored task's lazy pages while the task runs: first the pages that it faults on, and then the rest.

The keeper reads the userfaultfd messages and tracks the pending pages, so nothing is lost if the page loader dies.
"""

import asyncio
import errno
import logging
import os
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from mmap import PAGESIZE
from pathlib import Path

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.text import GIB, format_size
from sojourn_migrator import failpoints
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.page_loader import MAX_COPY_BYTES, PageLoader
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import layout, userfaultfd
from sojourn_migrator.memory.pending_pages import PageRun, PendingPages
from sojourn_migrator.messages import keeper

log = logging.getLogger(__name__)
FAULT_AROUND_BYTES = 256 << 10  # the size of the block that is loaded around a faulting page
# A forked child gets its own copy of the pending pages that it would have shared. Beyond this, the task waits instead.
MAX_DUPLICATED_BYTES = GIB
# The socket that CRIU connects to, and the number that it sends in place of a PID when the restore is complete.
_SOCKET, _RESTORED = f"{keeper.IMAGES}/lazy-pages.socket", 0x52535446
_EVENT_HOLD, _FORK_HOLD = "fill", "fill-first"


@dataclass(eq=False)
class _AddressSpace:
    """The memory of one process, as a userfaultfd reports on it."""

    fd: int
    pid: int  # the restored process that has this memory, or from which its process descends
    pending: PendingPages
    duplicated_bytes: int = 0  # for a forked child, how much was pending at the fork
    cursor: int = 0  # the address from which loading in the background continues
    faults: dict[int, None] = field(default_factory=dict)  # the addresses that threads wait for, oldest first
    copied: list[PageRun] = field(default_factory=list)  # parts of the store that a related process may still need


class LazyPages:
    """Acts as CRIU's lazy-pages daemon for one restore, and serves the pages from the pod's local store."""

    def __init__(self, task: KeptTask) -> None:
        self._task, self._loader = task, PageLoader(task.children)
        self._spaces: dict[int, _AddressSpace] = {}  # by userfaultfd
        self._stores: dict[int, int] = {}  # the descriptor of each store file, by PID
        self._pidfds: dict[int, int] = {}
        self._duplicated_bytes = self._extra_limit_bytes = 0
        self._running: asyncio.Task[None] | None = None

    def begin(self) -> bool:
        """Start to serve pages in the background. Return whether the restore has any lazy pages."""
        paths = Path(keeper.LAZY_PAGE_STORE).glob(f"*{keeper.STORED_SUFFIX}")
        stored = {int(path.stem): Ranges.load(path.read_bytes()) for path in paths}
        if stored:
            listener = socket.create_server(_SOCKET, family=socket.AF_UNIX)
            listener.setblocking(False)
        self._running = spawn(self._run(listener, stored) if stored else self._clean_up())
        return bool(stored)

    async def finished(self) -> None:
        if self._running and (await asyncio.wait([self._running], timeout=keeper.CRIU_SECONDS))[1]:
            raise SojournError("The task is still loading its memory after its last move. Try again soon.")

    async def _run(self, listener: socket.socket, stored: dict[int, Ranges]) -> None:
        try:
            with listener:
                criu, _ = await asyncio.get_running_loop().sock_accept(listener)
            with criu, select.epoll() as self._epoll:
                await self._serve_restore(criu, stored)
                began = time.monotonic()
                await self._load_all()
        except Exception:  # The userfaultfds stay open, so the task reads no wrong page before it is killed.
            log.exception("The task's lazy pages cannot be loaded, so the task is killed.")
            self._task.cgroup.kill()
            return
        size = format_size(sum(ranges.size_bytes for ranges in stored.values()))
        log.info("Loaded all %s of lazy pages, %.3f s after the task resumed.", size, time.monotonic() - began)
        for pid, pidfd in self._pidfds.items():
            if huge := Ranges.load(Path(keeper.LAZY_PAGE_STORE, f"{pid}{keeper.HUGE_SUFFIX}").read_bytes()):
                await self._task.children.fork(lambda: layout.collapse_huge_pages(pidfd, huge))[1]  # noqa: B023
            os.close(pidfd)
        await self._clean_up()

    async def _clean_up(self) -> None:
        await self._loader.close()
        for path in Path(keeper.LAZY_PAGE_STORE).iterdir():
            path.unlink()

    async def _serve_restore(self, criu: socket.socket, stored: dict[int, Ranges]) -> None:
        """Receive the PID and userfaultfd of each process from CRIU, until the restore is complete.

        Faults are served meanwhile, because a process may touch pages before all the processes are restored.
        """
        self._epoll.register(criu, select.EPOLLIN)
        while True:
            if not any(space.faults for space in self._spaces.values()):
                await _readable(self._epoll.fileno())
            if criu.fileno() in await self._serve_faults():
                if not (data := criu.recv(4)):
                    raise SojournError("CRIU abandoned the restore.", ErrorKind.CRIU)
                if (pid := int.from_bytes(data, "little", signed=True)) == _RESTORED:
                    self._epoll.unregister(criu)
                    return
                if pid > 0:  # Otherwise the process is a zombie, which has no userfaultfd.
                    await _readable(criu.fileno())
                    self._pidfds |= {pid: os.pidfd_open(pid)} if pid in stored else {}
                    fd = socket.recv_fds(criu, 1, 1)[1][0]
                    self._add(_AddressSpace(fd, pid, PendingPages.of(stored.get(pid, Ranges()))))

    async def _load_all(self) -> None:
        while self._spaces:
            await self._serve_faults()
            self._limit_duplication()
            for space in [space for space in self._spaces.values() if not space.pending]:
                self._remove(space)
            if not self._task.shepherd_pid:  # Until the task runs, the processor is better spent on the restore.
                await asyncio.sleep(0.001)
                continue
            # Load the restored processes before their new children, because a child may be about to exec.
            for space in list(self._spaces.values())[:1]:
                await self._copy(space, space.pending.next_parts(space.cursor, MAX_COPY_BYTES))
                await failpoints.reach("filling")
        self._task.holds.lift(_FORK_HOLD)

    def _add(self, space: _AddressSpace) -> None:
        if space.pid not in self._stores:
            self._stores[space.pid] = os.open(f"{keeper.LAZY_PAGE_STORE}/{space.pid}", os.O_RDWR | os.O_CREAT, 0o600)
        self._spaces[space.fd] = space
        self._epoll.register(space.fd, select.EPOLLIN)
        self._loader.register(space.fd, self._stores[space.pid])

    def _remove(self, space: _AddressSpace) -> None:
        del self._spaces[space.fd]
        self._epoll.unregister(space.fd)
        self._loader.unregister(space.fd)
        os.close(space.fd)
        if not any(other.pid == space.pid for other in self._spaces.values()):
            os.close(self._stores.pop(space.pid))
            os.unlink(f"{keeper.LAZY_PAGE_STORE}/{space.pid}")

    async def _serve_faults(self) -> list[int]:
        """Read the waiting messages, and serve the faults. Return the descriptors that were readable."""
        ready = [fd for fd, _ in self._epoll.poll(0)]
        for space in [self._spaces[fd] for fd in ready if fd in self._spaces]:
            await self._read_messages(space)
        for space in list(self._spaces.values()):
            for address in list(space.faults):
                await self._serve_fault(space, address)
        return ready

    async def _read_messages(self, space: _AddressSpace) -> None:
        """Read the next fault of an address space, or else all its events (fork, remap, remove and unmap).

        Reading an event lets its thread continue, so the events are read all together, with the task frozen.
        """
        events = []
        # If no event is under way, the message is a fault. The kernel delivers faults first.
        if userfaultfd.probe(space.fd) != errno.EAGAIN:
            if (message := userfaultfd.read_event(space.fd)) is None:
                return
            if message.kind == userfaultfd.FAULT:
                space.faults[message.second] = None
                return
            self._apply_events(space, [message])
        self._task.holds.place(_EVENT_HOLD)
        try:
            while (message := userfaultfd.read_event(space.fd)) or userfaultfd.probe(space.fd) == errno.EAGAIN:
                if message is None:
                    os.sched_yield()
                    await asyncio.sleep(0)
                elif message.kind == userfaultfd.FAULT:
                    space.faults[message.second] = None
                else:
                    events.append(message)
            self._apply_events(space, events)
            for address in list(space.faults):  # With the task frozen, no new event can make these copies fail.
                await self._serve_fault(space, address)
            await self._copy(space, space.pending.next_parts(space.cursor, FAULT_AROUND_BYTES))
        finally:
            self._task.holds.lift(_EVENT_HOLD)

    def _apply_events(self, space: _AddressSpace, events: list[userfaultfd.UffdEvent]) -> None:
        for fd, pending in space.pending.apply_events(events):
            for start, end in layout.wiped_on_fork(space.pid) if pending else ():
                pending.remove(start, end)
            self._add(_AddressSpace(fd, space.pid, pending, pending.size_bytes))
            self._duplicated_bytes += pending.size_bytes
            self._limit_duplication()

    def _limit_duplication(self) -> None:
        """Freeze the task if its forks duplicate too much memory, and raise its memory limit by what they duplicate.

        A single child may always run, since it is likely to exec. Once the parent has all its pages, later children
        share them.
        """
        children = [space for space in self._spaces.values() if space.duplicated_bytes]
        for child in [child for child in children if userfaultfd.probe(child.fd) == errno.ESRCH]:
            self._duplicated_bytes -= child.duplicated_bytes
            child.pending, child.duplicated_bytes = PendingPages(), 0
            children.remove(child)
        task = self._task
        parent_waits = any(space.pending and not space.duplicated_bytes for space in self._spaces.values())
        if parent_waits and len(children) > 1 and self._duplicated_bytes > MAX_DUPLICATED_BYTES:
            task.holds.place(_FORK_HOLD)
        else:
            task.holds.lift(_FORK_HOLD)
        if (limit_bytes := task.config.spec.memory_limit_bytes) and self._extra_limit_bytes != self._duplicated_bytes:
            self._extra_limit_bytes = self._duplicated_bytes
            with suppress(OSError):
                task.cgroup.limit_memory(limit_bytes + self._duplicated_bytes)

    async def _serve_fault(self, space: _AddressSpace, address: int) -> None:
        """Load the faulting page and its block, or map zero pages if it is not pending. Then wake the thread."""
        page, start = address - address % PAGESIZE, address - address % FAULT_AROUND_BYTES
        if space.pending.within(page, page + PAGESIZE):
            parts = space.pending.within(page, start + FAULT_AROUND_BYTES) + space.pending.within(start, page)
            await self._copy(space, parts)
            space.cursor = page
            if space.pending.within(page, page + PAGESIZE):
                return
        else:
            following = space.pending.within(page, page + FAULT_AROUND_BYTES, 1)
            for end in (following[0].address if following else page + FAULT_AROUND_BYTES, page + PAGESIZE):
                try:
                    userfaultfd.zero(space.fd, page, end)
                    break
                except BlockingIOError:
                    return
                except OSError:  # The range passes the mapping's end, has a page by now, or has been unmapped.
                    continue
        del space.faults[address]
        with suppress(OSError):
            userfaultfd.wake(space.fd, page, page + PAGESIZE)

    async def _copy(self, space: _AddressSpace, parts: list[PageRun]) -> None:
        """Have the page loader copy these parts, and free them in the store unless a related process needs them."""
        if not parts:
            return
        alone = not any(one.pid == space.pid and one is not space and one.pending for one in self._spaces.values())
        done = await self._loader.copy(space.fd, parts, free=alone)
        if not done and (error := userfaultfd.probe(space.fd)) == errno.ESRCH:
            space.pending = PendingPages()
        elif not done and not error:  # The host or the cgroup is short of memory.
            await asyncio.sleep(0.001)
        for part in parts:
            if (length := min(part.length, done)) > 0:
                space.pending.remove(part.address, part.address + length)
                space.copied += [] if alone else [part._replace(length=length)]
            done -= part.length
        while alone and space.copied:
            syscalls.punch_hole(self._stores[space.pid], *space.copied.pop()[1:])


async def _readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)
