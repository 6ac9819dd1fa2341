"""The front desk: answers commands on this host, by itself or by asking the balancer or the task's holder."""

import asyncio
import os
import socket
from collections import defaultdict
from functools import partial
from typing import Any

from msgspec.structs import replace

from sojourn.background import best_effort, spawn
from sojourn.errors import ErrorKind, SojournError, UnhandledRequest
from sojourn.messages import commands, task_requests
from sojourn.model import limits
from sojourn.model.hosts import HostInfo, HostState
from sojourn.model.moves import MoveInfo
from sojourn.model.privacy import as_seen_by
from sojourn.model.record import User
from sojourn.model.selectors import check_control, check_host, check_root, signal_targets, with_launcher_flag
from sojourn.model.signals import SignalAction
from sojourn.model.tasks import TaskInfo, TaskSpec
from sojourn.rpc import envelope, pending_calls, unix
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.cluster.task_locator import HOLDER_SECONDS, TaskLocator, newest
from sojourn_migrator.host import network_check
from sojourn_migrator.inspection import plain_process
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.linux import process_info
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.network import overlay, segment_listener
from sojourn_migrator.service.peer_credentials import Caller, identify, user_of
from sojourn_migrator.service.port_forward import start_forwarder
from sojourn_migrator.service.user_limits import UserLimits
from sojourn_migrator.tasks.handle import new_name
from sojourn_migrator.tasks.task import Task

MAX_DOCKS = 64
_TO_HOLDER = (
    task_requests.ReadOutput,
    task_requests.WriteInput,
    task_requests.KeepAttached,
    task_requests.Attach,
    task_requests.Resize,
    task_requests.WaitForTask,
    task_requests.CopyIn,
    task_requests.RunInRshSlot,
)
_TO_BALANCER = (
    commands.AwaitStart,
    commands.Vacate,
    commands.Explain,
    commands.Forget,
    commands.CreateToken,
    commands.RevokeTokens,
    commands.ReadFeed,
    commands.ReadLoads,
)
# A command inside a task loses its connection when that moves. It asks these again, and gets its answer to the rest.
_REPEATED = {
    kind.wire_name
    for kind in (
        *(
            task_requests.ReadOutput,
            task_requests.WriteInput,
            task_requests.WaitForTask,
            task_requests.Resize,
            task_requests.KeepAttached,
        ),
        commands.SignalJob,
    )
}
# The rest are a job's streams, and waits that the migrator itself paces.
_COUNTED = {
    kind.wire_name
    for kind in (
        *(
            commands.Submit,
            commands.SignalJob,
            commands.SetAvailability,
            commands.Vacate,
            commands.Forward,
            commands.Forget,
        ),
        *(commands.CreateToken, commands.RevokeTokens, commands.ListTasks, commands.ListHosts, commands.ListMoves),
        *(commands.Find, commands.Explain, commands.GetStatus, commands.ReadFeed, commands.ReadLoads),
        *(task_requests.Migrate, task_requests.MigrateProcess, task_requests.Abort, task_requests.AbortProcessMove),
    )
}


def _require_hosts_pids(caller: Caller) -> None:
    if not os.path.samefile(f"/proc/{caller.pid}/ns/pid", "/proc/self/ns/pid"):
        raise SojournError("PIDs inside a task or a container are not the host's. Name the task.", ErrorKind.USAGE)


def _explained(error: SojournError, host: str) -> SojournError:
    if not isinstance(error, UnhandledRequest):
        return error
    problem = f"The migrator on {host} is too old to abort a move, so any that is under way goes on."
    return SojournError(f"{problem} Upgrade Sojourn on {host}.", ErrorKind.REFUSED)


class _Metered(envelope.Router[Caller]):
    def __init__(self, router: envelope.Router[Caller], allowance: UserLimits, writer: asyncio.StreamWriter) -> None:
        self._router, self._allowance, self._writer = router, allowance, writer

    async def answer(self, who: Caller, asked: envelope.RequestEnvelope) -> envelope.ResponseEnvelope:
        try:
            if asked.kind in _COUNTED:
                self._allowance.count_request()
            return await self._router.answer(who, asked)
        except SojournError as error:
            return envelope.failure(asked.id, error)
        finally:
            self._allowance.answered(self._writer)


