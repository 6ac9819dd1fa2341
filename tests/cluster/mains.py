"""Main programs of the packet scheduler, and packets that are judged by what they note."""

import json
import re
import secrets
import signal
import subprocess
import textwrap

from sojourn.system.procfs import read
from tests.cluster.lab import PYTHON, until


class Raised(Exception):
    """The main program raised an exception. The message is its traceback."""


class Main:
    """programs/packet_main.py, which is told what to do as at Python's prompt."""

    def __init__(self, lab, launcher=()):
        self._lab, self.name = lab, f"m{secrets.token_hex(4)}"
        command = *launcher, PYTHON, "packet_main.py"
        self._process = lab.begin("h1", *command, user="user1", stdin=subprocess.PIPE, stderr=None, text=True)

    def __call__(self, source):
        print(json.dumps(textwrap.dedent(source)), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        if "raised" in reply:
            raise Raised(reply["raised"])
        return reply["value"]

    def open(self, *arguments):
        """Makes `pool`, with at most one worker for each host, however many cores this machine has."""
        cpus = max(host["cpus"] for host in self._lab.ask("h1", "sojourn", "hosts"))
        self(f"pool = Executor({', '.join([*arguments, f'cpus={cpus}', f'name={self.name!r}'])})")
        return self

    def gated(self):
        gate = Gate(self._lab)
        self(f"{gate} = pool.submit(gated, '{gate}')")
        return gate

    def await_workers(self, *hosts):
        """Returns each one's task."""
        found = lambda: sorted((workers := self("pool.workers")).values()) == list(hosts) and [workers]  # noqa: E731
        return {host: task for task, host in until(found, f"workers on {hosts}")[0].items()}

    def busy_everywhere(self):
        """Gives each of the three hosts a packet. Returns their gates and their workers, by host."""
        gates = [self.gated() for _ in range(3)]
        by_task = {gate.await_runs(1)[0]: gate for gate in gates}
        workers = self.await_workers("h1", "h2", "h3")
        return {host: by_task[task] for host, task in workers.items()}, workers

    def tasks(self):
        return [task for task in self._lab.ask("h1", "sojourn", "ps") if task["name"] == self.name]

    def kill(self):
        pid = self("os.getpid()")
        self._lab.sh("h1", "kill", "-KILL", str(pid))
        assert self._process.wait() in (-signal.SIGKILL, 128 + signal.SIGKILL)

    def finish(self):
        self._process.stdin.close()
        assert self._process.wait(60) == 0
        until(lambda: not self.tasks(), "the workers to end")


class Gate:
    """A packet that waits to be let through, and whose result is the task that ran it. As text it names its future."""

    def __init__(self, lab):
        self._lab, self._file = lab, lab.shared / f"gate_{secrets.token_hex(4)}"

    def __str__(self):
        return self._file.name

    def _notes(self):
        return re.findall(r"(\S+) (\d+)\n", self._file.read_text()) if self._file.exists() else []

    def runs(self):
        """The task of each, in order."""
        return [task for task, _ in self._notes()]

    def await_runs(self, count):
        until(lambda: len(self.runs()) >= count, f"{self} to be begun {count} times")
        return self.runs()

    def is_running_in(self, task, host):
        """Return whether the packet runs in this task on this host, according to the kernel."""
        pods = [pod for pod in self._lab.pods(host) if pod.name.startswith(task.partition(".")[0])]
        inner = (
            re.search(r"NSpid:.*\t(\d+)\n", read(f"/proc/{pid}/status")) for pod in pods for pid in pod.processes()
        )
        return any(found and (task, found[1]) in self._notes() for found in inner)

    def open(self, task=None):
        self._file.with_suffix(f".go-{task}" if task else ".go").touch()
