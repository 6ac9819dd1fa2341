"""Writes a sample of each stored format, the values in it, and the shape of each message, as a release has them.

    RELEASE/.venv/bin/python -m tests.released.write_samples tests/released/COMMIT

It is run once for a release, by the Python that has that release installed. The samples are never written again.
"""

import asyncio
import json
import secrets
import stat
import sys
import tempfile
import typing
from contextlib import closing
from pathlib import Path
from unittest import mock

import msgspec
from msgspec.structs import replace

from sojourn.balancer.state.lost_tasks import ForgottenHost
from sojourn.balancer.state.submission import Submission
from sojourn.balancer.storage.election import Election
from sojourn.balancer.storage.etcd_client import EtcdClient
from sojourn.balancer.storage.etcd_log import EtcdLog
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config import schema
from sojourn.feeds import records
from sojourn.membership import roster_file, tokens
from sojourn.membership.members import Identity, Member, MembersFile, Role
from sojourn.messages.reports import RestoreClaim
from sojourn.model.hosts import JoinedHost, SegmentNames
from sojourn.model.moves import MoveInfo
from sojourn.model.signals import SignalRequest
from sojourn.model.tasks import Launch, TaskInfo
from sojourn.packets.fingerprint import fingerprint
from sojourn.packets.frames import PacketResult
from sojourn.packets.ledger import Ledger
from sojourn_migrator.admin import criu_bundle, installed_files
from sojourn_migrator.checkpoint import archive
from sojourn_migrator.criu import installation
from sojourn_migrator.host.availability import Overrides
from sojourn_migrator.linux import process_identity
from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.messages import keeper
from sojourn_migrator.move.incoming import IncomingMoveRecord
from sojourn_migrator.move.outgoing import OutgoingMoveRecord
from sojourn_migrator.network import hosts_file
from sojourn_migrator.storage import spool
from sojourn_migrator.storage.journal import Journal
from sojourn_migrator.stream import pieces
from sojourn_migrator.tasks.task import TaskRecord
from tests import etcd
from tests.released import shapes
from tests.released.examples import example, key
from tests.released.values import plain

POD_LAYOUT = {
    "SOCKET": keeper.SOCKET,
    "LOG_FILE": keeper.LOG_FILE,
    "SCRATCH": keeper.SCRATCH,
    "IMAGES": keeper.IMAGES,
    "AREAS": keeper.AREAS,
    "FIRST_TASK_PID": keeper.FIRST_TASK_PID,
}
JOURNALS = {
    "tasks": TaskRecord,
    "departures": OutgoingMoveRecord,
    "arrivals": IncomingMoveRecord,
    "outcomes": MoveInfo,
    "host": Overrides,
}
CONFIGURATION = f"""\
version = 1
balance = {{ automatic = false, dry_run = true, moves_per_host = 3, moves_per_link = 2 }}
feeds = {{ http = "0.0.0.0:8420", zeromq = 8421, token_file = "/etc/sojourn/feeds.token", keys = ['{key(1)}'] }}
network = {{ range = "10.99.0.0/24", port = 4790, mtu = 1400, together = [["ada", "bob"]] }}
local = {{ name = "lab-01", cgroup = "pool/tasks", keeper_cgroup = "pool/keepers" }}

[balancer]
store = "etcd"

[balancer.etcd]
endpoints = ["https://lab-01:2379", "https://lab-02:2379"]
prefix = "/pool"
secret_file = "/etc/sojourn/pool.secret"
ca_file = "/etc/sojourn/ca.pem"
cert_file = "/etc/sojourn/cert.pem"
key_file = "/etc/sojourn/key.pem"

[jobs]
vacate_time = "1m30s"
keep_time = "2d"
output_limit = "64M"
wrapper = "/usr/local/libexec/job-wrapper"
signal_first_only = true
restart_after = "5m"
per_user = 50

[moves]
mode = "pre-copy"
max_freeze = "2s"
bandwidth = "50MiB"
tracker = "hashes"
least_speed = 0.5
audit = true

[hosts."lab-*"]
memory_reserve = "2GiB"
closed = ["Mon-Fri 08:00-18:00"]
timezone = "UTC"
yield_to_owner = true
idle_time = "20m"
owners = ["ada", "@vision"]
priority_group = "vision"
access_within = "10m"
gpus = 2
speed = 1.5
allowed_groups = ["staff", 1200]
"""


