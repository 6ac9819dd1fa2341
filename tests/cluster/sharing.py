"""What the tests of queues, owners, hours and guarantees have in common."""

import re
import secrets
import time
from contextlib import suppress

from sojourn.text import MIB
from tests.cluster.lab import BY_HAND, until

HOST_MIB = 512
# With a device open, it can neither move nor be checkpointed.
LIMPET = """if True:
    import os, signal, sys, time
    note = lambda what: open(sys.argv[1], "a").write(f"{what} {time.time()}\\n")
    signal.signal(signal.SIGTERM, lambda *_: note("signalled"))
    device = os.open(sys.argv[2], os.O_RDWR) if sys.argv[2] else None
    note("began")
    while not os.path.exists(sys.argv[1] + ".stop"):
        note("tick")
        time.sleep(0.05)
"""


def configure(lab, text, hosts=("h1",), base=BY_HAND):
    """Saves the file as an administrator would, by default on the balancer's host alone."""
    for host in hosts:
        old = lab.sh(host, "cat", "/etc/sojourn/sojourn.toml").stdout
        local = re.search(r"^\[local\]\n(?:\w.*\n)*", old, re.MULTILINE)[0]
        lab.sh(host, "sh", "-c", "cat >/etc/sojourn/sojourn.toml", input=f"{base}\n{text}\n{local}")


def host_row(lab, host):
    return next(row for row in lab.ask("h1", "sojourn", "hosts") if row["host"] == host)


def await_host(lab, host, **fields):
    until(lambda: fields.items() <= host_row(lab, host).items(), f"{host} to be {fields}")


def await_task(lab, job, **fields):
    until(lambda: fields.items() <= lab.show(job).items(), f"{job} to be {fields}")


def why(lab, subject):
    return " ".join(lab.ask("h1", "sojourn", "why", subject)["sentences"])


def shrink(lab, *hosts):
    """Gives each host a memory of its own, apart from the machine's."""
    for host in hosts:
        lab.cgroup(host, "load").limit_memory(HOST_MIB * MIB)
        lab.daemon(host, "monitor", "kill")
        lab.daemon(host, "monitor", "start")
    for host in hosts:
        await_host(lab, host, memory_bytes=HOST_MIB * MIB)


class Limpet:
    """A task that ignores its kill signal and, if `stuck`, cannot leave alive. It is judged by what it notes."""

    def __init__(self, lab, on="h2", user="user1", options=(), stuck=True):
        self._lab, self._file = lab, lab.shared / f"limpet-{secrets.token_hex(4)}"
        device = "/dev/fuse" if stuck else ""
        self.job = lab.start("python3", "-c", LIMPET, self._file.name, device, on=on, user=user, options=options)

    def times(self, what):
        present = ""
        with suppress(FileNotFoundError):
            present = self._file.read_text()
        lines = [line for text in (*self._lab.taken_away(self._file), present) for line in text.split("\n")[:-1]]
        return [float(line.split()[1]) for line in lines if line.startswith(what)]

    def goes_on(self):
        before = len(self.times("tick"))
        until(lambda: len(self.times("tick")) > before + 1, f"{self.job} to go on")
        return self

    def stands_still(self):
        before = self.times("tick")
        time.sleep(0.4)
        return self.times("tick") == before

    def finish(self):
        self._file.with_suffix(".stop").touch()
        self._lab.sh("h1", "sojourn", "wait", self.job)
