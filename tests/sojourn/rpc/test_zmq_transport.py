"""Requests between daemons, over real CURVE sockets on loopback."""

import asyncio
import functools
import math
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from sojourn.background import wait_event
from sojourn.balancer.service import BalancerService
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import LARGE_POOL_HOSTS, Identity, Member, Members, MembersFile, Role
from sojourn.messages import commands, reports
from sojourn.model.hosts import Sample
from sojourn.model.record import User
from sojourn.rpc import envelope, zmq_peer
from sojourn.rpc.versions import Versions
from sojourn.rpc.zmq_transport import Transport

LOOPBACK = "127.0.0.1"
LONG, BRIEF = 20.0, 0.3  # Time-outs in seconds: for a reply that must come, and for a reply that cannot come.
ADA = User(1000, 1000, (), "ada")


class Echo(envelope.Call[str], frozen=True):
    text: str


class Site:
    """Has the keys of a balancer, a migrator and a monitor, and a server that records the requests it carries out."""

    def __init__(self, folder):
        self.folder, self.transports, self.done, self.delays = folder, [], [], {}
        self.keys = {role: Identity.load_or_make(folder / role) for role in Role}
        self.members = {role: Member("h1", role, self.keys[role].public, LOOPBACK) for role in Role}
        self.list_only(*Role)

    def list_only(self, *roles):
        listed = MembersFile(member=tuple(self.members[role] for role in roles))
        (self.folder / "members.toml").write_bytes(msgspec.toml.encode(listed))

    def transport(self, role):
        self.transports.append(Transport(self.keys[role], Members(self.folder / "members.toml")))
        return self.transports[-1]

    def serve(self, port=0):
        router = envelope.Router()
        router.add(Echo, self.echo)
        router.add(GetBytes, lambda _, request: asyncio.sleep(0, bytes(request.size)))
        server = self.transport(Role.BALANCER)
        self.port = server.listen(port, {Role.MIGRATOR: router, Role.MONITOR: router}, interface=LOOPBACK)
        return server

    @contextmanager
    def server_process(self, port=0):
        """Run the server in a process of its own, so that it can be killed like a daemon."""
        with subprocess.Popen([sys.executable, __file__, self.folder, str(port)], stdout=subprocess.PIPE) as process:
            try:
                self.port = int(process.stdout.readline())
                yield
            finally:
                process.kill()

    async def echo(self, origin, request):
        self.done.append(request.text)
        self.origin = origin
        if delay := self.delays.get(request.text):
            await delay.wait()
        return request.text

    async def call(self, client, request, seconds=LONG, **more):
        return await client.call(self.members[Role.BALANCER], self.port, request, seconds, **more)

    async def failure(self, client, request, seconds=LONG):
        with pytest.raises(SojournError) as caught:
            await self.call(client, request, seconds)
        return caught.value


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    for transport in site.transports:
        transport.close()


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@in_a_loop
async def test_a_request_arrives_once_with_its_sender_and_user(site):
    site.serve()
    assert await site.call(site.transport(Role.MIGRATOR), Echo("hello"), user=ADA) == "hello"
    assert site.done == ["hello"]
    assert (site.origin.member, site.origin.caller) == (site.members[Role.MIGRATOR], ADA)


@in_a_loop
async def test_an_unlisted_key_gets_nothing(site, caplog):
    site.list_only(Role.BALANCER, Role.MONITOR)
    site.serve()
    stranger = asyncio.create_task(site.failure(site.transport(Role.MIGRATOR), Echo("stranger"), 1.0))
    async with asyncio.timeout(LONG):
        while "Turned away the key" not in caplog.text:
            await asyncio.sleep(0.01)
    assert await site.call(site.transport(Role.MONITOR), Echo("member")) == "member"
    assert (await stranger).kind is ErrorKind.UNREACHABLE
    assert site.done == ["member"]


