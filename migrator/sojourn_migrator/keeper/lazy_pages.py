"""Gives a restored task its memory while it runs: first what it waits for, and then the rest.

The keeper reads what the kernel reports and keeps the accounts, so the filler's death loses nothing.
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
from sojourn_migrator.keeper.page_loader import MOST_BYTES, PageLoader
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import layout, userfaultfd
from sojourn_migrator.memory.pending_pages import Part, PendingPages
from sojourn_migrator.messages import keeper

log = logging.getLogger(__name__)
AROUND_BYTES = 256 << 10  # of a page that the task waits for
MOST_DOUBLED_BYTES = GIB  # a child gets a copy of what it would have shared; beyond this the task waits instead
_SOCKET, _RESTORED = f"{keeper.IMAGES}/lazy-pages.socket", 0x52535446  # CRIU's name, and its last word
_EVENT_HOLD, _FORK_HOLD = "fill", "fill-first"


@dataclass(eq=False)
class _Space:
    fd: int
    pid: int  # of the restored process, or of the one that it descends from
    debt: PendingPages
    doubled_bytes: int = 0
    cursor: int = 0
    waits: dict[int, None] = field(default_factory=dict)  # addresses, in their order
    spent: list[Part] = field(default_factory=list)  # of the store, which a relative may still need


class LazyPages:
    def __init__(self, custody: KeptTask) -> None:
        self._custody, self._filler = custody, PageLoader(custody.children)
        self._spaces: dict[int, _Space] = {}  # by descriptor
        self._stores: dict[int, int] = {}  # by PID
        self._pidfds: dict[int, int] = {}
        self._doubled_bytes = self._allowed_bytes = 0
        self._running: asyncio.Task[None] | None = None

    def begin(self) -> bool:
        """Says whether there is anything to fill."""
        held = {
            int(path.stem): Ranges.load(path.read_bytes()) for path in Path(keeper.STORE).glob(f"*{keeper.HELD_SUFFIX}")
        }
        if held:
            listener = socket.create_server(_SOCKET, family=socket.AF_UNIX)
            listener.setblocking(False)
        self._running = spawn(self._see_through(listener, held) if held else self._tidy())
        return bool(held)

    async def finished(self) -> None:
        if self._running and (await asyncio.wait([self._running], timeout=keeper.CRIU_SECONDS))[1]:
            raise SojournError("The task has not yet got all its memory back from its last move. Try again soon.")

    async def _see_through(self, listener: socket.socket, held: dict[int, Ranges]) -> None:
        try:
            with listener:
                criu, _ = await asyncio.get_running_loop().sock_accept(listener)
            with criu, select.epoll() as self._epoll:
                await self._serve_restore(criu, held)
                began = time.monotonic()
                await self._fill()
        except Exception:  # its descriptors stay open, so it reads nothing wrong meanwhile
            log.exception("The task cannot be given its memory, and is ended.")
            self._custody.cgroup.kill()
            return
        size = format_size(sum(ranges.size_bytes for ranges in held.values()))
        log.info("The task has all its %s, %.3f s after it resumed.", size, time.monotonic() - began)
        for pid, pidfd in self._pidfds.items():
            if huge := Ranges.load(Path(keeper.STORE, f"{pid}{keeper.HUGE_SUFFIX}").read_bytes()):
                await self._custody.children.fork(lambda: layout.make_huge(pidfd, huge))[1]  # noqa: B023
            os.close(pidfd)
        await self._tidy()

    async def _tidy(self) -> None:
        await self._filler.close()
        for path in Path(keeper.STORE).iterdir():
            path.unlink()

    async def _serve_restore(self, criu: socket.socket, held: dict[int, Ranges]) -> None:
        """Each process sends its PID and its descriptor, and may touch some pages before all are restored."""
        self._epoll.register(criu, select.EPOLLIN)
        while True:
            if not any(space.waits for space in self._spaces.values()):
                await _readable(self._epoll.fileno())
            if criu.fileno() in await self._serve_faults():
                if not (word := criu.recv(4)):
                    raise SojournError("CRIU gave the restore up.", ErrorKind.CRIU)
                if (pid := int.from_bytes(word, "little", signed=True)) == _RESTORED:
                    self._epoll.unregister(criu)
                    return
                if pid > 0:  # or it is a zombie's
                    await _readable(criu.fileno())
                    self._pidfds |= {pid: os.pidfd_open(pid)} if pid in held else {}
                    self._admit(
                        _Space(socket.recv_fds(criu, 1, 1)[1][0], pid, PendingPages.of(held.get(pid, Ranges())))
                    )

    async def _fill(self) -> None:
        while self._spaces:
            await self._serve_faults()
            self._weigh_children()
            for space in [space for space in self._spaces.values() if not space.debt]:
                self._dismiss(space)
            if not self._custody.shepherd_pid:  # until it runs, the processor is better spent on that
                await asyncio.sleep(0.001)
                continue
            # The restored processes come first: a child may be about to exec.
            for space in list(self._spaces.values())[:1]:
                await self._copy(space, space.debt.next_parts(space.cursor, MOST_BYTES))
                await failpoints.reach("filling")
        self._custody.holds.lift(_FORK_HOLD)

    def _admit(self, space: _Space) -> None:
        if space.pid not in self._stores:
            self._stores[space.pid] = os.open(f"{keeper.STORE}/{space.pid}", os.O_RDWR | os.O_CREAT, 0o600)
        self._spaces[space.fd] = space
        self._epoll.register(space.fd, select.EPOLLIN)
        self._filler.hold(space.fd, self._stores[space.pid])

    def _dismiss(self, space: _Space) -> None:
        del self._spaces[space.fd]
        self._epoll.unregister(space.fd)
        self._filler.forget(space.fd)
        os.close(space.fd)
        if not any(other.pid == space.pid for other in self._spaces.values()):
            os.close(self._stores.pop(space.pid))
            os.unlink(f"{keeper.STORE}/{space.pid}")

    async def _serve_faults(self) -> list[int]:
        ready = [fd for fd, _ in self._epoll.poll(0)]
        for space in [self._spaces[fd] for fd in ready if fd in self._spaces]:
            await self._hear(space)
        for space in list(self._spaces.values()):
            for address in list(space.waits):
                await self._serve(space, address)
        return ready

    async def _hear(self, space: _Space) -> None:
        """Reading an event lets its thread go on, so they are read with the task held, and all together."""
        events = []
        if userfaultfd.probe(space.fd) != errno.EAGAIN:  # then a fault is what waits, and faults are read first
            if (message := userfaultfd.next_message(space.fd)) is None:
                return
            if message.kind == userfaultfd.FAULT:
                space.waits[message.second] = None
                return
            self._follow(space, [message])
        self._custody.holds.place(_EVENT_HOLD)
        try:
            while (message := userfaultfd.next_message(space.fd)) or userfaultfd.probe(space.fd) == errno.EAGAIN:
                if message is None:
                    os.sched_yield()
                    await asyncio.sleep(0)
                elif message.kind == userfaultfd.FAULT:
                    space.waits[message.second] = None
                else:
                    events.append(message)
            self._follow(space, events)
            for address in list(space.waits):  # now nothing can get in the way
                await self._serve(space, address)
            await self._copy(space, space.debt.next_parts(space.cursor, AROUND_BYTES))
        finally:
            self._custody.holds.lift(_EVENT_HOLD)

    def _follow(self, space: _Space, events: list[userfaultfd.Message]) -> None:
        for fd, debt in space.debt.follow(events):
            for start, end in layout.wiped_on_fork(space.pid) if debt else ():
                debt.remove(start, end)
            self._admit(_Space(fd, space.pid, debt, debt.size_bytes))
            self._doubled_bytes += debt.size_bytes
            self._weigh_children()

    def _weigh_children(self) -> None:
        """One child is left to run, since it is likely to exec. Once its parent is filled, the next ones share."""
        children = [space for space in self._spaces.values() if space.doubled_bytes]
        for child in [child for child in children if userfaultfd.probe(child.fd) == errno.ESRCH]:
            self._doubled_bytes -= child.doubled_bytes
            child.debt, child.doubled_bytes = PendingPages(), 0
            children.remove(child)
        custody, parents = self._custody, any(space.debt and not space.doubled_bytes for space in self._spaces.values())
        if parents and len(children) > 1 and self._doubled_bytes > MOST_DOUBLED_BYTES:
            custody.holds.place(_FORK_HOLD)
        else:
            custody.holds.lift(_FORK_HOLD)
        if (limit_bytes := custody.charter.spec.memory_limit_bytes) and self._allowed_bytes != self._doubled_bytes:
            self._allowed_bytes = self._doubled_bytes
            with suppress(OSError):
                custody.cgroup.limit_memory(limit_bytes + self._doubled_bytes)

    async def _serve(self, space: _Space, address: int) -> None:
        page, start = address - address % PAGESIZE, address - address % AROUND_BYTES
        if space.debt.within(page, page + PAGESIZE):
            parts = space.debt.within(page, start + AROUND_BYTES) + space.debt.within(start, page)
            await self._copy(space, parts)
            space.cursor = page
            if space.debt.within(page, page + PAGESIZE):
                return
        else:
            owed = space.debt.within(page, page + AROUND_BYTES, 1)
            for end in (owed[0].address if owed else page + AROUND_BYTES, page + PAGESIZE):
                try:
                    userfaultfd.zero(space.fd, page, end)
                    break
                except BlockingIOError:
                    return
                except OSError:  # past the mapping's end, or it has a page by now, or has gone
                    continue
        del space.waits[address]
        with suppress(OSError):
            userfaultfd.wake(space.fd, page, page + PAGESIZE)

    async def _copy(self, space: _Space, parts: list[Part]) -> None:
        if not parts:
            return
        alone = not any(other.pid == space.pid and other is not space and other.debt for other in self._spaces.values())
        done = await self._filler.copy(space.fd, parts, free=alone)
        if not done and (hindrance := userfaultfd.probe(space.fd)) == errno.ESRCH:
            space.debt = PendingPages()
        elif not done and not hindrance:  # memory is short
            await asyncio.sleep(0.001)
        for part in parts:
            if (length := min(part.length, done)) > 0:
                space.debt.remove(part.address, part.address + length)
                space.spent += [] if alone else [part._replace(length=length)]
            done -= part.length
        while alone and space.spent:
            syscalls.punch(self._stores[space.pid], *space.spent.pop()[1:])


async def _readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)
