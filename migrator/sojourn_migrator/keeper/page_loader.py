"""The process that copies pages from the store into the task. It knows nothing that its keeper does not."""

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
from sojourn_migrator.linux.children import Children
from sojourn_migrator.memory import userfaultfd
from sojourn_migrator.memory.pending_pages import Part

log = logging.getLogger(__name__)
MOST_BYTES = 2 * MIB  # in one order
_HOLD, _FORGET, _COPY, _MOVE = range(4)
_SILENCE_SECONDS, _PAUSE_SECONDS = 10.0, 0.05


class PageLoader:
    """Both have every descriptor: when the last closes, the task reads zeros where it would have waited."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._stores: dict[int, int] = {}  # by userfaultfd
        self._start()

    def hold(self, fd: int, store: int) -> None:
        self._stores[fd] = store
        self._tell((_HOLD, fd), (fd, store))

    def forget(self, fd: int) -> None:
        del self._stores[fd]
        self._tell((_FORGET, fd))

    async def copy(self, fd: int, parts: Sequence[Part], *, free: bool) -> int:
        """Returns how many of the bytes need no more doing. An order can be repeated: no page is ever replaced."""
        self._tell((_MOVE if free else _COPY, fd, *(word for part in parts for word in part)))
        with suppress(OSError):
            async with asyncio.timeout(_SILENCE_SECONDS):
                if answer := await asyncio.get_running_loop().sock_recv(self._socket, 8):
                    return int.from_bytes(answer)
        log.warning("The filler has ended or fallen silent. The task waits for another.")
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
            self._tell((_HOLD, fd), (fd, store))
        ours.setblocking(False)

    def _tell(self, words: Sequence[int], fds: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._socket, [array("Q", words)], fds)
        except OSError:  # the next copy finds it gone
            self._kill()

    def _kill(self) -> None:
        if not self._exited.done():
            os.kill(self._pid, signal.SIGKILL)


def _serve(keeper: socket.socket) -> None:
    syscalls.close_all_but({0, 1, 2, keeper.fileno()})
    Path("/proc/self/comm").write_text("sojourn-filler")
    held: dict[int, list[int]] = {}
    buffer = memoryview(bytearray(MOST_BYTES))
    with suppress(ConnectionError):
        while (message := socket.recv_fds(keeper, 4096, 2))[0]:
            order, key, *words = array("Q", message[0])
            if order == _HOLD:
                held[key] = message[1]
            elif order == _FORGET:
                for fd in held.pop(key):
                    os.close(fd)
            else:
                parts = map(Part, words[::3], words[1::3], words[2::3])
                fd, store = held[key]
                keeper.send(_fill(fd, store, list(parts), buffer, free=order == _MOVE).to_bytes(8))
    signal.pause()  # the keeper has died, and the task is about to


def _fill(fd: int, store: int, parts: list[Part], buffer: memoryview, *, free: bool) -> int:
    total, source = 0, ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    for part in parts:
        if os.preadv(store, [buffer[: part.length]], part.offset) != part.length:
            raise OSError("the store is shorter than it should be")
        total += (done := _copy(fd, part.address, source, part.length))
        if free and done:
            syscalls.punch(store, part.offset, done)
        if done < part.length:
            break
    return total


def _copy(fd: int, address: int, source: int, length: int) -> int:
    done, step = 0, length
    while done < length:
        try:
            done += userfaultfd.copy(fd, address + done, source + done, step := min(step, length - done))
            step *= 2
        except FileExistsError:
            done += PAGESIZE
        except FileNotFoundError:  # it reaches over the end of a mapping, or a child was not given that one
            if userfaultfd.probe(fd):  # or the mapping has just been moved, and the page is still owed
                break
            done += PAGESIZE * (step == PAGESIZE)
            step = max(1, step // PAGESIZE // 2) * PAGESIZE
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ESRCH, errno.ENOMEM):
                raise
            break
    return done
