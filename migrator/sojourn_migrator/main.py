"""The `sojourn-migrator` command: puts the parts together, recovers what the last migrator left, and serves."""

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
from sojourn.config.paths import PODS_FOLDER
from sojourn.daemon import startup, systemd
from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.messages import commands, task_requests
from sojourn.messages.orders import CheckAccess, CopyCheckpoint, PutFilesBack, RestorePreempted, TidyUndoLog
from sojourn.model.moves import MoveInfo
from sojourn.model.record import User
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import MIGRATOR_PORT, Origin, Transport
from sojourn.system import loop_numbers
from sojourn_migrator.checkpoint import restore
from sojourn_migrator.checkpoint.file_store import CheckpointStore
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.checkpoint.job_restores import JobRestorer
from sojourn_migrator.checkpoint.replicas import Replicas
from sojourn_migrator.checkpoint.save import CheckpointWriters
from sojourn_migrator.cluster.copy_streams import CopyStreams
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.cluster.home_clients import HomeClients
from sojourn_migrator.cluster.task_locator import Handler, TaskLocator
from sojourn_migrator.criu import cpuinfo, image_names, installation
from sojourn_migrator.dump import patch_tcp_images
from sojourn_migrator.home.direct_writes import DirectWrites, UnsyncedDeparture
from sojourn_migrator.host import network_check
from sojourn_migrator.host.admission import Admission
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.host.overlay_sync import OverlaySync
from sojourn_migrator.host.owner_policy import OwnerPolicy
from sojourn_migrator.inspection import user_helper
from sojourn_migrator.linux import malloc
from sojourn_migrator.messages import checkpoints, homes, migration, results
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.move.incoming import IncomingMoveRecord, IncomingMoves
from sojourn_migrator.move.outgoing import OutgoingMoveRecord, OutgoingMoves
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.network.table_watch import TableWatch
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.service.balancer_orders import BalancerOrders
from sojourn_migrator.service.command_server import CommandServer
from sojourn_migrator.service.copy_out import CopyOut
from sojourn_migrator.service.fencing import Fencing
from sojourn_migrator.service.heartbeat import HeartbeatSender
from sojourn_migrator.service.home_servers import HomeServers
from sojourn_migrator.service.lost_writes import LostWrites
from sojourn_migrator.service.memory_shortage import MemoryShortage
from sojourn_migrator.service.result_copies import ResultSender, ResultStore
from sojourn_migrator.service.sleep_guard import SleepGuard
from sojourn_migrator.service.starter import TaskStarter
from sojourn_migrator.service.task_requests import TaskRequests
from sojourn_migrator.service.time_limits import TimeLimitRelay
from sojourn_migrator.service.undo_orders import UndoOrders
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.tasks import keeper_start, output_limits
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.own_folder_guard import OwnFolderGuard
from sojourn_migrator.tasks.record import TaskRecord
from sojourn_migrator.tasks.vacate_deadline import VacateDeadline

log = logging.getLogger(__name__)
_PRUNE_SECONDS = 60.0
_THREADS = 64  # With this many, work that hangs on one shared file system still leaves threads for the journal.


