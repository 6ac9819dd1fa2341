"""`sojourn doctor`: tests what this host can do, and says how to fix what fails.

Each check returns a message if all is well, raises `_Note` for a limitation, and raises `SojournError` for a failure.
"""

import asyncio
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import click

from sojourn.cli.console import json_option, print_json
from sojourn.client.connection import Client
from sojourn.config import paths, schema
from sojourn.errors import SojournError, explain
from sojourn.membership.members import Role
from sojourn.messages import commands
from sojourn.model.hosts import HostState
from sojourn.model.record import Record
from sojourn.rpc.zmq_transport import BALANCER_PORT
from sojourn.system import cgroups, procfs
from sojourn.text import format_duration, printable
from sojourn_migrator.admin import criu_selftest
from sojourn_migrator.admin.own_folders_check import check_own_folders
from sojourn_migrator.criu import installation
from sojourn_migrator.dump import precopy
from sojourn_migrator.home import support
from sojourn_migrator.host import network_check
from sojourn_migrator.memory import userfaultfd
from sojourn_migrator.service import sleep_guard
from sojourn_migrator.stream import tcp_connection

OLDEST_KERNEL = (5, 14)  # the first with cgroup.kill
MIN_SHUTDOWN_DELAY_SECONDS = 60.0
_CAP_SYS_RESOURCE = 24


class Finding(Record, frozen=True):
    """The result of one check, which doctor prints as a line of text or as a JSON object."""

    check: str
    state: Literal["ok", "note", "failed"]
    message: str


class _Note(Exception):
    """A check raises this when it cannot run, or finds something that limits Sojourn without stopping it."""


def _kernel() -> str:
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        raise SojournError(f"Linux {release} is too old. Install {'.'.join(map(str, OLDEST_KERNEL))} or later.")
    if platform.machine() != "x86_64":
        raise _Note(f"Linux {release} on {platform.machine()}. Sojourn is tested on x86_64 only.")
    return f"Linux {release} on {platform.machine()}."


def _namespaces() -> str:
    kinds = ("mnt", "pid", "net", "uts", "ipc", "time")
    if missing := [kind for kind in kinds if not Path("/proc/self/ns", kind).exists()]:
        raise SojournError(f"The kernel lacks {', '.join(missing)} namespaces. Use the distribution's standard kernel.")
    if not Path("/proc/sys/kernel/ns_last_pid").exists():
        raise SojournError("The kernel lacks CONFIG_CHECKPOINT_RESTORE. Use the distribution's standard kernel.")
    return f"The kernel has {', '.join(kinds)} namespaces, and checkpoint support."


def _cgroups() -> str:
    mounts = cgroups.mounts()
    if "memory" not in mounts and "memory" not in cgroups.Cgroup("").read("cgroup.controllers").split():
        raise SojournError("There is no memory controller. Boot with cgroup_enable=memory.")
    return f"{'Hybrid, with v2' if len(mounts) > 1 else 'Pure v2'} at {mounts[cgroups.UNIFIED]}."


def _pressure() -> str:
    if not procfs.read("/proc/pressure/cpu"):
        raise _Note("The kernel reports no pressure, so load is measured more coarsely. Boot with psi=1.")
    return "The kernel reports pressure."


def _firewall() -> str:
    if not (nft := shutil.which("nft", path="/usr/sbin:/usr/bin:/sbin:/bin")):
        raise SojournError("There is no `nft` command. Install the package nftables.")
    command = [nft, "list", "tables"]
    if os.geteuid() == 0 and subprocess.run(command, capture_output=True, timeout=30, check=False).returncode:
        raise SojournError("`nft list tables` fails. Load the module nf_tables.")
    return "nftables is installed."


def _limits() -> str:
    if os.geteuid() != 0:
        raise _Note("Not checked. Run `sojourn doctor` as root.")
    capabilities = re.search(r"CapEff:\s*(\w+)", procfs.read("/proc/self/status"))
    if not (capabilities and int(capabilities[1], 16) >> _CAP_SYS_RESOURCE & 1):
        raise _Note(
            "Root lacks CAP_SYS_RESOURCE, as in some containers. Before Linux 6.7 a task then moves only up to about "
            "1 GiB for each 2,048 descriptors that `ulimit -Hn` allows. Grant the capability, or raise that limit."
        )
    return "Root may raise limits."


