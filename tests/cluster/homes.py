"""A folder in user1's home on h1, which no other host has, and jobs that are started from it."""

import json
import secrets
import socket
import textwrap
from contextlib import contextmanager

from sojourn_migrator import failpoints
from tests.cluster.faults.host import Host
from tests.cluster.lab import until

# The gates are on the testbed's share, so that waiting for one does not touch the home.
_PRELUDE = """
import fcntl, os, struct, sys, time
def pause(name):
    print(name, flush=True)
    while not os.path.exists(f"{gates}-{name}"): time.sleep(0.02)
"""


def refusal(lab, job, host, *options, user="user1"):
    done = lab.sh("h1", "migrate", job, host, *options, "--json", user=user, expect=3)
    return {reason["code"]: reason["message"] for reason in json.loads(done.stdout)["reasons"]}


@contextmanager
def held_at(lab, host, failpoint, *command, expect=0):
    """Run a command on h1, and keep its move at a failpoint of a host for the length of the block."""
    (path := Host(lab, host, 0).path(f"{failpoints.FOLDER}/{failpoint}")).parent.mkdir(0o700, exist_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        moving = lab.begin("h1", *command)
        listener.settimeout(60)
        with listener.accept()[0]:
            path.unlink()
            yield moving
    assert moving.wait(60) == expect, moving.communicate()


class HomeFolder:
    def __init__(self, lab, parent="/home/user1", host="h1", user="user1"):
        self.lab, self.host, self.user, self.path = lab, host, user, f"{parent}/{secrets.token_hex(4)}"
        lab.sh(host, "mkdir", self.path, user=user)

    def sh(self, script, **options):
        """Runs a script in the folder, outside Sojourn, and returns its output."""
        return self.lab.sh(self.host, "sh", "-ec", f"cd {self.path}; {script}", user=self.user, **options).stdout

    def start(self, program, on, *options):
        return PausingJob(self, program, on, options)


class PausingJob:
    """A Python program that prints a name and waits at each `pause(name)`."""

    def __init__(self, folder, program, on, options):
        self._lab, self._via, self._gates = folder.lab, folder.host, folder.lab.shared / secrets.token_hex(4)
        source = f"gates = {str(self._gates)!r}{_PRELUDE}{textwrap.dedent(program)}"
        run = "sojourn", "run", "--detach", "--on", on, *options, "--", "python3", "-c", source
        started = self._lab.sh(self._via, "sh", "-c", 'cd "$0" && exec "$@"', folder.path, *run, user=folder.user)
        self.id = started.stdout.strip()

    def reach(self, name):
        def is_there():
            logs = self._lab.sh("h1", "sojourn", "logs", self.id)
            assert not logs.stderr
            return name in logs.stdout.split()

        until(is_there, f"{self.id} to reach {name}")
        return self

    def open_gate(self, name):
        self._gates.with_name(f"{self._gates.name}-{name}").touch()

    def reasons(self):
        return {reason["code"]: reason["message"] for reason in self._lab.show(self.id)["reasons"]}

    def await_reason(self, code):
        return until(lambda: self.reasons().get(code), f"the reason {code}")

    def finish(self, *gates):
        """Opens the gates, and returns the words that the program printed."""
        for name in gates:
            self.open_gate(name)
        until(lambda: (task := self._lab.show(self.id))["ended_at"] or "lock" in task["holds"], f"{self.id} to end")
        assert not {"lock-lost", "file-changed", "home-lost-file"} & (reasons := self.reasons()).keys(), reasons
        ended = self._lab.sh("h1", "sojourn", "wait", self.id, expect=None)
        logs = self._lab.sh("h1", "sojourn", "logs", self.id)
        assert (ended.returncode, logs.stderr) == (0, "")
        return logs.stdout.split()
