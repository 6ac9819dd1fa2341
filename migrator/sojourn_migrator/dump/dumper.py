"""Inspects a task and dumps it, for a move or a checkpoint."""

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
from sojourn_migrator.criu import versions
from sojourn_migrator.dump import measure, older_keeper
from sojourn_migrator.dump.freeze_budget import FreezeBudget
from sojourn_migrator.home import lock_checks, served_files
from sojourn_migrator.inspection import kernel_features
from sojourn_migrator.inspection.open_files import OpenResources
from sojourn_migrator.inspection.tree_walkers import TreeWalkers
from sojourn_migrator.inspection.user_helper import UserHelper
from sojourn_migrator.linux import file_watches, process_info, remote_syscalls
from sojourn_migrator.messages import files, keeper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.own_folders import OwnImage
from sojourn_migrator.own_folders import image
from sojourn_migrator.refusal import TRANSIENT, Refusal, display_path
from sojourn_migrator.storage import spool
from sojourn_migrator.supplements import features
from sojourn_migrator.supplements.base import TaskProcesses
from sojourn_migrator.tasks.task import Task
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

T = TypeVar("T")
_KEEPALIVE_SECONDS = 1.0
_INSPECT_SECONDS = 30.0
_MAX_QUIET_SECONDS = 0.2
_PAUSES_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # The pauses between tries that meet the same obstacle.
_OLD_CRIU_ADVICE = "Let it finish where it is. `sojourn doctor` says whether new tasks get a CRIU that works."
_MAX_TRIES = 40  # About every second dump of a busy server meets yet another half-made connection.
_MAX_FROZEN_SECONDS = 20.0  # Once the tries together have frozen the task for this long, no other begins.
_SETTLE_SECONDS = 8.0  # A restored connection sends a lost segment again after 1, 3 and 7 s.
_IN_FLIGHT = Reason(TRANSIENT, "It has a connection that is not fully made or accepted yet. Try again soon.")


