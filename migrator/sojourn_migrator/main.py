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
from sojourn.messages.orders import Admits, Dismiss, Displace, Hail, Learn, Order, Recall, Release, Start, Sweep
from sojourn.model.moves import MoveInfo
from sojourn.model.record import User
from sojourn.protocol.source import Phase
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import MIGRATOR_PORT, Origin, Wire
from sojourn_migrator.checkpoint import restore
from sojourn_migrator.checkpoint.file_store import Vault
from sojourn_migrator.checkpoint.job_checkpoints import Errands
from sojourn_migrator.checkpoint.save import Savings
from sojourn_migrator.cluster.heartbeat import Reporter
from sojourn_migrator.cluster.task_locator import Finder, Handler
from sojourn_migrator.criu import cpuinfo, image_names, installation
from sojourn_migrator.dump import patch_tcp_images
from sojourn_migrator.host import network_check
from sojourn_migrator.host.availability import Door
from sojourn_migrator.host.overlay_sync import Upkeep
from sojourn_migrator.host.owner_policy import Courtesy
from sojourn_migrator.host.user_access import Admission
from sojourn_migrator.inspection import user_helper
from sojourn_migrator.linux import malloc
from sojourn_migrator.messages import checkpoints, migration
from sojourn_migrator.move.incoming import ArrivalRecord, Arrivals
from sojourn_migrator.move.outgoing import DepartureRecord, Departures
from sojourn_migrator.network.hosts_file import Directory
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.preflight import host_checks
from sojourn_migrator.service.command_server import Desk
from sojourn_migrator.service.fencing import Tenure
from sojourn_migrator.service.sleep_guard import Power
from sojourn_migrator.service.task_requests import Control
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.tasks.manager import Tasks
from sojourn_migrator.tasks.pod import Yard
from sojourn_migrator.tasks.task import TaskRecord

log = logging.getLogger(__name__)
_PRUNE_SECONDS = 60.0
_THREADS = 64  # enough that work which hangs on one share leaves threads for the journal


