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

from sojourn.background import happens
from sojourn.balancer.service import Balancer
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import MANY_HOSTS, Identity, Member, Members, MembersFile, Role
from sojourn.messages import commands, reports
from sojourn.model.hosts import Sample
from sojourn.model.record import User
from sojourn.rpc import envelope, zmq_peer
from sojourn.rpc.versions import Versions
from sojourn.rpc.zmq_transport import Transport

LOOPBACK = "127.0.0.1"
PATIENT, BRIEF = 20.0, 0.3  # seconds: for an answer that must come, and for one that cannot
ADA = User(1000, 1000, (), "ada")


class Echo(envelope.Call[str], frozen=True):
    text: str


class Site:
    """A balancer's, a migrator's and a monitor's key, and a server that notes what it carries out."""

    def __init__(self, folder):
        self.folder, self.wires, self.done, self.gates = folder, [], [], {}
        self.keys = {role: Identity.load_or_make(folder / role) for role in Role}
        self.members = {role: Member("h1", role, self.keys[role].public, LOOPBACK) for role in Role}
        self.list_only(*Role)

    def list_only(self, *roles):
        listed = MembersFile(member=tuple(self.members[role] for role in roles))
        (self.folder / "members.toml").write_bytes(msgspec.toml.encode(listed))

    def wire(self, role):
        self.wires.append(Transport(self.keys[role], Members(self.folder / "members.toml")))
        return self.wires[-1]

    def serve(self, port=0):
        router = envelope.Router()
        router.add(Echo, self.echo)
        router.add(Swell, lambda _, ask: asyncio.sleep(0, bytes(ask.size)))
        server = self.wire(Role.BALANCER)
        self.port = server.listen(port, {Role.MIGRATOR: router, Role.MONITOR: router}, interface=LOOPBACK)
        return server

    @contextmanager
    def server_process(self, port=0):
        """This file as a program, so that it can be killed as a daemon is."""
        with subprocess.Popen([sys.executable, __file__, self.folder, str(port)], stdout=subprocess.PIPE) as process:
            try:
                self.port = int(process.stdout.readline())
                yield
            finally:
                process.kill()

    async def echo(self, origin, ask):
        self.done.append(ask.text)
        self.origin = origin
        if gate := self.gates.get(ask.text):
            await gate.wait()
        return ask.text

    async def call(self, client, ask, seconds=PATIENT, **more):
        return await client.call(self.members[Role.BALANCER], self.port, ask, seconds, **more)

    async def failure(self, client, ask, seconds=PATIENT):
        with pytest.raises(SojournError) as caught:
            await self.call(client, ask, seconds)
        return caught.value


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    for wire in site.wires:
        wire.close()


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@in_a_loop
async def test_a_request_arrives_once_with_its_sender_and_user(site):
    site.serve()
    assert await site.call(site.wire(Role.MIGRATOR), Echo("hello"), user=ADA) == "hello"
    assert site.done == ["hello"]
    assert (site.origin.member, site.origin.caller) == (site.members[Role.MIGRATOR], ADA)


@in_a_loop
async def test_an_unlisted_key_gets_nothing(site, caplog):
    site.list_only(Role.BALANCER, Role.MONITOR)
    site.serve()
    stranger = asyncio.create_task(site.failure(site.wire(Role.MIGRATOR), Echo("stranger"), 1.0))
    async with asyncio.timeout(PATIENT):
        while "Turned away the key" not in caplog.text:
            await asyncio.sleep(0.01)
    assert await site.call(site.wire(Role.MONITOR), Echo("member")) == "member"
    assert (await stranger).kind is ErrorKind.UNREACHABLE
    assert site.done == ["member"]


@in_a_loop
async def test_a_key_that_was_turned_away_is_let_in_at_its_first_call_once_it_is_listed(site, caplog, monkeypatch):
    monkeypatch.setattr(zmq_peer, "_REDIAL_SECONDS", 0.0)
    site.list_only(Role.BALANCER)
    site.serve()
    client = site.wire(Role.MIGRATOR)
    while "Turned away the key" not in caplog.text:
        await site.failure(client, Echo("early"), BRIEF)
    site.list_only(*Role)
    assert await site.call(client, Echo("late")) == "late"


@in_a_loop
async def test_closing_just_after_a_silence_leaves_no_job_to_fail(site, caplog, monkeypatch):
    monkeypatch.setattr(zmq_peer, "STALLED_SECONDS", 0.0)
    site.serve().close()
    client = site.wire(Role.MIGRATOR)
    await site.failure(client, Echo("unheard"), BRIEF)
    client.close()
    await asyncio.sleep(0.05)
    assert "met a bug" not in caplog.text