async def serve(daemon: startup.DaemonContext) -> None:
    if os.geteuid() != 0:
        raise SojournError("The migrator must run as root.")
    os.umask(0o022)
    malloc.use_one_arena()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    config, journals, criu = daemon.config, daemon.folder / "journal", installation.chosen()
    for formats in ("images.pagemap_pb2", patch_tcp_images.FORMAT, *image_names.FORMATS):
        criu.module(formats)  # Otherwise they would be loaded in the first freeze.
    processor = cpuinfo.describe(criu)

    # The host: its network, its tasks, and whom it is open to.
    overlay = Overlay(config.network, config.local)
    environment = PodEnvironment(PODS_FOLDER, lambda: daemon.config, criu, overlay, HostsFiles())
    transport = Transport(daemon.identity, daemon.members)
    overlay_sync = OverlaySync(environment, transport)
    network = network_check.NetworkCheck(overlay, transport, daemon.host, overlay_sync.update_peers)
    table_watch = TableWatch()
    await overlay_sync.update_peers()
    spawn(overlay_sync.keep_rules(table_watch))
    tasks = TaskManager(environment, Journal(journals / "tasks", TaskRecord))
    by_pod = await tasks.recover()
    availability = Availability(daemon.reloader, journals / "host")
    await availability.refresh()
    owner_policy = OwnerPolicy(tasks, availability, daemon.reloader, processor)
    admission = Admission(availability, daemon.host, daemon.members)

    # Moves and checkpoints. The moves that the last migrator left unfinished decide the fate of their pods.
    heartbeat = HeartbeatQueue(tasks, Journal(journals / "outcomes", MoveInfo))
    checks = host_checks.HostChecks(environment, processor, tasks.claimed_bytes)
    home_clients = HomeClients(tasks, transport)
    for task in tasks.active():
        home_clients.watch(task)
    direct_writes = DirectWrites(Journal(journals / "unsynced", UnsyncedDeparture))
    context = MoveContext(tasks, transport, checks, heartbeat, VacateDeadline(), home_clients, direct_writes)
    outgoing = OutgoingMoves(context, Journal(journals / "departures", OutgoingMoveRecord))
    incoming = IncomingMoves(context, admission, Journal(journals / "arrivals", IncomingMoveRecord))
    store = CheckpointStore(daemon.folder / "checkpoints", daemon.host, transport)
    streams = CopyStreams(daemon.host, transport, heartbeat)
    replicas = Replicas(store, streams, tasks)
    result_store = ResultStore(daemon.folder / "results", context, streams, admission.access)
    writers = CheckpointWriters(context, store, replicas)
    tasks.resume(outgoing.recover(by_pod) | incoming.recover(by_pod))

    # The handlers of requests.
    async def set_availability(user: User, request: commands.SetAvailability) -> str:
        answer = await owner_policy.set_availability(user, request)
        await heartbeat.flush()
        return answer

    requests, starter = TaskRequests(outgoing, result_store), TaskStarter(context, admission)
    copy_out = CopyOut(tasks, result_store)
    for_users: dict[type, Handler] = {
        commands.ListTasks: requests.list_tasks,
        task_requests.ReadOutput: requests.read_output,
        task_requests.WriteInput: requests.write_input,
        task_requests.KeepAttached: requests.keep_attached,
        task_requests.CopyIn: starter.copy_in,
        task_requests.ListOwnPath: copy_out.list_path,
        task_requests.ReadOwnFile: copy_out.read_part,
        task_requests.RunInRshSlot: starter.run_in_rsh_slot,
        task_requests.WaitForTask: requests.wait,
        task_requests.Attach: requests.attach,
        task_requests.Resize: requests.resize,
        task_requests.DeliverSignals: requests.deliver,
        task_requests.Migrate: requests.migrate,
        task_requests.Abort: requests.abort,
        task_requests.FollowMove: requests.follow,
        commands.SetAvailability: set_availability,
        commands.Ping: lambda *_: asyncio.sleep(0),
        checkpoints.SaveCheckpoint: writers.save,
        checkpoints.FinishCheckpoint: writers.finish,
        checkpoints.RestoreCheckpoint: partial(restore.begin, outgoing, store),
        checkpoints.RemoveLink: requests.remove_link,
        checkpoints.Supersede: requests.supersede,
        results.ReadCopiedOutput: result_store.read_output,
        results.ListCopiedPath: copy_out.list_copied_path,
        results.ReadCopiedFile: copy_out.read_copied_part,
        homes.HoldForLostWrites: requests.hold_for_lost_writes,
    }
    locator = TaskLocator(tasks, transport, heartbeat, for_users)
    lost_writes = LostWrites(tasks.host, direct_writes, locator)
    home_servers = HomeServers(context, locator, admission.access, lost_writes)
    checkpointer = JobCheckpointer(tasks, locator)
    fencing = Fencing(outgoing, incoming, checkpointer)
    restorer, undo = JobRestorer(locator), UndoOrders(context, admission.access)
    for_balancer: dict[type, Callable[[Origin, Any], Awaitable[object]]] = {
        RestorePreempted: lambda _, order: restorer.restore_preempted(order),
        CopyCheckpoint: replicas.copy,
        PutFilesBack: undo.put_back,
        TidyUndoLog: undo.tidy,
    }
    orders = BalancerOrders(outgoing, starter, requests, checkpointer, fencing, for_balancer).router
    orders.add(CheckAccess, lambda _, request: admission.access.refusal(request.user))  # This request has no term.
    peers = _peer_router(for_users, outgoing, incoming)
    peers.add(network_check.CountProbes, network.count_probes)
    peers.add(network_check.TryPorts, network.try_caller_ports)
    peers.add(checkpoints.StoreReplica, replicas.store_replica)
    peers.add(checkpoints.StoreCheckpoint, replicas.store_checkpoint)
    peers.add(results.StoreResults, result_store.store)
    peers.add(checkpoints.DiscardReplica, store.discard_replica)
    home_servers.add_routes(peers)
    transport.listen(MIGRATOR_PORT, {Role.BALANCER: orders, Role.MIGRATOR: peers})
    receivers = (incoming, streams, home_servers)
    tcp_connection.listen(("", tcp_connection.PORT), lambda *hello: any(one.admit_stream(*hello) for one in receivers))
    local = Path(commands.LOCAL_SOCKET)
    local.parent.mkdir(exist_ok=True)
    server = CommandServer(outgoing, locator, checkpointer, restorer, network, home_servers)
    await asyncio.start_unix_server(server.serve_connection, local, backlog=1024)
    local.chmod(0o666)

    systemd.report_ready()
    user_helper.fork_server.ensure_running()
    gc.freeze()  # Otherwise a full garbage collection could lengthen a task's freeze.
    log.info("Serving %s with CRIU %s; %d tasks are on record.", daemon.host, criu.version, len(tasks.admitted))
    sender = HeartbeatSender(outgoing, availability, owner_policy, fencing)
    spawn(sender.run())
    spawn(owner_policy.run())
    spawn(MemoryShortage(context, availability, checkpointer).run())
    spawn(OwnFolderGuard(tasks).run())
    spawn(home_servers.run())
    spawn(lost_writes.run())
    spawn(SleepGuard(context, availability, checkpointer, fencing, sender).run())
    spawn(fencing.run())
    spawn(overlay_sync.run(tasks))
    spawn(checkpointer.run_timers())
    spawn(undo.run())
    spawn(output_limits.run(tasks))
    spawn(TimeLimitRelay(tasks, locator).run())
    spawn(ResultSender(context, streams).run())
    spawn(store.run_verifier())
    while True:
        await asyncio.sleep(_PRUNE_SECONDS)
        await tasks.prune()
        keeper_start.close_idle_servers()
        await environment.searches.close_unused()
        await store.prune()
        await result_store.prune()
        await asyncio.to_thread(loop_numbers.remove_unused)
        if not (outgoing.under_way or incoming.under_way or writers.under_way):
            malloc.trim()


