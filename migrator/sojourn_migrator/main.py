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

from sojourn import daemon, messages, rpc, systemd
from sojourn.background import spawn
from sojourn.errors import SojournError
from sojourn.members import Role
from sojourn.model import MoveInfo, User
from sojourn.protocol.source import Phase
from sojourn.wire import MIGRATOR_PORT, Origin, Wire
from sojourn_migrator import deputy, handshake, heap, preflight
from sojourn_migrator.arrival import ArrivalRecord, Arrivals
from sojourn_migrator.checkpoint import requests, revival
from sojourn_migrator.checkpoint.errands import Errands
from sojourn_migrator.checkpoint.saving import Savings
from sojourn_migrator.checkpoint.vault import Vault
from sojourn_migrator.control import Control
from sojourn_migrator.criu import build, processor, repairs, tcp
from sojourn_migrator.departure import DepartureRecord, Departures
from sojourn_migrator.desk import Desk
from sojourn_migrator.finder import Finder, Handler
from sojourn_migrator.hosting.admission import Admission
from sojourn_migrator.hosting.courtesy import Courtesy
from sojourn_migrator.hosting.door import Door
from sojourn_migrator.hosting.power import Power
from sojourn_migrator.journal import Journal
from sojourn_migrator.network import probe
from sojourn_migrator.network.directory import Directory
from sojourn_migrator.network.overlay import Overlay
from sojourn_migrator.network.upkeep import Upkeep
from sojourn_migrator.pod import Yard
from sojourn_migrator.reporter import Reporter
from sojourn_migrator.stream import conduit
from sojourn_migrator.task import TaskRecord
from sojourn_migrator.tasks import Tasks
from sojourn_migrator.tenure import Tenure

log = logging.getLogger(__name__)
_PRUNE_SECONDS = 60.0
_THREADS = 64  # enough that work which hangs on one share leaves threads for the journal


async def serve(setting: daemon.Setting) -> None:
    if os.geteuid() != 0:
        raise SojournError("The migrator must run as root.")
    os.umask(0o022)
    heap.share_among_threads()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    yard = Yard(setting.folder / "pods", setting.config, build.chosen(), Overlay(setting.config.network), Directory())
    for formats in ("images.pagemap_pb2", tcp.FORMAT, *repairs.FORMATS):  # not in the first freeze
        yard.criu.module(formats)
    yard.processor = processor.describe(yard.criu)

    journals = setting.folder / "journal"
    wire = Wire(setting.identity, setting.members)
    upkeep = Upkeep(yard, wire)
    prober = probe.Prober(yard.overlay, wire, setting.host, upkeep.meet_peers)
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

    async def mark(user: User, ask: messages.Mark) -> str:
        answer = await courtesy.mark(user, ask)
        await reporter.flush()
        return answer

    for_users: dict[type, Handler] = {
        messages.ListTasks: control.list_tasks,
        messages.Read: control.read,
        messages.Write: control.write,
        messages.Attend: control.attend,
        messages.CopyIn: control.copy_in,
        messages.Occupy: control.occupy,
        messages.Wait: control.wait,
        messages.Attach: control.attach,
        messages.Resize: control.resize,
        messages.Deliver: control.deliver,
        messages.Migrate: control.migrate,
        messages.Abort: control.abort,
        messages.Follow: control.follow,
        messages.Mark: mark,
        messages.Ping: lambda *_: asyncio.sleep(0),
        requests.Save: savings.save,
        requests.Conclude: savings.conclude,
        requests.Revive: partial(revival.begin, departures, vault),
        requests.Unplug: control.unplug,
        requests.Supersede: control.supersede,
    }
    finder = Finder(tasks, wire, reporter, for_users)
    errands = Errands(tasks, finder)
    tenure = Tenure(departures, arrivals, errands)
    reporter.wanted_leases, reporter.on_receipt = tenure.wanted, tenure.learn

    async def hail(origin: Origin, _: messages.Hail) -> None:
        wire.leader = origin.member.host
        tasks.news.set()

    orders = _order_router(
        reporter,
        {
            messages.Start: control.start,
            messages.Release: control.release,
            messages.Deliver: control.post,
            messages.Learn: control.learn,
            messages.Order: control.order,
            messages.Sweep: control.sweep,
            messages.Displace: lambda _, order: errands.displace(order, partial(control.ordered, order)),
            messages.Recall: lambda _, order: errands.recall(order),
            messages.Hail: hail,
            messages.Dismiss: tenure.dismiss,
        },
    )
    orders.add(messages.Admits, lambda _, ask: tasks.admission(ask.user))  # only a question, so of no term
    peers = _peer_router(for_users, departures, arrivals)
    peers.add(probe.Echo, prober.echo)
    peers.add(probe.Knock, prober.knock)
    peers.add(requests.Deposit, vault.deposit)
    peers.add(requests.Discard, vault.discard)
    wire.listen(MIGRATOR_PORT, {Role.BALANCER: orders, Role.MIGRATOR: peers})
    conduit.listen(
        ("", conduit.PORT), lambda *greeting: arrivals.admit_stream(*greeting) or vault.admit_stream(*greeting)
    )
    local = Path(messages.LOCAL_SOCKET)
    local.parent.mkdir(exist_ok=True)
    await asyncio.start_unix_server(Desk(departures, wire, finder, errands, prober).connected, local, backlog=1024)
    local.chmod(0o666)

    systemd.report_ready()
    deputy.nursery.open()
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
            heap.give_back()


def _order_router(
    reporter: Reporter, handlers: dict[type, Callable[[Origin, Any], Awaitable[object]]]
) -> rpc.Router[Origin]:
    async def in_term(origin: Origin, order: Any) -> object:
        reporter.check_term(order.term)
        return await handlers[type(order)](origin, order)

    router = rpc.Router[Origin]()
    for kind in handlers:
        router.add(kind, in_term)
    return router


def _departing(departures: Departures) -> list[str]:
    """The tasks whose moves are decided, and are being cleaned up after."""
    every = (departure.progress() for departure in departures.under_way.values())
    return [progress.info.task for progress in every if progress.step == Phase.OVER]


def _peer_router(for_users: dict[type, Handler], departures: Departures, arrivals: Arrivals) -> rpc.Router[Origin]:
    async def on_behalf(origin: Origin, ask: Any) -> object:
        return await for_users[type(ask)](origin.caller, ask)

    async def inquire(origin: Origin, ask: handshake.Inquire) -> bool:
        return ask.move in departures.under_way if ask.of_source else arrivals.is_on(origin, ask.move)

    router = rpc.Router[Origin]()
    for kind in for_users:
        router.add(kind, on_behalf)
    router.add(handshake.Greet, lambda *_: asyncio.sleep(0, preflight.ABILITIES))
    router.add(handshake.Offer, arrivals.offer)
    router.add(handshake.Seek, arrivals.seek)
    router.add(handshake.Compare, arrivals.compare)
    router.add(handshake.Restore, arrivals.restore)
    router.add(handshake.Go, arrivals.go)
    router.add(handshake.Close, arrivals.close)
    router.add(handshake.Inquire, inquire)
    return router


def main() -> None:
    daemon.run(Role.MIGRATOR, "Starts, holds and moves this host's tasks. It must run as root.", serve)
