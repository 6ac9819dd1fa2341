"""Answers the migrator's requests on a Unix socket in the pod's folder."""

import asyncio
import fcntl
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.task_requests import Attachment
from sojourn.model.signals import MEMORY_HOLD
from sojourn.rpc import envelope, unix, versions
from sojourn_migrator.keeper import launch, redirections, script, signals
from sojourn_migrator.keeper.dump import TaskDump
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.lease import Lease
from sojourn_migrator.keeper.restore import TaskRestore
from sojourn_migrator.keeper.time_limit import TimeLimitGuard
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.run_figures import AwaitFigures, ConfirmWarning, RunFigures
from sojourn_migrator.supplements import features
from sojourn_migrator.supplements.ipc import SHARED_MEMORY

_CRIU_KERNEL_CACHES = ("/run/criu.kdat", "/run/criu/criu.kdat")
_PROBE_LOCK, _PROBE_SECONDS = "/run/.criu-probe.lock", 20.0
_FIRST_LEASE_SECONDS = 5.0
_NO_LEASE = "The task may run only under a lease, and the balancer has granted none."
_MAX_CONCURRENT_REQUESTS = 4096  # Many readers of output may be waiting, and must never crowd out a move's requests.


class KeeperService:
    """Handles each request of `messages.keeper`, and keeps the requests that conflict from overlapping."""

    def __init__(self, task: KeptTask, new_dump: Callable[[KeptTask, object], TaskDump]) -> None:
        self._task, self._new_dump = task, new_dump
        self._staged: keeper.StartCommand | None = None
        self._beginning: asyncio.Task[None] | None = None  # A repeated `StartStaged` gets the outcome of the first.
        self._dump: TaskDump | None = None
        self._restore: TaskRestore | None = None
        self._starting, self._writing_input, self._signalling = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._preparing = asyncio.Lock()  # A rollback must not overtake the preparation that it is meant to undo.
        self._lease: Lease | None = None
        if task.config.spec.lease_seconds:
            self._lease = Lease(task.holds, lambda: bool(task.shepherd_pid), self._is_dumped)
        self._may_resume: asyncio.Task[bool] | None = None  # whether a restored copy has a lease; the answer is final
        self._connections: set[asyncio.StreamWriter] = set()
        self._router = router = envelope.Router[object]()
        router.add(keeper.GetStatus, self._status)
        router.add(keeper.GetFeatures, lambda *_: asyncio.sleep(0, features.SUPPORTED))
        router.add(keeper.SetLease, self._set_lease)
        router.add(keeper.HoldAsStale, self._hold_as_stale)
        router.add(keeper.SetGuest, self._set_guest)
        router.add(keeper.HoldForLoss, self._hold_for_loss)
        router.add(keeper.GetHostWrites, lambda *_: asyncio.sleep(0, task.host_writes.listed()))
        router.add(keeper.WatchEntries, self._watch_entries)
        router.add(keeper.StartCommand, self._start)
        router.add(keeper.StartStaged, self._begin)
        router.add(keeper.ReplayFrames, self._replay_frames)
        router.add(keeper.RetakeLocks, self._retake_locks)
        router.add(keeper.DeliverSignals, self._deliver_signals)
        router.add(keeper.SetOutputLimit, self._set_output_limit)
        router.add(keeper.Attach, self._attach)
        router.add(keeper.Resize, self._resize)
        router.add(keeper.WriteInput, self._write_input)
        router.add(keeper.AwaitOutput, self._await_output)
        router.add(keeper.PrepareDump, self._prepare_dump)
        router.add(keeper.KeepAlive, self._keep_alive)
        router.add(keeper.DumpTask, self._run_dump)
        router.add(keeper.GetResumeErrorKind, self._resume_error_kind)
        router.add(keeper.GetObstacles, lambda _, __: asyncio.sleep(0, self._current_dump().obstacles))
        router.add(keeper.CreateUserfaultfds, self._create_userfaultfds)
        router.add(keeper.Throttle, self._throttle)
        router.add(keeper.AwaitStop, self._await_stop)
        router.add(keeper.AwaitLazyPages, self._await_lazy_pages)
        router.add(keeper.CheckOwnFolders, self._check_own_folders)
        router.add(keeper.HasKeptOwnDevice, self._keeps_own_device)
        router.add(keeper.Commit, self._commit)
        router.add(keeper.RollBack, self._roll_back)
        router.add(keeper.PrepareRestore, self._prepare_restore)
        router.add(keeper.CreateSharedMemory, self._create_shared_memory)
        router.add(keeper.RestoreTask, self._run_restore)
        router.add(keeper.Resume, self._resume)
        router.add(AwaitFigures, self._await_figures)
        router.add(ConfirmWarning, self._confirm_warning)
        self._time_limit = TimeLimitGuard(task)
        spawn(self._time_limit.run(self._when_signalling))
        spawn(self._guard_memory())

    async def serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection. When it closes, abandon the dump that was prepared through it."""
        self._connections.add(writer)
        await unix.serve(self._router, writer, reader, writer, _MAX_CONCURRENT_REQUESTS, speaks=versions.KEEPER)
        self._connections.discard(writer)
        self._task.meter.rest.last_for(0)
        if self._dump and self._dump.connection is writer:
            self._dump.abandon()

    def hang_up(self) -> None:
        """Tell the migrator that the keeper ends. The exit itself waits for the kernel to close other descriptors."""
        for connection in self._connections:
            with suppress(OSError):
                connection.write_eof()

    async def _status(self, _: object, __: keeper.GetStatus) -> keeper.KeeperStatus:
        async with self._starting:  # Wait for a start, so that a migrator that died during it learns the outcome.
            return self._current_status()

    def _current_status(self) -> keeper.KeeperStatus:
        task = self._task
        holds = tuple(sorted(task.holds.names & {*keeper.SHOWN_HOLDS, keeper.LEASE_HOLD}))
        figures = task.figures() if task.runs_in_pod.is_set() else None
        return keeper.KeeperStatus(bool(task.shepherd_pid), holds, task.cpu_offset_seconds, task.holds.reasons, figures)

    async def _await_figures(self, _: object, request: AwaitFigures) -> RunFigures | None:
        self._time_limit.vacate_seconds, self._time_limit.first_only = request.vacate_seconds, request.first_only
        self._task.meter.rest.last_for(request.rest_seconds)
        await self._task.meter.await_news(request.wait_seconds)
        return self._current_status().figures

    async def _confirm_warning(self, _: object, __: ConfirmWarning) -> None:
        self._task.meter.update(has_warning_to_pass_on=False)

    async def _set_lease(self, _: object, request: keeper.SetLease) -> keeper.KeeperStatus:
        if self._lease:
            self._lease.extend(request.until)
        return self._current_status()

    async def _hold_as_stale(self, _: object, __: keeper.HoldAsStale) -> keeper.KeeperStatus:
        self._task.holds.place(keeper.DOUBT_HOLD)
        return self._current_status()

    async def _hold_for_loss(self, _: object, request: keeper.HoldForLoss) -> keeper.KeeperStatus:
        self._task.holds.reasons = request.reasons
        self._task.holds.place(keeper.LOCK_HOLD)
        return self._current_status()

    async def _watch_entries(self, _: object, request: keeper.WatchEntries) -> None:
        self._task.host_writes.add_findings(request)

    async def _set_guest(self, _: object, request: keeper.SetGuest) -> keeper.KeeperStatus:
        guard = self._task.memory_guard
        guard.meter.oomd_watches_swap = request.oomd_watches_swap
        if guard.is_guest != request.is_guest:
            guard.is_guest = request.is_guest
            if not self._is_dumped():
                guard.apply_scores()
        return self._current_status()

    async def _guard_memory(self) -> None:
        """Run the memory guard for the task's whole stay, from when CRIU has left and all pages have arrived."""
        task = self._task
        await task.runs_in_pod.wait()
        with suppress(SojournError):
            await self._await_lazy_pages(None, keeper.AwaitLazyPages())
        while True:
            async with self._signalling:  # A frozen process makes none of the system calls that a dump needs of it.
                seconds = task.memory_guard.check(
                    is_dumped=self._is_dumped(),
                    is_leaving=self._dump is not None and not self._dump.rolled_back,
                    is_handed_over=self._is_dumped() and self._current_dump().committed,
                    is_cancelled=task.cancelled.is_set(),
                )
            await task.meter.rest.sleep(seconds)

    async def _has_lease(self) -> bool:
        return self._lease is None or await self._lease.wait_until_valid(_FIRST_LEASE_SECONDS)

    def _is_dumped(self) -> bool:
        return self._dump is not None and self._dump.begun and not self._dump.rolled_back

    async def _start(self, _: object, request: keeper.StartCommand) -> None:
        async with self._starting:
            # The link comes up even in a staged start, so that a peer that connects before the task listens is refused.
            await self._task.link.open()
            await self._task.link.announce()
            request = replace(request, launch=script.install(request.launch))
            if request.staged:
                await launch.dry_run(self._task, request)
                self._staged = replace(request, staged=False, launch=redirections.appending(request.launch))
            elif not await self._has_lease():
                raise SojournError(_NO_LEASE)
            else:
                await launch.start(self._task, request)

    async def _begin(self, _: object, request: keeper.StartStaged) -> None:
        if self._staged and not await self._has_lease():
            raise SojournError(_NO_LEASE, ErrorKind.UNKNOWN)  # The task stays staged, so the request can be repeated.
        if start := self._staged:
            self._staged = None
            if request.arguments:
                start = replace(start, launch=replace(start.launch, arguments=request.arguments, has_input=True))
            self._beginning = asyncio.create_task(self._start(None, start))
        if self._beginning:
            await asyncio.shield(self._beginning)

    async def _replay_frames(self, _: object, __: keeper.ReplayFrames) -> None:
        self._task.link.replay()

    async def _retake_locks(self, _: object, __: keeper.RetakeLocks) -> keeper.KeeperStatus:
        if self._restore:
            await self._restore.retake_locks()
        return await self._status(None, keeper.GetStatus())

    async def _deliver_signals(self, _: object, request: keeper.DeliverSignals) -> keeper.KeeperStatus | None:
        async def deliver() -> None:
            for signal_request in request.requests:
                await signals.deliver(self._task, signal_request)

        return await self._when_signalling(deliver)

    async def _when_signalling(self, deliver: Callable[[], Awaitable[None]]) -> keeper.KeeperStatus | None:
        """Call `deliver` and return the new status, unless a dump has begun."""
        await self._await_criu_exit()
        async with self._signalling:
            if self._is_dumped():
                return None
            await deliver()
            return await self._status(None, keeper.GetStatus())

    async def _set_output_limit(self, _: object, request: keeper.SetOutputLimit) -> None:
        self._task.streams.set_limit(request.limit_bytes)

    async def _attach(self, _: object, __: keeper.Attach) -> Attachment:
        return self._task.streams.attach()

    async def _resize(self, _: object, request: keeper.Resize) -> None:
        if terminal := self._task.streams.terminal:
            if request.redraw:  # Programs redraw the screen only when its size changes.
                terminal.resize(replace(request.window, rows=request.window.rows ^ 1))
                await asyncio.sleep(0.05)
            terminal.resize(request.window)

    async def _write_input(self, _: object, request: keeper.WriteInput) -> int | None:
        streams = self._task.streams
        async with self._writing_input:
            if request.data:
                await streams.await_input_room(request.wait_seconds)
            streams.check_ticket(request.ticket)
            # Input that came after the dump would stay behind in this copy's pipe. The sender tries again.
            if not self._is_dumped():
                # ^Z suspends the task only if its first process is in the foreground. Otherwise it stops a job of a
                # shell in the task. Check before writing, because that shell then returns to the foreground.
                is_first = streams.terminal is not None and streams.terminal.foreground() == self._task.first_pid
                offset = streams.input_offset
                streams.write_input(request.offset, request.data)
                if terminal := streams.terminal:
                    taken = request.data[offset - request.offset : streams.input_offset - request.offset]
                    spawn(self._task.detect_suspend(is_first and terminal.has_suspend_key(taken)))
            return None if streams.input_ended else streams.input_offset

    async def _await_output(self, _: object, request: keeper.AwaitOutput) -> bool:
        return await self._task.streams.await_output(request.cursor, request.wait_seconds, request.ticket)

    async def _prepare_dump(self, connection: object, _: keeper.PrepareDump) -> None:
        self._task.stop_wrapper_watch()
        if keeper.LOCK_HOLD in self._task.holds.names:
            raise SojournError("The task is held for a lock or a file that it may have lost. `sojourn show` says why.")
        if self._dump and self._dump.committed and not self._dump.given_up:
            raise SojournError("The task's last move is still in doubt.")
        await self._await_lazy_pages(None, keeper.AwaitLazyPages())
        self._task.meter.peak.add_live_processes()
        async with self._preparing:
            if self._dump:
                await self._dump.roll_back()
            await self._probe_kernel()
            self._dump = self._new_dump(self._task, connection)

    async def _keep_alive(self, _: object, __: keeper.KeepAlive) -> None:
        self._current_dump().keep_alive()

    async def _run_dump(self, _: object, request: keeper.DumpTask) -> keeper.DumpResult:
        # With this lock, each signal is either both in the images and among the remembered ids, or in neither.
        async with self._signalling:
            if self._task.meter.timed_out:
                raise SojournError("The task has reached its time limit.")
            self._current_dump().begun = True
        try:
            dumped = await self._current_dump().run(request)
        except SojournError:
            self._current_dump().keep_log()
            self._current_dump().stopped.set()
            raise
        finally:
            self._task.memory_guard.apply_scores()  # The images have the task's own scores now.
        holds = tuple(set(dumped.runtime.holds) - {keeper.LEASE_HOLD, keeper.DOUBT_HOLD, MEMORY_HOLD})
        return replace(dumped, runtime=replace(dumped.runtime, holds=holds))

    async def _create_userfaultfds(self, _: object, request: keeper.CreateUserfaultfds) -> dict[int, int]:
        async with self._signalling:  # Sending a signal freezes the task, and a frozen process makes no system call.
            return await self._current_dump().create_userfaultfds(request.pids)

    async def _throttle(self, _: object, request: keeper.Throttle) -> None:
        await self._current_dump().throttle(request.speed)

    async def _await_stop(self, _: object, __: keeper.AwaitStop) -> None:
        await self._current_dump().stopped.wait()

    async def _await_lazy_pages(self, _: object, __: keeper.AwaitLazyPages) -> None:
        if self._restore:
            await self._restore.await_lazy_pages()

    async def _check_own_folders(self, _: object, __: keeper.CheckOwnFolders) -> None:
        if self._task.own_folders and (loss := self._task.own_folders.check()):
            self._task.cgroup.kill()
            raise SojournError(loss.message)

    async def _keeps_own_device(self, _: object, __: keeper.HasKeptOwnDevice) -> bool:
        return bool(self._task.own_folders and self._task.own_folders.keeps_device)

    async def _commit(self, _: object, __: keeper.Commit) -> None:
        self._current_dump().commit()

    async def _roll_back(self, _: object, request: keeper.RollBack) -> None:
        async with self._preparing:
            if self._dump and (self._dump.committed or not request.only_committed):
                await self._dump.roll_back()

    async def _prepare_restore(self, _: object, __: keeper.PrepareRestore) -> None:
        await self._probe_kernel()
        self._restore = TaskRestore(self._task)

    async def _create_shared_memory(self, _: object, request: keeper.CreateSharedMemory) -> dict[int, int]:
        return SHARED_MEMORY.create(request.names)

    async def _run_restore(self, _: object, request: keeper.RestoreTask) -> None:
        if self._restore is None:
            raise SojournError("No restore was prepared.")
        await self._restore.run_to_post_restore(request.runtime, request.image_bytes)

    async def _resume(self, _: object, __: keeper.Resume) -> str | None:
        if self._lease:
            self._may_resume = self._may_resume or spawn(self._has_lease())
            if not await asyncio.shield(self._may_resume):
                return _NO_LEASE
        return await self._restore.resume() if self._restore else "No restore was prepared."

    async def _resume_error_kind(self, _: object, __: keeper.GetResumeErrorKind) -> str:
        return self._restore.error_kind if self._restore else ErrorKind.FAILED

    def _current_dump(self) -> TaskDump:
        if self._dump is None:
            raise SojournError("No dump was prepared.")
        return self._dump

    async def _probe_kernel(self) -> None:
        """Have CRIU probe the kernel, unless it has cached the result since the host booted.

        The probe is too slow for a freeze, and fails under the preload library. Moves that begin together share one.
        """
        deadline = time.monotonic() + _PROBE_SECONDS
        while not any(map(os.path.exists, _CRIU_KERNEL_CACHES)):
            lock = os.open(_PROBE_LOCK, os.O_RDONLY | os.O_CREAT, 0o600)
            with syscalls.closing_fd(lock), suppress(BlockingIOError):
                if time.monotonic() < deadline:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await self._task.children.run([*self._task.config.criu.command, "--no-default-config", "check"])
                return
            await asyncio.sleep(0.02)

    async def _await_criu_exit(self) -> None:
        if self._restore:
            await self._restore.await_criu_exit()