class CommandServer:
    def __init__(
        self,
        outgoing: OutgoingMoves,
        transport: Transport,
        locator: TaskLocator,
        checkpointer: JobCheckpointer,
        prober: network_check.NetworkCheck,
    ) -> None:
        self._prober = prober
        self._tasks, self._outgoing, self._transport, self._locator = (
            outgoing.context.tasks,
            outgoing,
            transport,
            locator,
        )
        self._allowances: dict[int, UserLimits] = defaultdict(UserLimits)
        self._router = router = envelope.Router[Caller]()
        router.add(commands.Ping, lambda *_: asyncio.sleep(0))
        router.add(commands.Submit, self._submit)
        router.add(commands.BeginStaged, self._begin)
        router.add(commands.ListTasks, self._list_tasks)
        router.add(commands.ListHosts, self._list_hosts)
        router.add(commands.ListMoves, self._list_moves)
        router.add(commands.Find, lambda caller, request: locator.find(request.reference, caller.user))
        router.add(commands.SignalJob, self._notify)
        router.add(commands.GetStatus, self._status)
        router.add(commands.SetAvailability, self._mark)
        for to_balancer in _TO_BALANCER:
            router.add(
                to_balancer, lambda caller, request: locator.require_balancer(request, caller.user, "", HOLDER_SECONDS)
            )
        router.add(task_requests.Migrate, self._migrate)
        router.add(task_requests.MigrateProcess, self._adopt)
        router.add(task_requests.Abort, self._abort)
        router.add(task_requests.AbortProcessMove, self._abort_adoption)
        router.add(task_requests.FollowMove, self._follow)
        router.add(commands.CheckpointJob, lambda caller, request: checkpointer.checkpoint(caller.user, request))
        router.add(commands.RestoreJob, lambda caller, request: checkpointer.restore(caller.user, request))
        router.add(commands.Forward, self._open_dock)
        router.add(commands.ListenOnSegment, self._moor)
        router.add(network_check.CheckNetwork, self._examine)
        for kind in _TO_HOLDER:
            router.add(kind, self._forward)

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        allowance, owed = self._allowances[unix.peer_ids(writer)[1]], self._router.kinds - _REPEATED
        try:
            with allowance.connection(writer):
                caller, announce = await identify(writer), partial(allowance.announce, writer)
                await unix.serve(_Metered(self._router, allowance, writer), caller, reader, writer, 1, owed, announce)
        except SojournError as error:
            writer.write(envelope.frame(envelope.failure(0, error)))
        finally:
            writer.close()

    def _task_of(self, cgroup: str | None) -> Task | None:
        return next((task for task in self._tasks.held.values() if task.handle.cgroup.path == cgroup), None)

    async def _submit(self, caller: Caller, request: commands.Submit) -> tuple[TaskInfo, ...]:
        around = self._task_of(process_info.cgroup_of(caller.pid))
        parent = around.id if around and around.spec.user.uid == caller.user.uid else None
        request = replace(request, launch=caller.with_own_limits(request.launch), parent=parent)
        await self._locator.require_balancer(
            commands.Ping(), caller.user, "Nothing was started; tasks that run are not affected."
        )
        try:
            tasks = await self._transport.ask_balancer(request, request.seconds + 2, caller.user)
        except SojournError as error:
            if error.kind is ErrorKind.UNANSWERED:
                raise SojournError(f"{error} `sojourn ps` will show if the job started.", ErrorKind.UNKNOWN) from None
            raise
        for task in tasks:
            self._tasks.remember(task.task, task.host)
        return tasks

    async def _begin(self, caller: Caller, request: commands.BeginStaged) -> None:
        await self._transport.ask_balancer(request, 2 * limits.START_SECONDS + 2, caller.user)

    async def _list_tasks(self, caller: Caller, request: commands.ListTasks) -> commands.TaskList:
        answer = await self._locator.balancer_or_census(request, request, caller.user)
        listing = commands.TaskList(newest(answer), self._locator.caveat()) if isinstance(answer, dict) else answer
        return replace(listing, tasks=tuple(as_seen_by(caller.user, task) for task in listing.tasks))

    async def _list_hosts(self, caller: Caller, request: commands.ListHosts) -> commands.HostList:
        answer = await self._locator.balancer_or_census(request, commands.ListTasks(), caller.user)
        if not isinstance(answer, dict):
            return answer
        hosts = tuple(
            HostInfo(host, HostState.UP, len(answer[host])) if host in answer else HostInfo(host, HostState.UNKNOWN)
            for host in self._transport.members.hosts()
        )
        return commands.HostList(hosts, self._locator.caveat())

    async def _status(self, caller: Caller, request: commands.GetStatus) -> commands.ClusterStatus:
        status, me = (
            await self._locator.from_balancer(request, caller.user) or commands.ClusterStatus(),
            f"the migrator on {self._tasks.host}",
        )
        delays = (*pending_calls.current(me), *(delay for delay in status.waits if delay.waiter != me))
        return replace(status, waits=tuple(sorted(delays, key=lambda delay: -delay.seconds)))

    async def _list_moves(self, caller: Caller, request: commands.ListMoves) -> tuple[MoveInfo, ...]:
        moves = await self._locator.from_balancer(request, caller.user)
        if moves is None:
            raise SojournError(
                "The balancer, which keeps the history of moves, does not answer.", ErrorKind.UNREACHABLE
            )
        return tuple(as_seen_by(caller.user, move) for move in moves)

    async def _notify(self, caller: Caller, request: commands.SignalJob) -> commands.Delivery:
        locator, user = self._locator, caller.user
        if request.request.action in (SignalAction.YIELD, SignalAction.RETURN):
            raise SojournError("Only a host's owner and its hours place and lift that hold.", ErrorKind.REFUSED)
        census = await locator.balancer_or_census(commands.Find(request.job), commands.ListTasks(), user)
        if not isinstance(census, dict):
            try:
                delivery = await self._transport.ask_balancer(request, HOLDER_SECONDS, user)
            except SojournError as error:
                if not error.is_unanswered:
                    raise
                census = await locator.census(commands.ListTasks(), user)  # its token keeps it from counting twice
            else:
                if request.request.action is SignalAction.CANCEL and delivery.waiting:
                    for task in (task for task in signal_targets(census, request.only) if task.is_inactive):
                        spawn(best_effort(self._abort_restore(task, user), SojournError))
                return delivery
        silent = set(locator.silent)  # any of them may have a task of the job

        async def deliver(task: TaskInfo) -> bool:
            try:
                return await locator.at(
                    task.host,
                    task_requests.DeliverSignals(task.task, (replace(request.request, stored_at=None),)),
                    user,
                    HOLDER_SECONDS,
                )
            except SojournError as error:
                if error.kind is ErrorKind.REFUSED:
                    raise
                silent.update([task.host] if error.is_unanswered else [])
                return error.is_unanswered

        job = [task for task in newest(census) if task.job == request.job]
        request = replace(request, request=with_launcher_flag(request.request, job, request.only))
        tasks = signal_targets(job, request.only)
        waiting = (await asyncio.gather(*map(deliver, tasks))).count(False)
        return commands.Delivery(waiting, tuple(sorted(silent)), False, all(task.is_inactive for task in tasks))

    async def _mark(self, caller: Caller, request: commands.SetAvailability) -> str:
        check_host(host := request.host or self._tasks.host, self._transport.members.hosts())
        return await self._locator.at(host, request, caller.user, HOLDER_SECONDS)

    async def _migrate(self, caller: Caller, request: task_requests.Migrate) -> MoveInfo:
        destination = request.destination or await self._locator.from_balancer(
            commands.ChooseHost(request.task), caller.user
        )
        if destination is None:
            raise SojournError("The balancer does not answer, so name the host to move to.", ErrorKind.UNREACHABLE)
        check_host(destination, self._transport.members.hosts())
        return await self._locator.at_holder(request.task, replace(request, destination=destination), caller.user)

    async def _abort(self, caller: Caller, request: task_requests.Abort) -> MoveInfo | None:
        (task,) = await self._locator.find(request.task, caller.user)
        if task.is_inactive:
            return await self._abort_restore(task, caller.user)
        try:
            return await self._locator.at_holder(task.task, task_requests.Abort(task.task), caller.user)
        except SojournError as error:
            raise _explained(error, task.host) from None

    async def _abort_restore(self, task: TaskInfo, user: User) -> MoveInfo | None:
        """Any host that has one of the task's checkpoints may be the source."""
        hosts = sorted({host for checkpoint in task.checkpoints for host in checkpoint.hosts})
        asking = (
            self._locator.at(host, task_requests.Abort(task.task, True), user, limits.POLL_SECONDS) for host in hosts
        )
        answers = await asyncio.gather(*asking, return_exceptions=True)
        if moves := [answer for answer in answers if isinstance(answer, MoveInfo)]:
            return moves[0]
        for host, answer in zip(hosts, answers, strict=True):
            if isinstance(answer, BaseException):
                raise _explained(answer, host) if isinstance(answer, SojournError) else answer
        return None

    async def _abort_adoption(self, caller: Caller, request: task_requests.AbortProcessMove) -> MoveInfo | None:
        _require_hosts_pids(caller)
        reserved = self._tasks.reserved.values()
        task = next(
            (task for task in reserved if task.state.plain_process and task.state.plain_process.pid == request.pid),
            None,
        )
        if task := task or self._task_of(process_info.cgroup_of(request.pid)):
            check_control(caller.user, f"Process {request.pid}", task.spec.user.uid, task.spec.user.name)
            return await self._locator.at(
                self._tasks.host, task_requests.Abort(task.id, True), caller.user, HOLDER_SECONDS
            )
        if process_info.identify(request.pid) is None:
            raise SojournError(f"There is no process {request.pid} on this host.", ErrorKind.USAGE)
        return None

    async def _adopt(self, caller: Caller, request: task_requests.MigrateProcess) -> MoveInfo:
        _require_hosts_pids(caller)
        stray, uid, gid, groups, arguments = plain_process.identify(request.pid)
        user = await user_of(uid, gid, groups)
        check_control(caller.user, f"Process {request.pid}", uid, user.name)
        if task := self._task_of(stray.cgroup):
            return await self._migrate(
                caller,
                task_requests.Migrate(task.id, request.destination, request.check, request.move_locks, request.options),
            )
        plain_process.check_groups(caller.user, user, request.pid)
        if request.destination is not None:
            check_host(request.destination, self._transport.members.hosts())
        if (allotted := await self._locator.from_balancer(commands.Allocate(user, arguments), caller.user)) is None:
            raise SojournError("The balancer, which gives a new task its id, does not answer.", ErrorKind.UNREACHABLE)
        if (destination := request.destination or allotted.best_host) in (None, self._tasks.host):
            kind, problem = (
                (ErrorKind.USAGE, "is already on") if destination else (ErrorKind.REFUSED, "has nowhere to go from")
            )
            raise SojournError(f"Process {request.pid} {problem} {self._tasks.host}.", kind)
        if any(
            task.state.plain_process and task.state.plain_process.pid == request.pid
            for task in self._tasks.reserved.values()
        ):
            raise SojournError(f"Process {request.pid} is already moving.", ErrorKind.REFUSED)
        spec = replace(allotted.spec, first_hostname=socket.gethostname())
        task = await self._tasks.reserve(lifecycle.State(spec, new_name(spec.task), 1, plain_process=stray))
        try:
            return self._outgoing.begin(
                task,
                destination or "",
                f"{caller.user.name} asked.",
                request.check,
                request.move_locks,
                request.options,
            )
        except SojournError:
            await self._tasks.discard(task)
            raise

    async def _open_dock(self, caller: Caller, request: commands.Forward) -> commands.Forwarder:
        (task,) = await self._locator.find(request.task, caller.user)
        if task.ended:
            raise SojournError(f"{task.task} has ended.", ErrorKind.REFUSED)
        if self._task_of(process_info.cgroup_of(caller.pid)):
            raise SojournError(f"A task needs no forward: it can connect to {task.hostname} itself.", ErrorKind.USAGE)
        allotted = await self._allot_dock(caller, "A forward")
        return await asyncio.to_thread(
            start_forwarder, self._tasks.environment, caller.user, caller.pid, task, allotted.address, request
        )

    async def _moor(self, caller: Caller, request: commands.ListenOnSegment) -> int:
        if self._task_of(process_info.cgroup_of(caller.pid)):
            raise SojournError("A task needs no mooring: it has an address of its own.", ErrorKind.USAGE)
        allotted = await self._allot_dock(caller, "A pool of workers")
        return await asyncio.to_thread(
            segment_listener.create_listener, self._tasks.environment.overlay, caller.pid, allotted, request
        )

    async def _allot_dock(self, caller: Caller, what: str) -> TaskSpec:
        if len(overlay.forwarder_addresses()) >= MAX_DOCKS:
            raise SojournError(f"{MAX_DOCKS} forwards and pools are open on this host already.", ErrorKind.REFUSED)
        request = commands.Allocate(caller.user, ())
        return (await self._locator.require_balancer(request, caller.user, f"{what} needs an address.")).spec

    async def _examine(self, caller: Caller, _: network_check.CheckNetwork) -> network_check.NetworkFindings:
        check_root(caller.user, "try the network")
        return await self._prober.check()

    async def _follow(self, caller: Caller, request: task_requests.FollowMove) -> task_requests.MoveProgress:
        progress = await self._locator.at(request.source, request, caller.user, HOLDER_SECONDS)
        return replace(progress, info=as_seen_by(caller.user, progress.info))

    async def _forward(self, caller: Caller, request: Any) -> object:
        return await self._locator.at_holder(request.task, request, caller.user)
