"""One real balancer, to which 1,000 hosts report 10,000 tasks each second: its CPU, its memory, and `sojourn ps`."""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import zmq

from benchmarks.harness import Result, a_testbed, seconds_of
from benchmarks.scale_hosts import TASKS_PER_HOST
from sojourn_testbed.base.layout import SITE, SITE_ADDRESS
from tests.cluster.lab import MEMBERS, Lab, until

HOSTS, WATCH_SECONDS, CALLS = 1000, 30, 5
TASKS = HOSTS * TASKS_PER_HOST
GENERATOR = Path(__file__).with_name("scale_hosts.py")
_ROLES = ("migrator", "monitor")


def _generator(lab: Lab) -> subprocess.Popen:
    """Start the load generator in the site's namespace, so that what it sends crosses the bridge."""
    keys = {f"w{number:04}": [[key.decode() for key in zmq.curve_keypair()] for _ in _ROLES] for number in range(HOSTS)}
    entries = [
        {"host": host, "role": role, "key": public, "address": SITE_ADDRESS}
        for host, pairs in keys.items()
        for role, (public, _) in zip(_ROLES, pairs, strict=True)
    ]
    (lab.shared / "keys.json").write_text(json.dumps(keys))
    (lab.shared / "members.toml").write_text(lab.sh("h1", "cat", MEMBERS).stdout)
    lab.amend_members(lambda listed: listed + entries, hosts=["h1"])
    command = sys.executable, GENERATOR, "members.toml", "keys.json"
    return lab.begin(SITE, *command, as_owner=True, stdin=subprocess.PIPE, stderr=None, text=True, bufsize=1)


def _counts(generator: subprocess.Popen) -> Counter:
    generator.stdin.write("\n")
    return Counter(json.loads(generator.stdout.readline()))


def _running(lab: Lab) -> int:
    """The tasks that `ps` shows with figures from both their host's daemons."""
    return sum(row["state"] == "running" and row["cpu"] > 0 for row in lab.ask("h1", "sojourn", "ps"))


def run() -> Iterator[Result]:
    with a_testbed(hosts=1, config="") as lab:
        lab.sh("h1", "sojourn", "drain", "h1")  # or the policy would fill it, and the generator takes no orders
        generator, balancer = _generator(lab), lab.cgroup("h1", "balancer")
        until(lambda: _counts(generator)["answered"] > 2 * HOSTS * 5, "five seconds' worth of answers", 120)
        until(lambda: _running(lab) == TASKS, "every task to be listed", 120)

        logged = len(lab.log_of("h1", "balancer"))
        before, used, began = _counts(generator), balancer.cpu_seconds(), time.monotonic()
        time.sleep(WATCH_SECONDS)
        counts, used, took = _counts(generator) - before, balancer.cpu_seconds() - used, time.monotonic() - began
        detail = f"{HOSTS:,} hosts on {2 * HOSTS:,} connections, with {TASKS:,} tasks, for {took:.0f} s"
        yield Result("balancer's CPU", used / took, 0.5, " of a core", detail)
        detail = f"{counts['answered']:,} in all, and {counts['failed']} late or failed"
        share = counts["answered"] / (2 * HOSTS * took)
        yield Result("reports and samples answered in time", 100 * share, 99, "% of those due", detail, at_least=True)

        # What it takes to enter a host of the testbed is in each.
        for command in (("ps",), ("ps", "--json"), ("hosts",)):
            times = sorted(seconds_of(lab, "sojourn", *command, pause_seconds=0.3) for _ in range(CALLS))
            detail = f"The slowest of {CALLS}; the median is {times[CALLS // 2]:.2f} s"
            yield Result(f"sojourn {' '.join(command)}", times[-1], 1.0, " s", detail)
        yield Result("tasks that it lists as running", _running(lab), TASKS, "", at_least=True)

        status = Path(f"/proc/{lab.daemon_pid('h1', 'balancer')}/status").read_text()
        peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        yield Result("balancer's memory", peak_mib, 500, " MiB", "Peak resident, since its start")
        unknown = lab.log_of("h1", "balancer")[logged:].count(" is unknown")
        yield Result("hosts taken for silent meanwhile", unknown, 0, "")
        assert not lab.complaints()
