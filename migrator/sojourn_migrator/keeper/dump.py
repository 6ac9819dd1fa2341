"""The source keeper's part in one move: dump, hold the copy still, and resume it if the move comes to nothing."""

import asyncio
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason
from sojourn_migrator import failpoints, supplements
from sojourn_migrator.criu.rpc import CriuProcess
from sojourn_migrator.inspection import sockets
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.keeper import criu_launcher, prefault, remote_userfaultfd, run_supplements, tcp_repair
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.linux import process_tree, syscalls, tracing
from sojourn_migrator.linux.namespaces import LAST_PID_FILE
from sojourn_migrator.memory import layout
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.keeper import (
    AREAS,
    CRIU_SECONDS,
    IMAGES,
    LEASE_SECONDS,
    MOVE_HOLD,
    DumpResult,
    RuntimeState,
    TerminalInput,
)
from sojourn_migrator.refusal import Refusal
from sojourn_migrator.storage import spool
from sojourn_migrator.supplements.base import Supplement

log = logging.getLogger(__name__)
_TURNS_TO_ANSWER = 2  # of the event loop, after which the migrator has been told that it may read pages
_PACE_HOLD, _PACE_SECONDS, _LONGEST_PAUSE_SECONDS = "pace", 0.02, 0.25


class Dump:
    _isolation = POD

    def __init__(self, custody: KeptTask, connection: object) -> None:
        self._custody = custody
        self.connection = connection
        self.sealed = self.over = self.ended = False  # it is over once it is given up, and has ended once that is done
        self.begun = False  # until then the task runs, and takes input
        self.stopped = asyncio.Event()
        self.obstacles: tuple[Reason, ...] = ()
        self._at_gate = False
        self._saved: run_supplements.Saved | None = None
        self._releasing: asyncio.Task[None] | None = None
        self._watches: list[int] = []
        self._pacing: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        shutil.rmtree(IMAGES)
        os.mkdir(IMAGES, 0o700)
        self._criu = CriuProcess(custody.charter.criu, Path(IMAGES), self._spawn)
        self._prefaulting = prefault.soon()
        self._lease = asyncio.get_running_loop().call_later(LEASE_SECONDS, self.abandon)

    def _spawn(self, arguments: list[str], rpc_fd: int) -> asyncio.Future[int]:
        # A lazy dump ends by serving pages, on 0.0.0.0 unless it is given a socket. It gets one that has no peer.
        ours, theirs = socket.socketpair()
        self._tracer, tracer_end = tracing.pair()
        with ours, theirs, tracer_end:
            Path(IMAGES, "criu.conf").write_text(f"ps-socket {theirs.fileno()}\n")
            fds, spec = {rpc_fd, theirs.fileno()}, self._custody.charter.spec
            command = criu_launcher.Command(arguments, fds, tracer_end.fileno(), spec)
            self._criu_pid, exited = criu_launcher.spawn(self._custody.children, command, self._prepare_criu)
            return exited

    def _prepare_criu(self) -> None:
        # From inside, CRIU leaves the pod's network alone, which saves a quarter of a small task's dump.
        syscalls.setns(self._custody.charter.network_fd, syscalls.CLONE_NEWNET)

    def keep_log(self) -> None:
        self._criu.keep_log()

    def renew(self) -> None:
        self._lease.cancel()
        self._lease = asyncio.get_running_loop().call_later(LEASE_SECONDS, self.abandon)

    def abandon(self) -> None:
        """The migrator has gone or fallen silent. Before the seal, it cannot have handed the task over."""
        if not self.sealed and not self.over:
            self.over = True
            log.warning("The migrator fell silent during a move, so the task resumes here.")
            spawn(self.roll_back())

    def seal(self) -> None:
        if self.over or not self._at_gate:
            raise SojournError("The task has already resumed on the source, whose migrator was silent for too long.")
        self.sealed = True

    async def watch(self, pids: tuple[int, ...]) -> dict[int, int]:
        async with self._turn:
            self._unwatch()
            self._stop_pacing()
            custody, found = self._custody, dict[int, int]()
            for pid in () if self.over or custody.holds.names else pids:
                if (fd := await remote_userfaultfd.descriptor_of(pid, custody.children)) is not None:
                    self._watches.append(found.setdefault(pid, fd))
                    self._prefaulting.cancel()
                    self._prefaulting = prefault.soon()
            return found

    async def slow(self, speed: float) -> None:
        holds = self._custody.holds

        async def pace() -> None:
            while speed:
                await asyncio.sleep(_PACE_SECONDS * speed)
                holds.place(_PACE_HOLD)
                await asyncio.sleep(_PACE_SECONDS * (1 - speed))
                holds.lift(_PACE_HOLD)
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
            holds.lift(_PACE_HOLD)

        self._stop_pacing()
        if speed < 1 and not (self.over or self.begun):
            self._pacing = spawn(pace())
            if not speed:
                holds.place(_PACE_HOLD)
                deadline = time.monotonic() + _PACE_SECONDS
                while "frozen 0" in self._custody.cgroup.read("cgroup.events") and time.monotonic() < deadline:
                    await asyncio.sleep(0.0005)

    def _stop_pacing(self) -> None:
        if self._pacing:
            self._pacing.cancel()
        self._custody.holds.lift(_PACE_HOLD)

    def _unwatch(self) -> None:
        while self._watches:
            os.close(self._watches.pop())

    def _hide(self, followed: tuple[int, ...]) -> None:
        for pid in process_tree.tree(self._custody.shepherd_pid):
            if layout.can_load_later(pid, 0 if pid in followed else layout.LEAST_BYTES):
                Path(IMAGES, f"{keeper.HIDDEN_PREFIX}{pid}").write_bytes(layout.areas(pid).dump())

    async def run(self, ask: keeper.Dump) -> DumpResult:
        async with self._turn:
            if self.over:
                raise SojournError("The move was given up before the freeze.")
            custody, criu, self.begun = self._custody, self._criu, True
            self._prefaulting.cancel()
            self._stop_pacing()
            if ask.quiet_seconds:
                await self._run_with_link_down(ask.quiet_seconds)
            try:
                with custody.in_the_hands_of(criu):
                    frozen_at, has_connections = await self._to_gate(ask)
                self._at_gate = True
                assert self._saved is not None
                baggage = replace(self._baggage(has_connections), supplements=self._saved.write())
            except Refusal as refusal:
                self.obstacles = refusal.reasons
                raise SojournError(refusal.reasons[0].message, ErrorKind.REFUSED) from None
            except SojournError:
                if criu.vanished:
                    self._limit_harm()
                raise
            if not custody.streams.drain():
                raise SojournError(
                    "The source's disk has no room for the task's last output. Free some, and try again."
                )
            return DumpResult(replace(baggage, output_cursor=spool.end(Path(spool.FOLDER))), frozen_at)

    async def _run_with_link_down(self, seconds: float) -> None:
        await self._custody.link.close(loopback=False, hold_frames=True)
        await asyncio.sleep(seconds)

    async def _to_gate(self, ask: keeper.Dump) -> tuple[float, bool]:
        """Returns when the task was stopped, and whether it has connections within itself."""
        criu = self._criu
        criu.ask("DUMP", self._options())
        frozen_at, has_connections = time.monotonic(), None
        while (notification := await criu.notification(CRIU_SECONDS)) != "post-dump":
            if notification is None:
                raise SojournError("CRIU finished the dump without pausing at post-dump.", ErrorKind.CRIU)
            if notification == "pre-dump":
                frozen_at = time.monotonic()
            elif notification == "query-ext-files":  # every process has stopped
                has_connections = await self._while_stopped(ask)
            criu.answer(external=self._saved.external if self._saved else ())
        if has_connections is None:
            raise SojournError(
                "CRIU did not pause after stopping the task. `sojourn setup` gets a later one.", ErrorKind.CRIU
            )
        await failpoints.reach("written")
        # Now the task stays frozen whatever becomes of CRIU, which its own freeze_cgroup option does not ensure.
        self._hold()
        criu.require_alive()  # or the task has run on, and its copy would do that again
        return frozen_at, has_connections

    async def _while_stopped(self, ask: keeper.Dump) -> bool:
        """Does what must come before CRIU reads the task. Says whether the task has connections within itself."""
        custody = self._custody
        task = run_supplements.stopped(custody, custody.shepherd_pid, self._tracer, self._isolation)
        self._saved = saved = run_supplements.Saved(task)
        try:
            await self._save(saved, supplements.FIRST)
            if ask.lazy_pages:
                self._hide(ask.tracked_pids)
            self.stopped.set()
            for _ in range(_TURNS_TO_ANSWER):
                await asyncio.sleep(0)
            has_connections = await self._fence()
            await self._save(saved, supplements.REST)
        finally:
            self._releasing = spawn(self._await_release(saved))
        return has_connections

    async def _save(self, saved: run_supplements.Saved, chosen: Iterable[Supplement[Any]]) -> None:
        for supplement in chosen:
            if self.over:
                raise SojournError("The move was given up in the freeze.")
            await saved.add(supplement)

    async def _await_release(self, saved: run_supplements.Saved) -> None:
        """CRIU announces when it is about to let the task go on here, and waits until the tracer is closed."""
        try:
            if await self._tracer.announcement():
                with self._custody.holds.suspended():  # a frozen thread makes no call, and a traced one runs no code
                    await saved.roll_back()
        finally:
            self._tracer.close()

    def _limit_harm(self) -> None:
        """CRIU's death has let the task go. A connection in repair mode drops what it is sent, without a word."""
        custody = self._custody
        if custody.holds.names:  # CRIU had thawed it
            custody.holds.apply()
        if tcp_repair.any_in_repair(custody.cgroup.processes()):
            custody.cgroup.kill()
            raise SojournError(
                "CRIU was killed while it had the task's connections, so the task is lost.", ErrorKind.CRIU
            )

    def _options(self) -> Any:
        options = self._criu.options()
        options.pid = self._custody.shepherd_pid
        options.lazy_pages = True  # CRIU leaves the pages where they are, and the page stream takes them from there
        options.link_remap = True  # for an open file that has lost the name it was opened by, but has another
        options.irmap_scan_paths.extend(AREAS.values())  # where inotify's file handles cannot be opened
        options.config_file = f"/proc/{os.getpid()}/cwd/{IMAGES}/criu.conf"
        if terminal := self._custody.streams.terminal:
            options.external.append(terminal.name)
        if self._custody.holds.names:  # CRIU thaws it once all is traced, and freezes it again before it lets go
            options.freeze_cgroup = self._custody.cgroup.folder()
        return options

    async def _fence(self) -> bool:
        """Says whether the task has connections within itself."""
        sockets.hang_up(self._custody.cgroup.processes())
        has_connections = sockets.has_inner_connections(self._custody.shepherd_pid, self._custody.charter.spec.address)
        await self._custody.link.close(loopback=has_connections, hold_frames=True)
        if sockets.has_just_connected(self._custody.cgroup.processes()):
            raise SojournError("A connection is not accepted yet.", ErrorKind.CONNECTION_IN_FLIGHT)
        return has_connections

    def _hold(self) -> None:
        self._custody.holds.place(MOVE_HOLD)

    async def _let_go(self) -> None:
        try:
            await self._custody.link.open()
        finally:
            self._custody.holds.lift(MOVE_HOLD)
        await self._custody.link.announce()
        self._custody.link.replay()

    def _baggage(self, has_connections: bool) -> RuntimeState:
        streams = self._custody.streams
        return RuntimeState(
            shepherd_pid=self._custody.shepherd_pid,
            last_pid=int(LAST_PID_FILE.read_text()),
            pipe_inodes=streams.inodes,
            pipe_sizes=streams.sizes(),
            unread_input=streams.unread_input(),
            input_offset=streams.input_offset,
            input_ended=streams.input_ended,
            cpu_seconds=self._custody.cpu_seconds(),
            has_connections=has_connections,
            first_pid=self._custody.first_pid,
            holds=tuple(self._custody.holds.names - {MOVE_HOLD}),
            tokens=tuple(self._custody.tokens),
            ticket=streams.ticket,
            seen_cursor=streams.seen_cursor,
            terminal_input=streams.terminal.typed() if streams.terminal else TerminalInput(),
            terminal_name=streams.terminal.name if streams.terminal else "",
        )

    async def roll_back(self) -> None:
        self.over = True
        self._lease.cancel()
        self._stop_pacing()
        self.stopped.set()
        if self.begun and self._turn.locked() and not self._at_gate and not self._criu.exited.done():
            criu_launcher.fail_writes(self._custody.children, self._criu_pid, self._custody.charter.spec.user)
        async with self._turn:
            self._unwatch()
            if self.ended:
                return
            if was_at_gate := self._at_gate:
                self._at_gate = False
                self._criu.answer(proceed=False)
                with suppress(SojournError):  # a refused dump ends as a failure
                    while await self._criu.notification(CRIU_SECONDS):
                        self._criu.answer()
            self._criu.close()
            if (await asyncio.wait([self._criu.exited], timeout=CRIU_SECONDS))[0] and self._criu.exited.result() > 128:
                tcp_repair.end_repair(self._custody.cgroup.processes(), self._custody.charter.criu, Path(IMAGES))
                if (saved := self._saved) and self._releasing:
                    await self._releasing
                    await (saved.roll_back_without_criu(self._custody.holds) if was_at_gate else saved.roll_back_late())
            if self._releasing is None:
                self._tracer.close()
            await self._let_go()
            self.ended = True
            for image in Path(IMAGES).iterdir():
                image.unlink()