async def serve(setting: startup.Setting) -> None:
    if os.geteuid() != 0:
        raise SojournError("The migrator must run as root.")
    os.umask(0o022)
    malloc.share_among_threads()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    yard = Yard(
        setting.folder / "pods", setting.config, installation.chosen(), Overlay(setting.config.network), Directory()
    )
    for formats in ("images.pagemap_pb2", patch_tcp_images.FORMAT, *image_names.FORMATS):  # not in the first freeze
        yard.criu.module(formats)
    yard.processor = cpuinfo.describe(yard.criu)

    journals = setting.folder / "journal"
    wire = Wire(setting.identity, setting.members)
    upkeep = Upkeep(yard, wire)
    prober = network_check.Prober(yard.overlay, wire, setting.host, upkeep.meet_peers)
    await upkeep.meet_peers()
    tasks = Tasks(yard, Journal(journals / "tasks", TaskRecord))
    by_pod = await tasks.recover()
    door = Door(setting.reloader, journals / "host")
    await door.refresh()
    courtesy = Courtesy(tasks, door, setting.reloader)
    yard.refusals, yard.gpus = courtesy.refusals, door.standing.gpus
    tasks.admission = Admission(door, setting.host).refusal
    reporter = Reporter(tasks, wire, Journal(journals / "outcomes", MoveInfo), door, courtesy)
    departures = Departures(tasks, wire, Journal(journals / "departures", DepartureRecord), reporter)
    reporter.departing = partial(_departing, departures)
    arrivals = Arrivals(tasks, wire, Journal(journals / "arrivals", ArrivalRecord))
    control = Control(tasks, departures, reporter)
    vault = Vault(setting.folder / "checkpoints", setting.host, wire)
    savings = Savings(tasks, vault, reporter)

    tasks.resume(departures.recover(by_pod) | arrivals.recover(by_pod))

    async def mark(user: User, ask: commands.Mark) -> str:
        answer = await courtesy.mark(user, ask)
        await reporter.flush()
        return answer

    for_users: dict[type, Handler] = {
        commands.ListTasks: control.list_tasks,
        task_requests.Read: control.read,
        task_requests.Write: control.write,
        task_requests.Attend: control.attend,
        task_requests.CopyIn: control.copy_in,
        task_requests.Occupy: control.occupy,
        task_requests.Wait: control.wait,
        task_requests.Attach: control.attach,
        task_requests.Resize: control.resize,
        task_requests.Deliver: control.deliver,
        task_requests.Migrate: control.migrate,
        task_requests.Abort: control.abort,
        task_requests.Follow: control.follow,
        commands.Mark: mark,
        commands.Ping: lambda *_: asyncio.sleep(0),
        checkpoints.Save: savings.save,
        checkpoints.Conclude: savings.conclude,
        checkpoints.Revive: partial(restore.begin, departures, vault),
        checkpoints.Unplug: control.unplug,
        checkpoints.Supersede: control.supersede,
    }
    finder = Finder(tasks, wire, reporter, for_users)
    errands = Errands(tasks, finder)
    tenure = Tenure(departures, arrivals, errands)
    reporter.wanted_leases, reporter.on_receipt = tenure.wanted, tenure.learn

    async def hail(origin: Origin, _: Hail) -> None:
        wire.leader = origin.member.host
        tasks.news.set()

    orders = _order_router(
        reporter,
        {
            Start: control.start,
            Release: control.release,
            task_requests.Deliver: control.post,
            Learn: control.learn,
            Order: control.order,
            Sweep: control.sweep,
            Displace: lambda _, order: errands.displace(order, partial(control.ordered, order)),
            Recall: lambda _, order: errands.recall(order),
            Hail: hail,
            Dismiss: tenure.dismiss,
        },
    )
    orders.add(Admits, lambda _, ask: tasks.admission(ask.user))  # only a question, so of no term
    peers = _peer_router(for_users, departures, arrivals)
    peers.add(network_check.Echo, prober.echo)
    peers.add(network_check.Knock, prober.knock)
    peers.add(checkpoints.Deposit, vault.deposit)
    peers.add(checkpoints.Discard, vault.discard)
    wire.listen(MIGRATOR_PORT, {Role.BALANCER: orders, Role.MIGRATOR: peers})
    tcp_connection.listen(
        ("", tcp_connection.PORT), lambda *greeting: arrivals.admit_stream(*greeting) or vault.admit_stream(*greeting)
    )
    local = Path(commands.LOCAL_SOCKET)
    local.parent.mkdir(exist_ok=True)
    await asyncio.start_unix_server(Desk(departures, wire, finder, errands, prober).connected, local, backlog=1024)
    local.chmod(0o666)

    systemd.report_ready()
    user_helper.nursery.open()
    gc.freeze()  # or a full collection could fall into a freeze
    log.info("Serving %s with CRIU %s; %d tasks are on record.", setting.host, yard.criu.version, len(tasks.held))
    spawn(reporter.run())
    spawn(courtesy.run())
    power = Power(tasks, door, reporter, errands)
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
    reporter: Reporter, handlers: dict[type, Callable[[Origin, Any], Awaitable[object]]]
) -> envelope.Router[Origin]:
    async def in_term(origin: Origin, order: Any) -> object:
        reporter.check_term(order.term)
        return await handlers[type(order)](origin, order)

    router = envelope.Router[Origin]()
    for kind in handlers:
        router.add(kind, in_term)
    return router


def _departing(departures: Departures) -> list[str]:
    """The tasks whose moves are decided, and are being cleaned up after."""
    every = (departure.progress() for departure in departures.under_way.values())
    return [progress.info.task for progress in every if progress.step == Phase.OVER]


def _peer_router(for_users: dict[type, Handler], departures: Departures, arrivals: Arrivals) -> envelope.Router[Origin]:
    async def on_behalf(origin: Origin, ask: Any) -> object:
        return await for_users[type(ask)](origin.caller, ask)

    async def inquire(origin: Origin, ask: migration.Inquire) -> bool:
        return ask.move in departures.under_way if ask.of_source else arrivals.is_on(origin, ask.move)

    router = envelope.Router[Origin]()
    for kind in for_users:
        router.add(kind, on_behalf)
    router.add(migration.Greet, lambda *_: asyncio.sleep(0, host_checks.ABILITIES))
    router.add(migration.Offer, arrivals.offer)
    router.add(migration.Seek, arrivals.seek)
    router.add(migration.Compare, arrivals.compare)
    router.add(migration.Restore, arrivals.restore)
    router.add(migration.Go, arrivals.go)
    router.add(migration.Close, arrivals.close)
    router.add(migration.Inquire, inquire)
    return router


def main() -> None:
    startup.run(Role.MIGRATOR, "Starts, holds and moves this host's tasks. It must run as root.", serve)