def _memory() -> str:
    if os.geteuid() != 0:
        raise _Note("Not checked. Run `sojourn doctor` as root.")
    if not userfaultfd.supports_lazy_pages():
        raise _Note("The kernel lacks userfaultfd, so all memory travels in the freeze. Use the distribution's kernel.")
    if not precopy.can_write_protect():
        raise _Note("Changed pages are found by hashes, which lengthens a freeze. Linux 6.7 on x86-64 avoids that.")
    return "Memory is pre-copied under write-protection, and loaded lazily after the resume."


def _run_folder() -> str:
    if not re.search(r"^\S+ /run tmpfs ", procfs.read("/proc/self/mounts"), re.MULTILINE):
        raise _Note("/run is not a tmpfs, so CRIU probes the kernel in every freeze. Mount a tmpfs there.")
    return "/run is a tmpfs, so CRIU remembers what it learns of the kernel."


def _home_files() -> str:
    if problem := support.problem():
        raise _Note(f"{problem} This host takes only tasks whose home it is.")
    return "FUSE is there, so this host can take tasks whose home is another host."


def _own_folders() -> str:
    if os.geteuid() != 0:
        raise _Note("Run `sojourn doctor` as root to test the loop device that each task needs.")
    return check_own_folders()


def _criu() -> str:
    chosen = installation.chosen()
    if os.geteuid() != 0:
        raise _Note(f"CRIU {chosen.version} is set up. Run `sojourn doctor` as root to test it.")
    if failure := criu_selftest.failure_of(chosen):
        raise SojournError(f"CRIU {chosen.version} fails a real move. {failure} Run `sojourn setup` to replace it.")
    return f"CRIU {chosen.version} moved a task with a live TCP connection."


def _configuration() -> str:
    settings = schema.load()
    origin = f"{paths.CONFIG_FILE} is valid" if paths.CONFIG_FILE.exists() else "The defaults apply"
    return f"{origin}; this host is {settings.local.name}."


def _shutdown() -> str:
    if (seconds := asyncio.run(sleep_guard.delay_seconds())) is None:
        raise _Note("systemd-logind does not answer, so a shutdown kills the tasks here. Run `sojourn drain` first.")
    if seconds < MIN_SHUTDOWN_DELAY_SECONDS:
        problem = f"A shutdown or sleep leaves tasks only {format_duration(seconds)} to move away."
        raise _Note(f"{problem} Set InhibitDelayMaxSec=300 in /etc/systemd/logind.conf.")
    return f"A shutdown or sleep waits up to {format_duration(seconds)} for tasks to move away."


def _daemons() -> str:
    try:
        listing = Client().call(commands.ListHosts())
    except SojournError as error:
        raise _Note(str(error)) from None
    if listing.caveat:
        raise _Note(f"{listing.caveat} Start sojourn-balancer, and check TCP ports 7422 to 7424.")
    if silent := [host.host for host in listing.hosts if host.state is HostState.UNKNOWN]:
        raise _Note(f"The balancer does not hear from {', '.join(silent[:10])}. Start the monitor and migrator there.")
    return f"The balancer hears from every host ({len(listing.hosts)})."


@cache
def _network_findings() -> tuple[network_check.NetworkFindings, schema.Config]:
    """Have the migrator test the network. The checks of the ports and of the overlay share the result."""
    if os.geteuid() != 0:
        raise _Note("Not checked. Run `sojourn doctor` as root.")
    try:
        return Client().call(network_check.CheckNetwork(), 90.0), schema.load()
    except SojournError as error:
        raise _Note(f"Not checked. {error}") from None


def _ports() -> str:
    findings, settings = _network_findings()
    live = {host.host for host in Client().call(commands.ListHosts()).hosts if host.state is not HostState.UNKNOWN}
    problems, balancers = [], [one for one in findings.outbound if BALANCER_PORT in one.tried]
    if all(BALANCER_PORT in one.closed for one in balancers):
        hosts = " or ".join(one.host for one in balancers)
        advice = "Start the balancer; if it will not run, its log says why"
        problems.append(f"TCP port {BALANCER_PORT} of {hosts} does not open. {advice}.")
    blocked = [one for one in findings.outbound if one.host in live and set(one.closed) - {BALANCER_PORT}]
    problems += [f"{_port_list(one.closed)} of {one.host} cannot be reached. Run doctor there." for one in blocked[:10]]
    if blocked_from := [one for one in findings.inbound if one.closed]:
        hosts, ports = ", ".join(one.host for one in blocked_from[:10]), _port_list(blocked_from[0].closed)
        fix = network_check.firewall_advice(settings.network, forwarding=False)
        problems.append(f"{ports} of this host cannot be reached from {hosts}. {fix}")
    if problems:
        raise SojournError("\n".join(problems))
    if others := len(findings.inbound):
        ports = f"{BALANCER_PORT} to {tcp_connection.PORT}"
        return f"TCP ports {ports} open both ways with each other host that answers ({others})."
    return "This host's ports open from here. No other host answers, so none tested them from outside."


