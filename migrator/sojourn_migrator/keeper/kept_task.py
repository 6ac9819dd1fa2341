"""The task that a keeper holds: its processes, streams and holds, and the record of its exit."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sojourn.background import spawn, wait_event
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.protocol import time_limits
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.criu.rpc import CriuProcess
from sojourn_migrator.home import control
from sojourn_migrator.host_writes.watcher import HostWrites
from sojourn_migrator.keeper.freezer import Holds
from sojourn_migrator.keeper.link import PodLink
from sojourn_migrator.keeper.memory_guard import MemoryGuard
from sojourn_migrator.keeper.out_of_memory import memory_kills
from sojourn_migrator.keeper.run_meter import RunMeter
from sojourn_migrator.keeper.streams import Streams
from sojourn_migrator.keeper.wrapper import WrapperWatch
from sojourn_migrator.linux import process_info
from sojourn_migrator.linux.child_processes import ChildProcesses
from sojourn_migrator.messages.keeper import EXIT_FILE, ExitRecord
from sojourn_migrator.messages.keeper_config import KeeperConfig
from sojourn_migrator.messages.run_figures import RunFigures
from sojourn_migrator.own_folders.pod_mount import OwnFolders

_EXIT_FILE_BYTES = 8192
_REMEMBERED_TOKENS = 1024
_STOP_POLLS = 10
_KILL_SECONDS = 1.0
_CANCELLED_WRITES_SECONDS = 3.0  # A cancelled task waits only this long for its home to take its last writes.
_BLAME_CRIU_SECONDS = 10.0  # A failure of the task this soon after CRIU's death is attributed to that death.
_CRIU_KILLED = Reason(ReasonCode.CRIU_KILLED, "CRIU was killed while it was dumping or restoring the task.")


class KeptTask:
    """Holds the state of the keeper's one task, which the start, the dump and the restore all work on."""

    def __init__(self, config: KeeperConfig) -> None:
        self.config = config
        self.cgroup = Cgroup(config.cgroup)
        self.children = ChildProcesses()
        self.streams = Streams(config.spec.user, config.output_limit_bytes, config.spec.tty)
        self.holds = Holds(self.cgroup)
        self.meter = RunMeter(self.cgroup, self.holds)
        self.time_limit, self.limit_changed = config.spec.time_limit, asyncio.Event()
        self.has_ended = False
        self._expected_shepherd = self._exit_signal = self._largest_process_bytes = 0
        self.children.observe(self._on_child_end)
        self.memory_guard = MemoryGuard(config, self.holds)
        self.link = PodLink(config, self.children)
        image = config.own_image
        self.own_folders = OwnFolders(config.spec, image, config.own_limit_bytes) if image else None
        self.host_writes = HostWrites(config.view, config.spec.user, config.searched_points)
        self.shepherd_pid = self.first_pid = 0  # Both are 0 until the task runs on this host.
        self.cpu_offset_seconds = 0.0
        self.tokens: deque[int] = deque(maxlen=_REMEMBERED_TOKENS)  # the ids of the latest signal requests
        self.told_directly_at = 0.0  # when a suspend or resume last arrived without passing through the balancer
        self.cancelled = asyncio.Event()  # This is set by a cancellation or a SIGKILL.
        self.runs_in_pod = asyncio.Event()
        self.wrapper_watch: WrapperWatch | None = None
        self._status: asyncio.Future[asyncio.Future[int]] = asyncio.get_running_loop().create_future()
        self._untraced, self._blame_criu_until = asyncio.Event(), 0.0
        self._untraced.set()
        # Allocate the file now, so that a full disk cannot lose the exit status later.
        self._exit_fd = os.open(EXIT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._exit_fd, b" " * _EXIT_FILE_BYTES)

    def begin(self, shepherd_pid: int, first_pid: int, status: asyncio.Future[int]) -> None:
        """Record that the task runs on this host, and start to collect its output."""
        self.shepherd_pid, self.first_pid = shepherd_pid, first_pid
        if not self.config.plain_process:
            self.memory_guard.begin(shepherd_pid)
            self.runs_in_pod.set()
        self.meter.begin()
        self.streams.open()
        self._status.set_result(status)

    @contextmanager
    def traced_by(self, criu: CriuProcess) -> Iterator[None]:
        """Mark a block in which CRIU traces the task.

        If CRIU dies in the block, the task may crash, and its exit status is then not its own.
        """
        self._untraced.clear()
        try:
            yield
        finally:
            if criu.has_crashed:
                self._blame_criu_until = time.monotonic() + _BLAME_CRIU_SECONDS
            self._untraced.set()

    def cpu_seconds(self) -> float:
        return self.cpu_offset_seconds + self.cgroup.cpu_seconds()

    def figures(self) -> RunFigures:
        # Until the task has begun here, its cgroup has counted only CRIU.
        return self.meter.figures(self.cpu_seconds() if self.shepherd_pid else 0.0)

    def _on_child_end(self, pid: int, signal_number: int, peak_bytes: int) -> None:
        """Note the end of the shepherd, and of the processes that it has left to the keeper."""
        if pid == self._expected_shepherd:
            self.has_ended, self._exit_signal = True, signal_number
        if self.has_ended:
            self._largest_process_bytes = max(self._largest_process_bytes, peak_bytes)

    def watch_shepherd(self, pid: int) -> None:
        """Name the shepherd as soon as it exists. A quick command can end before `begin` is called."""
        self._expected_shepherd = pid

    def stop_wrapper_watch(self) -> None:
        if self.wrapper_watch:
            self.wrapper_watch.stop()

    async def detect_suspend(self, typed: bool) -> None:
        """Tell the attached command if the latest terminal input has suspended the task.

        `typed` says that the input contained ^Z. The task gets a moment to tidy the screen, but cannot ignore the ^Z.
        """
        terminal = self.streams.terminal
        assert terminal is not None
        wanted = ["T", str(self.shepherd_pid), str(self.first_pid)]
        for _ in range(_STOP_POLLS):
            await asyncio.sleep(0.03)
            # Look for a stopped child of the shepherd in the first process's group: that process, or an orphan.
            children = process_info.children(self.shepherd_pid)
            if stopped := any(process_info.stat_fields(pid)[:3] == wanted for pid in children):
                break
        if (typed or stopped) and not terminal.stopped:
            terminal.stopped = True
            self.streams.announce_suspend()

    async def _finish_home_writes(self) -> tuple[Reason, ...]:
        """Wait until the home has what the ended task has written, and return why it lacks something, if it does."""
        if not ((view := self.config.view) and view.servers):
            return ()

        async def finish() -> tuple[Reason, ...]:
            sockets = (Path(control.client_socket(view, server)) for server in view.servers)
            return tuple([one for path in sockets for one in await control.call(path, control.FinishWrites(), None)])

        finishing = spawn(finish())
        await asyncio.wait([finishing, spawn(self.cancelled.wait())], return_when=asyncio.FIRST_COMPLETED)
        if (await asyncio.wait([finishing], timeout=_CANCELLED_WRITES_SECONDS))[0]:
            return finishing.result()
        problem = f"It was cancelled before its home {view.home.host} had all that it had written."
        return (Reason(ReasonCode.HOME_WRITE_FAILED, problem),)

    async def _kill_the_rest(self) -> None:
        """Kill the processes that remain if the shepherd was killed, or if the task ends with its first process."""
        self.cgroup.kill()
        deadline = time.monotonic() + _KILL_SECONDS
        while self.cgroup.populated() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    async def wait_and_record_exit(self) -> None:
        """Wait for the task to end. Then write the rest of its output to disk, followed by its exit status."""
        exit_code = await (await self._status)
        self.meter.stop()
        reasons = self.wrapper_watch.failure_reasons(exit_code) if self.wrapper_watch else ()
        await wait_event(self._untraced, _BLAME_CRIU_SECONDS if exit_code else 0)
        if lost := bool(exit_code) and time.monotonic() < self._blame_criu_until:
            reasons = (_CRIU_KILLED,)
        limit_bytes = self.config.spec.memory_limit_bytes
        reasons += memory_kills(self.cgroup, limit_bytes, exit_code, is_cancelled=self.cancelled.is_set())
        if exit_code and (killed := self.memory_guard.kill_reason):
            # A task with `restart` counts as lost, so that it starts again.
            reasons, lost = (killed,), self.config.spec.restart and not self.cancelled.is_set()
        ended_at, exit_code = time.time(), exit_code or time_limits.EXIT_CODE * self.meter.timed_out
        await self._kill_the_rest()
        self.meter.peak.add_process(self._largest_process_bytes)
        record = ExitRecord(exit_code, ended_at, self.cpu_seconds(), self.streams.seen_cursor, reasons, lost)
        record = replace(record, figures=self.figures(), exit_signal=self._exit_signal)
        while not self.streams.drain():
            await asyncio.sleep(1)
        self.streams.sync()
        if failures := await self._finish_home_writes():
            record = replace(record, lost=record.lost or not exit_code, reasons=record.reasons + failures)
        if own := self.own_folders:
            record = replace(record, left_folders=await own.close(self.children))
            record = replace(record, lost=True, reasons=(own.loss,)) if own.loss else record
        os.pwrite(self._exit_fd, msgspec.json.encode(record), 0)
        os.fsync(self._exit_fd)
