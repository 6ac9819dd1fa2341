"""Starts keepers by forking them, because loading a keeper's code would be most of the cost of a short task."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sojourn.errors import SojournError
from sojourn.rpc import envelope
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux.fork_server import ForkServer
from sojourn_migrator.messages import keeper
from sojourn_migrator.messages.keeper_config import KeeperConfig

_IDLE_SECONDS = 60.0
_lock = threading.Lock()  # Several pods are built at once, each in a thread.
_servers: dict[CriuInstallation, tuple[ForkServer, float]] = {}  # each with the time of its last use


@contextmanager
def starting(config: KeeperConfig, timeout_seconds: float) -> Iterator[None]:
    """Start a keeper, which builds its pod while the block runs. Then wait until the keeper takes requests."""
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(timeout_seconds)
        with theirs, open(Path(config.folder, keeper.LOG_FILE), "ab") as log:
            with _lock:
                server = _servers[config.criu][0] if config.criu in _servers else _new_server(config.criu)
                _servers[config.criu] = server, time.monotonic()
                server.fork(theirs)
            with suppress(ConnectionError, TimeoutError):  # The keeper then gives no answer either.
                socket.send_fds(ours, [b"+"], [log.fileno(), config.network_fd])
                ours.sendall(envelope.encode(config))
                ours.shutdown(socket.SHUT_WR)
        try:
            yield
        finally:  # A keeper that is still starting may not be in its cgroup yet, and would outlive a failed pod.
            _await_ready(ours, config)


def _await_ready(connection: socket.socket, config: KeeperConfig) -> None:
    task, log_file = config.spec.task, Path(config.folder, keeper.LOG_FILE)
    try:
        answer = b"".join(iter(lambda: connection.recv(4096), b"")).decode(errors="replace")
    except TimeoutError:
        raise SojournError(f"The keeper of {task} did not start within {connection.gettimeout():g} s.") from None
    except ConnectionError:
        answer = ""
    if answer != "ready":
        last_line = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or "it was killed, or the migrator's log has the cause"
        raise SojournError(answer or f"The keeper of {task} did not start: {cause}.")


def close_idle_servers() -> None:
    """Give the fork servers' memory back on a host that has not started a task for a while."""
    with _lock:
        for criu in [criu for criu, (_, used_at) in _servers.items() if time.monotonic() - used_at > _IDLE_SECONDS]:
            _servers.pop(criu)[0].close()


def _new_server(criu: CriuInstallation) -> ForkServer:
    return ForkServer("sojourn_migrator.keeper", msgspec.json.encode(criu).decode())