class Dumper:
    """Dumps one task, and retries while the obstacles are transient.

    Until the keeper is committed, it resumes the task by itself if the keepalives from this class stop.
    """

    def __init__(self, task: Task, host: str, vacate_deadline: VacateDeadline, *, move_locks: bool) -> None:
        self._task, self._host, self._move_locks = task, host, move_locks
        self._vacate_deadline, self._began_at = vacate_deadline, time.monotonic()
        self._keepalive: asyncio.Task[None] | None = None
        self.dumped: keeper.DumpResult | None = None
        self.budget = FreezeBudget(task)
        self.lazy_pages = False  # Large processes' memory bypasses CRIU, and is loaded after they resume.
        self._walkers = TreeWalkers(task.spec, task.handle.isolation)
        self.keeps_own_device = False  # The task's image will have the same device number when the task resumes.
        self._walks_own_folders = False
        self._watched_paths: set[bytes] = set()  # as of the last inspection of the running task
        self.destination_view: FileView | None = None  # A checkpoint has no destination yet.

    def close(self) -> None:
        self.budget.stop()
        spawn(asyncio.to_thread(self._walkers.close))
        if self._keepalive:
            self._keepalive.cancel()

    async def begin(self) -> OpenResources:
        """Decide whether to use lazy pages, and inspect the running task for the first time."""
        handle, limit_bytes = self._task.handle, self._task.spec.memory_limit_bytes
        if problem := await asyncio.to_thread(versions.problem_with, handle.criu):
            message = f"It keeps the CRIU that it was started with on {self._host}. {problem} {_OLD_CRIU_ADVICE}"
            raise Refusal([Reason(ReasonCode.CRIU_VERSION, message)])
        await handle.await_lazy_pages()
        self.lazy_pages = await asyncio.to_thread(measure.lazy_pages_allowed, handle.processes(), limit_bytes)
        if view := handle.served_view:  # With a silent home, the inspection would hang.
            if self._task.home_wait:  # The client's last report may be out of date, so the server is asked again.
                silent = view.host if self._task.waits_for_shares else view.home.host
                await served_files.reach(handle.folder, view, silent)
            for server in await asyncio.to_thread(served_files.servers_in_use, handle.processes(), view):
                await served_files.follow_renames(handle.folder, view, server, handle.keeper_pid)
        await self._walking()
        return await self._inspect()

    async def start_helper(self, helper: UserHelper) -> None:
        """Start a user helper that sees the files as the task does."""
        await helper.start(self._task.handle.keeper_pid if self._task.handle.served_view else 0)

    async def sync_home(self) -> None:
        """Have the task's changes to served files written to the home's disk. In the freeze, flush its files first."""
        if view := self._task.handle.served_view:
            await served_files.sync(self._task.handle.folder, view)

    async def _inspect(self) -> OpenResources:
        task, frozen = self._task, self.dumped is not None
        resources = await self._in_thread("processes", lambda: task.handle.inspect(task.spec, frozen=frozen))
        await self._add_home_state(resources)
        resources.obstacles += self._host_bound_obstacles(resources)
        resources.kernel_features |= {kernel_features.USERFAULTFD} if self.lazy_pages else set()
        keeper_features = await task.handle.features()
        if (
            not frozen or not keeper_features >= features.SUPPORTED
        ):  # An up-to-date keeper does this itself in the dump.
            await self._in_thread("kernel state", lambda: self._find_supplements(resources))
            resources.obstacles += features.check_keeper(resources.supplements, keeper_features)
        if (view := task.handle.view) and not view.servers:
            watched = self._watched_paths.union(self.dumped.watched_paths if self.dumped else ())
            resources.home_watches = served_files.direct_watches(watched, view, resources)
        if frozen:
            resources.obstacles += await self._walking()
        else:
            resources.obstacles = [reason for reason in resources.obstacles if reason.code != TRANSIENT]
        return resources

    async def _add_home_state(self, resources: OpenResources) -> None:
        handle = self._task.handle
        if (view := handle.view) is None:
            return
        if view.servers:
            await lock_checks.add_locks(handle.folder, view, resources)
        if there := self.destination_view:
            resources.locks = [lock_checks.mark_overlapping(lock, view, there) for lock in resources.locks]
        if there and resources.locks and not view.servers:
            resources.obstacles += lock_checks.folder_lock_obstacles(resources, there)
            resources.obstacles += await asyncio.to_thread(
                list, lock_checks.shared_database_obstacles(resources, there)
            )
        if self.dumped:
            resources.host_writes = self.dumped.runtime.host_writes
        elif not self._task.state.plain_process:
            await handle.search_feed.pass_on()
            resources.host_writes = await handle.call(keeper.GetHostWrites())

    async def _walking(self, *, with_uncertain: bool = False) -> list[Reason]:
        """Return an obstacle for each process that walks a tree whose device number may change."""
        walkers = await self._in_thread("open folders", lambda: self._walkers.look(self._task.handle.processes()))
        walkers = [one for one in walkers if one.is_certain or with_uncertain]
        self._walks_own_folders = any(one.is_in_own_folders for one in walkers)
        reasons = (one.reason for one in walkers if not (one.is_in_own_folders and self.keeps_own_device))
        return list(dict.fromkeys(reasons))

    async def _await_walkers(self, deadline: float) -> None:
        """Let the task run until no process walks such a tree, and refuse the dump if the deadline comes first."""
        while obstacles := await self._walking(with_uncertain=not (is_late := time.monotonic() > deadline)):
            self._vacate_deadline.check(self._began_at)
            if is_late:
                raise Refusal(obstacles)
            await asyncio.sleep(_PAUSES_SECONDS[0])

    def own_image(self) -> OwnImage | None:
        """Describe the image of the task's own folders, as of the last inspection, if the task has one."""
        described = image.describe(self._task.handle.inner_folder) if self._task.handle.has_own_image else None
        return described and replace(described, needs_minor=self.keeps_own_device and self._walks_own_folders)

    def _find_supplements(self, resources: OpenResources) -> None:
        roots = [host_pid for pid, host_pid in sorted(resources.host_pids.items()) if pid not in resources.parents]
        living = [pid for pid in resources.host_pids.values() if process_info.stat_fields(pid)[:1] not in ([], ["Z"])]
        root = next((pid for pid in roots if pid in living), 0)
        task = TaskProcesses(living, self._task.spec, root, self._task.handle.isolation)
        for supplement in supplements.ALL if living else ():
            try:
                if words := supplement.inspect(task):
                    resources.supplements[supplement.name] = words
            except Refusal as refusal:
                resources.obstacles += refusal.reasons
            except (FileNotFoundError, ProcessLookupError):  # A process has ended. The keeper checks again in the dump.
                pass
        self._watched_paths = task.watched_paths
        for folder, pid in task.needed_folders.items():
            resources.files.setdefault(files.OpenFile(folder, files.Access.READ), task.describe(pid))

    async def sizes(self, resources: OpenResources) -> tuple[int, int]:
        """Return the size of the task's memory, and that of its own files on disk."""
        disk_bytes = await self._in_thread("own files", lambda: _disk_use(self._task, resources))
        disk_bytes += own.used_bytes if (own := self.own_image()) else 0
        private_bytes, shared_bytes = self._task.handle.memory_use()  # Only this counts shared memory that is in swap.
        return max(resources.private_bytes, private_bytes) + shared_bytes, disk_bytes

    async def prepare(self) -> None:
        await self.sync_home()  # Little is then left for the freeze.
        await self._task.handle.call(keeper.PrepareDump(), keeper.CRIU_SECONDS)
        self._keepalive = spawn(self._send_keepalives())

    async def dump(
        self, tracked_pids: tuple[int, ...], meanwhile: Callable[[], Awaitable[None]]
    ) -> tuple[OpenResources, keeper.RuntimeState]:
        """Dump the task, and run `meanwhile` beside each try.

        A connection that is being opened or closed cannot be saved, so the task then gets a moment to finish that.
        """
        task, quiet_seconds, earlier, repeats = self._task, 0.0, list[Reason](), 0
        deadline, frozen_seconds = time.monotonic() + _SETTLE_SECONDS, 0.0
        for _ in range(_MAX_TRIES):
            await self._await_walkers(deadline)
            if await task.handle.features() >= features.SUPPORTED:
                self.budget.start(time.monotonic() + quiet_seconds)
            else:
                await older_keeper.check_and_hold(task.handle, self._inspect, self.budget.start)
            alongside = asyncio.ensure_future(meanwhile())
            # If the dump fails first, nobody awaits this future, and asyncio would log its exception.
            alongside.add_done_callback(lambda done: done.cancelled() or done.exception())
            began_at, request = time.monotonic(), keeper.DumpTask(quiet_seconds, self.lazy_pages, tracked_pids)
            try:
                self.dumped = await task.handle.call(request, keeper.CRIU_SECONDS)
                task.frozen, quiet_seconds = True, 0.0
                self.budget.start(self.dumped.frozen_at)
                resources = await self._inspect()  # The task may have opened something since the last inspection.
                if not (obstacles := resources.obstacles or self._check_memory_limit(resources)):
                    await alongside
                    locks, watches = tuple(resources.locks), resources.home_watches
                    return resources, replace(self.dumped.runtime, locks=locks, home_watches=watches)
            except SojournError as error:
                if error.kind is ErrorKind.REFUSED:
                    obstacles = list(await task.handle.call(keeper.GetObstacles()))
                elif error.kind is ErrorKind.CONNECTION_IN_FLIGHT:
                    quiet_seconds = min(_PAUSES_SECONDS[0] * 2**repeats, _MAX_QUIET_SECONDS)
                    obstacles = [_IN_FLIGHT]
                else:
                    raise
            earlier, repeats = obstacles, repeats + 1 if obstacles == earlier else 0
            frozen_seconds += time.monotonic() - began_at
            is_lasting = repeats == len(_PAUSES_SECONDS) or any(reason.code != TRANSIENT for reason in obstacles)
            if is_lasting or frozen_seconds > _MAX_FROZEN_SECONDS:
                break
            await alongside
            unsettled = await task.handle.unsettled_connections()
            await task.handle.call(keeper.PrepareDump(), keeper.CRIU_SECONDS)  # This rolls the last dump back.
            self.dumped, task.frozen = None, False
            self.budget.stop()
            await asyncio.sleep(_PAUSES_SECONDS[repeats])
            if unsettled:
                if not await self._settle(unsettled, deadline):
                    break
                earlier = []  # Those connections have settled, so the next obstacle is a new one.
        raise Refusal(obstacles)

    async def _settle(self, connections: set[tuple[str, str]], deadline: float) -> bool:
        """Wait until the connections have settled, and return False if the deadline comes first.

        The task runs meanwhile, since another freeze could drop the very retransmission that would settle them.
        """
        while connections := connections & await self._task.handle.unsettled_connections():
            self._vacate_deadline.check(self._began_at)
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_PAUSES_SECONDS[2])
        return True

    async def _in_thread(self, what: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.to_thread(work), _INSPECT_SECONDS)
        except TimeoutError:
            problem = f"The inspection of {self._task.id}'s {what} did not finish within {_INSPECT_SECONDS:g} s."
            raise SojournError(f"{problem} See whether a disk or a share hangs on {self._host}.") from None

    def _check_memory_limit(self, resources: OpenResources) -> list[Reason]:
        """Turn lazy pages off if the task has forked since `begin`, and unshared pages would exceed its limit."""
        limit_bytes = self._task.spec.memory_limit_bytes
        if self.lazy_pages and limit_bytes and resources.private_bytes > limit_bytes:
            self.lazy_pages = False
            return [Reason(TRANSIENT, "It has just forked, and its pages must stay shared. Try again soon.")]
        return []

    def _host_bound_obstacles(self, resources: OpenResources) -> Iterator[Reason]:
        if (folder := self._task.spec.bound_folder) and self._task.spec.home is None:
            problem = f"It works in {display_path(folder)}, which only {self._host} has."
            yield Reason(ReasonCode.FOLDER_NOT_SHARED, f"{problem} Start it from a shared folder.")
        for lock in resources.locks:
            can_move = lock.kind in ("FLOCK", "OFDLCK") or (lock.kind == "POSIX" and remote_syscalls.SUPPORTED)
            if not (lock.overlaps or (can_move and self._move_locks)):
                problem = f"{lock.process_label} holds a lock on {lock.path}, which a move would drop for an instant."
                option = ", or accept that with --move-locks" if can_move else ""
                yield Reason(ReasonCode.SHARED_LOCK, f"{problem} Move it once the lock is released{option}.")

    async def _send_keepalives(self) -> None:
        with suppress(SojournError):  # The commit will then fail, and say why.
            while True:
                await asyncio.sleep(_KEEPALIVE_SECONDS)
                await self._task.handle.call(keeper.KeepAlive())


def _disk_use(task: Task, resources: OpenResources) -> int:
    folders = (task.handle.folder / area for area in (spool.FOLDER, *keeper.AREAS))
    entries = (entry for top in folders for entry in file_watches.walk(top, resources.watches.read_watched))
    return sum(status.st_blocks * 512 for *_, status in entries)
