"""A testbed of QEMU guests as its users see it. All that they do is slow."""

import json
import shutil
import time

from sojourn_migrator import failpoints
from sojourn_migrator.home.server_processes import SERVERS_CGROUP
from tests.cluster.lab import PROGRAMS, Lab

PATIENCE_SECONDS = 900
HOSTS = ("h1", "h2")


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE_SECONDS} s for {what}"
        time.sleep(0.5)
    return value


class Guests(Lab):
    def sh(self, host, *command, **options):
        return super().sh(host, *command, timeout=PATIENCE_SECONDS, **options)

    def script(self, host, script, **options):
        return self.sh(host, "sh", "-ec", script, **options).stdout.strip()

    def copy_programs(self, *names):
        for name in names:
            shutil.copyfile(PROGRAMS / name, self.shared / name).chmod(0o644)

    def print_logs(self):
        """Print the end of each log, which pytest shows only when a test fails."""
        for log in sorted(self.logs.glob("*")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-4000:]}")

    def migrate(self, job, host, *options, expect=0):
        done = self.sh("h1", "migrate", "--json", *options, job, host, user="user1", expect=None)
        assert done.returncode == expect, done.stdout + done.stderr
        return json.loads(done.stdout)

    def counters_on(self, host):
        """Return the PIDs of the counters that the host's kernel lists, frozen or not."""
        return self.script(host, "pgrep -u user1 -f '^python3 .*counter.py' || true").split()

    def remains(self, host):
        """Moves in its journal, and the cgroups of pods and keepers."""
        moves = "find /var/lib/sojourn/migrator/journal -type f | grep -e /arrivals/ -e /departures/"
        cgroups = f"find /sys/fs/cgroup -type d -path '*/cgroup/sojourn*/*' ! -name {SERVERS_CGROUP}"
        return self.script(host, f"{moves} || true; {cgroups}").split()

    def caught_at(self, failpoint, job, destination):
        """A move that is pre-copied, and waits at that place in its destination's side."""
        sign = self.shared / f"{job}-{failpoint}"
        trap = self.begin(destination, "python3", "pause_move.py", f"{failpoints.FOLDER}/{failpoint}", sign.name)
        until(sign.with_suffix(".set").exists, "the trap to be set")
        migrate = self.begin("h1", "migrate", "--mode", "pre-copy", job, destination, user="user1")
        until(lambda: migrate.poll() is not None or sign.with_suffix(".sprung").exists(), f"the failpoint {failpoint}")
        assert migrate.poll() is None, migrate.communicate()
        return trap


class Counter:
    """A task whose own record is the judge: it appends 0, 1, 2… to a shared file, and prints the same."""

    def __init__(self, guests, name, ballast_mib=8, **how):
        self._guests, self._file = guests, guests.shared / name
        self.job = guests.start("python3", "counter.py", name, str(ballast_mib), user="user1", **how)
        self.goes_on()

    def record(self):
        return [int(line) for line in self._file.read_text().split()] if self._file.exists() else []

    def goes_on(self):
        before = len(self.record())
        until(lambda: len(self.record()) > before + 3, "the counter to go on")

    def finish(self):
        """A gap would be lost work, and a repeat would be a second copy."""
        self.goes_on()
        self._file.with_suffix(".stop").touch()
        self._guests.sh("h1", "sojourn", "wait", self.job, expect=7)
        assert self.record() == list(range(len(self.record())))
        assert self._guests.logs_of(self.job) == f"{self._file.read_text()}ballast intact\n"
