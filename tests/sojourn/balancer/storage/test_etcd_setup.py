"""A real etcd with roles, and with each set-up that keeps a balancer from using its JSON gateway."""

import asyncio
import json
import logging
import secrets
import subprocess
import time
from contextlib import suppress

import pytest
import requests
from msgspec.structs import replace

from sojourn.balancer.storage import etcd_compaction
from sojourn.balancer.storage.election import Election
from sojourn.balancer.storage.etcd_client import EtcdClient
from sojourn.config import schema
from sojourn.errors import ErrorKind, SojournError
from sojourn_migrator.admin.doctor.etcd import check_servers
from sojourn_migrator.admin.doctor.note import Note
from tests import etcd
from tests.cluster.lab import until
from tests.sojourn.balancer.storage.test_etcd_log import leading, secret_file
from tests.sojourn.balancer.storage.test_sqlite_store import FIRST, SECOND

pytestmark = pytest.mark.servers
PASSWORD = 'pass "wörd" '
NEW_KEY = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


class Server:
    """An etcd that wants certificates from its clients, and the settings of a balancer that has one."""

    def __init__(self, folder):
        self.folder, self.address = folder, f"127.{secrets.randbelow(200) + 2}.{secrets.randbelow(255)}.10"
        self.process, self.ca = None, str(folder / "ca")
        subprocess.run([*NEW_KEY, "-subj", "/CN=ca", "-out", self.ca, "-keyout", f"{self.ca}.key"], check=True)
        self.files = self.certificate("/O=lab", "clientAuth")
        self.settings = schema.EtcdSection(self.address, secret_file=secret_file(folder), ca_file=self.ca, **self.files)

    def certificate(self, subject, usage):
        path = self.folder / secrets.token_hex(4)
        extensions = (f"subjectAltName=IP:{self.address}", f"extendedKeyUsage={usage}", "basicConstraints=CA:FALSE")
        options = ["-subj", subject, "-CA", self.ca, "-CAkey", f"{self.ca}.key", "-out", path, "-keyout", f"{path}.key"]
        subprocess.run([*NEW_KEY, *options, *(word for one in extensions for word in ("-addext", one))], check=True)
        return {"cert_file": str(path), "key_file": f"{path}.key"}

    def start(self, *options, usage="serverAuth,clientAuth"):
        cert, key = self.certificate("/CN=etcd", usage).values()
        tls = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", self.ca, "--client-cert-auth"]
        self.run([*etcd.arguments(self.folder / "data", self.address, 2379, "https"), *tls, *options])

    def start_from_file(self, **more):
        words = etcd.arguments(self.folder / "data", self.address, 2379, "https")
        config = {option.removeprefix("--"): value for option, value in zip(words[::2], words[1::2], strict=True)}
        cert, key = self.certificate("/CN=etcd", "serverAuth,clientAuth").values()
        config["client-transport-security"] = {"cert-file": cert, "key-file": key, "trusted-ca-file": self.ca}
        (path := self.folder / "etcd.yml").write_text(json.dumps({"name": "default", **config, **more}))
        self.run(["--config-file", path])

    def run(self, options):
        self.stop()
        self.process = etcd.start(options)

        def answers():
            with suppress(requests.ConnectionError):
                return self.request("GET", "version").ok

        until(answers, "etcd to answer")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def request(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env, session.verify, session.cert = False, self.ca, tuple(self.files.values())
            return session.request(method, f"https://{self.address}:2379/{path}", timeout=30, **options)

    def post(self, path, body, token=None):
        answer = self.request("POST", f"v3/{path}", json=body, headers={"Authorization": token})
        assert answer.ok, answer.text
        return answer.json()

    def as_root(self, path, body):
        token = self.post("auth/authenticate", {"name": "root", "password": etcd.ROOT_PASSWORD})["token"]
        return self.post(path, body, token)

    def with_password(self, password=PASSWORD):
        (path := self.folder / "password").write_text(f"{password}\n")
        path.chmod(0o600)
        return replace(self.settings, user="balancer", password_file=str(path))

    def enable_roles(self):
        etcd.enable_roles(self.post, "balancer", PASSWORD, "/sojourn")


@pytest.fixture
def server(tmp_path):
    yield (server := Server(tmp_path))
    server.stop()


def complaint(settings, caplog):
    """Return what doctor says, once a balancer has logged the same."""
    with pytest.raises(SojournError) as failure:
        asyncio.run(check_servers(settings))

    async def campaign():
        campaigning = asyncio.create_task(Election(settings, "h1").win())
        while f"Standing by. {failure.value}" not in caplog.messages:
            assert not campaigning.done()
            await asyncio.sleep(0.02)

    with caplog.at_level(logging.INFO):
        asyncio.run(asyncio.wait_for(campaign(), 30))
    return str(failure.value)


def is_usable(settings):
    with pytest.raises(Note, match=r"^etcd has never compacted"):
        asyncio.run(check_servers(settings))
    return True


@pytest.mark.parametrize("tokens", ["simple", "jwt"])
def test_a_leader_outlasts_its_tokens_and_the_next_has_its_store(server, tmp_path, tokens):
    key = server.certificate("/O=tokens", "clientAuth")["key_file"]
    subprocess.run(["openssl", "ec", "-in", key, "-out", f"{key}.ec"], check=True)
    jwt = ["--auth-token", f"jwt,priv-key={key}.ec,sign-method=ES256,ttl=2s"]
    server.start("--bcrypt-cost", "4", *(jwt if tokens == "jwt" else ["--auth-token-ttl", "1"]))
    settings, store = server.with_password(), tmp_path / "registry.sqlite"

    def outlast_a_token():
        token = server.post("auth/authenticate", {"name": "root", "password": etcd.ROOT_PASSWORD})["token"]
        time.sleep(3.5)  # Asking whether a simple token has expired would renew it.
        assert (
            "invalid auth token" in server.request("POST", "v3/auth/user/list", headers={"Authorization": token}).text
        )

    def change_password():
        server.with_password("another")
        server.as_root("auth/user/changepw", {"name": "balancer", "password": "another"})

    def add_role():
        server.as_root("auth/role/add", {"name": "somebody else's"})

    async def story():
        async with leading(settings, store) as (first, election):
            for epoch, event in enumerate((server.enable_roles, outlast_a_token, add_role, change_password)):
                await asyncio.to_thread(event)
                first.store.save([replace(FIRST, epoch=epoch), SECOND])
                await first.flush()
            assert election.leads
        async with leading(settings, store, "h2") as (second, _):
            assert second.store.tasks() == [replace(FIRST, epoch=3), SECOND]

    asyncio.run(story())


def test_what_is_wrong_with_a_login_is_named(server, caplog):
    server.start("--bcrypt-cost", "4")
    server.enable_roles()
    assert "It has roles enabled, so set balancer.etcd.user and password_file" in complaint(server.settings, caplog)
    assert "password has the password of balancer" in complaint(server.with_password("a wrong one"), caplog)
    assert "a wrong one" not in caplog.text
    settings = server.with_password()
    assert "a role with readwrite on the prefix /other/" in complaint(replace(settings, prefix="/other"), caplog)
    named = replace(settings, **server.certificate("/CN=balancer", "clientAuth"))
    assert "a certificate without a Common Name" in complaint(named, caplog)
    assert is_usable(settings)
    keys = {"key": etcd.encoded("/sojourn/"), "range_end": etcd.encoded("/sojourn0")}
    server.as_root("auth/role/grant", {"name": "balancer", "perm": {"permType": "READ", **keys}})
    assert "a role with readwrite on the prefix /sojourn/" in complaint(settings, caplog)


def test_a_server_certificate_without_client_auth_is_named(server, caplog):
    server.start(usage="serverAuth")
    assert "the extended key usage clientAuth" in complaint(server.settings, caplog)
    server.start()
    assert is_usable(server.settings)


def test_a_gateway_that_is_off_is_named(server, caplog):
    server.start_from_file()
    assert "Put `enable-grpc-gateway: true` in that file" in complaint(server.settings, caplog)
    server.start_from_file(**{"enable-grpc-gateway": True})
    assert is_usable(server.settings)


def test_missing_compaction_is_named_and_doctor_changes_nothing(server, monkeypatch):
    def doctor(settings=server.settings):
        try:
            return asyncio.run(check_servers(settings))
        except Note as note:
            return str(note)

    def write():
        return server.post("kv/put", {"key": etcd.encoded("/sojourn/leader")})["header"]["revision"]

    server.start()
    revision = write()
    assert "never compacted its history. Start each etcd server with --auto-compaction-retention 1" in doctor()
    assert int(write()) == int(revision) + 1
    server.post("kv/compaction", {"revision": revision})
    assert doctor() == "Every etcd server (1) lets the balancer use /sojourn/, and compacts its history."
    one_is_down = replace(server.settings, endpoints=(f"{server.address}:2479", server.address))
    assert doctor(one_is_down) == f"etcd at https://{server.address}:2479 fails: Connection refused."

    monkeypatch.setattr(etcd_compaction, "_MOST_REVISIONS", 3)
    for _ in range(4):
        write()
    assert "keeps over 3 old revisions" in doctor()
    server.start("--auto-compaction-retention", "1s")
    until(lambda: "and compacts its history" in doctor(), "etcd to compact")


@pytest.mark.parametrize(
    ("content", "mode", "words"),
    [
        (b"\n", 0o600, "not one line"),
        (b"one\ntwo\n", 0o600, "not one line"),
        (b"\xff", 0o600, "of UTF-8"),
        (b"word", 0o644, "open to every user"),
        (None, 0, "cannot be read"),
    ],
)
def test_a_bad_password_file_is_refused_at_once(tmp_path, content, mode, words):
    path = tmp_path / "password"
    if content:
        path.write_bytes(content)
        path.chmod(mode)
    with pytest.raises(SojournError, match=words) as caught:
        EtcdClient(schema.EtcdSection(user="balancer", password_file=str(path)), 1)
    assert caught.value.kind is ErrorKind.USAGE