@in_a_loop
async def test_a_key_that_was_turned_away_is_let_in_at_its_first_call_once_it_is_listed(site, caplog, monkeypatch):
    monkeypatch.setattr(zmq_peer, "_RECONNECT_SECONDS", 0.0)
    site.list_only(Role.BALANCER)
    site.serve()
    client = site.transport(Role.MIGRATOR)
    while "Turned away the key" not in caplog.text:
        await site.failure(client, Echo("early"), BRIEF)
    site.list_only(*Role)
    assert await site.call(client, Echo("late")) == "late"


@in_a_loop
async def test_closing_just_after_a_silence_leaves_no_background_task_to_fail(site, caplog, monkeypatch):
    monkeypatch.setattr(zmq_peer, "STALLED_SECONDS", 0.0)
    site.serve().close()
    client = site.transport(Role.MIGRATOR)
    await site.failure(client, Echo("unheard"), BRIEF)
    client.close()
    await asyncio.sleep(0.05)
    assert "met a bug" not in caplog.text


@in_a_loop
async def test_a_removed_key_is_refused_on_a_connection_that_it_already_has(site):
    site.serve()
    client = site.transport(Role.MIGRATOR)
    await site.call(client, Echo("before"))
    site.list_only(Role.BALANCER)
    assert (await site.failure(client, Echo("after"), BRIEF)).is_unanswered
    assert site.done == ["before"]


@in_a_loop
async def test_a_key_that_is_no_members_is_served_only_while_a_join_service_expects_it(site):
    site.list_only(Role.BALANCER)
    site.serve()
    assert (await site.failure(site.transport(Role.MIGRATOR), Echo("no service"), BRIEF)).kind is ErrorKind.UNREACHABLE
    (router := envelope.Router()).add(Echo, site.echo)
    expected = {site.keys[Role.MIGRATOR].public: router}
    site.port = site.transport(Role.BALANCER).listen(0, {}, expected.get, interface=LOOPBACK)
    assert (await site.failure(site.transport(Role.MONITOR), Echo("no token"), BRIEF)).kind is ErrorKind.UNREACHABLE
    await site.call(joiner := site.transport(Role.MIGRATOR), Echo("token"))
    expected.clear()
    assert (await site.failure(joiner, Echo("revoked"), BRIEF)).is_unanswered
    assert site.done == ["token"]


@in_a_loop
async def test_a_server_with_another_key_is_told_nothing(site):
    site.keys[Role.BALANCER] = Identity.load_or_make(site.folder / "other")
    site.serve()
    assert (await site.failure(site.transport(Role.MIGRATOR), Echo("secret"), BRIEF)).kind is ErrorKind.UNREACHABLE
    assert site.done == []


@in_a_loop
async def test_the_balancer_takes_only_samples_from_a_monitor(site):
    server = site.transport(Role.BALANCER)
    (settings := site.folder / "sojourn.toml").write_text("version = 1\n")
    routers = BalancerService(Reloader(settings), Store(site.folder / "registry.db"), server).routers()
    site.port = server.listen(0, routers, interface=LOOPBACK)
    monitor, migrator, sample = (
        site.transport(Role.MONITOR),
        site.transport(Role.MIGRATOR),
        reports.ReportSample(Sample(1, 0, 1, 1)),
    )
    assert await site.call(monitor, sample) is None
    for request in (reports.Heartbeat(()), commands.ListTasks(), commands.ListHosts()):
        assert (await site.failure(monitor, request)).kind is ErrorKind.REFUSED
        assert await site.call(migrator, request) is not None
    assert (await site.failure(migrator, sample)).kind is ErrorKind.REFUSED
    assert (await site.failure(site.transport(Role.BALANCER), sample)).kind is ErrorKind.REFUSED


@in_a_loop
async def test_only_a_migrator_vouches_for_a_user(site):
    site.serve()
    await site.call(site.transport(Role.MONITOR), Echo(""), user=ADA)
    with pytest.raises(SojournError, match="names no user"):
        _ = site.origin.caller


