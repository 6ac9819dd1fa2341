"""Reaps every process that ends in the pod, as PID 1 must, and lets the keeper wait for its own."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sojourn.errors import SojournError
from sojourn.rpc import envelope
from sojourn_migrator.linux import syscalls

log = logging.getLogger(__name__)
T = TypeVar("T")
TOOL_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
_TOOL_SECONDS = 30.0


def execute(arguments: list[str], fds: set[int], environment: dict[str, str]) -> None:
    for fd in fds:
        os.set_inheritable(fd, True)
    syscalls.close_all_but({0, 1, 2, *fds})
    os.chdir("/")
    os.execvpe(arguments[0], arguments, environment)


class Children:
    def __init__(self) -> None:
        self._watched: dict[int, asyncio.Future[int]] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def watch(self, pid: int) -> asyncio.Future[int]:
        """Its status, as a shell gives it. Call this before anything is awaited, or the status may be missed."""
        self._watched[pid] = asyncio.get_running_loop().create_future()
        return self._watched[pid]

    def fork(self, work: Callable[[], object]) -> tuple[int, asyncio.Future[int]]:
        """Its status is 0 if the work returns, and 127 if it raises."""
        pid = os.fork()
        if pid == 0:
            status = 127
            try:
                signal.set_wakeup_fd(-1)
                work()
                status = 0
            except Exception:
                log.exception("A child of the keeper failed.")
            finally:
                os._exit(status)
        return pid, self.watch(pid)

    async def run(self, arguments: list[str], prepare: Callable[[], None] = lambda: None) -> int:
        def child() -> None:
            prepare()
            execute(arguments, set(), TOOL_ENVIRONMENT)

        return await self._awaited(self.fork(child)[1], arguments[0])

    async def ask(self, work: Callable[[], T], kind: type[T], what: str) -> T:
        """What the work returns. In a child it may change its ids, trace, or hang on a share."""
        with open(os.memfd_create("answer"), "w+b", buffering=0) as answer:
            if await self._awaited(self.fork(lambda: answer.write(envelope.encode(work())))[1], what):
                raise SojournError(f"{what} failed; the keeper's log has the cause.")
            answer.seek(0)
            return envelope.decode(answer.read(), kind)

    @staticmethod
    async def _awaited(status: asyncio.Future[int], what: str) -> int:
        try:
            return await asyncio.wait_for(status, _TOOL_SECONDS)
        except TimeoutError:
            raise SojournError(f"{what} did not finish within {_TOOL_SECONDS:g} s.") from None

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if (status := self._watched.pop(found[0], None)) and not status.done():
                    code = os.waitstatus_to_exitcode(found[1])
                    status.set_result(code if code >= 0 else 128 - code)
