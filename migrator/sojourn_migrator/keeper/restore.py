"""The destination keeper's part in a move: it restores the task up to CRIU's `post-restore` pause, and resumes it."""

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
from sojourn_migrator.keeper.locks import SharedFileLocks
from sojourn_migrator.keeper.run_meter import estimated_figures
from sojourn_migrator.linux import remote_syscalls, syscalls
from sojourn_migrator.linux.namespaces import LAST_PID_FILE
from sojourn_migrator.messages.keeper import CRIU_SECONDS, FIRST_TASK_PID, IMAGES, LOCK_HOLD, RuntimeState
from sojourn_migrator.supplements.ipc import SHARED_MEMORY


class TaskRestore:
    """Carries out the one restore of a keeper, from the start of CRIU until the task has its memory and its locks."""

    def __init__(self, task: KeptTask) -> None:
        self._task = task
        self._runtime: RuntimeState | None = None
        self._locks: SharedFileLocks | None = None
        self.error_kind = ErrorKind.FAILED  # the kind of error, if `resume` has failed
        self._resuming: asyncio.Task[str | None] | None = None
        self._cleaning_up: asyncio.Task[None] | None = None
        self._relocking, self._has_run = asyncio.Lock(), asyncio.Event()
        self._lazy_pages = LazyPages(task)
        self._criu = CriuProcess(task.config.criu, Path(IMAGES), self._spawn)
        self._prefaulting = prefault.schedule()

    def _spawn(self, arguments: list[str], rpc_fd: int) -> asyncio.Future[int]:
        task, fds = self._task, {rpc_fd, *self._task.streams.task_ends}
        fds |= {task.streams.terminal.task_end} if task.streams.terminal else set()
        self._tracer, theirs = remote_syscalls.new_tracer()
        with theirs:
            command = criu_launcher.CriuCommand(arguments, fds, theirs.fileno(), task.config.spec, is_restore=True)
            return criu_launcher.spawn(task.children, command, self._prepare_criu)[1]

    def _prepare_criu(self) -> None:
        """Put CRIU into the pod's cgroup and network, so that the task is created there.

        Moving the task to its cgroup later would add an RCU grace period to the freeze.
        """
        self._task.cgroup.enter_pod()
        syscalls.setns(self._task.config.network_fd, syscalls.CLONE_NEWNET)

    def _spawn_under_shepherd(self, runtime: RuntimeState, arguments: list[str], rpc_fd: int) -> asyncio.Future[int]:
        config = self._task.config
        self._tracer.close()
        self._tracer, theirs = remote_syscalls.new_tracer()
        with theirs:
            command = criu_launcher.CriuCommand(arguments, {rpc_fd}, theirs.fileno(), config.spec, is_restore=True)
            exec_criu = partial(criu_launcher.exec_criu, command)
            return launch.start_shepherd_with_criu(config, runtime, exec_criu, self._task.children)

    async def run_to_post_restore(self, runtime: RuntimeState, image_bytes: int) -> None:
        """Restore the task up to CRIU's `post-restore` pause.

        That pause fails safe: if the restore is refused there, or CRIU dies, the copy never runs an instruction.
        """
        task = self._task
        self._prefaulting.cancel()
        if task.own_folders:
            task.own_folders.mount_arrived()
        task.streams.unpack(runtime)
        await task.link.close(loopback=runtime.has_inner_connections)
        empty_pod = run_supplements.stopped_task(task, runtime.shepherd_pid, self._tracer, POD)
        await run_supplements.restore(empty_pod, runtime.supplements, "before_restore")
        # Only the dump of a plain process records the clocks. A pod's clocks are in CRIU's images.
        begin = self._begin_plain_process if runtime.clocks_ns else self._begin_pod
        try:
            with mounts.symlinks_disabled(task.config.spec):
                await begin(runtime, image_bytes)
                await self._advance_to("post-restore")
        except SojournError:
            self._criu.save_log()
            raise
        SHARED_MEMORY.close()
        if terminal := task.streams.terminal:
            terminal.type(runtime.terminal_input)
        task.tokens.extend(runtime.signal_ids)
        task.host_writes.inherit(runtime.host_writes)
        if runtime.locks:
            self._locks = SharedFileLocks(task, runtime.locks)
            await self._locks.record_stamps()
        LAST_PID_FILE.write_text(str(runtime.last_pid))
        self._runtime = runtime

    async def _begin_pod(self, runtime: RuntimeState, image_bytes: int) -> None:
        """Start to restore the images of a pod, whose root is the shepherd and whose streams lead to the keeper."""
        options = self._options(runtime, image_bytes)
        for inode, fd in zip(runtime.pipe_inodes, self._task.streams.task_ends, strict=True):
            options.inherit_fd.add(key=f"pipe:[{inode}]", fd=fd)
        self._criu.send_request("RESTORE", options)
        if runtime.supplements:
            await self._advance_to("post-setup-namespaces")
            root = run_supplements.stopped_task(self._task, runtime.shepherd_pid, self._tracer, POD)
            await run_supplements.restore(root, runtime.supplements, "after_namespaces")
            self._criu.answer()

    async def _begin_plain_process(self, runtime: RuntimeState, image_bytes: int) -> None:
        """Start to restore the images of a plain process, with another CRIU that runs under a new shepherd."""
        self._criu.close()
        # With this image, the tree would get a time namespace apart from its shepherd's.
        Path(IMAGES, "timens-0.img").unlink(missing_ok=True)
        self._criu = CriuProcess(self._task.config.criu, Path(IMAGES), partial(self._spawn_under_shepherd, runtime))
        options = self._options(runtime, image_bytes)
        options.shell_job = options.rst_sibling = True  # The process joins CRIU's session, as a child of the shepherd.
        self._criu.send_request("RESTORE", options)

    def _options(self, runtime: RuntimeState, image_bytes: int) -> Any:
        options = self._criu.options()
        options.auto_dedup = image_bytes > SHRINK_ABOVE_BYTES
        options.lazy_pages = self._lazy_pages.begin()
        if terminal := self._task.streams.terminal:
            options.inherit_fd.add(key=runtime.terminal_name, fd=terminal.task_end)
        return options

    async def retake_locks(self) -> None:
        """Take the task's file locks again. Lift the lock hold, or else record why the hold stays."""
        holds = self._task.holds
        async with self._relocking:
            if self._locks and LOCK_HOLD in holds.names and not holds.reasons:
                await self.await_lazy_pages()
                try:
                    holds.reasons = await self._locks.retake()
                except SojournError as error:
                    problem = f"Its locks were not taken again after a move. {error}"
                    holds.reasons = (Reason(ReasonCode.LOCK_LOST, problem),)
                if not holds.reasons:
                    holds.lift(LOCK_HOLD)

    async def resume(self) -> str | None:
        """Resume the copy, once. Return None if it has run or may have run, and otherwise why it never will."""
        if self._resuming is None:
            self._resuming = spawn(self._resume_copy())
        return await asyncio.shield(self._resuming)

    async def _resume_copy(self) -> str | None:
        """Let CRIU continue from `post-restore`, restore the supplements, and bring the link up.

        After `post-restore`, only CRIU's tracing keeps the copy stopped, so the preload library makes the copy die with
        CRIU.
        """
        task, criu, runtime = self._task, self._criu, self._runtime
        try:
            if runtime is None:
                raise SojournError("The copy was never restored.")
            criu.answer()
            await self._advance_to("pre-resume")
            copy = run_supplements.stopped_task(task, runtime.shepherd_pid, self._tracer, POD)
            await run_supplements.restore(copy, runtime.supplements)
            if self._locks:
                await self._locks.take_overlapping(self._tracer)
            await failpoints.reach("resuming")
            criu.require_alive()
            # Bring the link up only now. A copy that acknowledged TCP data and was then destroyed would lose that data.
            await task.link.open()
            task.cpu_offset_seconds = runtime.cpu_seconds - task.cgroup.cpu_seconds()
            for hold in (*runtime.holds, *([LOCK_HOLD] if runtime.locks else [])):
                for pid in self._criu_processes():  # Move CRIU out of the cgroup, or it would freeze too.
                    Cgroup(task.config.keeper_cgroup).write("cgroup.procs", pid)
                task.holds.place(hold)
            task.meter.inherit(runtime.figures or estimated_figures(task.config.spec))
            task.watch_shepherd(runtime.shepherd_pid)
            status = spawn(self._exit_status(task.children.watch(runtime.shepherd_pid)))
            task.begin(runtime.shepherd_pid, runtime.first_pid, status)
        except (SojournError, OSError) as error:
            task.cgroup.kill()  # CRIU would ignore a refusal at `pre-resume`.
            criu.save_log()
            self.error_kind = error.kind if isinstance(error, SojournError) else ErrorKind.FAILED
            return f"{explain(error)}."
        criu.answer()
        await task.link.announce()
        if not await criu.has_read_answer():
            task.cgroup.kill()
            self.error_kind = ErrorKind.CRIU
            return "CRIU ended unexpectedly."
        self._cleaning_up = spawn(self._clean_up())
        self._has_run.set()
        return None

    async def _exit_status(self, shepherd_status: asyncio.Future[int]) -> int:
        """Wait for the shepherd's exit status. A copy that never ran has none, so this then waits for ever."""
        await self._has_run.wait()
        return await shepherd_status

    async def _advance_to(self, wanted: str) -> None:
        while (notification := await self._criu.notification(CRIU_SECONDS)) != wanted:
            if notification is None:
                raise SojournError(f"CRIU finished the restore without pausing at {wanted}.", ErrorKind.CRIU)
            self._criu.answer()

    async def _clean_up(self) -> None:
        with suppress(SojournError):  # If CRIU fails now, the task's exit record reports the consequence.
            with self._task.traced_by(self._criu):
                await self._advance_to("post-resume")
            self._criu.answer()
            while await self._criu.notification(CRIU_SECONDS):
                self._criu.answer()
        self._criu.close()
        self._tracer.close()
        for image in Path(IMAGES).iterdir():
            image.unlink()

    def _criu_processes(self) -> list[int]:
        return [pid for pid in self._task.cgroup.processes() if pid < FIRST_TASK_PID]

    async def await_lazy_pages(self) -> None:
        await self.await_criu_exit()
        await self._lazy_pages.finished()

    async def await_criu_exit(self) -> None:
        """Wait until CRIU has exited. CRIU traces the task and shares its cgroup, so the task is not touched before."""
        if self._resuming:  # The task has begun a moment before the clean-up does.
            await asyncio.wait([self._resuming])
        if self._cleaning_up:
            await asyncio.wait([self._cleaning_up], timeout=CRIU_SECONDS)
            for _ in range(1000):
                if not self._criu_processes():
                    break
                await asyncio.sleep(0.001)
