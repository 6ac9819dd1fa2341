"""Connections of a task that must stay open, whatever happens to a host's firewall."""

import subprocess


class Connections:
    """A task on h2 with one connection to a task on h1, and one through NAT to the site."""

    def __init__(self, lab):
        self._lab = lab
        self._site = lab.begin("site", "python3", "calls.py", "serve", as_owner=True)
        assert self._site.stdout.readline() == b"serving\n"
        self.server = lab.start("python3", "calls.py", "serve", user="user1")
        self._log = lab.begin("h1", "sojourn", "logs", "--follow", self.server)
        assert self._log.stdout.readline() == b"serving\n"
        run = ("sojourn", "run", "--on", "h2", "--", "python3", "calls.py", f"{self.server}-0", "10.77.0.254")
        self._client = lab.begin("h1", *run, user="user1", stdin=subprocess.PIPE, bufsize=0)
        self.go_on()

    def go_on(self):
        self._client.stdin.write(b"hello\n")
        assert self._client.stdout.readline() == b"hello\n", self._client.stderr.read()

    def close(self):
        self._client.stdin.close()
        assert self._client.wait() == 0
        self._site.terminate()
        self._lab.sh("h1", "sojourn", "cancel", self.server)
        self._log.wait()
