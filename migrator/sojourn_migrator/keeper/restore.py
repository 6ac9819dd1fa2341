"""The destination keeper's part in a move: restore as far as the gate, and open it when told to."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError, explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.cgroups import Cgroup
from sojourn_migrator import failpoints
from sojourn_migrator.criu.rpc import SHRINK_ABOVE_BYTES, CriuProcess
from sojourn_migrator.inspection.isolation import POD
from sojourn_migrator.keeper import criu_launcher, launch, mounts, prefault, run_supplements
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.keeper.lazy_pages import LazyPages
from sojourn_migrator.keeper.locks import Locks
from sojourn_migrator.linux import syscalls, tracing
from sojourn_migrator.linux.namespaces import LAST_PID_FILE
from sojourn_migrator.messages.keeper import CRIU_SECONDS, FIRST_TASK_PID, IMAGES, LOCK_HOLD, RuntimeState


class Restore:
    def __init__(self, custody: KeptTask) -> None:
        self._custody = custody
        self._baggage: RuntimeState | None = None
        self._locks: Locks | None = None
        self.error_kind = ErrorKind.FAILED  # of a resume that has failed
        self._resuming: asyncio.Task[str | None] | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._relocking, self._has_run = asyncio.Lock(), asyncio.Event()
        self._fill = LazyPages(custody)
        self._criu = CriuProcess(custody.charter.criu, Path(IMAGES), self._spawn)
        self._prefaulting = prefault.soon()

    def _spawn(self, arguments: list[str], rpc_fd: int) -> asyncio.Future[int]:
        custody, fds = self._custody, {rpc_fd, *self._custody.streams.task_ends}
        fds |= {custody.streams.terminal.task_end} if custody.streams.terminal else set()
        self._tracer, theirs = tracing.pair()
        with theirs:
            command = criu_launcher.Command(arguments, fds, theirs.fileno(), custody.charter.spec, restores=True)
            return criu_launcher.spawn(custody.children, command, self._prepare_criu)[1]

    def _prepare_criu(self) -> None:
        """The task is born where CRIU is. Moving it to its cgroup later would add an RCU grace period to the freeze."""
        self._custody.cgroup.enter()
        syscalls.setns(self._custody.charter.network_fd, syscalls.CLONE_NEWNET)

    def _spawn_under_shepherd(self, baggage: RuntimeState, arguments: list[str], rpc_fd: int) -> asyncio.Future[int]:
        charter = self._custody.charter
        self._tracer.close()
        self._tracer, theirs = tracing.pair()
        with theirs:
            command = criu_launcher.Command(arguments, {rpc_fd}, theirs.fileno(), charter.spec, restores=True)
            return launch.for_adoption(charter, baggage, partial(criu_launcher.become, command), self._custody.children)

    async def to_gate(self, baggage: RuntimeState, image_bytes: int) -> None:
        """`post-restore` fails safe: refused there, or with CRIU dead, the copy never runs an instruction."""
        custody = self._custody
        self._prefaulting.cancel()
        custody.streams.unpack(baggage)
        await custody.link.close(loopback=baggage.has_connections)
        empty_pod = run_supplements.stopped(custody, baggage.shepherd_pid, self._tracer, POD)
        await run_supplements.restore(empty_pod, baggage.supplements, "precede")
        # Only the dump of a plain process records the clocks. A pod's clocks are in CRIU's images.
        begin = self._begin_plain_process if baggage.clocks_ns else self._begin_pod
        try:
            with mounts.links_barred():
                await begin(baggage, image_bytes)
                await self._advance_to("post-restore")
        except SojournError:
            self._criu.keep_log()
            raise
        if terminal := custody.streams.terminal:
            terminal.type(baggage.terminal_input)
        custody.tokens.extend(baggage.tokens)
        if baggage.locks:
            self._locks = Locks(custody, baggage.locks)
            await self._locks.note_files()
        LAST_PID_FILE.write_text(str(baggage.last_pid))
        self._baggage = baggage

    async def _begin_pod(self, baggage: RuntimeState, image_bytes: int) -> None:
        """Start to restore the images of a pod, whose root is the shepherd and whose streams lead to the keeper."""
        options = self._options(baggage, image_bytes)
        for inode, fd in zip(baggage.pipe_inodes, self._custody.streams.task_ends, strict=True):
            options.inherit_fd.add(key=f"pipe:[{inode}]", fd=fd)
        self._criu.ask("RESTORE", options)
        if baggage.supplements:
            await self._advance_to("post-setup-namespaces")
            root = run_supplements.stopped(self._custody, baggage.shepherd_pid, self._tracer, POD)
            await run_supplements.restore(root, baggage.supplements, "prepare")
            self._criu.answer()

    async def _begin_plain_process(self, baggage: RuntimeState, image_bytes: int) -> None:
        """Start to restore the images of a plain process, with another CRIU that runs under a new shepherd."""
        self._criu.close()
        # With this image, the tree would get clocks apart from its shepherd's.
        Path(IMAGES, "timens-0.img").unlink(missing_ok=True)
        self._criu = CriuProcess(self._custody.charter.criu, Path(IMAGES), partial(self._spawn_under_shepherd, baggage))
        options = self._options(baggage, image_bytes)
        options.shell_job = options.rst_sibling = True  # it joins CRIU's session, as a child of CRIU's parent
        self._criu.ask("RESTORE", options)

    def _options(self, baggage: RuntimeState, image_bytes: int) -> Any:
        options = self._criu.options()
        options.auto_dedup = image_bytes > SHRINK_ABOVE_BYTES
        options.lazy_pages = self._fill.begin()
        if terminal := self._custody.streams.terminal:
            options.inherit_fd.add(key=baggage.terminal_name, fd=terminal.task_end)
        return options

    async def relock(self) -> None:
        holds = self._custody.holds
        async with self._relocking:
            if self._locks and LOCK_HOLD in holds.names and not holds.reasons:
                await self.filled()
                try:
                    holds.reasons = await self._locks.take()
                except SojournError as error:
                    holds.reasons = (
                        Reason(ReasonCode.LOCK_LOST, f"Its locks were not taken again after a move. {error}"),
                    )
                if not holds.reasons:
                    holds.lift(LOCK_HOLD)

    async def resume(self) -> str | None:
        if self._resuming is None:
            self._resuming = spawn(self._open_gate())
        return await asyncio.shield(self._resuming)

    async def _open_gate(self) -> str | None:
        """Past the gate only CRIU's tracing holds the copy, so the preload library has the copy die with CRIU."""
        custody, criu, baggage = self._custody, self._criu, self._baggage
        try:
            if baggage is None:
                raise SojournError("The copy was never restored.")
            criu.answer()
            await self._advance_to("pre-resume")
            copy = run_supplements.stopped(custody, baggage.shepherd_pid, self._tracer, POD)
            await run_supplements.restore(copy, baggage.supplements)
            await failpoints.reach("resuming")
            criu.require_alive()
            # Only now: a copy that acknowledged TCP data and was then destroyed would have lost that data.
            await custody.link.open()
            custody.cpu_offset_seconds = baggage.cpu_seconds - custody.cgroup.cpu_seconds()
            for hold in (*baggage.holds, *([LOCK_HOLD] if baggage.locks else [])):
                for pid in self._own_processes():  # or CRIU would freeze too
                    Cgroup(custody.charter.keeper_cgroup).write("cgroup.procs", pid)
                custody.holds.place(hold)
            status = spawn(self._status(custody.children.watch(baggage.shepherd_pid)))
            custody.begin(baggage.shepherd_pid, baggage.first_pid, status)
        except (SojournError, OSError) as error:
            custody.cgroup.kill()  # a refusal at pre-resume would be ignored
            criu.keep_log()
            self.error_kind = error.kind if isinstance(error, SojournError) else ErrorKind.FAILED
            return f"{explain(error)}."
        criu.answer()
        await custody.link.announce()
        if not await criu.has_heard():
            custody.cgroup.kill()
            self.error_kind = ErrorKind.CRIU
            return "CRIU ended unexpectedly."
        self._tidying = spawn(self._tidy())
        self._has_run.set()
        return None

    async def _status(self, of_shepherd: asyncio.Future[int]) -> int:
        """A copy that never ran has none."""
        await self._has_run.wait()
        return await of_shepherd

    async def _advance_to(self, wanted: str) -> None:
        while (notification := await self._criu.notification(CRIU_SECONDS)) != wanted:
            if notification is None:
                raise SojournError(f"CRIU finished the restore without pausing at {wanted}.", ErrorKind.CRIU)
            self._criu.answer()

    async def _tidy(self) -> None:
        with suppress(SojournError):  # the task's own end tells what has come of that
            with self._custody.in_the_hands_of(self._criu):
                await self._advance_to("post-resume")
            self._criu.answer()
            while await self._criu.notification(CRIU_SECONDS):
                self._criu.answer()
        self._criu.close()
        self._tracer.close()
        for image in Path(IMAGES).iterdir():
            image.unlink()

    def _own_processes(self) -> list[int]:
        return [pid for pid in self._custody.cgroup.processes() if pid < FIRST_TASK_PID]

    async def filled(self) -> None:
        await self.finished()
        await self._fill.finished()

    async def finished(self) -> None:
        """CRIU shares the task's cgroup and traces it, so it must have gone before the task is touched."""
        if self._tidying:
            await asyncio.wait([self._tidying], timeout=CRIU_SECONDS)
            for _ in range(1000):
                if not self._own_processes():
                    break
                await asyncio.sleep(0.001)
