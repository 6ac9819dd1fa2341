"""The task that a keeper has in its care: its processes, streams and holds, and how it ends."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from sojourn.background import happens
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu.rpc import CriuProcess
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.keeper.link import Link
from sojourn_migrator.keeper.streams import Streams
from sojourn_migrator.keeper.wrapper import Wrapping
from sojourn_migrator.linux import process_tree
from sojourn_migrator.linux.children import Children
from sojourn_migrator.messages.keeper import EXIT_FILE, ExitRecord
from sojourn_migrator.messages.keeper_config import KeeperConfig

_EXIT_FILE_BYTES = 8192
_REMEMBERED_TOKENS = 1024
_LOOKS_FOR_STOP = 10
_AFTERMATH_SECONDS = 10.0  # for which a failure of the task is put down to CRIU's death
_CRIU_KILLED = Reason(ReasonCode.CRIU_KILLED, "CRIU was killed while it was at work in the task.")


class KeptTask:
    def __init__(self, charter: KeeperConfig) -> None:
        self.charter = charter
        self.cgroup = Cgroup(charter.cgroup)
        self.children = Children()
        self.streams = Streams(charter.spec.user, charter.output_limit_bytes, charter.spec.tty)
        self.holds = Holds(self.cgroup)
        self.link = Link(charter, self.children)
        self.shepherd_pid = self.first_pid = 0  # until the task has been let run here
        self.cpu_offset_seconds = 0.0
        self.tokens: deque[int] = deque(maxlen=_REMEMBERED_TOKENS)
        self.told_directly_at = 0.0
        self.wrapping: Wrapping | None = None
        self._status: asyncio.Future[asyncio.Future[int]] = asyncio.get_running_loop().create_future()
        self._left_alone, self._aftermath_until = asyncio.Event(), 0.0
        self._left_alone.set()
        # Written now, so that a full disk cannot cost the exit status later.
        self._exit_fd = os.open(EXIT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._exit_fd, b" " * _EXIT_FILE_BYTES)

    def begin(self, shepherd_pid: int, first_pid: int, status: asyncio.Future[int]) -> None:
        self.shepherd_pid, self.first_pid = shepherd_pid, first_pid
        self.streams.open()
        self._status.set_result(status)

    @contextmanager
    def in_the_hands_of(self, criu: CriuProcess) -> Iterator[None]:
        """If that dies meanwhile, the task may crash, with a status that is not its own."""
        self._left_alone.clear()
        try:
            yield
        finally:
            if criu.vanished:
                self._aftermath_until = time.monotonic() + _AFTERMATH_SECONDS
            self._left_alone.set()

    def cpu_seconds(self) -> float:
        return self.cpu_offset_seconds + self.cgroup.cpu_seconds()

    def stop_wrapping(self) -> None:
        if self.wrapping:
            self.wrapping.stop()

    async def notice_suspend(self, typed: bool) -> None:
        """After input to the terminal. The command gets a moment to tidy the screen, but cannot ignore a ^Z."""
        terminal = self.streams.terminal
        assert terminal is not None
        wanted = ["T", str(self.shepherd_pid), str(self.first_pid)]
        for _ in range(_LOOKS_FOR_STOP):
            await asyncio.sleep(0.03)
            # The first process, or one of its group that it has left to the shepherd.
            if stopped := any(
                process_tree.stat_fields(pid)[:3] == wanted for pid in process_tree.children(self.shepherd_pid)
            ):
                break
        if (typed or stopped) and not terminal.stopped:
            terminal.stopped = True
            self.streams.announce_suspend()

    async def see_out(self) -> None:
        """Waits for the task's end, and puts the last of its output and then its status on disk."""
        exit_code = await (await self._status)
        reasons = self.wrapping.blame(exit_code) if self.wrapping else ()
        await happens(self._left_alone, _AFTERMATH_SECONDS if exit_code else 0)
        if lost := bool(exit_code) and time.monotonic() < self._aftermath_until:
            reasons = (_CRIU_KILLED,)
        ending = ExitRecord(exit_code, time.time(), self.cpu_seconds(), self.streams.seen_cursor, reasons, lost)
        self.cgroup.kill()  # anything is left only if somebody killed the shepherd
        while not self.streams.drain():
            await asyncio.sleep(1)
        self.streams.sync()
        os.pwrite(self._exit_fd, msgspec.json.encode(ending), 0)
        os.fsync(self._exit_fd)
