"""Looks at a task and dumps it, for a move or a checkpoint. The task resumes by itself unless its keeper is sealed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn_migrator import supplements
from sojourn_migrator.dump import measure, older_keeper
from sojourn_migrator.inspection import kernel_features
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.linux import file_watches, process_info, remote_syscalls
from sojourn_migrator.messages import files, keeper
from sojourn_migrator.refusal import TRANSIENT, Refusal, display_path
from sojourn_migrator.storage import spool
from sojourn_migrator.supplements import features
from sojourn_migrator.supplements.base import Processes
from sojourn_migrator.tasks.task import Task
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

T = TypeVar("T")
_LEASE_PULSE_SECONDS = 1.0
_LOOK_SECONDS = 30.0
_MOST_QUIET_SECONDS = 0.2
_PAUSES_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # while one and the same thing is in the way
_MOST_TRIES = 40  # a busy server is caught in the middle of another connection about every second time
_MOST_FROZEN_SECONDS = 20.0  # in all the tries together, after which no other begins
_SETTLE_SECONDS = 8.0  # a restored connection sends a lost segment again after 1, 3 and 7 s
_IN_FLIGHT = Reason(TRANSIENT, "It has a connection that is not fully made or accepted yet. Try again soon.")


class Dumper:
    def __init__(self, task: Task, host: str, vacate_deadline: VacateDeadline, *, move_locks: bool) -> None:
        self._task, self._host, self._move_locks = task, host, move_locks
        self._vacate_deadline, self._began_at = vacate_deadline, time.monotonic()
        self._pulse: asyncio.Task[None] | None = None
        self.dumped: keeper.DumpResult | None = None
        self.lazy_pages = False  # large processes' memory from CRIU, to be loaded after they resume

    def close(self) -> None:
        if self._pulse:
            self._pulse.cancel()

    async def begin(self) -> OpenResources:
        """The first look."""
        await self._task.handle.await_memory()
        self.lazy_pages = await asyncio.to_thread(
            measure.can_hide, self._task.handle.processes(), self._task.spec.memory_limit_bytes
        )
        return await self._survey()

    async def _survey(self) -> OpenResources:
        task, frozen = self._task, self.dumped is not None

        found = await self._look("processes", lambda: task.handle.inspect(task.spec, frozen=frozen))
        found.obstacles += self._ties(found)
        found.kernel_features |= {kernel_features.USERFAULTFD} if self.lazy_pages else set()
        kept = await task.handle.features()
        if not frozen or not kept >= features.OWN:  # in the freeze the keeper has done this, unless it is older
            await self._look("kernel state", lambda: self._look_for_supplements(found))
            found.obstacles += features.against_keeper(found.supplements, kept)
        if not frozen:
            found.obstacles = [reason for reason in found.obstacles if reason.code != TRANSIENT]
        return found

    def _look_for_supplements(self, found: OpenResources) -> None:
        roots = [host_pid for pid, host_pid in sorted(found.host_pids.items()) if pid not in found.parents]
        living = [pid for pid in found.host_pids.values() if process_info.stat_fields(pid)[:1] not in ([], ["Z"])]
        root = next((pid for pid in roots if pid in living), 0)
        task = Processes(living, self._task.spec, root, self._task.handle.isolation)
        for supplement in supplements.ALL if living else ():
            try:
                if words := supplement.look(task):
                    found.supplements[supplement.name] = words
            except Refusal as refusal:
                found.obstacles += refusal.reasons
            except (FileNotFoundError, ProcessLookupError):  # a process has ended, and the keeper will look again
                pass
        for folder, pid in task.needed_folders.items():
            found.files.setdefault(files.OpenFile(folder, files.Access.READ), task.holder(pid))

    async def sizes(self, found: OpenResources) -> tuple[int, int]:
        """Of its memory, and of its files on disk."""
        disk_bytes = await self._look("own files", lambda: _disk_use(self._task, found))
        return found.private_bytes + self._task.handle.memory_use()[1], disk_bytes

    async def prepare(self) -> None:
        await self._task.handle.call(keeper.PrepareDump(), keeper.CRIU_SECONDS)
        self._pulse = spawn(self._keep_lease())

    async def dump(
        self, followed: tuple[int, ...], meanwhile: Callable[[], Awaitable[None]]
    ) -> tuple[OpenResources, keeper.RuntimeState]:
        """A connection that is being opened or closed cannot be saved, so the task gets a moment to finish that."""
        task, quiet_seconds, earlier, repeats = self._task, 0.0, list[Reason](), 0
        deadline, frozen_seconds = time.monotonic() + _SETTLE_SECONDS, 0.0
        for _ in range(_MOST_TRIES):
            if not await task.handle.features() >= features.OWN:
                await older_keeper.check_and_hold(task.handle, self._survey)
            beside = asyncio.ensure_future(meanwhile())
            beside.add_done_callback(lambda done: done.cancelled() or done.exception())  # if the dump fails first
            began_at = time.monotonic()
            try:
                self.dumped = await task.handle.call(
                    keeper.DumpTask(quiet_seconds, self.lazy_pages, followed), keeper.CRIU_SECONDS
                )
                task.frozen, quiet_seconds = True, 0.0
                found = await self._survey()  # again, since it may have opened something meanwhile
                if not (obstacles := found.obstacles or self._outgrown(found)):
                    await beside
                    return found, replace(self.dumped.runtime, locks=tuple(found.locks))
            except SojournError as error:
                if error.kind is ErrorKind.REFUSED:
                    obstacles = list(await task.handle.call(keeper.GetObstacles()))
                elif error.kind is ErrorKind.CONNECTION_IN_FLIGHT:
                    quiet_seconds = min(_PAUSES_SECONDS[0] * 2**repeats, _MOST_QUIET_SECONDS)
                    obstacles = [_IN_FLIGHT]
                else:
                    raise
            earlier, repeats = obstacles, repeats + 1 if obstacles == earlier else 0
            frozen_seconds += time.monotonic() - began_at
            is_lasting = repeats == len(_PAUSES_SECONDS) or any(reason.code != TRANSIENT for reason in obstacles)
            if is_lasting or frozen_seconds > _MOST_FROZEN_SECONDS:
                break
            await beside
            unsettled = await self._task.handle.unsettled_connections()
            await task.handle.call(keeper.PrepareDump(), keeper.CRIU_SECONDS)  # which rolls the last one back
            self.dumped, task.frozen = None, False
            await asyncio.sleep(_PAUSES_SECONDS[repeats])
            if unsettled:
                if not await self._settle(unsettled, deadline):
                    break
                earlier = []  # the next one is another
        raise Refusal(obstacles)

    async def _settle(self, connections: set[tuple[str, str]], deadline: float) -> bool:
        """The task runs meanwhile: another freeze could drop the very retransmission that would end them."""
        while connections := connections & await self._task.handle.unsettled_connections():
            self._vacate_deadline.check(self._began_at)
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_PAUSES_SECONDS[2])
        return True

    async def _look(self, what: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.to_thread(work), _LOOK_SECONDS)
        except TimeoutError:
            problem = f"The look at {self._task.id}'s {what} did not finish within {_LOOK_SECONDS:g} s."
            raise SojournError(f"{problem} See whether a disk or a share hangs on {self._host}.") from None

    def _outgrown(self, found: OpenResources) -> list[Reason]:
        """By a fork since the first look."""
        limit_bytes = self._task.spec.memory_limit_bytes
        if self.lazy_pages and limit_bytes and found.private_bytes > limit_bytes:
            self.lazy_pages = False
            return [Reason(TRANSIENT, "It has just forked, and its pages must stay shared. Try again soon.")]
        return []

    def _ties(self, found: OpenResources) -> Iterator[Reason]:
        if folder := self._task.spec.bound_folder:
            problem = f"It works in {display_path(folder)}, which only {self._host} has."
            yield Reason(ReasonCode.FOLDER_NOT_SHARED, f"{problem} Start it from a shared folder.")
        for lock in found.locks:
            can_move = lock.kind in ("FLOCK", "OFDLCK") or (lock.kind == "POSIX" and remote_syscalls.SUPPORTED)
            if not (can_move and self._move_locks):
                problem = f"{lock.process_label} holds a lock on {lock.path}, which a move would drop for an instant."
                remedy = "Move it once it lets go" + (", or accept that with --move-locks." if can_move else ".")
                yield Reason(ReasonCode.SHARED_LOCK, f"{problem} {remedy}")

    async def _keep_lease(self) -> None:
        with suppress(SojournError):  # the seal will fail, and say why
            while True:
                await asyncio.sleep(_LEASE_PULSE_SECONDS)
                await self._task.handle.call(keeper.KeepAlive())


def _disk_use(task: Task, found: OpenResources) -> int:
    folders = (task.handle.folder / area for area in (spool.FOLDER, *keeper.AREAS))
    return sum(
        status.st_blocks * 512 for top in folders for *_, status in file_watches.walk(top, found.watches.read_watched)
    )