@in_a_loop
async def test_a_slow_request_holds_up_no_other_and_its_late_reply_is_dropped(site):
    site.serve()
    site.delays = {"late": asyncio.Event(), "next": asyncio.Event()}
    client = site.transport(Role.MIGRATOR)
    await site.call(client, Echo("first"))
    assert (await site.failure(client, Echo("late"), 1.0)).kind is ErrorKind.UNANSWERED
    following = asyncio.create_task(site.call(client, Echo("next")))
    await site.call(client, Echo("quick"))
    site.delays["late"].set()
    await site.call(client, Echo("behind the late reply"))
    assert "late" in site.done
    assert not following.done()
    site.delays["next"].set()
    assert await following == "next"


async def trickling_relay(port):
    """Start a TCP relay, and return its port and an event. While the event is clear, replies pass a byte at a time."""
    flowing = asyncio.Event()
    flowing.set()

    async def pump(reader, writer, slow):
        with suppress(OSError):
            while data := await reader.read(1 if slow and not flowing.is_set() else 65536):
                for part in [data] if not slow or flowing.is_set() else (bytes([byte]) for byte in data):
                    writer.write(part)
                    await wait_event(flowing, 0.05)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(pump(reader, far_writer, False), pump(far_reader, writer, True))

    server = await asyncio.start_server(relay, LOOPBACK)
    return server.sockets[0].getsockname()[1], flowing


@in_a_loop
async def test_a_peer_that_trickles_meets_the_deadline_and_holds_up_no_other(site, caplog):
    site.serve()
    client, balancer = site.transport(Role.MIGRATOR), site.members[Role.BALANCER]
    port, flowing = await trickling_relay(site.port)
    _, stranger = await asyncio.open_connection(LOOPBACK, site.port)
    stranger.write(b"\xff")  # This is only the first byte of a ZeroMQ greeting.
    await client.call(balancer, port, Echo("first"), LONG)
    flowing.clear()
    trickled = asyncio.create_task(client.call(balancer, port, Echo("slow" * 100), 1.0))
    assert await site.call(client, Echo("quick")) == "quick"
    with pytest.raises(SojournError, match="does not answer"):
        await trickled
    assert "in vain for the balancer on h1 to answer a Echo request" in caplog.text
    flowing.set()
    assert await client.call(balancer, port, Echo("next"), LONG) == "next"


class GetBytes(envelope.Call[bytes], frozen=True):
    size: int


@in_a_loop
async def test_a_huge_reply_is_refused_by_its_sender_or_else_dropped_unread(site, monkeypatch):
    site.serve()
    client = site.transport(Role.MIGRATOR)
    assert len(await site.call(client, GetBytes(15 << 20))) == 15 << 20
    assert "limit of 16 MiB" in str(await site.failure(client, GetBytes(17 << 20)))
    monkeypatch.setattr(envelope, "encode", msgspec.msgpack.encode)  # Now the peer ignores the size limit.
    assert (await site.failure(client, GetBytes(17 << 20), 2.5)).is_unanswered
    assert await site.call(client, Echo("next")) == "next"


@in_a_loop
async def test_a_peer_that_never_reads_holds_up_no_other(site):
    server = site.serve()
    non_reader = site.transport(Role.MIGRATOR).socket(zmq.DEALER)
    non_reader.curve_serverkey, non_reader.rcvhwm, non_reader.rcvbuf = site.members[Role.BALANCER].key.encode(), 1, 4096
    non_reader.connect(f"tcp://{LOOPBACK}:{site.port}")
    for number in range(1000):
        request = replace(envelope.request(number, Echo("x" * 32768)), clock_id=server._clock_id, expires=math.inf)
        await non_reader.send(envelope.encode(request))
    async with asyncio.timeout(LONG):
        while len(site.done) < 1000:
            await asyncio.sleep(0.01)
    assert await site.call(site.transport(Role.MONITOR), Echo("heard")) == "heard"