def _peer_router(
    for_users: dict[type, Handler], outgoing: OutgoingMoves, incoming: IncomingMoves
) -> envelope.Router[Origin]:
    """Return the router for other migrators' requests, which are about a move or made on behalf of a user."""

    async def on_behalf(origin: Origin, request: Any) -> object:
        return await for_users[type(request)](origin.caller, request)

    async def is_move_active(origin: Origin, request: migration.IsMoveActive) -> bool:
        return request.move in outgoing.under_way if request.to_source else incoming.is_active(origin, request.move)

    router = envelope.Router[Origin]()
    for kind in for_users:
        router.add(kind, on_behalf)
    router.add(migration.GetCapabilities, lambda *_: asyncio.sleep(0, host_checks.CAPABILITIES))
    router.add(migration.FindView, incoming.find_view)
    router.add(migration.Offer, incoming.offer)
    router.add(migration.FindProbes, incoming.find_probes)
    router.add(migration.KeepsOwnDevice, incoming.keeps_own_device)
    router.add(migration.ExpectSharedMemory, incoming.expect_shared_memory)
    router.add(migration.CompareFiles, incoming.compare_files)
    router.add(migration.RestoreCopy, incoming.restore)
    router.add(migration.Go, incoming.go)
    router.add(migration.IsMoveTraceable, incoming.is_traceable)
    router.add(migration.CloseMove, incoming.close)
    router.add(migration.IsMoveActive, is_move_active)
    return router


def main() -> None:
    startup.run(Role.MIGRATOR, "Starts, holds and moves this host's tasks. It must run as root.", serve)