async def journal(folder):
    """Each entry is written twice, so that both of its slots are in use."""
    last = {}
    for name, kind in JOURNALS.items():
        entry = Journal(folder / "journal" / name, kind).entry("entry")
        await entry.write(example(kind))
        await entry.write(last.setdefault(name, example(kind)))
    return last


async def pod(folder):
    ending, strays, hidden = (
        example(keeper.ExitRecord),
        [example(process_identity.ProcessIdentity)],
        [(0x400000, 0x600000), (1 << 46, 1 << 47)],
    )
    (output := folder / "pod" / spool.FOLDER).mkdir(parents=True)
    (folder / "pod" / keeper.EXIT_FILE).write_bytes(msgspec.json.encode(ending))
    (folder / "pod" / keeper.PLAIN_PROCESSES_FILE).write_bytes(msgspec.json.encode(strays))
    (folder / "pod" / f"{keeper.LAZY_AREAS_PREFIX}301").write_bytes(Ranges(hidden).dump())
    writer, frames = (
        spool.SpoolWriter(output, 1 << 30),
        [(1, b"to the output\n"), (2, b"an error\n"), (1, b"\xff\0 later")],
    )
    with mock.patch.object(spool, "SEGMENT_BYTES", 32):
        for frame in frames:
            writer.append(*frame)
    found = {"ending": ending, "strays": strays, "hidden": hidden, "output": frames, "end": writer.cursor}
    return found | POD_LAYOUT


async def names(folder):
    known = SegmentNames(7, 0, {"k3f9-0": "10.201.0.2", "k3f9-1": "10.201.0.3"})
    with mock.patch.object(hosts_file, "read", return_value="127.0.0.1 localhost\n"):
        hosts_file.HostsFiles(folder / "names").update(known)
    return known


async def checkpoint(folder):
    """Write a checkpoint with a piece of each kind. CRIU's images are opaque, so a few bytes stand for them."""
    node = pieces.Node("tmp", (b"notes",), stat.S_IFREG | 0o640, 7, 8, (9, 10), 5, b"to", 11, ((b"user.a", b"b"),))
    others = (example(kind) for kind in typing.get_args(pieces.Piece) if kind not in (pieces.Node, pieces.Data))
    chunks = [((node, pieces.Data(0, 5)), b"hello"), (tuple(others), b"pages" * 40)]
    with closing(archive.Writer(folder / "draft")) as writer:
        spans = tuple(writer.add(iter([(parts, memoryview(payload))])) for parts, payload in chunks)
        manifest = replace(example(archive.Manifest), spans=spans)
        digest = writer.finish(manifest)
        writer.commit(folder / "checkpoint")
    return {"digest": digest, "manifest": manifest, "chunks": chunks}


def fill(store: Store):
    """Makes every kind of change, and leaves a row in every table."""
    task, dropped, move, launch = example(TaskInfo), example(TaskInfo), example(MoveInfo), example(Launch)
    submission = replace(example(Submission), begun=False)
    held = {
        "tasks": [task],
        "moves": [move],
        "notices": {task.task: [example(SignalRequest), example(SignalRequest)]},
        "claims": [example(RestoreClaim)],
        "submissions": [replace(submission, begun=True)],
        "launch": launch,
        "vacated": {task.task: frozenset({"h2"})},
        "forgotten": [example(ForgottenHost)],
        "joined": {"h3": example(JoinedHost)},
        "invitations": {key(2): 1234.5},
        "term": store.next_term(41),
    }
    store.save([dropped], [move])
    store.add_submission(submission, launch, [task])
    store.save_submission(held["submissions"][0])
    store.forget([dropped.task])
    store.save_signal_requests(held["notices"])
    store.save_claims(held["claims"])
    store.save_vacated(held["vacated"])
    store.save_forgotten(held["forgotten"][0])
    store.save_joined("h3", held["joined"]["h3"])
    store.save_tokens(held["invitations"])
    return held


async def store_in_sqlite(folder):
    with closing(Store(folder / "registry.sqlite")) as store:
        return fill(store)


