"""The `sojourn-balancer` command."""

import asyncio
import gc
import logging
import resource
import time
from contextlib import closing, suppress
from pathlib import Path

from sojourn.balancer.service import Balancer
from sojourn.balancer.storage.sqlite_store import DiskFull, Store, waiting_for_room
from sojourn.daemon import startup, systemd
from sojourn.errors import ErrorKind, SojournError
from sojourn.feeds.servers import FeedServers
from sojourn.membership.members import Role
from sojourn.messages import commands, reports
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import BALANCER_PORT, Origin, Transport

log = logging.getLogger(__name__)
_ROOM_SECONDS = 0.5
_YOUNG_OBJECTS = 30_000  # or each snapshot of a large pool would set off a collection of everything
# They change nothing, so they need not wait for the store.
_QUESTIONS = frozenset(
    kind.wire_name
    for kind in (
        *(reports.ReportSample, commands.Ping, commands.GetStatus, commands.Explain, commands.AwaitStart),
        *(commands.ListTasks, commands.ListHosts, commands.ListMoves, commands.Find, commands.ReadFeed),
    )
)


async def serve(setting: startup.DaemonContext) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(_YOUNG_OBJECTS)
    wire, path = Transport(setting.identity, setting.members), setting.folder / "registry.sqlite"
    outlets = FeedServers(setting.config.feeds, setting.identity)
    if setting.config.balancer.store == "etcd":
        startup.start_over(await _stand_by(setting, wire, path, outlets))
    if len(setting.members.balancers()) > 1:
        problem = f"{setting.members.path} lists more than one balancer."
        raise SojournError(f'{problem} For standbys, set balancer.store = "etcd".', ErrorKind.USAGE)
    try:
        balancer = _open(setting, wire, path)
    except DiskFull as error:
        await _await_room(setting, wire, path, error)
        startup.start_over("The disk has room again.")
    wire.listen(BALANCER_PORT, balancer.routers())
    outlets.open(balancer.gazette)
    systemd.report_ready()
    startup.start_over(await balancer.run())


def _open(setting: startup.DaemonContext, wire: Transport, path: Path) -> Balancer:
    store = Store(path)
    try:
        return Balancer(setting.reloader, store, wire)
    except DiskFull:
        store.close()
        raise


async def _await_room(setting: startup.DaemonContext, wire: Transport, path: Path, error: DiskFull) -> None:
    """Until a new term can be stored, the cluster is as without a balancer, except that `status` names the disk."""
    log.error("%s The balancer begins as soon as there is room.", error)
    since, me = time.monotonic(), f"the balancer on {setting.host}"

    async def status(*_: object) -> commands.ClusterStatus:
        return commands.ClusterStatus(waits=(waiting_for_room(me, path, since),))

    class Front(envelope.Router[Origin]):
        async def answer(self, who: Origin, asked: envelope.Request) -> envelope.Response:
            if asked.kind in self.kinds:
                return await super().answer(who, asked)
            return envelope.failure(asked.id, SojournError(str(error), ErrorKind.UNREACHABLE))

    (front := Front()).add(commands.GetStatus, status)
    wire.listen(BALANCER_PORT, dict.fromkeys((Role.MONITOR, Role.MIGRATOR), front))
    systemd.report_ready()
    while True:
        await asyncio.sleep(_ROOM_SECONDS)
        with suppress(DiskFull), closing(Store(path)) as store:
            store.next_term(at_least=0)
            return


async def _stand_by(setting: startup.DaemonContext, wire: Transport, earlier: Path, outlets: FeedServers) -> str:
    """Leads when its turn comes, and returns why that has ended."""
    from sojourn.balancer.storage.election import Election  # with its HTTP client, which a lone balancer has no use for
    from sojourn.balancer.storage.etcd_log import Replica

    election = Election(setting.config.balancer.etcd, setting.host)
    replica, routers = Replica(setting.config.balancer.etcd, election), dict[Role, envelope.Router[Origin]]()

    class Front(envelope.Router[Origin]):
        async def answer(self, who: Origin, asked: envelope.Request) -> envelope.Response:
            if not (routers and election.leads):
                error = SojournError(f"The one on {setting.host} stands by. {election.news}", ErrorKind.STANDBY)
                return envelope.failure(asked.id, error)
            response = await routers.get(who.member.role, envelope.Router()).answer(who, asked)
            try:
                if asked.kind not in _QUESTIONS:
                    await replica.settled()
            except SojournError as error:
                return envelope.failure(asked.id, SojournError(str(error), ErrorKind.UNANSWERED))
            return response

    wire.listen(BALANCER_PORT, dict.fromkeys((Role.MONITOR, Role.MIGRATOR), Front()))
    systemd.report_ready()
    await election.win()
    holding = asyncio.create_task(election.hold())
    try:
        await replica.load(earlier)
        wire.before_call = replica.settled
        balancer = Balancer(setting.reloader, replica.store, wire)
        setting.require_membership()  # its host may have been forgotten while it stood by
        routers |= balancer.routers()
        outlets.open(balancer.gazette)
        done, _ = await asyncio.wait(
            [holding, asyncio.create_task(replica.run()), asyncio.create_task(balancer.run())],
            return_when=asyncio.FIRST_COMPLETED,
        )
        return str(done.pop().result())
    except SojournError as error:
        if error.is_unanswered or error.kind is ErrorKind.STANDBY:
            return str(error)
        await election.resign()
        raise


def main() -> None:
    startup.run(
        Role.BALANCER, "Places new tasks and moves running ones. A cluster has one, and may have standbys.", serve
    )