def _port_list(ports: tuple[int, ...]) -> str:
    return f"TCP port{'s' * (len(ports) > 1)} {' and '.join(map(str, sorted(ports)))}"


def _feeds() -> str:
    try:
        leader, settings = Client().call(commands.GetStatus()).balancer, schema.load()
    except SojournError as error:
        raise _Note(f"Not checked. {error}") from None
    if leader != settings.local.name:
        return "The balancer's host serves the feeds. Run doctor there to check them."
    endpoints = [endpoint for endpoint in (settings.feeds.http_address, settings.feeds.zeromq_address) if endpoint]
    balancer_uid = Path(paths.STATE_FOLDER, Role.BALANCER).stat().st_uid
    for address, port in endpoints:
        if balancer_uid not in _listening_uids(port):
            raise _Note(f"The balancer does not listen on {address}:{port}. Free that port, or set another in [feeds].")
    addresses = " and ".join(f"{address}:{port}" for address, port in endpoints)
    return f"The balancer listens on {addresses}." if endpoints else "The feeds are off."


def _listening_uids(port: int) -> set[int]:
    """Return the uids of the sockets that listen on a TCP port.

    Connecting to the port would not tell the balancer from another program that has taken it.
    """
    rows = (line.split() for kind in ("tcp", "tcp6") for line in procfs.read(f"/proc/net/{kind}").splitlines())
    return {int(row[7]) for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}


def _overlay() -> str:
    findings, config = _network_findings()
    settings, problems = config.network, []
    if not findings.forwarded:
        problems.append(f"Pods' traffic is not forwarded. {network_check.firewall_advice(settings, forwarding=True)}")
    if findings.unheard:
        advice = network_check.firewall_advice(settings, forwarding=False)
        problems.append(f"No tunnel packet from {', '.join(findings.unheard[:10])} gets here. {advice}")
    if unreached := [host for host in findings.unreached if host not in findings.unheard]:
        hosts = ", ".join(unreached[:10])
        problems.append(f"No tunnel packet gets to UDP port {settings.port} of {hosts}. Run doctor there.")
    if problems:
        raise SojournError("\n".join(problems))
    return "Pods' traffic is forwarded, and full-size tunnel packets pass to and from every host that answers."


_CHECKS: dict[str, Callable[[], str]] = {
    "kernel": _kernel,
    "namespaces": _namespaces,
    "cgroups": _cgroups,
    "pressure": _pressure,
    "firewall": _firewall,
    "limits": _limits,
    "memory": _memory,
    "run-folder": _run_folder,
    "home-files": _home_files,
    "own-folders": _own_folders,
    "criu": _criu,
    "configuration": _configuration,
    "shutdown": _shutdown,
    "daemons": _daemons,
    "ports": _ports,
    "overlay": _overlay,
    "feeds": _feeds,
}


def _run_check(name: str) -> Finding:
    try:
        return Finding(name, "ok", _CHECKS[name]())
    except _Note as note:
        return Finding(name, "note", str(note))
    except (SojournError, OSError, subprocess.SubprocessError) as error:
        return Finding(name, "failed", str(error) if isinstance(error, SojournError) else f"{explain(error)}.")


def require_supported_system() -> None:
    """Raise an error if the system lacks something that no CRIU and no configuration could make up for."""
    for check in (_kernel, _namespaces, _cgroups, _firewall):
        with suppress(_Note):
            check()


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Test this host, and say how to fix what fails.

    Checks the kernel, CRIU, the configuration, the daemons, the ports and the overlay network. Exits 1 if any fails.

    \b
        sudo sojourn doctor
    """
    raise click.exceptions.Exit(report(as_json=as_json))


def report(*, as_json: bool = False) -> int:
    """Run every check, print the findings, and return the exit code."""
    findings = [_run_check(name) for name in _CHECKS]
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            for line in finding.message.split("\n"):
                click.echo(f"{finding.state:<8}{finding.check:<15}{printable(line)}")
    return int(any(finding.state == "failed" for finding in findings))
