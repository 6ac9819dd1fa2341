"""What the three daemons have in common: the command line, the log, the key, and stopping."""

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
    """All that a daemon is given to start with."""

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
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def run(role: Role, summary: str, serve: Callable[[DaemonContext], Coroutine[Any, Any, None]]) -> None:
    @click.command(help=f"{summary} It runs in the foreground and logs to standard error.")
    @click.option("--config", "path", type=Path, metavar="FILE", help=f"Read this instead of {paths.CONFIG_FILE}.")
    @click.version_option(__version__)
    def command(path: Path | None) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
        logging.basicConfig(level=logging.INFO, handlers=[handler])
        logging.getLogger("pyroute2").setLevel(logging.ERROR)
        systemd.take_variables()
        asyncio.run(_until_stopped(serve(_prepare(role, Reloader(path, is_balancers=role is Role.BALANCER)))))

    run_command(command)


def _prepare(role: Role, reloader: Reloader) -> DaemonContext:
    folder = paths.STATE_FOLDER / role
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # whoever made it: it holds keys, environments and images
        fcntl.flock(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SojournError(f"A {role} is already running on this host.") from None
    except PermissionError:
        raise SojournError(
            f"The {role} must own {folder}. Make that folder, or run it as the user who has it."
        ) from None
    identity = Identity.load_or_make(folder / "key")
    lore_path = folder / paths.ROSTER_FILE.name if role is Role.BALANCER else paths.ROSTER_FILE
    members = Members(paths.MEMBERS_FILE, lore_path, keeps_lore=role is not Role.MONITOR)
    setting = DaemonContext(role, reloader, folder, identity, members)
    setting.require_membership()
    return setting


async def _until_stopped(work: Coroutine[Any, Any, None]) -> None:
    # Stopping is crashing: all that matters is already on disk, so there is one way back up, and it is well trodden.
    def stop() -> None:
        logging.info("Stopping; tasks go on.")
        os._exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    spawn(pending_calls.log_long_ones())
    spawn(systemd.keep_watchdog_quiet())
    await work


def start_over(why: str) -> NoReturn:
    """As a new daemon would start, but as the same process, so that it needs no service manager."""
    logging.warning("%s Starting over.", why)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | systemd.given)