@in_a_loop
async def test_a_name_server_that_hangs_holds_up_no_other_peer(site, monkeypatch):
    site.serve()
    client, answered = site.transport(Role.MIGRATOR), threading.Event()
    monkeypatch.setattr(socket, "gethostbyname", lambda _: answered.wait(LONG) and LOOPBACK)
    port, _ = await trickling_relay(site.port)
    named = asyncio.create_task(
        client.call(replace(site.members[Role.BALANCER], address="far"), port, Echo("named"), LONG)
    )
    assert await site.call(client, Echo("quick")) == "quick"
    assert not named.done()
    answered.set()
    assert await named == "named"


@in_a_loop
async def test_a_request_that_expired_on_the_way_is_not_carried_out(site):
    site.serve()
    client = site.transport(Role.MIGRATOR)
    await site.call(client, Echo("before"))
    stale = asyncio.create_task(site.failure(client, Echo("stale"), BRIEF))
    await asyncio.sleep(0)  # This lets the request be sent.
    time.sleep(BRIEF + 0.01)  # The server shares this event loop, and so stalls past the deadline.
    assert (await stale).is_unanswered
    await site.call(client, Echo("after"))
    assert site.done == ["before", "after"]


@in_a_loop
async def test_a_restarted_server_is_reached_again(site):
    client = site.transport(Role.MIGRATOR)
    with site.server_process():
        assert await site.call(client, Echo("before")) == "before"
    assert str(await site.failure(client, Echo("between"), BRIEF)) == "The balancer on h1 does not answer."
    with site.server_process(site.port):
        assert await site.call(client, Echo("after")) == "after"


@in_a_loop
async def test_daemons_settle_on_a_common_version_or_say_that_there_is_none(site, monkeypatch):
    site.serve()
    monkeypatch.setattr("sojourn.rpc.zmq_peer.WIRE", Versions("wire protocol", 98, 99))
    client = site.transport(Role.MIGRATOR)
    error = await site.failure(client, Echo("too new"))
    assert str(error).startswith("Version 98 of the wire protocol was sent to a Sojourn that speaks version 1.")
    assert site.done == []
    monkeypatch.setattr("sojourn.rpc.zmq_transport.WIRE", Versions("wire protocol", 99, 100))
    assert await site.call(site.transport(Role.MONITOR), Echo("hello")) == "hello"


@in_a_loop
async def test_a_port_in_use_is_named(site):
    site.serve()
    with pytest.raises(SojournError, match=f"Cannot listen on port {site.port}: Address already in use"):
        site.serve(site.port)


@pytest.mark.parametrize(("hosts", "pings"), [(1, 1), (LARGE_POOL_HOSTS, 0)])
@in_a_loop
async def test_only_in_a_small_pool_does_a_ping_come_before_each_report(site, monkeypatch, hosts, pings):
    others = (Member(f"w{number}", Role.MIGRATOR, f"{number:040}") for number in range(1, hosts))
    listed = MembersFile(member=(*site.members.values(), *others))
    (site.folder / "members.toml").write_bytes(msgspec.toml.encode(listed))
    site.serve().set_batching(hosts > 1)
    client, clock, pinged = site.transport(Role.MIGRATOR), [zmq_peer.now()], []
    monkeypatch.setattr(zmq_peer, "now", lambda: clock[0])
    monkeypatch.setattr(zmq_peer.Peer, "_ping", lambda _: asyncio.sleep(0, pinged.append(True)))
    await site.call(client, Echo("first"))
    clock[0] += 1.1
    assert (await site.call(client, Echo("a second later")), len(pinged)) == ("a second later", pings)
    clock[0] += 2
    assert (await site.call(client, Echo("after a silence")), len(pinged)) == ("after a silence", pings + 1)


async def serve_until_killed(folder, port):
    site = Site(Path(folder))
    site.serve(int(port))
    print(site.port, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve_until_killed(*sys.argv[1:]))
