"""What a release has stored opens whole, with every value that was written. write_samples.py made the samples."""

import json
import platform
import shutil
import typing
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from sojourn.balancer.storage.election import Election
from sojourn.balancer.storage.etcd_client import EtcdClient
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config import schema
from sojourn.feeds import records
from sojourn.membership import roster_file, tokens
from sojourn.membership.members import Identity, Members
from sojourn.packets.fingerprint import fingerprint
from sojourn.packets.frames import PacketResult
from sojourn.packets.ledger import Ledger
from sojourn_migrator.admin import criu_bundle, installed_files
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.criu import installation
from sojourn_migrator.linux import process_identity
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.messages import keeper
from sojourn_migrator.network.hosts_file import HostsFiles
from sojourn_migrator.storage import spool
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.stream.pieces import Piece
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.pod import Pod
from tests.released.values import plain, without_additions
from tests.released.write_samples import JOURNALS, POD_LAYOUT
from tests.sojourn.balancer.storage.test_etcd_log import (
    leading,
    server,  # noqa: F401  (a fixture)
)
from tests.sojourn.rpc.test_zmq_transport import in_a_loop

RELEASES = ("098d253",)


@pytest.fixture(params=RELEASES)
def samples(request, tmp_path):
    """A copy, since some files change when they are opened."""
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "samples")


@pytest.fixture
def written(samples):
    return json.loads((samples / "values.json").read_text())


def assert_same(found, written):
    assert without_additions(plain(found), written) == written


@pytest.mark.parametrize("name", JOURNALS)
def test_the_journal(samples, written, name):
    ((_, record),) = Journal(samples / "journal" / name, JOURNALS[name]).recover()
    assert_same(record, written["journal"][name])


def test_a_live_pods_files_and_its_spool(samples, written):
    pod = Pod(PodEnvironment(samples, schema.Config, None, None, None), "pod")
    first, cursor, dropped_first = spool.read(pod.folder / spool.FOLDER, 0)
    second, cursor, dropped_second = spool.read(pod.folder / spool.FOLDER, cursor)
    assert (dropped_first, dropped_second, cursor) == (False, False, spool.end(pod.folder / spool.FOLDER))
    found = {
        "ending": pod.exit_record(),
        "strays": msgspec.json.decode(
            (pod.folder / keeper.PLAIN_PROCESSES_FILE).read_bytes(), type=list[process_identity.ProcessIdentity]
        ),
        "hidden": list(Ranges.load((pod.folder / f"{keeper.LAZY_AREAS_PREFIX}301").read_bytes())),
        "output": first + second,
        "end": cursor,
    }
    assert_same(found | POD_LAYOUT, written["pod"])


def test_the_names_that_live_pods_have_mounted(samples, written):
    assert_same(HostsFiles(samples / "names").names(7), written["names"])


def read_checkpoint(path, digest):
    with closing(archive.Reader(path, digest, "h1")) as reader:
        chunks = [(pieces, bytes(body)) for span in reader.manifest.spans for pieces, body in reader.chunks(span)]
        return reader.manifest, chunks


def test_a_checkpoint(samples, written):
    manifest, chunks = read_checkpoint(samples / "checkpoint", digest := written["checkpoint"]["digest"])
    assert_same({"digest": digest, "manifest": manifest, "chunks": chunks}, written["checkpoint"])
    assert {type(piece) for pieces, _ in chunks for piece in pieces} == set(typing.get_args(Piece))


def everything_in(store: Store):
    """The keys are those of values.json."""
    submissions = store.submissions()
    return {
        "tasks": store.tasks(),
        "notices": store.signal_requests(),
        "claims": store.claims(),
        "submissions": submissions,
        "vacated": store.vacated(),
        "forgotten": store.forgotten(),
        "joined": store.joined(),
        "invitations": store.tokens(),
        "moves": store.moves(None),
        "launch": store.launch(submissions[0].id),
        "term": store.next_term(0) - 1,
    }


def test_the_balancers_store_in_sqlite(samples, written):
    with closing(Store(samples / "registry.sqlite")) as store:
        assert_same(everything_in(store), written["store_in_sqlite"])


@in_a_loop
async def test_the_balancers_store_in_etcd(samples, written, server):  # noqa: F811
    (secret := samples / "secret").write_text(written["store_in_etcd"]["secret"])
    secret.chmod(0o600)
    settings = replace(server, prefix=f"/{samples.parent.name}", secret_file=str(secret))
    await (election := Election(settings, "h2")).win()
    for path in (samples / "etcd").glob("log/*/*"):
        name = str(path.relative_to(samples / "etcd"))
        assert await EtcdClient(settings, 10.0).put(election.lease, name, path.read_bytes())
    await election.resign()
    async with leading(settings, samples / "none") as (replica, _):
        assert_same(everything_in(replica.store), written["store_in_etcd"]["store"])


def test_a_ledger(samples, written):
    keys = [fingerprint(("packet", number, {2.5, b"bytes"})) for number in range(3)]
    with closing(Ledger(samples / "ledger")) as ledger:
        ledger.claim(b"identity", "a program")
        ledger.check_title()
        ledger.check_first_packet(keys[0])
        entries = [ledger.find_earlier(key) for key in keys]
        assert [(one.digest, one.finished, one.failed) for one in entries] == [
            (b"digest", True, False),
            (b"digest", True, True),
            (b"digest", False, False),
        ]
        outcomes = [msgspec.msgpack.decode(ledger.take(one.number)[1], type=PacketResult) for one in entries[:2]]
        assert_same(outcomes, written["ledger"])
        waiting = ledger.packet(entries[2].number)
        assert (ledger.function(waiting.function), *waiting[1:]) == (b"function", b"payload", b"receipt", keys[2])


@pytest.mark.parametrize(
    ("name", "file", "load"),
    [
        ("configuration", "sojourn.toml", schema.load),
        ("members", "members.toml", lambda path: Members(path).in_file()),
        ("roster", "roster.json", roster_file.load),
        ("daemons_key", "key", Identity.load_or_make),
        ("token", "token", lambda path: tokens.parse(path.read_text())),
        ("feed", "snapshot.json", lambda path: msgspec.json.decode(path.read_bytes(), type=records.FeedSnapshot)),
    ],
)
def test_a_file_of_one_record(samples, written, name, file, load):
    assert_same(load(samples / file), written[name])


def test_the_choice_of_criu(samples, written, monkeypatch):
    monkeypatch.setattr(installation, "CHOICE_FILE", samples / "choice.json")
    assert_same(installation.chosen(), written["choice_of_criu"])


def test_a_bundle_of_criu(samples, written, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    unpacked = criu_bundle.unpack((samples / "bundle.zip").read_bytes(), "The sample", samples)
    root = Path(unpacked.pycriu).parent
    files = {name: (root / name).read_text() for name in written["bundle_of_criu"]["files"]}
    assert {"version": unpacked.version, "files": files} == written["bundle_of_criu"]
    assert (unpacked.command[0], unpacked.command[-1]) == (str(root / "lib/ld.so"), str(root / "criu"))


def test_what_joining_has_added(samples, written, monkeypatch):
    monkeypatch.setattr(installed_files, "STATE_FOLDER", samples)
    monkeypatch.setattr(installed_files, "FILE", samples / "installed.json")
    assert_same(installed_files.HostInventory().added, written["installed"])