@in_a_loop
async def test_a_removed_key_is_refused_on_a_connection_that_it_already_has(site):
    site.serve()
    client = site.wire(Role.MIGRATOR)
    await site.call(client, Echo("before"))
    site.list_only(Role.BALANCER)
    assert (await site.failure(client, Echo("after"), BRIEF)).is_unanswered
    assert site.done == ["before"]


@in_a_loop
async def test_a_server_with_another_key_is_told_nothing(site):
    site.keys[Role.BALANCER] = Identity.load_or_make(site.folder / "other")
    site.serve()
    assert (await site.failure(site.wire(Role.MIGRATOR), Echo("secret"), BRIEF)).kind is ErrorKind.UNREACHABLE
    assert site.done == []


@in_a_loop
async def test_the_balancer_takes_only_samples_from_a_monitor(site):
    server = site.wire(Role.BALANCER)
    (settings := site.folder / "sojourn.toml").write_text("version = 1\n")
    routers = Balancer(Reloader(settings), Store(site.folder / "registry.db"), server).routers()
    site.port = server.listen(0, routers, interface=LOOPBACK)
    monitor, migrator, sample = (
        site.wire(Role.MONITOR),
        site.wire(Role.MIGRATOR),
        reports.ReportSample(Sample(1, 0, 1, 1)),
    )
    assert await site.call(monitor, sample) is None
    for ask in (reports.Heartbeat(()), commands.ListTasks(), commands.ListHosts()):
        assert (await site.failure(monitor, ask)).kind is ErrorKind.REFUSED
        assert await site.call(migrator, ask) is not None
    assert (await site.failure(migrator, sample)).kind is ErrorKind.REFUSED
    assert (await site.failure(site.wire(Role.BALANCER), sample)).kind is ErrorKind.REFUSED


@in_a_loop
async def test_only_a_migrator_vouches_for_a_user(site):
    site.serve()
    await site.call(site.wire(Role.MONITOR), Echo(""), user=ADA)
    with pytest.raises(SojournError, match="names no user"):
        _ = site.origin.caller


@in_a_loop
async def test_a_slow_request_holds_up_no_other_and_its_late_reply_is_dropped(site):
    site.serve()
    site.gates = {"late": asyncio.Event(), "next": asyncio.Event()}
    client = site.wire(Role.MIGRATOR)
    await site.call(client, Echo("first"))
    assert (await site.failure(client, Echo("late"), 1.0)).kind is ErrorKind.UNANSWERED
    following = asyncio.create_task(site.call(client, Echo("next")))
    await site.call(client, Echo("quick"))
    site.gates["late"].set()
    await site.call(client, Echo("behind the late reply"))
    assert "late" in site.done
    assert not following.done()
    site.gates["next"].set()
    assert await following == "next"


async def trickling_relay(port):
    """Passes requests on at once, and replies a byte at a time from when its event is cleared until it is set."""
    flowing = asyncio.Event()
    flowing.set()

    async def pump(reader, writer, slow):
        with suppress(OSError):
            while data := await reader.read(1 if slow and not flowing.is_set() else 65536):
                for part in [data] if not slow or flowing.is_set() else (bytes([byte]) for byte in data):
                    writer.write(part)
                    await happens(flowing, 0.05)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(pump(reader, far_writer, False), pump(far_reader, writer, True))

    server = await asyncio.start_server(relay, LOOPBACK)
    return server.sockets[0].getsockname()[1], flowing


@in_a_loop
async def test_a_peer_that_trickles_meets_the_deadline_and_holds_up_no_other(site, caplog):
    site.serve()
    client, balancer = site.wire(Role.MIGRATOR), site.members[Role.BALANCER]
    port, flowing = await trickling_relay(site.port)
    _, stranger = await asyncio.open_connection(LOOPBACK, site.port)
    stranger.write(b"\xff")  # the first byte of a greeting
    await client.call(balancer, port, Echo("first"), PATIENT)
    flowing.clear()
    trickled = asyncio.create_task(client.call(balancer, port, Echo("slow" * 100), 1.0))
    assert await site.call(client, Echo("quick")) == "quick"
    with pytest.raises(SojournError, match="does not answer"):
        await trickled
    assert "in vain for the balancer on h1 to answer a Echo request" in caplog.text
    flowing.set()
    assert await client.call(balancer, port, Echo("next"), PATIENT) == "next"


class Swell(envelope.Call[bytes], frozen=True):
    size: int


@in_a_loop
async def test_a_huge_reply_is_refused_by_its_sender_or_else_dropped_unread(site, monkeypatch):
    site.serve()
    client = site.wire(Role.MIGRATOR)
    assert len(await site.call(client, Swell(15 << 20))) == 15 << 20
    assert "limit of 16 MiB" in str(await site.failure(client, Swell(17 << 20)))
    monkeypatch.setattr(envelope, "encode", msgspec.msgpack.encode)  # a peer that keeps to no limit
    assert (await site.failure(client, Swell(17 << 20), 2.5)).is_unanswered
    assert await site.call(client, Echo("next")) == "next"


