"""A testbed as its users see it: through the commands, on some host, as some user."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import time
import tomllib
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import msgspec

from sojourn.system.cgroups import Cgroup
from sojourn.system.procfs import read
from sojourn_migrator.linux.process_info import stat_fields
from sojourn_testbed.base.installation import PREFIX
from sojourn_testbed.cluster import Cluster

PROGRAMS = Path(__file__).with_name("programs")
PYTHON = f"{PREFIX}/bin/python"  # of a host, with Sojourn
MEMBERS = "/etc/sojourn/members.toml"
BY_HAND = "[balance]\nautomatic = false\n"


def until(condition, what, seconds=60):
    """Returns the condition's first true value. A long wait asks less often, as a question may cost a whole command."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"waited {seconds} s for {what}"
        time.sleep(min(max(0.05, waited / 8), 0.5))
    return value


def bytes_in(folder):
    with suppress(OSError):
        return sum(path.stat().st_blocks * 512 for path in folder.iterdir())
    return 0


def _age(pid):
    return int((stat_fields(pid) or [0] * 20)[19]), pid


class Lab(Cluster):
    def __init__(self):
        super().__init__(f"lab-{secrets.token_hex(4)}")
        self._clients = []

    def open(self, folder, hosts=3, cpus=None, config=BY_HAND, bare=False):
        (folder / "sojourn.toml").write_text(config)
        self.up(hosts, cpus, folder / "sojourn.toml", bare=bare)
        for program in PROGRAMS.glob("*.py"):
            shutil.copyfile(program, self.shared / program.name)
            (self.shared / program.name).chmod(0o644)
        return self

    def close(self):
        self.down()
        for client in self._clients:
            client.kill()
            client.wait()

    def compile(self, source):
        program = self.shared / source.stem
        subprocess.run(["cc", "-O2", "-pthread", "-o", program, source], check=True)
        program.chmod(0o755)
        return f"./{program.name}"

    def sh(self, host, *command, user=None, expect=0, **options):
        """Runs a command to its end. With expect=None any status will do."""
        options = {"text": True, "timeout": 120, **options}
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        done = subprocess.run(
            self.argv(host, command, user, as_owner=False), capture_output=True, check=False, **options
        )
        assert expect in (None, done.returncode), f"{command} exited {done.returncode}: {done.stderr}"
        return done

    def begin(self, host, *command, user=None, as_owner=False, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self._clients.append(subprocess.Popen(self.argv(host, command, user, as_owner=as_owner), **options))
        return self._clients[-1]

    def ask(self, host, *command, **options):
        return json.loads(self.sh(host, *command, "--json", **options).stdout)

    def start(self, *command, on="h1", user=None, options=()):
        where = ("--on", on) if on else ()
        return self.sh("h1", "sojourn", "run", "--detach", *where, *options, "--", *command, user=user).stdout.strip()

    def show(self, job, host="h1"):
        return self.ask(host, "sojourn", "show", job)

    def move(self, job, *route, user=None, via="h1"):
        """Every second hop is pre-copied, however small the task."""
        modes = cycle(("auto", "pre-copy"))
        return [self.ask(via, "migrate", job, host, "--mode", next(modes), user=user) for host in route]

    def logs_of(self, job, via="h1"):
        return self.sh(via, "sojourn", "logs", job).stdout

    def await_output(self, job, text, via="h1"):
        until(lambda: text in self.logs_of(job, via), f"{job} to print {text!r}")

    def await_name(self, name):
        listed = lambda: [t for t in self.ask("h1", "sojourn", "ps") if t["name"] == name and t["state"] == "running"]  # noqa: E731
        return until(listed, f"{name} to start")[0]["job"]

    def cgroup(self, host, part):
        return Cgroup(f"sojourn-testbed-{self.name}/{host}/{part}")

    def pods(self, host):
        return self.cgroup(host, "load/sojourn").children()

    def process_of(self, host, job, name):
        """The oldest of that name among the keeper and its children."""
        groups = [group for group in self.cgroup(host, "keepers").children() if group.name.startswith(job)]
        pids = (pid for group in groups for pid in group.processes())
        return min((pid for pid in pids if read(f"/proc/{pid}/comm").startswith(name)), default=None, key=_age)

    def keeper_pid(self, host, job):
        return self.process_of(host, job, "python")

    def stored_bytes(self, host, job):
        """Return how many bytes of the job's memory wait on the host as lazy pages."""
        keeper = self.keeper_pid(host, job)
        return bytes_in(Path(f"/proc/{keeper}/cwd/scratch/store")) if keeper else 0

    def unpack_debs(self, host, folder="debs"):
        """The packages that `make test` fetches for the hosts alone."""
        shutil.copytree(Path(__file__).parents[2] / ".venv" / folder, self.shared / folder, dirs_exist_ok=True)
        unpack = f"for deb in {folder}/*.deb; do dpkg --fsys-tarfile $deb | tar -x --keep-directory-symlink -C /; done"
        self.sh(host, "sh", "-c", unpack)

    def kill_keeper(self, host, job):
        os.kill(self.keeper_pid(host, job), signal.SIGKILL)

    def leftovers(self, host):
        """Pods, journal entries and links that the host has."""
        script = (
            "cd /var/lib/sojourn/migrator; ls -A pods; find journal -type f | grep -v /host/; "
            "ls /sys/class/net | grep ^sjp"
        )
        return self.sh(host, "sh", "-c", f"{script}; true").stdout.split() + [pod.name for pod in self.pods(host)]

    def log_of(self, host, role):
        return (self.logs / f"{host}-{role}.log").read_text()

    def amend_members(self, change, hosts=("h1", "h2", "h3")):
        """`change` gets the list of entries, and returns the new one."""
        listed = tomllib.loads(self.sh("h1", "cat", MEMBERS).stdout)
        text = msgspec.toml.encode(listed | {"member": change(listed["member"])}).decode()
        for host in hosts:
            self.sh(
                host, "sh", "-c", f"cat >{MEMBERS}.new; chmod 644 {MEMBERS}.new; mv {MEMBERS}.new {MEMBERS}", input=text
            )

    def new_key(self, host, role, user=None):
        """Return the key that a daemon prints when it is not listed as a member."""
        return re.search(r'key = "(.{40})"', self.sh(host, f"sojourn-{role}", user=user, expect=2).stderr)[1]

    def taken_away(self, path):
        """Return what a file on the share held each time that its job's changes were undone, oldest first."""
        copies = self.shared.glob(f".sojourn-undo-*/*/taken/*{path}")
        return [copy.read_text() for copy in sorted(copies, key=lambda copy: copy.stat().st_ctime_ns)]

    def complaints(self):
        return [line for log in self.logs.iterdir() for line in log.read_text().splitlines() if "met a bug" in line]


class Counter:
    """A task whose own record is the judge: it appends 0, 1, 2… to a shared file, and prints the same."""

    def __init__(self, lab, ballast_mib=0, on="h1", user="user1", options=()):
        self._lab, self._file = lab, lab.shared / f"count-{secrets.token_hex(4)}"
        command = "python3", "counter.py", self._file.name, str(ballast_mib)
        self.job = lab.start(*command, on=on, user=user, options=options)
        until(self.count, "the counter to begin")

    def count(self):
        with suppress(FileNotFoundError):
            return self._file.read_text().count("\n")
        return 0

    def restarts(self):
        """Return how often its record has been put back. It may not run again yet."""
        return len(self._lab.taken_away(self._file))

    def stands_still(self):
        """Return whether the count stays the same for as long as ten steps would take."""
        before = self.count()
        time.sleep(0.2)
        return self.count() == before

    def stop(self, via="h1"):
        self.goes_on()
        os.close(os.open(f"{self._file}.stop", os.O_CREAT))
        self._lab.sh(via, "sojourn", "wait", self.job, expect=7)

    def goes_on(self):
        counts = [self.count()]  # A restart takes the count back.
        until(lambda: counts.append(self.count()) or counts[-1] > min(counts) + 3, "the counter to go on")

    def finish(self, via="h1"):
        """A gap would be lost work, and a repeat would be a second copy."""
        self.stop(via)
        expected = "".join(f"{number}\n" for number in range(self.count()))
        assert self._file.read_text() == expected
        assert self._lab.logs_of(self.job, via) == f"{expected}ballast intact\n"


class Witnesses:
    """A job of witness.py, judged by what its processes note."""

    ROLES = ("first", "child", "grandchild", "leader", "daemon")

    def __init__(self, lab, tasks=1):
        self._lab, self.name = lab, f"w{secrets.token_hex(4)}"
        self.file, self.command = lab.shared / self.name, ("python3", "witness.py", self.name)
        self.names = [f"{index}:{role}" for index in range(tasks) for role in self.ROLES]
        self._run = ("sojourn", "run", "--detach", "--name", self.name, "-n", str(tasks))

    def start(self, *options):
        self._lab.sh("h1", *self._run, *options, "--", *self.command, user="user1")
        return self.ready()

    def ready(self):
        until(lambda: sorted(self.noted("ready")) == sorted(self.names), "every process to be ready")
        return self

    def notes(self):
        return [tuple(line.split()) for line in self.file.read_text().splitlines()] if self.file.exists() else []

    def noted(self, what):
        return [name for name, note in self.notes() if note == str(what)]

    def go_on(self):
        before = len(self.noted("tick"))
        until(lambda: set(self.noted("tick")[before:]) == set(self.names), "every process to go on")

    def stand_still(self):
        """Return whether the notes stay the same for as long as six ticks would take."""
        before = self.notes()
        time.sleep(0.3)
        return self.notes() == before

    def signals(self):
        return sorted((name, int(note)) for name, note in self.notes() if note.isdigit())

    def each(self, *numbers):
        return sorted((name, int(number)) for name in self.names for number in numbers)

    def finish(self, status=0):
        """Returns all the signals that they got."""
        Path(f"{self.file}.stop").touch()
        self._lab.sh("h1", "sojourn", "wait", self.name, expect=status)
        return self.signals()
