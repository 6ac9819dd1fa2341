"""Handles the `migrate` command on the host where it was typed: begins, follows and aborts moves."""

import asyncio
import os
import socket

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError, UnhandledRequest
from sojourn.messages import commands
from sojourn.messages.task_requests import Abort, AbortProcessMove, FollowMove, Migrate, MigrateProcess, MoveProgress
from sojourn.model.limits import POLL_SECONDS
from sojourn.model.moves import MoveInfo
from sojourn.model.privacy import as_seen_by
from sojourn.model.record import User
from sojourn.model.selectors import check_control, check_host
from sojourn.model.tasks import PRIVATE_FOLDERS, TaskInfo, TaskSpec, within
from sojourn_migrator.cluster.task_locator import TaskLocator
from sojourn_migrator.inspection import plain_process
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.linux import process_info, syscalls
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.service.home_servers import HomeServers
from sojourn_migrator.service.peer_credentials import Caller, user_of
from sojourn_migrator.tasks.handle import new_pod_name
from sojourn_migrator.tasks.task import Task


class MoveCommands:
    """Passes a request to move a task on to the task's host, and begins the move of a plain process itself."""

    def __init__(self, outgoing: OutgoingMoves, locator: TaskLocator, homes: HomeServers) -> None:
        self._homes = homes
        self._outgoing, self._tasks, self._locator = outgoing, outgoing.context.tasks, locator

    async def migrate(self, caller: Caller, request: Migrate) -> MoveInfo:
        locator, user = self._locator, caller.user
        choose = commands.ChooseHost(request.task)
        destination = request.destination or await locator.from_balancer(choose, user, is_needed=True)
        if destination is None:
            raise SojournError("The balancer does not answer, so name the host to move to.", ErrorKind.UNREACHABLE)
        check_host(destination, locator.hosts())
        return await locator.call_holder(request.task, replace(request, destination=destination), user)

    async def migrate_process(self, caller: Caller, request: MigrateProcess) -> MoveInfo:
        """Move the task that a process belongs to, or else move the process as a plain process."""
        _require_host_pids(caller)
        pid, host, settings = request.pid, self._tasks.host, (request.check, request.move_locks, request.options)
        root, uid, gid, groups, arguments = plain_process.identify(pid)
        user = await user_of(uid, gid, groups)
        check_control(caller.user, f"Process {pid}", uid, user.name)
        if task := self._tasks.in_cgroup(root.cgroup):
            return await self.migrate(caller, Migrate(task.id, request.destination, *settings))
        plain_process.check_groups(caller.user, user, pid)
        if request.destination is not None:
            check_host(request.destination, self._locator.hosts())
        allocation = await self._locator.from_balancer(commands.Allocate(user, arguments), caller.user, is_needed=True)
        if allocation is None:
            raise SojournError("The balancer, which gives a new task its id, does not answer.", ErrorKind.UNREACHABLE)
        if (destination := request.destination or allocation.best_host) is None:
            raise SojournError(f"Process {pid} has nowhere to go from {host}.", ErrorKind.REFUSED)
        if destination == host:
            raise SojournError(f"Process {pid} is already on {host}.", ErrorKind.USAGE)
        spec = replace(allocation.spec, first_hostname=socket.gethostname())
        if await self._locator.balancer_knows_homes(caller.user, ""):
            spec = await self._with_home(spec, process_info.link_target(pid, "cwd"))
        if self._moving_process(pid):
            raise SojournError(f"Process {pid} is already moving.", ErrorKind.REFUSED)
        task = await self._tasks.reserve(lifecycle.State(spec, new_pod_name(spec.task), 1, plain_process=root))
        task.handle.view = FileView(spec.home, host, spec.bound_folder) if spec.home else None
        try:
            return self._outgoing.begin(task, destination, f"{caller.user.name} asked.", *settings)
        except SojournError:
            await self._tasks.discard(task)
            raise

    async def _with_home(self, spec: TaskSpec, folder: bytes) -> TaskSpec:
        """Make this host a plain process's home. What it has in a folder of files.scratch stays the host's."""
        bound = folder if within(folder, PRIVATE_FOLDERS) and not folder.endswith(syscalls.DELETED) else None
        return replace(
            spec, home=replace(await self._homes.describe(spec.user, folder), scratch=()), bound_folder=bound
        )

    async def follow(self, caller: Caller, request: FollowMove) -> MoveProgress:
        progress = await self._locator.call_host(request.source, request, caller.user)
        return replace(progress, info=as_seen_by(caller.user, progress.info))

    async def abort(self, caller: Caller, request: Abort) -> MoveInfo | None:
        (task,) = await self._locator.find(request.task, caller.user)
        if task.is_inactive:
            return await self.abort_restore(task, caller.user)
        try:
            return await self._locator.call_holder(task.task, Abort(task.task), caller.user)
        except UnhandledRequest:
            raise _too_old_to_abort(task.host) from None

    async def abort_restore(self, task: TaskInfo, user: User) -> MoveInfo | None:
        """Send the abort to every host that has one of the task's checkpoints, since any may be the source."""
        hosts = sorted({host for checkpoint in task.checkpoints for host in checkpoint.hosts})
        calls = (self._locator.call_host(host, Abort(task.task, only_here=True), user, POLL_SECONDS) for host in hosts)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        if moves := [answer for answer in answers if isinstance(answer, MoveInfo)]:
            return moves[0]
        for host, answer in zip(hosts, answers, strict=True):
            if isinstance(answer, BaseException):
                raise _too_old_to_abort(host) if isinstance(answer, UnhandledRequest) else answer
        return None

    async def abort_process_move(self, caller: Caller, request: AbortProcessMove) -> MoveInfo | None:
        _require_host_pids(caller)
        if task := self._moving_process(request.pid) or self._tasks.in_cgroup(process_info.cgroup_of(request.pid)):
            check_control(caller.user, f"Process {request.pid}", task.spec.user.uid, task.spec.user.name)
            return await self._locator.call_host(self._tasks.host, Abort(task.id, only_here=True), caller.user)
        if process_info.identify(request.pid) is None:
            raise SojournError(f"There is no process {request.pid} on this host.", ErrorKind.USAGE)
        return None

    def _moving_process(self, pid: int) -> Task | None:
        reserved = self._tasks.reserved.values()
        return next((task for task in reserved if (root := task.state.plain_process) and root.pid == pid), None)


def _require_host_pids(caller: Caller) -> None:
    if not os.path.samefile(f"/proc/{caller.pid}/ns/pid", "/proc/self/ns/pid"):
        raise SojournError("PIDs inside a task or a container are not the host's. Name the task.", ErrorKind.USAGE)


def _too_old_to_abort(host: str) -> SojournError:
    problem = f"The migrator on {host} is too old to abort a move, so any that is under way goes on."
    return SojournError(f"{problem} Upgrade Sojourn on {host}.", ErrorKind.REFUSED)
