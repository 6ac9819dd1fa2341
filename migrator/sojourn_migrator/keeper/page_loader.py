"""The page loader: a process that copies lazy pages from the store into the task. The keeper has all of its state."""

import asyncio
import ctypes
import errno
import logging
import os
import signal
import socket
from array import array
from collections.abc import Sequence
from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.memory import userfaultfd
from sojourn_migrator.memory.pending_pages import PageRun

log = logging.getLogger(__name__)
MAX_COPY_BYTES = 2 * MIB  # in one command
_REGISTER, _UNREGISTER, _COPY, _MOVE = range(4)
_SILENCE_SECONDS, _PAUSE_SECONDS = 10.0, 0.05


class PageLoader:
    """Runs the page loader process for the keeper, and replaces the process if it dies or hangs.

    Both processes keep every userfaultfd open. If the last descriptor were closed, the task would read zeros instead of
    waiting for its pages.
    """

    def __init__(self, children: ChildProcesses) -> None:
        self._children = children
        self._stores: dict[int, int] = {}  # by userfaultfd
        self._start()

    def register(self, fd: int, store: int) -> None:
        self._stores[fd] = store
        self._send((_REGISTER, fd), (fd, store))

    def unregister(self, fd: int) -> None:
        del self._stores[fd]
        self._send((_UNREGISTER, fd))

    async def copy(self, fd: int, parts: Sequence[PageRun], *, free: bool) -> int:
        """Copy parts of the store into the task, and return how many of their first bytes are no longer pending.

        A command can safely be repeated, because no page is ever replaced. With `free`, the store gives up the parts.
        """
        self._send((_MOVE if free else _COPY, fd, *(number for part in parts for number in part)))
        with suppress(OSError):
            async with asyncio.timeout(_SILENCE_SECONDS):
                if answer := await asyncio.get_running_loop().sock_recv(self._socket, 8):
                    return int.from_bytes(answer)
        log.warning("The page loader has ended or does not answer. The task waits for another loader.")
        await self.close()
        await asyncio.sleep(_PAUSE_SECONDS)
        with suppress(OSError):
            self._start()
        return 0

    async def close(self) -> None:
        self._kill()
        self._socket.close()
        await asyncio.shield(self._exited)

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._pid, self._exited = self._children.fork(lambda: _serve(theirs))
        self._socket = ours
        ours.settimeout(_SILENCE_SECONDS)
        for fd, store in self._stores.items():
            self._send((_REGISTER, fd), (fd, store))
        ours.setblocking(False)

    def _send(self, numbers: Sequence[int], fds: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._socket, [array("Q", numbers)], fds)
        except OSError:  # The next `copy` finds the process gone, and starts another.
            self._kill()

    def _kill(self) -> None:
        if not self._exited.done():
            os.kill(self._pid, signal.SIGKILL)


def _serve(keeper: socket.socket) -> None:
    syscalls.close_all_but({0, 1, 2, keeper.fileno()})
    Path("/proc/self/comm").write_text("sojourn-filler")
    registered: dict[int, list[int]] = {}
    buffer = memoryview(bytearray(MAX_COPY_BYTES))
    with suppress(ConnectionError):
        while (message := socket.recv_fds(keeper, 4096, 2))[0]:
            command, key, *numbers = array("Q", message[0])
            if command == _REGISTER:
                registered[key] = message[1]
            elif command == _UNREGISTER:
                for fd in registered.pop(key):
                    os.close(fd)
            else:
                parts = map(PageRun, numbers[::3], numbers[1::3], numbers[2::3])
                fd, store = registered[key]
                keeper.send(_load_parts(fd, store, list(parts), buffer, free=command == _MOVE).to_bytes(8))
    signal.pause()  # The keeper has died, so the kernel is about to kill the task.


def _load_parts(fd: int, store: int, parts: list[PageRun], buffer: memoryview, *, free: bool) -> int:
    total, source = 0, ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    for part in parts:
        if os.preadv(store, [buffer[: part.length]], part.offset) != part.length:
            raise OSError("the store is shorter than it should be")
        total += (done := _copy(fd, part.address, source, part.length))
        if free and done:
            syscalls.punch_hole(store, part.offset, done)
        if done < part.length:
            break
    return total


def _copy(fd: int, address: int, source: int, length: int) -> int:
    """Copy a range with UFFDIO_COPY, skipping present and unmapped pages. Return the number of bytes handled."""
    done, step = 0, length
    while done < length:
        try:
            done += userfaultfd.copy(fd, address + done, source + done, step := min(step, length - done))
            step *= 2
        except FileExistsError:
            done += PAGESIZE
        except FileNotFoundError:  # The range passes the end of a mapping, or a child did not inherit the mapping.
            if userfaultfd.probe(fd):  # The mapping may instead have just been moved, so the page is still pending.
                break
            done += PAGESIZE * (step == PAGESIZE)
            step = max(1, step // PAGESIZE // 2) * PAGESIZE
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ESRCH, errno.ENOMEM):
                raise
            break
    return done