async def store_in_etcd(folder):
    """Each key is a file."""
    secret, address = "This seals a sample, and nothing else.", f"127.{secrets.randbelow(200) + 2}.0.9"
    with (
        tempfile.TemporaryDirectory() as scratch,
        etcd.start(etcd.arguments(f"{scratch}/data", address, 2379)) as server,
    ):
        try:
            (secret_file := Path(scratch, "secret")).write_text(secret)
            secret_file.chmod(0o600)
            settings = schema.EtcdSection(address, secret_file=str(secret_file))
            await (election := Election(settings, "h1")).win()
            async with asyncio.TaskGroup() as group:
                holding = group.create_task(election.hold())
                await (replica := EtcdLog(settings, election)).load(Path(scratch, "none"))
                writing, held = group.create_task(replica.run()), fill(replica.store)
                await replica.flush()
                holding.cancel()
                writing.cancel()
            for name, value in (await EtcdClient(settings, 10.0).read("log/", "log0")).items():
                (folder / "etcd" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "etcd" / name).write_bytes(value)
        finally:
            server.kill()
    return {"secret": secret, "store": held}


async def ledger(folder):
    """Write a ledger of three packets: one has succeeded, one has failed, and one has no result yet."""
    outcomes = [PacketResult(b"result"), PacketResult(b"half", b"traceback", 3, "It ran out of time.")]
    keys = [fingerprint(("packet", number, {2.5, b"bytes"})) for number in range(3)]
    with closing(Ledger(folder / "ledger")) as book:
        book.claim(b"identity", "a program")
        book.check_first_packet(keys[0])
        function = book.add_function(b"function")
        numbers = [book.add(function, b"payload", b"receipt", one, b"digest") for one in keys]
        book.finish([(msgspec.msgpack.encode(one), one.failed, numbers[at]) for at, one in enumerate(outcomes)])
    return outcomes


async def configuration(folder):
    (folder / "sojourn.toml").write_text(CONFIGURATION)
    return schema.load(folder / "sojourn.toml")


async def members(folder):
    listed = tuple(Member("h1", role, key(10 + at), "192.0.2.1" if at else "") for at, role in enumerate(Role))
    (folder / "members.toml").write_bytes(msgspec.toml.encode(MembersFile(member=listed)))
    return listed


async def roster(folder):
    roster_file.save(
        folder / "roster.json", learned := replace(example(roster_file.RosterFile), format=roster_file.FORMAT_VERSION)
    )
    return learned


async def daemons_key(folder):
    with mock.patch("zmq.curve_keypair", return_value=(b"", key(3).encode())):
        return Identity.load_or_make(folder / "key")


async def choice_of_criu(folder):
    with mock.patch.multiple(installation, CRIU_FOLDER=folder, CHOICE_FILE=folder / "choice.json"):
        installation.choose(
            chosen := installation.CriuInstallation(
                ("/bin/sh", "criu"), "/usr/lib/python3/dist-packages/pycriu", "4.2.1"
            )
        )
    return chosen


async def bundle_of_criu(folder):
    """Three lines stand for CRIU, its loader and its bindings."""
    files = {"criu": "the program\n", "lib/ld.so": "the loader\n", "pycriu/images/images.py": "# the bindings\n"}
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text(text)
        with mock.patch.object(criu_bundle, "_libraries", return_value={"lib/ld.so": Path(scratch, "lib/ld.so")}):
            data = criu_bundle.pack(installation.CriuInstallation((f"{scratch}/criu",), f"{scratch}/pycriu", "4.2.1"))
    (folder / "bundle.zip").write_bytes(data)
    return {"version": "4.2.1", "files": files}


async def installed(folder):
    added = replace(example(installed_files.InstalledItems), format=installed_files.FORMAT_VERSION)
    with mock.patch.multiple(installed_files, STATE_FOLDER=folder, FILE=folder / "installed.json"):
        installed_files.HostInventory().record(**msgspec.structs.asdict(added))
    return added


async def token(folder):
    (folder / "token").write_text((made := tokens.Token("192.0.2.1", key(4), key(5), 1_800_000_000)).text)
    return made


async def feed(folder):
    snapshot = replace(example(records.FeedSnapshot), version=records.VERSION, topic=records.SNAPSHOT)
    (folder / "snapshot.json").write_bytes(msgspec.json.encode(snapshot))
    return snapshot


WRITERS = (
    *(journal, pod, names, checkpoint, store_in_sqlite, store_in_etcd, ledger, configuration, members, roster),
    *(daemons_key, choice_of_criu, bundle_of_criu, installed, token, feed),
)


async def main(folder):
    folder.mkdir()
    values = {write.__name__: plain(await write(folder)) for write in WRITERS}
    for name, content in (("values.json", values), ("messages.json", shapes.present())):
        (folder / name).write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
