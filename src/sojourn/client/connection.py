"""A command's connection to the migrator on its own host. It blocks and loads little, so commands start quickly."""

import itertools
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import commands
from sojourn.rpc import envelope
from sojourn.rpc.versions import COMMANDS

R = TypeVar("R")
QUESTION_SECONDS = 5.0
TASK_SECONDS = 40.0  # the migrator may have to follow a task through a move
OUTAGE_SECONDS = 3600.0
_MENTION_SECONDS = 30.0


class Client:
    """For one thread."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._ids = itertools.count()
        self._version = COMMANDS.newest

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def call(self, ask: envelope.Call[R], timeout_seconds: float = QUESTION_SECONDS, *, may_repeat: bool = True) -> R:
        connection = self._connect()
        request = envelope.request(next(self._ids), ask, version=self._version)
        deadline, unsent = time.monotonic() + timeout_seconds, True
        try:
            connection.settimeout(timeout_seconds)
            with suppress(BrokenPipeError):  # a refusal may be waiting to be read
                connection.sendall(envelope.frame(request))
                unsent = False
            (length,) = envelope.LENGTH.unpack(_receive(connection, envelope.LENGTH.size, deadline))
            data = _receive(connection, length, deadline)
        except OSError as error:
            connection.close()  # so a late reply is never taken for the next request's
            self._socket = None
            if unsent and not isinstance(error, TimeoutError) and may_repeat:
                return self.call(ask, timeout_seconds, may_repeat=False)  # the migrator restarted, or this task moved
            what = f"did not answer within {timeout_seconds:g} s" if isinstance(error, TimeoutError) else "went away"
            raise SojournError(f"The migrator on this host {what}.", ErrorKind.UNANSWERED) from None
        response = envelope.decode(data, envelope.Response)
        self._version = COMMANDS.common(response.version)
        if self._version < request.version:  # the migrator is older, and has done nothing but refuse the version
            return self.call(ask, timeout_seconds, may_repeat=may_repeat)
        return envelope.result(ask, response)

    def insist(
        self,
        ask: envelope.Call[R],
        mention: Callable[[str], None],
        for_seconds: float = OUTAGE_SECONDS,
        despite: tuple[ErrorKind, ...] = (ErrorKind.UNREACHABLE, ErrorKind.UNANSWERED, ErrorKind.UNKNOWN),
    ) -> R:
        """For a request that can be repeated. Tasks outlive the daemons, so whoever waits for one outwaits them too."""
        began, mentioned = time.monotonic(), False
        while True:
            try:
                return self.call(ask, TASK_SECONDS)
            except SojournError as error:
                waited = time.monotonic() - began
                if error.kind not in despite or waited > for_seconds:
                    raise
                if waited > _MENTION_SECONDS and not mentioned:
                    mentioned = True
                    mention(f"sojourn: still waiting. {error}")
                time.sleep(0.2)

    def _connect(self) -> socket.socket:
        if self._socket is None:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(QUESTION_SECONDS)
            try:
                connection.connect(commands.LOCAL_SOCKET)
            except OSError as error:
                connection.close()
                if isinstance(error, BlockingIOError | TimeoutError):  # its backlog is full
                    problem = "The migrator on this host takes no connection."
                    raise SojournError(f"{problem} See its log, or restart it.", ErrorKind.UNREACHABLE) from None
                message = f"The migrator on this host is not running ({commands.LOCAL_SOCKET}: {error.strerror})."
                raise SojournError(f"{message} Start sojourn-migrator.", ErrorKind.UNREACHABLE) from None
            self._socket = connection
        return self._socket


def _receive(connection: socket.socket, length: int, deadline: float) -> bytes:
    parts = []
    while length:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (part := connection.recv(length)):
            raise ConnectionResetError
        parts.append(part)
        length -= len(part)
    return b"".join(parts)
