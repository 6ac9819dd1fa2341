"""The `sojourn-testbed` command. `exec` must start quickly, so modules that it does not need are imported on use."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sojourn import __version__
from sojourn.entry_point import run_command, say
from sojourn_testbed.base.layout import OWNER, ROLES, Layout
from sojourn_testbed.control import entry

if TYPE_CHECKING:
    from sojourn_testbed.cluster import Cluster

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
host_argument = click.argument("host")


def _layout() -> Layout:
    return Layout(os.environ.get("SOJOURN_TESTBED") or "default")


def _cluster() -> "Cluster":
    from sojourn_testbed.cluster import Cluster

    return Cluster(_layout().name)


def _unwind_on_signals() -> None:
    """Turn a signal into SystemExit, so that a half-built testbed is removed, and ignore further signals meanwhile."""

    def unwind(number: int, _frame: object) -> None:
        for ending in _ENDING_SIGNALS:
            signal.signal(ending, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in _ENDING_SIGNALS:
        signal.signal(number, unwind)


@click.group()
@click.version_option(__version__)
def testbed() -> None:
    """Run a Sojourn cluster on this machine, as root. SOJOURN_TESTBED names the cluster, so several can coexist."""


@testbed.command()
@click.option("--hosts", default=3, show_default=True, metavar="N", help="How many hosts, from 1 to 32.")
@click.option("--cpus", type=float, metavar="SHARE", help="Cap each host's tasks and owner at this share of one core.")
@click.option("--config", type=Path, metavar="FILE", help="Merge this into every host's configuration.")
@click.option(
    "--backend", type=click.Choice(["netns", "qemu"]), default="netns", help="Namespaces, or emulated machines."
)
@click.option(
    "--system",
    metavar="NAME,...",
    help="The guests' systems, given to the hosts in turn: debian12 (the default), debian13 or debian13-selinux.",
)
@click.option("--bare", is_flag=True, help="Leave the hosts in no cluster, to try `sojourn init` and `join`.")
def up(hosts: int, cpus: float | None, config: Path | None, backend: str, system: str | None, bare: bool) -> None:
    """Start hosts h1 to hN, and wait until all are up."""
    if system is not None and backend != "qemu":
        raise click.UsageError("--system needs --backend qemu, because other hosts have the machine's system.")
    _unwind_on_signals()
    cluster = _cluster()
    guests = ("debian12" if system is None else system).split(",") if backend == "qemu" else ()
    cluster.up(hosts, cpus, config, guests=guests, bare=bare)
    say(f"{'h1 is' if hosts == 1 else f'h1 to h{hosts} are'} up. The shared folder is {cluster.shared}.")


@testbed.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--user", metavar="USER", help="Run as this user, such as user1 or user2, instead of root.")
@host_argument
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def exec_(user: str | None, host: str, command: tuple[str, ...]) -> None:
    """Run a command on a host, where it counts as the owner's load. The host `site` is the hosts' gateway."""
    if command[:1] == ("--",):
        command = command[1:]
    elif command and command[0].startswith("-"):
        raise click.UsageError("Options go before the host.")
    if not command:
        raise click.UsageError("Missing the command to run.")
    entry.run(_layout(), host, OWNER, user, command)


@testbed.command()
def path() -> None:
    """Print the folder that all hosts share."""
    layout = _layout()
    layout.hosts()  # This raises an error if the testbed is not up.
    click.echo(layout.shared)


@testbed.command()
def down() -> None:
    """End the testbed, and delete its disks, logs and shared folder."""
    _cluster().down()


@testbed.command()
@host_argument
def crash(host: str) -> None:
    """Simulate a power cut on a host."""
    _cluster().crash(host)


@testbed.command()
@host_argument
@click.option("--processor", metavar="MODEL", help="A guest's processor, as for QEMU's -cpu: max,-avx2,-fma.")
def boot(host: str, processor: str | None) -> None:
    """Bring a crashed host back, with its disk."""
    _unwind_on_signals()
    _cluster().boot(host, processor)


@testbed.command()
@host_argument
def cut(host: str) -> None:
    """Drop all traffic to and from a host."""
    _cluster().cut(host)


@testbed.command()
@host_argument
def heal(host: str) -> None:
    """Undo a cut."""
    _cluster().heal(host)


@testbed.command()
@host_argument
@click.argument("rate")
def throttle(host: str, rate: str) -> None:
    """Limit a host's link, each way, to a RATE like 100mbit, or `off`."""
    _cluster().throttle(host, rate)


@testbed.command()
@host_argument
@click.argument("role", type=click.Choice(ROLES))
@click.argument("action", type=click.Choice(["kill", "stop", "cont", "start"]))
def daemon(host: str, role: str, action: str) -> None:
    """Kill, stop, continue or start one of a host's daemons."""
    _cluster().daemon(host, role, action)


@testbed.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="PORT", help="By default, any free port.")
def dashboard(port: int) -> None:
    """Serve the dashboard to this machine's browser until ^C, and print its address."""
    from sojourn_testbed.dashboard_proxy import proxy_dashboard

    with proxy_dashboard(_layout(), port) as chosen:
        click.echo(f"http://127.0.0.1:{chosen}/")
        signal.pause()


@testbed.command()
def demo() -> None:
    """Watch six programs being balanced, on a testbed of their own. It takes about a minute."""
    from sojourn_testbed.demo.scenario import run_demo

    _unwind_on_signals()
    run_demo()


def main() -> None:
    run_command(testbed)