@in_a_loop
async def test_a_peer_that_never_reads_holds_up_no_other(site):
    server = site.serve()
    deaf = site.wire(Role.MIGRATOR).socket(zmq.DEALER)
    deaf.curve_serverkey, deaf.rcvhwm, deaf.rcvbuf = site.members[Role.BALANCER].key.encode(), 1, 4096
    deaf.connect(f"tcp://{LOOPBACK}:{site.port}")
    for number in range(1000):
        request = replace(envelope.request(number, Echo("x" * 32768)), clock_id=server._clock_id, expires=math.inf)
        await deaf.send(envelope.encode(request))
    async with asyncio.timeout(PATIENT):
        while len(site.done) < 1000:
            await asyncio.sleep(0.01)
    assert await site.call(site.wire(Role.MONITOR), Echo("heard")) == "heard"


@in_a_loop
async def test_a_name_server_that_hangs_holds_up_no_other_peer(site, monkeypatch):
    site.serve()
    client, answered = site.wire(Role.MIGRATOR), threading.Event()
    monkeypatch.setattr(socket, "gethostbyname", lambda _: answered.wait(PATIENT) and LOOPBACK)
    port, _ = await trickling_relay(site.port)
    named = asyncio.create_task(
        client.call(replace(site.members[Role.BALANCER], address="far"), port, Echo("named"), PATIENT)
    )
    assert await site.call(client, Echo("quick")) == "quick"
    assert not named.done()
    answered.set()
    assert await named == "named"


@in_a_loop
async def test_a_request_that_expired_on_the_way_is_not_carried_out(site):
    site.serve()
    client = site.wire(Role.MIGRATOR)
    await site.call(client, Echo("before"))
    stale = asyncio.create_task(site.failure(client, Echo("stale"), BRIEF))
    await asyncio.sleep(0)  # it is sent
    time.sleep(BRIEF + 0.01)  # the server, which shares this loop, stalls past the deadline
    assert (await stale).is_unanswered
    await site.call(client, Echo("after"))
    assert site.done == ["before", "after"]


@in_a_loop
async def test_a_restarted_server_is_reached_again(site):
    client = site.wire(Role.MIGRATOR)
    with site.server_process():
        assert await site.call(client, Echo("before")) == "before"
    assert str(await site.failure(client, Echo("between"), BRIEF)) == "The balancer on h1 does not answer."
    with site.server_process(site.port):
        assert await site.call(client, Echo("after")) == "after"


@in_a_loop
async def test_daemons_settle_on_a_common_version_or_say_that_there_is_none(site, monkeypatch):
    site.serve()
    monkeypatch.setattr("sojourn.rpc.zmq_peer.WIRE", Versions("wire protocol", 98, 99))
    client = site.wire(Role.MIGRATOR)
    error = await site.failure(client, Echo("too new"))
    assert str(error).startswith("Version 98 of the wire protocol was sent to a Sojourn that speaks version 1.")
    assert site.done == []
    monkeypatch.setattr("sojourn.rpc.zmq_transport.WIRE", Versions("wire protocol", 99, 100))
    assert await site.call(site.wire(Role.MONITOR), Echo("hello")) == "hello"


@in_a_loop
async def test_a_port_in_use_is_named(site):
    site.serve()
    with pytest.raises(SojournError, match=f"Cannot listen on port {site.port}: Address already in use"):
        site.serve(site.port)


@pytest.mark.parametrize(("hosts", "knocks"), [(1, 1), (MANY_HOSTS, 0)])
@in_a_loop
async def test_only_in_a_small_pool_does_a_knock_come_before_each_report(site, monkeypatch, hosts, knocks):
    others = (Member(f"w{number}", Role.MIGRATOR, f"{number:040}") for number in range(1, hosts))
    listed = MembersFile(member=(*site.members.values(), *others))
    (site.folder / "members.toml").write_bytes(msgspec.toml.encode(listed))
    site.serve().gather(hosts > 1)
    client, clock, knocked = site.wire(Role.MIGRATOR), [zmq_peer.now()], []
    monkeypatch.setattr(zmq_peer, "now", lambda: clock[0])
    monkeypatch.setattr(zmq_peer.Peer, "_knock", lambda _: asyncio.sleep(0, knocked.append(True)))
    await site.call(client, Echo("first"))
    clock[0] += 1.1
    assert (await site.call(client, Echo("a second later")), len(knocked)) == ("a second later", knocks)
    clock[0] += 2
    assert (await site.call(client, Echo("after a silence")), len(knocked)) == ("after a silence", knocks + 1)


async def serve_until_killed(folder, port):
    site = Site(Path(folder))
    site.serve(int(port))
    print(site.port, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve_until_killed(*sys.argv[1:]))
