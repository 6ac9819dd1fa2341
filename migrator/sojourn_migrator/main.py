"""The `sojourn-migrator` command: puts the parts together, picks up where the last migrator stopped, and serves."""

import asyncio
import gc
import logging
import os
import resource
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from sojourn.background import spawn
from sojourn.daemon import startup, systemd
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.messages import commands, task_requests
from sojourn.messages.orders import (
    AnnounceLeader,
    CheckAccess,
    EndAllPods,
    MoveTask,
    Preempt,
    ReleaseStaged,
    RemoveProbe,
    RestorePreempted,
    StartTask,
    UpdateNames,
)
from sojourn.model.moves import MoveInfo
from sojourn.model.record import User
from sojourn.protocol.source import Phase
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import MIGRATOR_PORT, Origin, Transport
from sojourn_migrator.checkpoint import restore
from sojourn_migrator.checkpoint.file_store import CheckpointStore
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.checkpoint.save import CheckpointWriters
from sojourn_migrator.cluster.heartbeat import HeartbeatSender
from sojourn_migrator.cluster.task_locator import Handler, TaskLocator
from sojourn_migrator.criu import cpuinfo, image_names, installation
from sojourn_migrator.dump import patch_tcp_images
from sojourn_migrator.host import network_check
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.overlay_sync import OverlaySync
from sojourn_migrator.host.owner_policy import OwnerPolicy
from sojourn_migrator.host.user_access import UserAccess
from sojourn_migrator.inspection import user_helper
from sojourn_migrator.linux import malloc
from sojourn_migrator.messages import checkpoints, migration
from sojourn_migrator.move.incoming import IncomingMoveRecord, IncomingMoves
from sojourn_migrator.move.outgoing import OutgoingMoveRecord, OutgoingMoves
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.service.command_server import CommandServer
from sojourn_migrator.service.fencing import Fencing
from sojourn_migrator.service.sleep_guard import SleepGuard
from sojourn_migrator.service.task_requests import TaskRequests
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.pod import Yard
from sojourn_migrator.tasks.task import TaskRecord

log = logging.getLogger(__name__)
_PRUNE_SECONDS = 60.0
_THREADS = 64  # enough that work which hangs on one share leaves threads for the journal


