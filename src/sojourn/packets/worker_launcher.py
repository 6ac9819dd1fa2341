"""Starts and kills single workers through the migrator on this host. Every call blocks."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress

from sojourn.client import workdir
from sojourn.client.connection import TASK_SECONDS, Client
from sojourn.errors import SojournError
from sojourn.messages import commands, task_requests
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import Launch, TaskInfo
from sojourn.packets.frames import SECRET_VARIABLE
from sojourn.packets.listen_address import ListenAddress
from sojourn.packets.scaling_policy import WorkerLimits
from sojourn.system.umask import current_umask

_PROGRAM = "from sojourn.packets.worker import main; main()"
_EXTRA_SECONDS = 10.0  # added to the daemons' own timeout


class WorkerLauncher:
    """Starts workers with the folder, environment and umask that the main program had when the launcher was made."""

    def __init__(
        self, name: str | None, shown: tuple[str, ...], environment: Mapping[bytes, bytes], *, isolated: bool
    ) -> None:
        """Capture the settings.

        An `isolated` worker's Python ignores the user's Python settings, which are meant for the packets' commands.
        """
        self._folder = workdir.folder()
        self._name, self._shown, self._environment = name, tuple(map(os.fsencode, shown)), dict(environment)
        self._command = (sys.executable, "-I" if isolated else "-P", "-c", _PROGRAM)
        self._umask = current_umask()

    def start(self, host: str, limits: WorkerLimits, address: ListenAddress, secret: bytes) -> TaskInfo:
        environment = {**self._environment, SECRET_VARIABLE.encode(): secret}
        arguments = tuple(map(os.fsencode, (*self._command, address.address, str(address.port))))
        launch = Launch(arguments, tuple(map(b"=".join, environment.items())), self._folder, self._umask)
        in_task = address.segment is None
        request = commands.Submit(
            launch,
            None if in_task else self._name,
            host,
            memory_limit_bytes=limits.memory_bytes,
            attached=in_task,  # The job's output and exit status remain those of the main program.
            shown_command=self._shown,
            cpus=limits.cpus,
            hosts=limits.hosts,
        )
        with Client() as client:
            return client.call(request, request.seconds + _EXTRA_SECONDS)[0]


def kill(task: str) -> None:
    """Kill a worker. If its host is silent, the balancer delivers the signal later."""
    request = SignalRequest(int.from_bytes(os.urandom(7)), SignalAction.CANCEL, signal.SIGKILL, first_only=False)
    # A failure is harmless, because a worker also exits when its connection closes.
    with suppress(SojournError, OSError), Client() as client:
        client.call(commands.SignalJob(task.partition(".")[0], request, (task,)), TASK_SECONDS)


def last_output_line(task: str) -> str:
    with suppress(SojournError), Client() as client:
        lines = b"".join(data for _, data in client.call(task_requests.ReadOutput(task)).pieces).strip().splitlines()
        return lines[-1].decode(errors="replace")[:500] if lines else ""
    return ""
