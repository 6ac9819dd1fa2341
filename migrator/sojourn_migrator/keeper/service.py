"""Answers the migrator, on a socket in the pod's folder."""

import asyncio
import os
from collections.abc import Callable

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.task_requests import Attachment
from sojourn.rpc import envelope, unix, versions
from sojourn_migrator.keeper import launch, signals
from sojourn_migrator.keeper.dump import Dump
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.lease import Lease
from sojourn_migrator.keeper.restore import Restore
from sojourn_migrator.messages import keeper
from sojourn_migrator.supplements import features

_KERNEL_FACTS = ("/run/criu.kdat", "/run/criu/criu.kdat")
_FIRST_LEASE_SECONDS = 5.0
_NO_LEASE = "It runs only under a lease, and the balancer has given none."
_AT_ONCE = 4096  # readers wait in numbers, and must never crowd out a move's requests


class Service:
    def __init__(self, custody: KeptTask, new_dump: Callable[[KeptTask, object], Dump]) -> None:
        self._custody, self._new_dump = custody, new_dump
        self._staged: keeper.Start | None = None
        self._dump: Dump | None = None
        self._restore: Restore | None = None
        self._starting, self._feeding, self._telling = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._preparing = asyncio.Lock()  # a rollback must not overtake the preparation that it is meant to undo
        self._lease: Lease | None = None
        if custody.charter.spec.lease_seconds:
            self._lease = Lease(custody.holds, lambda: bool(custody.shepherd_pid), self._is_dumped)
        self._leased: asyncio.Task[bool] | None = None  # whether a restored copy may run; the answer is final
        self._router = router = envelope.Router[object]()
        router.add(keeper.GetStatus, self._status)
        router.add(keeper.GetFeatures, lambda *_: asyncio.sleep(0, features.OWN))
        router.add(keeper.SetLease, self._extend)
        router.add(keeper.HoldAsStale, self._doubt)
        router.add(keeper.Start, self._start)
        router.add(keeper.Begin, self._begin)
        router.add(keeper.ReplayFrames, self._replay)
        router.add(keeper.RetakeLocks, self._relock)
        router.add(keeper.DeliverSignals, self._tell)
        router.add(keeper.Attach, self._attach)
        router.add(keeper.Resize, self._resize)
        router.add(keeper.WriteInput, self._feed)
        router.add(keeper.AwaitOutput, self._await_output)
        router.add(keeper.PrepareDump, self._prepare_dump)
        router.add(keeper.KeepAlive, self._renew)
        router.add(keeper.Dump, self._run_dump)
        router.add(keeper.GetResumeErrorKind, self._resume_error_kind)
        router.add(keeper.GetObstacles, lambda _, __: asyncio.sleep(0, self._current_dump().obstacles))
        router.add(keeper.CreateUserfaultfds, self._watch)
        router.add(keeper.Throttle, self._slow)
        router.add(keeper.AwaitStop, self._await_stop)
        router.add(keeper.AwaitLazyPages, self._await_fill)
        router.add(keeper.Commit, self._seal)
        router.add(keeper.RollBack, self._roll_back)
        router.add(keeper.PrepareRestore, self._prepare_restore)
        router.add(keeper.Restore, self._run_restore)
        router.add(keeper.Resume, self._resume)

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await unix.serve(self._router, writer, reader, writer, _AT_ONCE, speaks=versions.KEEPER)
        if self._dump and self._dump.connection is writer:
            self._dump.abandon()

    async def _status(self, _: object, __: keeper.GetStatus) -> keeper.KeeperStatus:
        async with self._starting:  # a migrator that died during a start must learn how it went
            return self._as_it_is()

    def _as_it_is(self) -> keeper.KeeperStatus:
        custody = self._custody
        holds = tuple(sorted(custody.holds.names & {*keeper.SHOWN_HOLDS, keeper.LEASE_HOLD}))
        return keeper.KeeperStatus(bool(custody.shepherd_pid), holds, custody.cpu_offset_seconds, custody.holds.reasons)

    async def _extend(self, _: object, ask: keeper.SetLease) -> keeper.KeeperStatus:
        if self._lease:
            self._lease.extend(ask.until)
        return self._as_it_is()

    async def _doubt(self, _: object, __: keeper.HoldAsStale) -> keeper.KeeperStatus:
        self._custody.holds.place(keeper.DOUBT_HOLD)
        return self._as_it_is()

    async def _has_lease(self) -> bool:
        return self._lease is None or await self._lease.comes(_FIRST_LEASE_SECONDS)

    def _is_dumped(self) -> bool:
        return self._dump is not None and self._dump.begun and not self._dump.ended

    async def _start(self, _: object, ask: keeper.Start) -> None:
        async with self._starting:
            await self._custody.link.open()  # a staged task's peer may call before it listens, and is then refused
            await self._custody.link.announce()
            if ask.staged:
                await launch.rehearse(self._custody, ask)
                self._staged = replace(ask, staged=False, probe=None)
            elif not await self._has_lease():
                raise SojournError(_NO_LEASE)
            else:
                await launch.start(self._custody, ask)

    async def _begin(self, _: object, ask: keeper.Begin) -> None:
        if self._staged and not await self._has_lease():
            raise SojournError(_NO_LEASE, ErrorKind.UNKNOWN)  # it still waits, and can be asked again
        if start := self._staged:
            self._staged = None
            if ask.arguments:
                start = replace(start, launch=replace(start.launch, arguments=ask.arguments, has_input=True))
            await self._start(None, start)

    async def _replay(self, _: object, __: keeper.ReplayFrames) -> None:
        self._custody.link.replay()

    async def _relock(self, _: object, __: keeper.RetakeLocks) -> keeper.KeeperStatus:
        if self._restore:
            await self._restore.relock()
        return await self._status(None, keeper.GetStatus())

    async def _tell(self, _: object, ask: keeper.DeliverSignals) -> keeper.KeeperStatus | None:
        await self._settled()
        async with self._telling:
            if self._is_dumped():
                return None
            for notice in ask.requests:
                await signals.carry_out(self._custody, notice)
            return await self._status(None, keeper.GetStatus())

    async def _attach(self, _: object, __: keeper.Attach) -> Attachment:
        return self._custody.streams.attach()

    async def _resize(self, _: object, ask: keeper.Resize) -> None:
        if terminal := self._custody.streams.terminal:
            if ask.redraw:  # programs draw anew only for another size
                terminal.resize(replace(ask.window, rows=ask.window.rows ^ 1))
                await asyncio.sleep(0.05)
            terminal.resize(ask.window)

    async def _feed(self, _: object, ask: keeper.WriteInput) -> int | None:
        streams = self._custody.streams
        async with self._feeding:
            if ask.data:
                await streams.await_input_room(ask.wait_seconds)
            streams.check_ticket(ask.ticket)
            # What came after the dump would stay behind in this copy's pipe. The sender tries again.
            if not self._is_dumped():
                # Otherwise a shell in the task has a job to stop. Once it has, it is in the foreground again.
                is_first = streams.terminal is not None and streams.terminal.foreground() == self._custody.first_pid
                offset = streams.input_offset
                streams.feed(ask.offset, ask.data)
                if terminal := streams.terminal:
                    taken = ask.data[offset - ask.offset : streams.input_offset - ask.offset]
                    spawn(self._custody.notice_suspend(is_first and terminal.suspends(taken)))
            return None if streams.input_ended else streams.input_offset

    async def _await_output(self, _: object, ask: keeper.AwaitOutput) -> bool:
        return await self._custody.streams.await_output(ask.cursor, ask.wait_seconds, ask.ticket)

    async def _prepare_dump(self, connection: object, _: keeper.PrepareDump) -> None:
        self._custody.stop_wrapping()
        if keeper.LOCK_HOLD in self._custody.holds.names:
            raise SojournError("The task does not have its locks back from its last move. `sojourn show` says why.")
        if self._dump and self._dump.sealed and not self._dump.over:
            raise SojournError("The task's last move is still in doubt.")
        await self._await_fill(None, keeper.AwaitLazyPages())
        async with self._preparing:
            if self._dump:
                await self._dump.roll_back()
            await self._learn_kernel()
            self._dump = self._new_dump(self._custody, connection)

    async def _renew(self, _: object, __: keeper.KeepAlive) -> None:
        self._current_dump().renew()

    async def _run_dump(self, _: object, ask: keeper.Dump) -> keeper.DumpResult:
        async with self._telling:  # so each notice is either in the images and among the tokens, or in neither
            self._current_dump().begun = True
        try:
            dumped = await self._current_dump().run(ask)
        except SojournError:
            self._current_dump().keep_log()
            self._current_dump().stopped.set()
            raise
        holds = tuple(set(dumped.runtime.holds) - {keeper.LEASE_HOLD, keeper.DOUBT_HOLD})
        return replace(dumped, runtime=replace(dumped.runtime, holds=holds))

    async def _watch(self, _: object, ask: keeper.CreateUserfaultfds) -> dict[int, int]:
        async with self._telling:  # sending a signal freezes the task, and a frozen process makes no call
            return await self._current_dump().watch(ask.pids)

    async def _slow(self, _: object, ask: keeper.Throttle) -> None:
        await self._current_dump().slow(ask.speed)

    async def _await_stop(self, _: object, __: keeper.AwaitStop) -> None:
        await self._current_dump().stopped.wait()

    async def _await_fill(self, _: object, __: keeper.AwaitLazyPages) -> None:
        if self._restore:
            await self._restore.filled()

    async def _seal(self, _: object, __: keeper.Commit) -> None:
        self._current_dump().seal()

    async def _roll_back(self, _: object, ask: keeper.RollBack) -> None:
        async with self._preparing:
            if self._dump and (self._dump.sealed or not ask.only_committed):
                await self._dump.roll_back()

    async def _prepare_restore(self, _: object, __: keeper.PrepareRestore) -> None:
        await self._learn_kernel()
        self._restore = Restore(self._custody)

    async def _run_restore(self, _: object, ask: keeper.Restore) -> None:
        if self._restore is None:
            raise SojournError("No restore was prepared.")
        await self._restore.to_gate(ask.runtime, ask.image_bytes)

    async def _resume(self, _: object, __: keeper.Resume) -> str | None:
        if self._lease:
            self._leased = self._leased or spawn(self._has_lease())
            if not await asyncio.shield(self._leased):
                return _NO_LEASE
        return await self._restore.resume() if self._restore else "No restore was prepared."

    async def _resume_error_kind(self, _: object, __: keeper.GetResumeErrorKind) -> str:
        return self._restore.error_kind if self._restore else ErrorKind.FAILED

    def _current_dump(self) -> Dump:
        if self._dump is None:
            raise SojournError("No dump was prepared.")
        return self._dump

    async def _learn_kernel(self) -> None:
        """CRIU probes the kernel once after each boot. The probe is too slow for a freeze, and fails if preloaded."""
        if not any(map(os.path.exists, _KERNEL_FACTS)):
            await self._custody.children.run([*self._custody.charter.criu.command, "--no-default-config", "check"])

    async def _settled(self) -> None:
        if self._restore:
            await self._restore.finished()
