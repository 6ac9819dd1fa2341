"""The requests that a migrator or a keeper sends to a client or a server of home files on its own host.

Each request has a connection of its own to a Unix socket that only root can reach, and may pass a descriptor. Clients
and servers outlive upgrades, so only ever add to these messages.
"""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.homes import HomeTraffic
from sojourn.model.reasons import Reason
from sojourn.model.record import Record, User
from sojourn.model.tasks import TaskSpec
from sojourn.model.undo import UndoSpec
from sojourn.protocol import epochs
from sojourn.rpc import envelope
from sojourn_migrator.home.wire import LockRange
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages.file_view import FileView

R = TypeVar("R")
_HOME_SOCKET, _SHARES_SOCKET = "home.sock", "shares.sock"  # those of the two clients, in the pod's folder
SERVER_SOCKETS = Path("/run/sojourn/home-files")
# A client answers F_OFD_GETLK at this offset by itself, and gives the descriptor's handle as the lock's start.
HANDLE_QUERY_OFFSET = (1 << 63) - 0x534F4A
_MAX_BYTES = 200_000
_FENCE_SECONDS = 3.0


class ClientStatus(Record, frozen=True):
    """What a client reports to its migrator."""

    traffic: HomeTraffic | None  # This is None until the task has used the home.
    wants_connection: bool = False
    # What the task has lost with its server. The client answers no request until `ContinueAfterLoss`.
    losses: tuple[Reason, ...] = ()


class ServedLock(Record, frozen=True):
    """The ranges of one served file that one owner has locked."""

    handle: int  # the handle through which the locks were last changed
    kind: str  # as in `FileLock`. A client can tell OFDLCK from POSIX only after a query of the handle.
    pid: int  # the process that last changed the locks
    ranges: tuple[LockRange, ...]


class WatchClient(envelope.Call[ClientStatus], frozen=True):
    """The migrator asks a client for its status. Unless `at_once`, the reply waits until there is something new."""

    at_once: bool = False


class UseConnection(envelope.Call[None], frozen=True):
    """The migrator passes a client a connection to the server."""

    key: bytes


class ContinueAfterLoss(envelope.Call[None], frozen=True):
    """The migrator tells a client that the task is now held for the losses that the client has reported."""


class ReachHome(envelope.Call[None], frozen=True):
    """The migrator asks a client to reply once the server has answered it.

    With `sync`, the reply also waits until the task's changes are on the home's disk, since only this client could
    repeat them after a crash of the home.
    """

    sync: bool = False


class UseMarks(envelope.Call[None], frozen=True):
    """In a checkpoint's freeze, the migrator has a client begin a new interval of the job's undo log.

    The reply comes once all earlier changes are on disk.
    """

    marks: tuple[int, int]  # as in `FileView`


class FinishWrites(envelope.Call[tuple[Reason, ...]], frozen=True):
    """The keeper of a task that has ended asks the client to reply once the home has all that the task has written.

    The reply names the writes that have failed without the task learning of it.
    """


class FindRenamedFolders(envelope.Call[tuple[bytes, ...]], frozen=True):
    """The migrator asks a client for the new paths of the task's folders that others have renamed on the home."""


class ListServedLocks(envelope.Call[tuple[ServedLock, ...]], frozen=True):
    """The migrator asks a client for the task's locks on served files."""


class ConfigureServer(envelope.Call[None], frozen=True):
    """The migrator tells a new server to leave the migrator's cgroup, and to take the user's ids."""

    user: User
    view: FileView
    cgroup: str
    task: str = ""
    undo: UndoSpec | None = None


class ServeSession(envelope.Call[None], frozen=True):
    """The migrator passes a server a connection from the client in one of the task's pods."""

    pod: str
    host: str
    epoch: int
    key: bytes


class ListSessions(envelope.Call[tuple[tuple[str, str, int], ...]], frozen=True):
    """The migrator asks a server for the pod, host and epoch of each client whose handles and locks it has."""


class EndSession(envelope.Call[None], frozen=True):
    """The migrator tells a server to close a client's connection and handles, and to release its locks."""

    pod: str
    host: str


class DowngradeWalGuards(envelope.Call[None], frozen=True):
    """The migrator tells a server that the task is moving home, and will lock its SQLite databases by itself."""

    undo: bool = False  # The move has failed, so the server makes its guards exclusive again.


async def call(path: Path, request: envelope.Call[R], seconds: float | None, fd: int | None = None) -> R:
    """Send a request. The error has the kind UNREACHABLE if the process has ended, and UNANSWERED if it is slow."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
        try:
            with syscalls.closing_fd(os.open(path.parent, os.O_PATH)) as folder:  # A socket's path has 107 bytes.
                connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            socket.send_fds(connection, [envelope.encode(envelope.request(0, request))], [] if fd is None else [fd])
            async with asyncio.timeout(seconds):
                if not (data := await asyncio.get_running_loop().sock_recv(connection, _MAX_BYTES)):
                    raise ConnectionResetError
        except (TimeoutError, BlockingIOError):
            raise SojournError("The process for home files does not answer.", ErrorKind.UNANSWERED) from None
        except OSError:
            raise SojournError("The process for home files has ended.", ErrorKind.UNREACHABLE) from None
    return cast(R, envelope.decode(data, get_args(cast(Any, request).__orig_bases__[0])[0]))


def client_socket(view: FileView, server: str) -> str:
    """Return the name of the socket of the client that talks to the server on a host."""
    return _HOME_SOCKET if server == view.home.host else _SHARES_SOCKET


def server_socket(spec: TaskSpec) -> Path:
    return SERVER_SOCKETS / f"{spec.task}-{spec.user.uid}"


async def end_given_up_sessions(spec: TaskSpec, epoch: int) -> None:
    """Before a task runs under this epoch, have this host stop serving the copies that the balancer has given up."""
    try:
        for pod, host, theirs in await call(server_socket(spec), ListSessions(), _FENCE_SECONDS):
            if epochs.is_fenced(theirs, epoch):
                await call(server_socket(spec), EndSession(pod, host), _FENCE_SECONDS)
    except SojournError as error:
        if error.kind is not ErrorKind.UNREACHABLE:
            raise


def listen(path: str | Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(os.fspath(path))
    listener.listen()
    return listener


class ControlCall:
    """One request as a client or a server receives it. `request` is None if the request is unknown or incomplete."""

    def __init__(self, listener: socket.socket, kinds: tuple[type[envelope.Call[Any]], ...]) -> None:
        self._connection = listener.accept()[0]
        self._connection.settimeout(1.0)
        self.request: envelope.Call[Any] | None = None
        try:
            data, self.fds, *_ = socket.recv_fds(self._connection, _MAX_BYTES, 1)
            outer = envelope.decode(data, envelope.RequestEnvelope)
            self.request = envelope.decode(outer.body, {kind.wire_name: kind for kind in kinds}[outer.kind])
        except (OSError, SojournError, KeyError):
            self._connection.close()

    def reply(self, value: object = None) -> None:
        with self._connection:
            try:
                self._connection.send(envelope.encode(value))
            except OSError:  # The migrator has given up, or was killed.
                return