async def serve(setting: startup.DaemonContext) -> None:
    if os.geteuid() != 0:
        raise SojournError("The migrator must run as root.")
    os.umask(0o022)
    malloc.share_among_threads()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    yard = Yard(
        setting.folder / "pods", setting.config, installation.chosen(), Overlay(setting.config.network), HostsFiles()
    )
    for formats in ("images.pagemap_pb2", patch_tcp_images.FORMAT, *image_names.FORMATS):  # not in the first freeze
        yard.criu.module(formats)
    yard.processor = cpuinfo.describe(yard.criu)

    journals = setting.folder / "journal"
    wire = Transport(setting.identity, setting.members)
    upkeep = OverlaySync(yard, wire)
    prober = network_check.NetworkCheck(yard.overlay, wire, setting.host, upkeep.meet_peers)
    await upkeep.meet_peers()
    tasks = TaskManager(yard, Journal(journals / "tasks", TaskRecord))
    by_pod = await tasks.recover()
    door = Availability(setting.reloader, journals / "host")
    await door.refresh()
    courtesy = OwnerPolicy(tasks, door, setting.reloader)
    yard.refusals, yard.gpus = courtesy.refusals, door.standing.gpus
    tasks.admission = UserAccess(door, setting.host).refusal
    reporter = HeartbeatSender(tasks, wire, Journal(journals / "outcomes", MoveInfo), door, courtesy)
    departures = OutgoingMoves(tasks, wire, Journal(journals / "departures", OutgoingMoveRecord), reporter)
    reporter.departing = partial(_departing, departures)
    arrivals = IncomingMoves(tasks, wire, Journal(journals / "arrivals", IncomingMoveRecord))
    control = TaskRequests(tasks, departures, reporter)
    vault = CheckpointStore(setting.folder / "checkpoints", setting.host, wire)
    savings = CheckpointWriters(tasks, vault, reporter)

    tasks.resume(departures.recover(by_pod) | arrivals.recover(by_pod))

    async def mark(user: User, ask: commands.SetAvailability) -> str:
        answer = await courtesy.mark(user, ask)
        await reporter.flush()
        return answer

    for_users: dict[type, Handler] = {
        commands.ListTasks: control.list_tasks,
        task_requests.ReadOutput: control.read,
        task_requests.WriteInput: control.write,
        task_requests.KeepAttached: control.attend,
        task_requests.CopyIn: control.copy_in,
        task_requests.RunInRshSlot: control.occupy,
        task_requests.WaitForTask: control.wait,
        task_requests.Attach: control.attach,
        task_requests.Resize: control.resize,
        task_requests.DeliverSignals: control.deliver,
        task_requests.Migrate: control.migrate,
        task_requests.Abort: control.abort,
        task_requests.FollowMove: control.follow,
        commands.SetAvailability: mark,
        commands.Ping: lambda *_: asyncio.sleep(0),
        checkpoints.SaveCheckpoint: savings.save,
        checkpoints.FinishCheckpoint: savings.conclude,
        checkpoints.RestoreCheckpoint: partial(restore.begin, departures, vault),
        checkpoints.RemoveLink: control.unplug,
        checkpoints.Supersede: control.supersede,
    }
    finder = TaskLocator(tasks, wire, reporter, for_users)
    errands = JobCheckpointer(tasks, finder)
    tenure = Fencing(departures, arrivals, errands)
    reporter.wanted_leases, reporter.on_receipt = tenure.wanted, tenure.learn

    async def hail(origin: Origin, _: AnnounceLeader) -> None:
        wire.leader = origin.member.host
        tasks.changed.set()

    orders = _order_router(
        reporter,
        {
            StartTask: control.start,
            ReleaseStaged: control.release,
            task_requests.DeliverSignals: control.post,
            UpdateNames: control.learn,
            MoveTask: control.order,
            RemoveProbe: control.sweep,
            Preempt: lambda _, order: errands.displace(order, partial(control.ordered, order)),
            RestorePreempted: lambda _, order: errands.recall(order),
            AnnounceLeader: hail,
            EndAllPods: tenure.dismiss,
        },
    )
    orders.add(CheckAccess, lambda _, ask: tasks.admission(ask.user))  # only a question, so of no term
    peers = _peer_router(for_users, departures, arrivals)
    peers.add(network_check.Echo, prober.echo)
    peers.add(network_check.Knock, prober.knock)
    peers.add(checkpoints.StoreReplica, vault.deposit)
    peers.add(checkpoints.DiscardReplica, vault.discard)
    wire.listen(MIGRATOR_PORT, {Role.BALANCER: orders, Role.MIGRATOR: peers})
    tcp_connection.listen(
        ("", tcp_connection.PORT), lambda *greeting: arrivals.admit_stream(*greeting) or vault.admit_stream(*greeting)
    )
    local = Path(commands.LOCAL_SOCKET)
    local.parent.mkdir(exist_ok=True)
    await asyncio.start_unix_server(
        CommandServer(departures, wire, finder, errands, prober).connected, local, backlog=1024
    )
    local.chmod(0o666)

    systemd.report_ready()
    user_helper.nursery.open()
    gc.freeze()  # or a full collection could fall into a freeze
    log.info("Serving %s with CRIU %s; %d tasks are on record.", setting.host, yard.criu.version, len(tasks.held))
    spawn(reporter.run())
    spawn(courtesy.run())
    power = SleepGuard(tasks, door, reporter, errands)
    power.on_sleep = tenure.sleep
    spawn(power.run())
    spawn(tenure.run())
    spawn(upkeep.run(tasks))
    spawn(errands.run_timers())
    while True:
        await asyncio.sleep(_PRUNE_SECONDS)
        await tasks.prune()
        await vault.prune()
        if not (departures.under_way or arrivals.under_way or savings.under_way):
            malloc.give_back()


def _order_router(
    reporter: HeartbeatSender, handlers: dict[type, Callable[[Origin, Any], Awaitable[object]]]
) -> envelope.Router[Origin]:
    async def in_term(origin: Origin, order: Any) -> object:
        reporter.check_term(order.term)
        return await handlers[type(order)](origin, order)

    router = envelope.Router[Origin]()
    for kind in handlers:
        router.add(kind, in_term)
    return router


def _departing(departures: OutgoingMoves) -> list[str]:
    """The tasks whose moves are decided, and are being cleaned up after."""
    every = (departure.progress() for departure in departures.under_way.values())
    return [progress.info.task for progress in every if progress.step == Phase.OVER]


def _peer_router(
    for_users: dict[type, Handler], departures: OutgoingMoves, arrivals: IncomingMoves
) -> envelope.Router[Origin]:
    async def on_behalf(origin: Origin, ask: Any) -> object:
        return await for_users[type(ask)](origin.caller, ask)

    async def inquire(origin: Origin, ask: migration.IsMoveActive) -> bool:
        return ask.move in departures.under_way if ask.of_source else arrivals.is_on(origin, ask.move)

    router = envelope.Router[Origin]()
    for kind in for_users:
        router.add(kind, on_behalf)
    router.add(migration.GetCapabilities, lambda *_: asyncio.sleep(0, host_checks.ABILITIES))
    router.add(migration.Offer, arrivals.offer)
    router.add(migration.FindProbes, arrivals.seek)
    router.add(migration.CompareFiles, arrivals.compare)
    router.add(migration.RestoreCopy, arrivals.restore)
    router.add(migration.Go, arrivals.go)
    router.add(migration.CloseMove, arrivals.close)
    router.add(migration.IsMoveActive, inquire)
    return router


def main() -> None:
    startup.run(Role.MIGRATOR, "Starts, holds and moves this host's tasks. It must run as root.", serve)
