"""Gives a testbed a second balancer on h2, and etcd on h3, as docs/outages.md says to."""

import itertools
import json
import secrets
import shlex
import shutil
import subprocess

from tests import etcd
from tests.cluster.lab import PYTHON, until
from tests.cluster.sharing import configure

# Nothing listens on the first.
SETTINGS = """
[balancer]
store = "etcd"
etcd.endpoints = ["http://10.77.0.3:2479", "http://10.77.0.3:2379"]
etcd.user = "balancer"
etcd.password_file = "/etc/sojourn/etcd.password"
"""
POST = "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1], sys.argv[2].encode())"


def leader(lab):
    return lab.ask("h3", "sojourn", "status")["balancer"]


class Standbys:
    def __init__(self, lab):
        self._lab = lab
        shutil.copy(etcd.PROGRAM, lab.shared)
        self.start_etcd()
        self._password = secrets.token_hex(8)
        files = {"/etc/sojourn/store.secret": secrets.token_hex(32), "/etc/sojourn/etcd.password": self._password}
        for host, (path, secret) in itertools.product(("h1", "h2"), files.items()):
            script = f"umask 077; echo {secret} >{path}; chown -f --reference /var/lib/sojourn/balancer {path}; true"
            lab.sh(host, "sh", "-c", script)
        lab.daemon("h1", "balancer", "kill")
        second = {"host": "h2", "role": "balancer", "key": lab.new_key("h2", "balancer"), "address": "10.77.0.2"}
        lab.amend_members(lambda listed: [*listed, second])
        assert 'balancer.store = "etcd"' in lab.sh("h2", "sojourn-balancer", expect=2).stderr
        configure(lab, SETTINGS, ("h1", "h2"))
        lab.daemon("h1", "balancer", "start")
        until(lambda: leader(lab) == "h1", "the first balancer to lead")
        self.start_second()

    def start_etcd(self):
        self._start("h3", "etcd", ["./etcd", *etcd.arguments("/var/lib/etcd", "10.77.0.3", 2379)])

    def enable_roles(self):
        def post(path, body):
            self._lab.sh("h3", PYTHON, "-c", POST, f"http://10.77.0.3:2379/v3/{path}", json.dumps(body))

        etcd.enable_roles(post, "balancer", self._password, "/sojourn")

    def start_second(self):
        log = self._lab.logs / "h2-balancer.log"
        before = log.read_text().count("Standing by") if log.exists() else 0
        with log.open("ab") as file:
            self._start("h2", "second", ["sojourn-balancer"], file)
        until(lambda: log.read_text().count("Standing by") > before, "the second balancer to stand by")

    def signal_etcd(self, number):
        self._signal("h3", "etcd", number)

    def signal_second(self, number):
        self._signal("h2", "second", number)

    def _start(self, host, name, command, log=subprocess.DEVNULL):
        script = f"setsid {shlex.join(command)} & echo $! >/run/{name}.pid"
        self._lab.begin(host, "sh", "-c", script, stdout=log, stderr=log).wait(30)

    def _signal(self, host, name, number):
        self._lab.sh(host, "sh", "-c", f"kill -{number:d} $(cat /run/{name}.pid)")
