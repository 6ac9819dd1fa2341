"""Starts and stops a daemon: its command line, log, state folder, key and membership."""

import asyncio
import fcntl
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import click

from sojourn import __version__
from sojourn.background import spawn
from sojourn.config import paths, schema
from sojourn.config.reloader import Reloader
from sojourn.daemon import systemd
from sojourn.entry_point import run_command
from sojourn.errors import SojournError
from sojourn.membership.members import Identity, Member, Members, Role
from sojourn.rpc import pending_calls
from sojourn.text import printable


@dataclass(frozen=True)
class DaemonContext:
    """The configuration, state folder, key and members that a daemon's `serve` function starts with."""

    role: Role
    reloader: Reloader
    folder: Path
    identity: Identity
    members: Members

    @property
    def config(self) -> schema.Config:
        return self.reloader.config

    @property
    def host(self) -> str:
        return self.config.local.name

    def require_membership(self) -> None:
        self.members.require(Member(self.host, self.role, self.identity.public), self.folder / "key")


class _OneLine(logging.Formatter):
    """Escapes control characters, so that text from a user or a peer cannot forge a log line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def run(role: Role, summary: str, serve: Callable[[DaemonContext], Coroutine[Any, Any, None]]) -> None:
    """Run a daemon as a command. `summary` begins its `--help`, and `serve` does its work."""

    @click.command(help=f"{summary} It runs in the foreground and logs to standard error.")
    @click.option("--config", "path", type=Path, metavar="FILE", help=f"Read this instead of {paths.CONFIG_FILE}.")
    @click.version_option(__version__)
    def command(path: Path | None) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
        logging.basicConfig(level=logging.INFO, handlers=[handler])
        logging.getLogger("pyroute2").setLevel(logging.ERROR)
        systemd.take_variables()
        asyncio.run(_until_stopped(serve(_prepare(role, Reloader(path, for_balancer=role is Role.BALANCER)))))

    run_command(command)


def _prepare(role: Role, reloader: Reloader) -> DaemonContext:
    folder = paths.STATE_FOLDER / role
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The folder holds keys, environments and images, so it must be private whoever created it.
        folder.chmod(0o700)
        fcntl.flock(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SojournError(f"A {role} is already running on this host.") from None
    except PermissionError:
        advice = f"Create that folder, or run the {role} as the folder's owner."
        raise SojournError(f"The {role} must own {folder}. {advice}") from None
    identity = Identity.load_or_make(folder / "key")
    roster_path = folder / paths.ROSTER_FILE.name if role is Role.BALANCER else paths.ROSTER_FILE
    members = Members(paths.MEMBERS_FILE, roster_path, writes_roster=role is not Role.MONITOR)
    context = DaemonContext(role, reloader, folder, identity, members)
    context.require_membership()
    return context


async def _until_stopped(work: Coroutine[Any, Any, None]) -> None:
    # A daemon stops as abruptly as it would crash. All that matters is already on disk, so there is only one recovery
    # path, and every restart exercises it.
    def stop() -> None:
        logging.info("Stopping; tasks go on.")
        os._exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    spawn(pending_calls.log_long_waits())
    spawn(systemd.ping_watchdog())
    await work


def reexec(why: str) -> NoReturn:
    """Re-execute the daemon. It starts afresh but keeps its PID, so the restart needs no service manager."""
    logging.warning("%s Starting over.", why)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | systemd.saved_variables)
